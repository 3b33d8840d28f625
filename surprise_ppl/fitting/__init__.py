"""Fitting observers to behaviour."""
