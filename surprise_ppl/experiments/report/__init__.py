"""Comparing the jobs of a sweep."""
