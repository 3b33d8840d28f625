"""Finding the peaks of many densities at once, by Newton's method with a line search."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.nodes.replay import Replay, with_slope
from surprise_ppl.engines.nodes.space import floored
from surprise_ppl.model.trial import Trial

_STEP_LENGTHS = (2.0, 1.0, 0.5, 0.2, 0.03, 1e-3, 1e-6, 1e-12)
_MOST_STEPS = 40


class Densities(Protocol):
    """Log densities at positions (coordinates, densities, points)."""

    def log_density(self, position: Array) -> Array: ...

    def log_density_and_slope(self, position: Array) -> tuple[Array, Array]: ...


class Targets(NamedTuple):
    """Several densities. Positions are (coordinates, targets, points), and powers (targets, 1)."""

    replay: Replay
    trial: Trial
    belief: Array
    prior: Array
    likelihood: Array
    jacobian: float = 1.0

    def log_prior(self, position: Array) -> Array:
        space, settings = self.replay.space, self.replay.settings
        return floored(space.log_prior(settings, position) + space.log_jacobian(settings, position))

    def _rest(self, position: Array) -> Array:
        space, settings = self.replay.space, self.replay.settings
        return (
            self.prior * floored(space.log_prior(settings, position))
            + self.likelihood * floored(space.log_likelihood(self.trial, position)[0])
            + self.jacobian * floored(space.log_jacobian(settings, position))
        )

    def log_density(self, position: Array) -> Array:
        return self.belief * self.replay.log_belief(position, pooled=True) + self._rest(position)

    def log_density_and_slope(self, position: Array) -> tuple[Array, Array]:
        parts = zip(self.replay.log_belief_and_slope(position), with_slope(self._rest, position), strict=True)
        value, slope = (jnp.where(self.belief != 0, self.belief * past, 0) + rest for past, rest in parts)
        return value, slope


class Peaks(NamedTuple):
    position: Array
    log_density: Array
    factor: Array  # (targets, points, d, d), the lower Cholesky factor of the curvature there
    gain: Array  # what one more step promises


def ridge(like: Array) -> float:
    """The share of its diagonal that is added to a curvature, so that a singular one has a factor."""
    return float(jnp.finfo(like.dtype).eps) ** 0.7


def _curvature_factor(slope_at: Callable[[Array], Array], position: Array) -> tuple[Array, Array]:
    """The slope, and a factor of the negative Hessian. Where that is indefinite its diagonal stands in."""
    identity = jnp.eye(len(position))
    directions = jnp.broadcast_to(identity[:, :, None, None], (len(position), *position.shape))
    slope, hessian = jax.vmap(lambda along: jax.jvp(slope_at, (position,), (along,)), out_axes=(None, 0))(
        directions
    )
    curvature = -jnp.moveaxis(hessian, (0, 1), (-2, -1))
    diagonal = jnp.abs(jnp.diagonal(curvature, axis1=-2, axis2=-1))
    diagonal = jnp.where((diagonal > 0) & jnp.isfinite(diagonal), diagonal, 1)[..., None] * identity
    factor = jnp.linalg.cholesky(curvature + ridge(slope) * diagonal)
    definite = jnp.isfinite(factor).all(axis=(-2, -1), keepdims=True)
    return jnp.nan_to_num(slope, posinf=0, neginf=0), jnp.where(definite, factor, jnp.sqrt(diagonal))


def climb(targets: Densities, start: Array, enough: float) -> Peaks:
    """From each start, until a step promises less than `enough` in log density."""
    lengths = jnp.asarray(_STEP_LENGTHS)

    def step(state: tuple[Peaks, Array]) -> tuple[Peaks, Array]:
        (position, height, _, _), steps = state
        slope, factor = _curvature_factor(lambda at: targets.log_density_and_slope(at)[1], position)
        newton = jax.scipy.linalg.cho_solve((factor, True), jnp.moveaxis(slope, 0, -1)[..., None])
        newton = jnp.moveaxis(newton[..., 0], -1, 0)
        tried = position[..., None] + newton[..., None] * lengths
        heights = targets.log_density(tried.reshape(*position.shape[:2], -1)).reshape(tried.shape[1:])
        best, highest = heights.argmax(axis=-1), heights.max(axis=-1)
        promised = 0.5 * (newton * slope).sum(axis=0)
        moved = jnp.where(highest >= height, position + newton * lengths[best], position)
        # So near the peak, heights differ only by their rounding, and can't choose the step.
        moved = jnp.where(promised < ridge(slope), position + newton, moved)
        gain = jnp.where(highest > height, promised, 0)
        return Peaks(moved, jnp.maximum(height, highest), factor, gain), steps + 1

    heights = jnp.full(start.shape[1:], -jnp.inf)
    first = Peaks(start, heights, jnp.zeros((*heights.shape, len(start), len(start))), -heights)
    return lax.while_loop(
        lambda state: (state[0].gain > enough).any() & (state[1] < _MOST_STEPS), step, (first, jnp.asarray(0))
    )[0]
