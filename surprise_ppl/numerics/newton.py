"""Finding the peaks of many densities at once, by Newton's method with a line search."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

_STEP_LENGTHS = (2.0, 1.0, 0.5, 0.2, 0.03, 1e-3, 1e-6, 1e-12)
_ROUNDING = 1e-13  # A log density is known to this share of its size.


class Densities(Protocol):
    """Log densities at positions of shape (coordinates, densities, points). They are never NaN."""

    def log_density(self, position: Array) -> Array: ...

    def log_density_and_slope(self, position: Array) -> tuple[Array, Array]: ...


class Peaks(NamedTuple):
    position: Array
    log_density: Array
    factor: Array  # The lower Cholesky factor of the curvature, as (densities, points, d, d).
    gain: Array  # The rise that the last step promised, or 0 if it found none.


def ridge(like: Array) -> float:
    """The share of its diagonal that is added to a curvature, so that a singular one has a factor."""
    return float(jnp.finfo(like.dtype).eps) ** 0.7


def _diagonal(curvature: Array) -> Array:
    diagonal = jnp.abs(jnp.diagonal(curvature, axis1=-2, axis2=-1))
    return jnp.where((diagonal > 1e-200) & jnp.isfinite(diagonal), diagonal, 1)[..., None]


def factor_or_diagonal(curvature: Array) -> Array:
    """The curvature's Cholesky factor, or its diagonal's where it is not positive definite. This is quick."""
    diagonal = _diagonal(curvature) * jnp.eye(curvature.shape[-1])
    factor = jnp.linalg.cholesky(curvature + ridge(curvature) * diagonal)
    return jnp.where(jnp.isfinite(factor).all(axis=(-2, -1), keepdims=True), factor, jnp.sqrt(diagonal))


def factor_of_magnitude(curvature: Array) -> Array:
    """The Cholesky factor with every eigenvalue made positive, which keeps correlations in a convex tail."""
    scales = jnp.sqrt(_diagonal(curvature))
    scaled = jnp.where(jnp.isfinite(curvature), curvature, 0) / scales / scales.mT

    def repaired() -> Array:
        values, vectors = jnp.linalg.eigh(jnp.clip(scaled, -1e12, 1e12))
        floor = ridge(values) * jnp.maximum(jnp.abs(values).max(axis=-1, keepdims=True), 1)
        return jnp.linalg.cholesky((vectors * jnp.maximum(jnp.abs(values), floor)[..., None, :]) @ vectors.mT)

    factor = jnp.linalg.cholesky(scaled + ridge(scaled) * jnp.eye(scaled.shape[-1]))
    return scales * lax.cond(jnp.isfinite(factor).all(), lambda: factor, repaired)


def climb(
    targets: Densities,
    start: Array,
    enough: float,
    most_steps: int | Array = 40,
    factorise: Callable[[Array], Array] = factor_or_diagonal,
) -> Peaks:
    """Climb from each start until a step promises less than `enough` in log density."""
    lengths = jnp.asarray(_STEP_LENGTHS)
    axes = jnp.broadcast_to(jnp.eye(len(start))[:, :, None, None], (len(start), *start.shape))

    def slope_at(position: Array) -> Array:
        return targets.log_density_and_slope(position)[1]

    def step(state: tuple[Peaks, Array]) -> tuple[Peaks, Array]:
        (position, height, _, _), steps = state
        slope, hessian = jax.vmap(lambda axis: jax.jvp(slope_at, (position,), (axis,)), out_axes=(None, 0))(
            axes
        )
        slope = jnp.nan_to_num(slope, posinf=0, neginf=0)
        factor = factorise(-jnp.moveaxis(hessian, (0, 1), (-2, -1)))
        newton = jax.scipy.linalg.cho_solve((factor, True), jnp.moveaxis(slope, 0, -1)[..., None])
        newton = jnp.moveaxis(newton[..., 0], -1, 0)
        tried = position[..., None] + newton[..., None] * lengths
        heights = targets.log_density(tried.reshape(*position.shape[:2], -1)).reshape(tried.shape[1:])
        best, highest = heights.argmax(axis=-1), heights.max(axis=-1)
        promised = 0.5 * (newton * slope).sum(axis=0)
        moved = jnp.where(highest >= height, position + newton * lengths[best], position)
        # This near the peak, heights differ only by their rounding, and can't choose the step.
        moved = jnp.where(promised < ridge(slope), position + newton, moved)
        gain = jnp.where(highest > height, jnp.maximum(promised - _ROUNDING * jnp.abs(highest), 0), 0)
        return Peaks(moved, jnp.maximum(height, highest), factor, gain), steps + 1

    heights = jnp.full(start.shape[1:], -jnp.inf)
    first = Peaks(start, heights, jnp.zeros((*heights.shape, len(start), len(start))), -heights)
    return lax.while_loop(
        lambda state: (state[0].gain > enough).any() & (state[1] < most_steps), step, (first, jnp.asarray(0))
    )[0]
