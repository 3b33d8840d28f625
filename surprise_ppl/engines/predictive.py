"""The predictive densities before and after a trial, over the outcomes that it might have had."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logit

from surprise_ppl.engines.interface import BELIEF, Blend, Conditioning
from surprise_ppl.model.distributions import VALUE
from surprise_ppl.model.program import Program
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics.arrays import fanned, panel_rule
from surprise_ppl.numerics.special import divergence_terms

_COUNTS, _ANGLES, _ORDER, _AT_ONCE = 4096, 512, 10, 64
# In units of 1/(the highest density), which for a Gaussian is 2.5 standard deviations.
_NEAR, _FAR = 0.25 * 1.6 ** np.arange(9), 20 * 3.0 ** np.arange(22)
# To the real line, back from it, and the log slope of the way back.
_SCALES: dict[str, tuple[Callable[[Array], Array], ...]] = {
    "real": (jnp.asarray, jnp.asarray, jnp.zeros_like),
    "positive": (jnp.log, jnp.exp, jnp.asarray),
    "fraction": (logit, jax.nn.sigmoid, lambda u: jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)),
}
_UNRESOLVED = Fault(
    "postdictive can't be summed here: the predictive density has tails or narrow peaks that its quadrature "
    "misses, or the belief is far wider than the noise on an engine of nodes. Use a firmer prior"
)


def obstacle(program: Program) -> str | None:
    """Why other outcomes can't be put in the observed one's place, if they can't."""
    site = program.observed[0]
    if len(program.observed) > 1 or site.shape or site.is_factor:
        return "it is offered where a trial observes one number"
    if site.scaled:
        return f"site {site.name!r} is scaled, so its likelihood is no density of outcomes"
    steps, _ = program.graph.needed_for([site.value])
    if any(step.name not in ("convert_element_type", "copy", "reshape") for step in steps):
        return f"site {site.name!r} must observe an argument as it is. Transform the data beforehand"
    return None


def supposing(trial: Trial, outcome: Array) -> Trial:
    return trial.replaced({trial.program.observation_arguments[0]: outcome})


class Predictives(NamedTuple):
    """Log masses, with the outcomes on a first axis."""

    before: Array
    after: Array
    finding: Finding

    @classmethod
    def of(cls, conditioning: Conditioning, blend: Blend) -> Predictives:
        trial = conditioning.trial

        def at(outcome: tuple[Array, Array]) -> list[Array]:
            other = supposing(trial, outcome[0])
            logs = (conditioning.log_predictive(one, other) + outcome[1] for one in (BELIEF, blend))
            return [jnp.where(_is_possible(other) & jnp.isfinite(log), log, -1e30) for log in logs]

        masses = lax.map(at, possible_outcomes(conditioning, trial, blend), batch_size=_AT_ONCE)
        error = jnp.abs(jnp.exp(jnp.stack(masses)).sum(axis=1) - 1).max(axis=0)
        sampled = error.shape != trial.observed.shape
        tolerance = 0.02 if sampled else max(1e-6, 3000 * float(jnp.finfo(error.dtype).eps))
        missed = ~(error < tolerance)
        return cls(
            masses[0], masses[1], (_UNRESOLVED, (missed.any()[None] if sampled else missed) & trial.observed)
        )

    def divergence(self) -> Array:
        """KL(before ‖ after)."""
        return divergence_terms(jnp.exp(self.before), jnp.exp(self.after), self.after - self.before).sum(
            axis=0
        )


def _is_possible(trial: Trial) -> Array:
    program, possible = trial.program, trial.observed
    for validity in program.observed[0].validities:
        if validity.part == VALUE and validity.holds not in program.forms:
            possible &= trial.model.value(validity.holds)
    return possible


def possible_outcomes(conditioning: Conditioning, trial: Trial, blend: Blend) -> tuple[Array, Array]:
    """The nodes and the log weights of a rule for summing over outcomes, as (nodes, sequences)."""
    site = trial.program.observed[0]
    assert site.outcomes
    kind, seen = site.outcomes.kind, trial.value(site)

    def steps(count: int) -> Array:
        return jnp.arange(count)[:, None] + jnp.zeros_like(seen)

    if kind == "classes":
        return steps(site.outcomes.classes), jnp.zeros_like(steps(site.outcomes.classes))
    if kind == "circle":
        assert site.density
        low, period = (trial.model.value(site.density[name]) for name in ("low", "period"))
        return low + period * steps(_ANGLES) / _ANGLES, jnp.log(period / _ANGLES) + 0 * steps(_ANGLES)

    def per_sequence(values: Array) -> Array:
        return lax.stop_gradient(values if values.shape == seen.shape else values.mean(keepdims=True))

    has_mean = not site.density or site.density.get("mean") is not None
    means = [per_sequence(conditioning.prediction(one)) for one in (BELIEF, blend) if has_mean]
    centres = jnp.stack([seen, *(jnp.where(jnp.isfinite(mean), mean, seen) for mean in means)])
    centres = centres.round() if kind == "counts" else centres
    heights = jax.vmap(lambda at: per_sequence(conditioning.log_predictive(blend, supposing(trial, at))))(
        centres
    )
    if kind == "counts":
        stride = jnp.ceil(jnp.exp(-heights.max(axis=0)) / 200)
        start = jnp.maximum(centres[len(centres) // 2] - stride * _COUNTS // 2, 0)
        return start + stride * steps(_COUNTS), jnp.log(stride) + 0 * steps(_COUNTS)
    return _on_a_line(kind, centres, heights)


def _on_a_line(kind: str, centres: Array, heights: Array) -> tuple[Array, Array]:
    """Panels fan out from each centre, on a scale on which the outcome has no bounds."""
    to_line, from_line, log_slope = _SCALES[kind]
    centres = jnp.nan_to_num(to_line(centres), posinf=0, neginf=0)
    width = jnp.exp(-jnp.nan_to_num(heights + log_slope(centres), nan=-math.inf).max(axis=0))
    near = [fanned(centre, width, _NEAR) for centre in centres]
    edges = jnp.concatenate([*near, fanned(centres[len(centres) // 2], width, _FAR)])
    reach = math.inf if kind == "real" else 0.4 * math.log(jnp.finfo(edges.dtype).max)
    nodes, weights = panel_rule(edges.clip(-reach, reach), _ORDER)
    return from_line(nodes), jnp.log(weights) + log_slope(nodes)
