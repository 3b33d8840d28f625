"""Beliefs that are weighted sums of conjugate densities, one for each time at which the world last changed."""
