"""Conjugate observers in 100-digit arithmetic, written from the textbook formulas.

It shares no code with the package, and uses digits instead of care to avoid cancellation.
"""
