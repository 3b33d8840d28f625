"""Values inside a model that mark where a narrow peak may be.

A narrow peak on a flat floor, such as a mixture's, can't be found by drawing or by climbing from afar.
But some value inside the model marks its place: a residual is zero there, or a mixture's component is at
its top. Such a value is a *guide*. It is smooth where the density is flat, so any start can climb it.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.model.graph import MOVED_OPERANDS, Slot, Step
from surprise_ppl.model.intervals import PointFunction, Turn
from surprise_ppl.model.program import Program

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
_PRODUCTS = {*_SUMS, "mul", "div", "dot_general", "cholesky", "sqrt", "rsqrt"}
_MONOTONIC = {*_PRODUCTS, "max", "min", "exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc"}
_MONOTONIC_CALLS = ("logaddexp", "relu", "logit", "log_ndtr")
_SHARP = 1e3  # A threshold has no natural unit, so a start lands very near to it.
TETHER = 10.0  # A guide may move a start by about this many of the prior's widths.
WHOLE = -1  # In place of an element's index, this follows all of a guide's elements at once.


def may_hide_peaks(program: Program, any_link: bool = False) -> bool:
    """Whether the model is more than one-peak families whose parameters are monotonic in each latent.

    With `any_link`, a monotonic link counts too, since it can put a peak between two flat stretches.
    """
    has_hypotheses = any(site.is_discrete for site in program.summarised)
    if has_hypotheses or any(site.label not in _ONE_PEAK_FAMILIES for site in program.sites):
        return True
    graph, forms = program.graph, program.forms
    in_latents = graph.needed_for(site.value for site in program.latents)[1]
    for step in graph.needed_for(slot for site in program.sites for slot in (site.value, *site.inputs))[0]:
        form = forms.get(step.outputs[0]) if step.outputs else None
        if not form or form.affine or step.outputs[0] in in_latents:
            continue
        uses_twice = sum(len(forms[slot].sites) for slot in step.inputs if slot in forms) > len(form.sites)
        if uses_twice and step.name not in MOVED_OPERANDS:
            return True
        is_link = step.name in _MONOTONIC or step.called(_MONOTONIC_CALLS)
        if not (step.name in _PRODUCTS or _is_scale_power(program, step) or (is_link and not any_link)):
            return True
    return False


def has_shifted_sigmoid(program: Program) -> bool:
    """Whether a sigmoid has a floor, as with a lapse rate. Many such trials can hide a narrow peak."""
    graph = program.graph
    sums = [step for step in graph.steps if step.name in ("add", "sub") and step.outputs[0] in program.forms]
    before, _ = graph.needed_for(
        (slot for step in sums for slot in step.inputs), [s.name for s in program.latents]
    )
    return any(
        step.name in ("logistic", "tanh", "erf", "erfc") and step.outputs[0] in program.forms
        for step in before
    )


def _is_scale_power(program: Program, step: Step) -> bool:
    """Whether the step is a power of a positive latent, as when a variance is written as sd²."""
    positive = {site.value for site in program.latents if site.density and site.density.extent == "half"}
    return step.name in ("integer_pow", "pow", "square") and step.inputs[0] in positive


class Guide(NamedTuple):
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


def find_guides(function: PointFunction) -> list[Guide]:
    """A squared residual that is only added to the log density hides nothing, and is left out."""
    forms, graph = function.forms, function.graph
    guides, transformed = list[Guide](), set[Slot]()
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
            guides.append(Guide(turn, slots, math.prod(np.broadcast_shapes(*map(graph.shape, slots)))))
    return list(dict.fromkeys(guides))


def guide_score(
    function: PointFunction, point: Array, hypothesis: Array, chosen: Array, element: Array, offset: Array
) -> Array:
    """The score of one element of the chosen guide, which is a position in the list from `find_guides`."""
    guides = find_guides(function)
    slots = list({slot: None for guide in guides for slot in guide.slots})
    values = dict(zip(slots, function.evaluate(slots, point, hypothesis), strict=True))
    score = jnp.zeros(())
    for index, guide in enumerate(guides):
        elements = (element == WHOLE) | (jnp.arange(guide.size) == element % guide.size)
        scores = guide.scores([values[slot] for slot in guide.slots], offset)
        score += jnp.where(elements & (chosen == index), scores, 0).sum()
    return score
