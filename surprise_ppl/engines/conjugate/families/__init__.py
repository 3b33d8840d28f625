"""Exponential families. Each holds a density in coordinates that are affine in its natural parameters.

Multiplying densities therefore adds coordinates. Arrays end in the axes (blocks, lanes).
"""
