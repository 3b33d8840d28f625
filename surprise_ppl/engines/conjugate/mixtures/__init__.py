"""Beliefs that are weighted sums of conjugate densities, one for each time of the last change."""
