"""Proposals fitted at the peaks of the target densities, which Newton's method finds from many starts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.engines.nodes.targets import Targets
from surprise_ppl.engines.particles.proposal import Components, Product, along_axes, with_hypothesis
from surprise_ppl.numerics.newton import Peaks, climb

_ENOUGH = 1e-2  # A climb ends when a step promises less log density.
_SAME_PEAK = 1.0  # in widths
_PEAKS_ON_AXIS = 8
_EDGES = np.sinh(np.sinh(np.linspace(-3, 3, 48)))  # of a product's cells about one peak, in its widths


class Fit(NamedTuple):
    """The first axis runs over the targets."""

    components: Components  # (targets, per target, …)
    shares: Array  # Each component's share of the mass by Laplace's approximation, and zero for a copy.
    peakless: Array  # Whether the density rises without end, as into the neck of a funnel.
    product: Product | None


def fit_peaks(targets: Targets, starts: Array, count: int, slight: float, with_product: bool) -> Fit:
    """`count` components for each target: its heaviest distinct peaks, then wider copies of the first.

    A peak with less than a `slight` share of the mass gets no component.
    """
    dimensions = len(targets.replay.space.extents)
    peaks = climb(targets, starts, _ENOUGH)
    rows, order = jnp.arange(starts.shape[1])[:, None], jnp.argsort(-peaks.log_density)
    position = jnp.moveaxis(peaks.position, 0, -1)[rows, order]
    peaks = Peaks(position, *(part[rows, order] for part in peaks[1:]))
    peaks = peaks._replace(factor=peaks.factor[..., :dimensions, :dimensions])

    shares, heaviest = jax.lax.top_k(jax.vmap(_shares)(peaks), count)
    is_copy = shares < slight
    chosen = jnp.where(is_copy, heaviest[:, :1], heaviest)
    centre, hypothesis = jnp.split(position[rows, chosen], [dimensions], axis=-1)
    components = Components(centre, peaks.factor[rows, chosen], jnp.zeros(()), hypothesis)
    power = jnp.where(is_copy, 1 / (1 + dimensions**-0.5), 1)
    profile = power[..., None, None] * along_axes(components, targets.log_density)
    return Fit(
        components._replace(log_profile=profile),
        jnp.where(is_copy, 0, shares),
        peaks.gain[:, 0] > _ENOUGH,
        _fit_product(targets, peaks, centre[:, 0], hypothesis[:, 0]) if with_product else None,
    )


def _are_distinct(peaks: Peaks, distance: Array) -> Array:
    """The peaks are in order of height, and `distance[..., i, j]` is in the widths of peak i.

    A narrow peak that stands on a broad one is near it in only one of their widths, and so is distinct.
    """
    repeated = jnp.triu(jnp.maximum(distance, distance.mT) < _SAME_PEAK, 1).any(axis=-2)
    unfinished = (peaks.gain > 1) & (jnp.arange(len(peaks.gain)) > 0)
    return ~(repeated | unfinished)


def _shares(peaks: Peaks) -> Array:
    """Each peak's share of one target's mass."""
    dimensions = peaks.factor.shape[-1]
    steps = peaks.position[None] - peaks.position[:, None]
    distance = jnp.linalg.norm(steps[..., :dimensions] @ peaks.factor, axis=-1)
    distance = jnp.where(steps[..., dimensions:].any(axis=-1), jnp.inf, distance)
    log_mass = peaks.log_density - jnp.log(jnp.diagonal(peaks.factor, axis1=-2, axis2=-1)).sum(axis=-1)
    return jax.nn.softmax(jnp.where(_are_distinct(peaks, distance), log_mass, -jnp.inf))


def _fit_product(targets: Targets, peaks: Peaks, centre: Array, hypothesis: Array) -> Product:
    """Each target along the coordinate axes through its main peak, in cells that resolve the other peaks."""
    dimensions = centre.shape[-1]
    count = _PEAKS_ON_AXIS if dimensions <= 32 else 1  # Memory grows with the square of the dimensions.

    def edges_of(peaks: Peaks) -> Array:
        place, width = peaks.position.T[:dimensions], 1 / jnp.linalg.norm(peaks.factor, axis=-1).T
        distinct = _are_distinct(peaks, jnp.abs(place[:, None] - place[..., None]) / width[..., None])
        chosen = jnp.argsort(~distinct)[:, :count]
        place, width = (jnp.take_along_axis(part, chosen, -1)[..., None] for part in (place, width))
        return jnp.sort((place + width * _EDGES).reshape(dimensions, -1))

    edges = jax.vmap(edges_of)(peaks)
    lines = jnp.where(np.eye(dimensions, dtype=bool)[:, None, :, None], edges, centre.T[..., None, None])
    position = with_hypothesis(lines.reshape(*lines.shape[:2], -1), hypothesis.T[..., None])
    heights = targets.log_density(position).reshape(edges.shape)
    log_mass = jnp.logaddexp(heights[..., 1:], heights[..., :-1]) + jnp.log(jnp.diff(edges))
    return Product(edges, jax.nn.softmax(log_mass), hypothesis)
