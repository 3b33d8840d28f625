"""A mixture to draw from. Each component is a product of tabulated densities along whitened axes.

A table can take the shape of the target's own profile, so skew and heavy tails cost little efficiency.
Its cells are equal in s, where z = sinh(sinh s), and so reach 10⁸ widths.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from surprise_ppl.numerics.lanes import total

_CELLS = 96
_END = 3.7
_CELL = 2 * _END / _CELLS
_MIDDLES = -_END + _CELL * (np.arange(_CELLS) + 0.5)
KNOTS = np.sinh(np.sinh(_MIDDLES))
LOG_CELL_LENGTHS = np.log(np.cosh(np.sinh(_MIDDLES)) * np.cosh(_MIDDLES))
# The share of draws that are spread evenly over the cells, so that no weight is unbounded.
_DEFENSIVE = 0.05


class Components(NamedTuple):
    """The first axis runs over components. A point is centre + factor⁻ᵀ·z."""

    centre: Array  # (…, d)
    factor: Array  # (…, d, d), lower triangular
    log_profile: Array  # (…, d, cells), along each axis at z = KNOTS

    def axes(self) -> Array:
        """(…, d, d), whose columns are the whitened axes."""
        identity = jnp.broadcast_to(jnp.eye(self.centre.shape[-1]), self.factor.shape)
        return jax.scipy.linalg.solve_triangular(self.factor, identity, lower=True, trans=1)

    def cell_probabilities(self) -> Array:
        share = _DEFENSIVE / self.centre.shape[-1]
        return (1 - share) * jax.nn.softmax(self.log_profile + LOG_CELL_LENGTHS, axis=-1) + share / _CELLS


@functools.cache
def _sobol_bits(dimensions: int, count: int) -> np.ndarray:
    from scipy.stats import qmc  # half a second that only particles need

    points = qmc.Sobol(dimensions, bits=32, rng=0).random_base2(int(np.ceil(np.log2(count))))[:count]
    return (points.T * 2.0**32).astype(np.uint32)


def draw(components: Components, key: Array, count: int, islands: int) -> Array:
    """Quasi-random positions (d, count, islands), shared equally by the components.

    Each island and component shifts the digits of one Sobol sequence at random, so islands are independent.
    """
    size, dimensions = components.centre.shape
    shifts = jax.random.bits(key, (size, dimensions, 1, islands), jnp.uint32)
    bits = _sobol_bits(dimensions, count // size)[..., None] ^ shifts
    uniform = ((bits.astype(float) + 0.5) * 2.0**-32).reshape(size, dimensions, -1)

    probabilities = components.cell_probabilities()
    below = jnp.cumsum(probabilities, axis=-1) - probabilities
    cell = jax.vmap(jax.vmap(jnp.searchsorted))(below, uniform) - 1
    within = (uniform - jnp.take_along_axis(below, cell, -1)) / jnp.take_along_axis(probabilities, cell, -1)
    whitened = jnp.sinh(jnp.sinh(-_END + _CELL * (cell + jnp.clip(within, 1e-6, 1 - 1e-6))))
    position = components.centre[..., None] + components.axes() @ whitened
    return position.swapaxes(0, 1).reshape(dimensions, count, islands)


def log_proposal(components: Components, position: Array) -> Array:
    points = position.reshape(len(position), -1)

    def add(so_far: Array, parts: tuple[Array, Array, Array]) -> tuple[Array, None]:
        centre, factor, log_heights = parts
        whitened = factor.T @ (points - centre[:, None])
        size, root = jnp.abs(whitened), jnp.sqrt(1 + whitened**2)
        once = jnp.log(size + root)
        root_once = jnp.sqrt(1 + once**2)
        cell = jnp.floor((jnp.sign(whitened) * jnp.log(once + root_once) + _END) / _CELL)
        height = jnp.take_along_axis(log_heights, jnp.clip(cell, 0, _CELLS - 1).astype(jnp.int32), -1)
        terms = jnp.where((cell >= 0) & (cell < _CELLS), height - jnp.log(root * root_once), -jnp.inf)
        return jnp.logaddexp(so_far, total(terms) + jnp.log(jnp.diagonal(factor)).sum()), None

    log_heights = jnp.log(components.cell_probabilities() / _CELL)
    summed, _ = lax.scan(add, jnp.full(points.shape[1], -jnp.inf), (*components[:2], log_heights))
    return (summed - np.log(len(log_heights))).reshape(position.shape[1:])
