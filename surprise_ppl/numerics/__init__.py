"""Numerical building blocks, which know nothing of observers or rules."""
