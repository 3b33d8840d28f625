"""Gauss–Legendre quadrature on panels, in every lane."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def fanned(centre: Array, width: Array, reaches: np.ndarray) -> Array:
    """Panel edges at these many widths to either side of the centre, on a new first axis."""
    steps = np.concatenate([-reaches[::-1], [0], reaches])
    return centre + width * steps.reshape(-1, *[1] * centre.ndim)


def panel_rule(edges: Array, order: int) -> tuple[Array, Array]:
    """Nodes and weights, on the first axis, between edges given in any order. They have no gradient."""
    edges = jnp.sort(lax.stop_gradient(edges), axis=0)
    middle, half = (edges[1:] + edges[:-1]) / 2, (edges[1:] - edges[:-1]) / 2
    points, weights = (v.reshape(-1, *[1] * edges.ndim) for v in np.polynomial.legendre.leggauss(order))
    flat = (-1, *edges.shape[1:])
    return (middle + half * points).reshape(flat), (half * weights).reshape(flat)
