"""The weighted average of the cells around each cell, from which spatial surprise takes its prior."""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array

_REACH, _HOLE = 20, 3  # σ in cells of the surround, and of the centre that is cut out of it
_HOLE_DEPTH = 1.5
_LEAST_WEIGHT = 0.01  # of the greatest


@cache
def _factors(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights as a short sum of separable filters, and one over their total at each cell."""
    squared = np.add.outer(np.arange(rows) ** 2, np.arange(columns) ** 2)
    weights = np.exp(-squared / (2 * _REACH**2)) - _HOLE_DEPTH * np.exp(-squared / (2 * _HOLE**2))
    weights[weights <= _LEAST_WEIGHT * weights.max()] = 0
    left, sizes, right = np.linalg.svd(weights, full_matrices=False)
    kept = sizes > 1e-7 * sizes[0]
    down, across = (
        profiles[kept][:, np.abs(np.subtract.outer(np.arange(size), np.arange(size)))]
        for profiles, size in (((left * sizes).T, rows), (right, columns))
    )
    total = down.sum(axis=2).T @ across.sum(axis=2)
    return down.astype(np.float32), across.astype(np.float32), (1 / total).astype(np.float32)


def neighbourhood_mean(maps: Array) -> Array:
    """Of (map, rows, columns)."""
    down, across, per_total = _factors(*maps.shape[1:])
    return (
        jnp.einsum(
            "ryv,mvrx->myx",
            down,
            jnp.einsum("mvu,rux->mvrx", maps, across, precision="highest"),
            precision="highest",
        )
        * per_total
    )
