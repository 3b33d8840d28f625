"""Fitting observers to behaviour, and comparing, simulating and checking the fitted models."""
