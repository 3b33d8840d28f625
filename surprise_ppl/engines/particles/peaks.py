"""Finding the peaks of the target densities, and fitting a proposal to each.

Newton's method starts from draws, and from the points that the model's guides lead to (`model/guides.py`).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.engines.nodes.filtering import Targets
from surprise_ppl.engines.nodes.history import with_slope
from surprise_ppl.engines.nodes.space import Space, floored
from surprise_ppl.engines.particles.proposal import Components, Product, along_axes, with_hypothesis
from surprise_ppl.model.graph import Slot
from surprise_ppl.model.guides import TETHER, WHOLE, find_guides, guide_score
from surprise_ppl.model.intervals import PointFunction
from surprise_ppl.model.trial import Trial
from surprise_ppl.numerics.newton import Peaks, climb

_FEWEST_STARTS, _MOST_STARTS = 24, 64  # from the guides of the prior and the present trial
_RECALLED = 8  # Starts come from this many of the latest trials, and from as many earlier ones at random.


class _Search(NamedTuple):
    """One climb along a guide. In a batch, the climbs are on the last axis."""

    known: Mapping[Slot, Any]  # the model's inputs on the trial whose guide it is
    start: Array
    guide: Array
    element: Array  # WHOLE follows all of the guide's elements at once.
    offset: Array


@dataclass(frozen=True)
class _GuideDensity:
    """Each search's guide, with a weak tether that keeps the other coordinates where they started."""

    space: Space
    searches: _Search
    widths: Array

    def _score(self, search: _Search, point: Array) -> Array:
        dimensions = len(self.widths)
        function, hypothesis = _point_function(self.space, search.known), point[dimensions:]
        score = guide_score(
            function, point[:dimensions], hypothesis, search.guide, search.element, search.offset
        )
        score -= 0.5 * (((point - search.start)[:dimensions] / (TETHER * self.widths)) ** 2).sum()
        return floored(score)

    def log_density(self, position: Array) -> Array:
        """Positions are (coordinates, searches, points)."""
        return jax.vmap(jax.vmap(self._score, (None, 1)), (-1, 1))(self.searches, position)

    def log_density_and_slope(self, position: Array) -> tuple[Array, Array]:
        return with_slope(self.log_density, position)


def _point_function(space: Space, known: Mapping[Slot, Any]) -> PointFunction:
    return space.point_function(known, [*space.program.observed, *space.prior_sites], mixed=True)


def guided_starts(space: Space, trial: Trial, history: Any, held: Array, drawn: Array, key: Array) -> Array:
    """Points led by the guides from draws of the belief (`held`) and of the prior (`drawn`)."""
    function = _point_function(space, jax.tree.map(lambda v: v[..., 0], trial.model.per_sequence(dict)))
    guides = find_guides(function)
    if not guides:
        return drawn[:, :0]
    recalling, shifting, offsetting, starting = jax.random.split(key, 4)

    # Every guide is followed as a whole, then element by element, and each time to both sides.
    ranks = range(WHOLE, _MOST_STARTS)
    plan = [
        (g, rank) for rank in ranks for g, guide in enumerate(guides) if rank < guide.size - (guide.size == 1)
    ]
    count = min(max(2 * len(plan) * math.prod(space.choices), _FEWEST_STARTS), _MOST_STARTS)
    in_likelihood = function.graph.needed_for(function.graph.outputs[: len(space.program.observed)])[1]
    recalled = [(g, WHOLE) for g, guide in enumerate(guides) if in_likelihood.issuperset(guide.slots)]
    rows = [plan[n // 2 % len(plan)] for n in range(count)] + (recalled * 2 * _RECALLED)[: 2 * _RECALLED]
    guide, element = np.transpose(rows)
    element = jnp.where(element == WHOLE, WHOLE, element + jax.random.randint(shifting, (), 0, 2**20))
    offset = jax.random.uniform(offsetting, guide.shape, minval=0.3, maxval=2) * (-1) ** np.arange(len(rows))

    earlier = jax.random.randint(recalling, (_RECALLED,), 0, jnp.maximum(history.length, 1))
    past = jnp.concatenate([history.length - 1 - jnp.arange(_RECALLED), earlier])[: len(rows) - count]
    past %= jnp.maximum(history.length, 1)
    arguments = {}
    for name, column in history.data.items():
        present = trial.arguments[name]
        recorded = jnp.where(history.length > 0, jnp.moveaxis(column[past], 0, -1), present)
        arguments[name] = jnp.concatenate([jnp.repeat(present, count, axis=-1), recorded], axis=-1)

    start = jax.random.choice(starting, jnp.concatenate([held, drawn], axis=1), guide.shape, axis=1)
    searches = _Search(
        trial.replaced(arguments).model.per_sequence(dict), start, jnp.asarray(guide), element, offset
    )
    continuous = drawn[: len(space.extents)]
    widths = jnp.abs(continuous - continuous.mean(axis=1, keepdims=True)).mean(axis=1)
    return climb(_GuideDensity(space, searches, widths), start[..., None], enough=0.01).position[..., 0]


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
