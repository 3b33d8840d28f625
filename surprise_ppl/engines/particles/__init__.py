"""The particle engine: fresh importance draws at each trial, aimed at the exact tempered belief."""
