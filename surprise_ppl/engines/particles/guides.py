"""Starting points for the search for peaks, found by following the model's guides (`model/guides.py`)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.engines.nodes.replay import with_slope
from surprise_ppl.engines.nodes.space import Space, floored
from surprise_ppl.model.graph import Slot
from surprise_ppl.model.guides import TETHER, WHOLE, find_guides, guide_score
from surprise_ppl.model.intervals import PointFunction
from surprise_ppl.model.trial import Trial
from surprise_ppl.numerics.newton import climb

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
    return space.point_function(known, [*space.program.observed, *space.prior_sites])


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
