"""Reducing and joining results, which may be larger than memory."""
