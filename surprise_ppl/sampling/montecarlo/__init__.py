"""Densities over a model's latent sites, draws from them, and estimates with standard errors."""
