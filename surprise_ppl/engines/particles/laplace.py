"""Proposal components at the peaks of the target densities."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.nodes.climbing import Peaks, Targets, climb
from surprise_ppl.engines.particles.proposal import KNOTS, Components

_ENOUGH = 1e-2  # a climb ends when a step promises less log density
_SAME_PEAK = 1.0  # in widths
_SLIGHT = 1e-4  # a peak with less of the mass does not earn a component


class Fit(NamedTuple):
    components: Components  # (targets, per target, …)
    unserved: Array  # for each target, the share of its peaks' mass beyond the first half of its components


def fit_peaks(targets: Targets, starts: Array, count: int) -> Fit:
    """`count` components for each target: its heaviest distinct peaks, then wider copies of the first."""
    peaks = climb(targets, starts, _ENOUGH)
    chosen, is_copy, unserved = jax.vmap(lambda own: _choose(own, count), [Peaks(1, 0, 0, 0)])(peaks)  # type: ignore[arg-type]
    rows = jnp.arange(len(chosen))[:, None]
    centre = jnp.moveaxis(peaks.position, 0, -1)[rows, chosen]
    components = Components(centre, peaks.factor[rows, chosen], jnp.zeros(()))
    profile = along_axes(components, targets.log_density)
    power = jnp.where(is_copy, 1 / (1 + len(starts) ** -0.5), 1)
    return Fit(components._replace(log_profile=power[..., None, None] * profile), unserved)


def _choose(peaks: Peaks, count: int) -> tuple[Array, Array, Array]:
    log_mass = peaks.log_density - jnp.log(jnp.diagonal(peaks.factor, axis1=-2, axis2=-1)).sum(axis=-1)
    order = jnp.argsort(-peaks.log_density)
    position, factor, log_mass = peaks.position.T[order], peaks.factor[order], log_mass[order]
    distance = jnp.linalg.norm((position[None] - position[:, None]) @ factor, axis=-1)
    repeated = jnp.triu(distance < _SAME_PEAK, 1).any(axis=0)
    unfinished = (peaks.gain[order] > 1) & (jnp.arange(len(order)) > 0)
    share = jax.nn.softmax(jnp.where(repeated | unfinished, -jnp.inf, log_mass))
    shares, heaviest = jax.lax.top_k(share, count)
    is_copy = shares < _SLIGHT
    # A density that rises without end, as into the neck of a funnel, has no peak to describe it.
    unserved = jnp.where(peaks.gain[order[0]] > _ENOUGH, 1, 1 - shares[: count // 2].sum())
    return order[jnp.where(is_copy, heaviest[0], heaviest)], is_copy, unserved


def along_axes(components: Components, log_density: Callable[[Array], Array]) -> Array:
    """A function along the axes of each target's components, as (targets, per target, d, cells)."""
    points = components.centre[..., None, None] + components.axes()[..., None] * KNOTS
    position = jnp.moveaxis(points, 2, 0)
    return log_density(position.reshape(*position.shape[:2], -1)).reshape(position.shape[1:])
