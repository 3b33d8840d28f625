"""Starting points for the search for peaks, which the model itself suggests.

A narrow peak on a flat floor, such as a mixture's, can't be found by drawing or by climbing from afar.
But some value inside the model marks its place: a residual is zero there, or a mixture's component is at
its top. Such a value is a *guide*. It is smooth where the density is flat, so a climb can start anywhere.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.engines.nodes.climbing import climb
from surprise_ppl.engines.nodes.replay import with_slope
from surprise_ppl.engines.nodes.space import Space, floored
from surprise_ppl.model.graph import MOVED_OPERANDS, Slot, Step
from surprise_ppl.model.intervals import PointFunction, Turn
from surprise_ppl.model.trial import Trial

# Each of these densities has one broad-flanked peak in its value and in each of its parameters.
_ONE_PEAK_FAMILIES = {
    *("Normal", "MultivariateNormal", "LowRankMultivariateNormal", "Laplace", "Logistic", "Gumbel"),
    *("LogNormal", "HalfNormal", "HalfCauchy", "Gamma", "InverseGamma", "Exponential", "Chi2", "Weibull"),
    *("Pareto", "Uniform", "Beta", "BetaProportion", "Dirichlet", "LKJ", "LKJCholesky"),
    *("Bernoulli", "Binomial", "BetaBinomial", "Categorical", "Multinomial", "OrderedLogistic"),
    *("Geometric", "Poisson", "GammaPoisson", "NegativeBinomial", "NegativeBinomial2"),
    *("LeftTruncatedDistribution", "RightTruncatedDistribution", "TwoSidedTruncatedDistribution"),
}
_SUMS = {*MOVED_OPERANDS, "add", "sub", "neg", "reduce_sum", "cumsum", "convert_element_type"}
_MONOTONIC = {
    *(*_SUMS, "mul", "div", "dot_general", "cholesky", "max", "min", "sqrt", "rsqrt"),
    *("exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc"),
}
_MONOTONIC_CALLS = ("logaddexp", "relu", "logit", "log_ndtr")

_FEWEST_STARTS, _MOST_STARTS = 24, 64  # from the guides of the prior and the present trial
_RECALLED = 8  # Starts come from this many of the latest trials, and from as many earlier ones at random.
_TETHER = 10.0  # A guide may move a start by about this many of the prior's widths.
_SHARP = 1e3  # A threshold has no natural unit, so a start lands very near to it.
_WHOLE = -1


def may_hide_peaks(space: Space) -> bool:
    """Whether the model is more than one-peak families whose parameters are monotonic in each latent."""
    program, sites = space.program, [*space.prior_sites, *space.program.observed]
    if space.choices or any(site.label not in _ONE_PEAK_FAMILIES for site in sites):
        return True
    in_latents = program.graph.needed_for(site.value for site in space.sites)[1]
    for step in program.graph.needed_for(slot for site in sites for slot in (site.value, *site.inputs))[0]:
        form = program.forms.get(step.outputs[0])
        if not form or form.affine or step.outputs[0] in in_latents:
            continue
        varying = [program.forms[slot] for slot in step.inputs if slot in program.forms]
        uses_twice = sum(len(operand.sites) for operand in varying) > len(form.sites)
        if uses_twice and step.name not in MOVED_OPERANDS:
            return True
        if not (step.name in _MONOTONIC or step.called(_MONOTONIC_CALLS) or _is_scale_power(space, step)):
            return True
    return False


def _is_scale_power(space: Space, step: Step) -> bool:
    """Whether the step is a power of a positive latent, as when a variance is written as sd²."""
    positive = {site.value for site in space.sites if site.density and site.density.extent == "half"}
    return step.name in ("integer_pow", "pow", "square") and step.inputs[0] in positive


class _Guide(NamedTuple):
    turn: Turn
    slots: tuple[Slot, ...]
    size: int

    def scores(self, values: list[Array], offset: Array) -> Array:
        """What to maximise, for each element. The offset puts a start on one side of a turn, not on it."""
        if self.turn in ("component", "exponent"):
            return jnp.ravel(values[0])
        if self.turn == "wave":
            return jnp.ravel(values[0]) * offset * _SHARP
        residual = values[0] if len(values) == 1 else _SHARP * (values[0] - values[1])
        return -0.5 * (jnp.ravel(residual) - offset) ** 2


def _find_guides(function: PointFunction) -> list[_Guide]:
    """A squared residual that is only added to the log density hides nothing, and is left out."""
    forms, graph = function.forms, function.graph
    guides, transformed = list[_Guide](), set[Slot]()
    for step in reversed(function.steps):
        varying = [slot for slot in step.inputs if slot in forms]
        is_scaling = (step.name == "mul" and len(varying) == 1) or (
            step.name == "div" and step.inputs[1] not in forms
        )
        is_transformed = not transformed.isdisjoint(step.outputs)
        if is_transformed or not (step.name in _SUMS or is_scaling):
            transformed.update(varying)

        curved = [slot for slot in varying if not forms[slot].affine]
        match turn := function.turn(step):
            case "component" | "exponent":
                found = [(slot,) for slot in curved]
            case "wave":
                found = [step.outputs]
            case "threshold" | "corner" if not (curved and 0 in map(graph.number, step.inputs)):
                found = [step.inputs]
            case "sigmoid" | "zero" if is_transformed:
                found = [step.inputs[:1]]
            case _:
                continue
        assert turn
        for slots in found:
            guides.append(_Guide(turn, slots, math.prod(np.broadcast_shapes(*map(graph.shape, slots)))))
    return list(dict.fromkeys(guides))


class _Search(NamedTuple):
    """One climb along a guide. In a batch, the climbs are on the last axis."""

    known: Mapping[Slot, Any]  # the model's inputs on the trial whose guide it is
    start: Array
    guide: Array
    element: Array  # _WHOLE follows all of the guide's elements at once.
    offset: Array


@dataclass(frozen=True)
class _GuideDensity:
    """Each search's guide, with a weak tether that keeps the other coordinates where they started."""

    space: Space
    guides: list[_Guide]
    searches: _Search
    widths: Array

    def _score(self, search: _Search, point: Array) -> Array:
        dimensions = len(self.widths)
        slots = list({slot: None for guide in self.guides for slot in guide.slots})
        function = _point_function(self.space, search.known)
        values = dict(
            zip(slots, function.evaluate(slots, point[:dimensions], point[dimensions:]), strict=True)
        )
        score = -0.5 * (((point - search.start)[:dimensions] / (_TETHER * self.widths)) ** 2).sum()
        for index, guide in enumerate(self.guides):
            elements = (search.element == _WHOLE) | (jnp.arange(guide.size) == search.element % guide.size)
            scores = guide.scores([values[slot] for slot in guide.slots], search.offset)
            score += jnp.where(elements & (search.guide == index), scores, 0).sum()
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
    guides = _find_guides(function)
    if not guides:
        return drawn[:, :0]
    recalling, shifting, offsetting, starting = jax.random.split(key, 4)

    # Every guide is followed as a whole, then element by element, and each time to both sides.
    ranks = range(_WHOLE, _MOST_STARTS)
    plan = [
        (g, rank) for rank in ranks for g, guide in enumerate(guides) if rank < guide.size - (guide.size == 1)
    ]
    count = min(max(2 * len(plan) * math.prod(space.choices), _FEWEST_STARTS), _MOST_STARTS)
    in_likelihood = function.graph.needed_for(function.graph.outputs[: len(space.program.observed)])[1]
    recalled = [(g, _WHOLE) for g, guide in enumerate(guides) if in_likelihood.issuperset(guide.slots)]
    rows = [plan[n // 2 % len(plan)] for n in range(count)] + (recalled * 2 * _RECALLED)[: 2 * _RECALLED]
    guide, element = np.transpose(rows)
    element = jnp.where(element == _WHOLE, _WHOLE, element + jax.random.randint(shifting, (), 0, 2**20))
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
    return climb(_GuideDensity(space, guides, searches, widths), start[..., None], enough=0.01).position[
        ..., 0
    ]
