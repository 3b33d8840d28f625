"""The per-trial outputs, each defined once for every rule and engine."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines import predictive
from surprise_ppl.engines.interface import (
    BELIEF,
    POSTERIOR,
    SCALED_LIKELIHOOD,
    Belief,
    Beliefs,
    Blend,
    Encounter,
    Statistic,
)
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Trial
from surprise_ppl.numerics.arrays import flatten, total

type Units = Literal["information", "observation", "squared observation", "latent", "1"]


@dataclass(frozen=True)
class Update:
    """All that happened in one trial."""

    trial: Trial
    beliefs: Beliefs
    encounter: Encounter
    blend: Blend
    gamma: Array | None
    after: Belief

    @property
    def before(self) -> Belief:
        return self.encounter.before

    @cached_property
    def predictives(self) -> predictive.Predictives:
        return predictive.Predictives.of(self.encounter, self.trial, self.blend)


class Measure(NamedTuple):
    compute: Callable[[Update], Array]
    formula: str
    units: Units
    site: str | None = None  # the latent site that it summarises
    per_outcome: bool = False  # it has the prediction's shape
    needs_observation: bool = True
    needs_scaled_likelihood: bool = False
    needs_prior_evidence: bool = False
    needs_prediction: bool = False
    needs_predictive: bool = False
    obstacle: Callable[[Program], str | None] = lambda _: None  # why a model has no such output


MEASURES: dict[str, Measure] = {}


def _measure[Compute: Callable[[Update], Array]](
    formula: str, units: Units = "information", **traits: Any
) -> Callable[[Compute], Compute]:
    def register(compute: Compute) -> Compute:
        MEASURES[compute.__name__] = Measure(compute, formula, units, None, **traits)
        return compute

    return register


@_measure("-log P(x; belief)")
def shannon(update: Update) -> Array:
    return -update.encounter.log_evidence()


@_measure("KL(Bayes posterior || belief)")
def bayesian(update: Update) -> Array:
    return update.encounter.divergence(POSTERIOR, BELIEF)


@_measure("KL(belief || Bayes posterior)")
def bayesian_reverse(update: Update) -> Array:
    return update.encounter.divergence(BELIEF, POSTERIOR)


@_measure("KL(belief || scaled likelihood)", needs_scaled_likelihood=True)
def confidence_corrected(update: Update) -> Array:
    return update.encounter.divergence(BELIEF, SCALED_LIKELIHOOD)


@_measure("log P(x; prior) - log P(x; belief)", needs_prior_evidence=True)
def log_bayes_factor(update: Update) -> Array:
    return update.encounter.log_prior_evidence() - update.encounter.log_settled_evidence()


@_measure("KL(next belief || belief)")
def belief_shift(update: Update) -> Array:
    return update.encounter.shift(update.blend)


@_measure(
    "KL(predictive density before || predictive density under the next belief)",
    needs_prediction=True,
    needs_predictive=True,
    obstacle=predictive.obstacle,
)
def postdictive(update: Update) -> Array:
    return update.predictives.divergence()


def _has_no_probability(program: Program) -> str | None:
    dense = [site for site in program.observed if not (site.outcomes and site.outcomes.are_discrete)]
    return f"site {dense[0].name!r} has a density, not a probability. Use shannon" if dense else None


@_measure("1 - P(x; belief)", "1", obstacle=_has_no_probability)
def state_prediction_error(update: Update) -> Array:
    return -jnp.expm1(update.encounter.log_evidence())


@_measure("the rule's adaptation rate", "1")
def gamma(update: Update) -> Array:
    assert update.gamma is not None
    return update.gamma


@_measure("E[x] before the trial", "observation", per_outcome=True, needs_observation=False)
def prediction(update: Update) -> Array:
    return update.encounter.prediction(BELIEF)


@_measure("x - prediction", "observation", per_outcome=True)
def prediction_error(update: Update) -> Array:
    return update.encounter.prediction_error()


def _errors(update: Update) -> Array:
    """Of each element and class, with 0 for an element that was not observed."""
    errors, site = update.encounter.prediction_error(), update.trial.program.observed[0]
    counted = update.trial.weight(site) != 0
    counted = counted.reshape(*site.batch_shape, *[1] * (errors.ndim - counted.ndim), -1)
    return flatten(jnp.where(counted, errors, 0))


@_measure("sum of |x - prediction|", "observation", needs_prediction=True)
def absolute_error(update: Update) -> Array:
    return total(jnp.abs(_errors(update)))


@_measure("sum of (x - prediction)^2", "squared observation", needs_prediction=True)
def squared_error(update: Update) -> Array:
    return total(_errors(update) ** 2)


@_measure("(next prediction - prediction) / prediction_error", "1", per_outcome=True)
def learning_rate(update: Update) -> Array:
    error = prediction_error(update)
    defined = (error != 0) & jnp.isfinite(error)
    change = jnp.where(defined, update.encounter.prediction_change(update.blend), 0)
    return jnp.where(defined, change / jnp.where(defined, error, 1), jnp.nan)


@_measure("effective sample size of the worst served density", "1", needs_observation=False)
def ess(update: Update) -> Array:
    return update.encounter.effective_sample_size(update.blend)


def _power(factor: str, update: Update) -> Array:
    return jnp.asarray(getattr(update.blend, factor), float)


for _factor in Blend._fields:
    MEASURES[f"{_factor}_power"] = Measure(
        partial(_power, _factor), f"the power of the {_factor} in the next belief", "1"
    )


def _entropy(moment: str, update: Update) -> Array:
    return update.beliefs.entropy(getattr(update, moment))


def _summary(moment: str, site: str, statistic: Statistic, update: Update) -> Array:
    return update.beliefs.summary(getattr(update, moment), site, statistic)


def statistics_of(site: Site) -> tuple[Statistic, ...]:
    discrete = site.density is not None and site.density.extent == "discrete"
    return ("mean", "sd", "mode", "probabilities") if discrete else ("mean", "sd", "mode")


def available_measures(sites: Iterable[Site]) -> dict[str, Measure]:
    """Every output of a model with these latent sites."""
    measures = dict(MEASURES)
    for moment, suffix in (("after", ""), ("before", "_before")):
        of_belief = partial(Measure, needs_observation=False)
        formula = f"entropy of the belief {moment} the trial"
        measures[f"entropy{suffix}"] = of_belief(partial(_entropy, moment), formula, "information")
        for site in sites:
            for statistic in statistics_of(site):
                formula = f"{statistic} of {site.name} under the belief {moment} the trial"
                compute = partial(_summary, moment, site.name, statistic)
                units = "1" if statistic == "probabilities" else "latent"
                measures[f"{site.name}_{statistic}{suffix}"] = of_belief(compute, formula, units, site.name)  # type: ignore[arg-type]
    return measures
