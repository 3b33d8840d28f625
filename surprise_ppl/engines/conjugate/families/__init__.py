"""Exponential families. Each holds a density in coordinates that are affine in its natural parameters.

Multiplying densities therefore adds coordinates. Arrays end in the axes (blocks, lanes).
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # mypy checks that each family has all the operations
    from surprise_ppl.engines.conjugate.families import base, dirichlet, gamma, gaussian

    _LOCATED: tuple[type[base.Located], ...] = (gaussian.Gaussian, gaussian.GaussianGamma)
    _DENSITIES: tuple[type[base.Density], ...] = (
        dirichlet.Dirichlet,
        gamma.Gamma,
        gaussian.Gaussian,
        gaussian.GaussianGamma,
    )
