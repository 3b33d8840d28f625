"""The outputs of a trial. Each is a short function for one sequence, as a user's own measure is.

A measure's arguments are named after other outputs and columns. One named `beliefs` gets the `Beliefs`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from surprise_ppl.checks import ARGUMENT as CHECK
from surprise_ppl.engines.interface import DENSITIES, LOCAL, Blend, Statistic, on_path
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.learner import named_arguments
from surprise_ppl.model.functions import ARGUMENT, Ask, Query, real
from surprise_ppl.model.program import Offer
from surprise_ppl.model.sites import Site

type MeasureFunction = Callable[..., Any]

INFORMATION = "information"  # Such a measure is computed in nats, and reported in the units asked for.
UNITS_PER_NAT = {"nats": 1.0, "bits": 1 / math.log(2), "wows": 1 / math.log(2)}
BELIEFS, PARAMETER = "beliefs", "parameter"


class Description(NamedTuple):
    formula: str
    units: str


def measure[Function: MeasureFunction](formula: str, units: str = "1") -> Callable[[Function], Function]:
    """Give a measure the formula and the units that its results will carry.

    With `units="information"`, its arguments come in nats, it returns nats, and `observe` converts them.
    """

    def describe(function: Function) -> Function:
        function.description = Description(formula, units)  # type: ignore[attr-defined]
        return function

    return describe


def name_of(output: str | MeasureFunction) -> str:
    if isinstance(output, str):
        return output
    name = getattr(output, "__name__", None) or getattr(getattr(output, "func", None), "__name__", "")
    if not (callable(output) and name.isidentifier()):
        raise InputError(
            f"An output must be a name, or a function that is defined with `def`, not {output!r}."
        )
    return name


def description_of(function: MeasureFunction) -> Description:
    if own := getattr(getattr(function, "func", function), "description", None):
        return own
    return Description(f"{name_of(function)}({', '.join(named_arguments(function))})", "")


@dataclass(frozen=True)
class Namespace:
    """All that the functions of a rule, a learner or a measure can get by name."""

    offers: Mapping[str, Offer]  # The data and `params`.
    parameters: Mapping[str, tuple[int, ...]]  # The shapes of the rule's or the learner's own.
    constants: Mapping[str, Any]  # The entries of `params` that are not numbers, and the model's defaults.
    outputs: Mapping[str, MeasureFunction] = field(default_factory=dict)
    type_of: Callable[[Query], Any] = lambda query: None  # Of the answer to a query of the beliefs.

    def parameter(self, ask: Ask, name: str) -> Array:
        return ask(Query(PARAMETER, (name,)), real(*self.parameters[name]))

    def call(self, ask: Ask, function: Callable[..., Any], *leading: Any, **known: Any) -> Any:
        """Call the function. After the `leading` arguments, each comes from `known` or from the data."""
        values = {}
        for name, argument in named_arguments(function, len(leading)).items():
            if name in known:
                values[name] = known[name]
            elif name in self.offers:
                values[name] = ask(Query(ARGUMENT, (name,)))
            elif name in self.parameters:
                values[name] = self.parameter(ask, name)
            elif name in self.constants:
                values[name] = self.constants[name]
            elif argument.default is argument.empty:
                kinds = "an output, a column" if self.outputs else "a column"
                raise InputError(
                    f"{getattr(function, '__qualname__', function)} takes {name!r}, which is not {kinds} "
                    f"or an entry of `params`. {suggest(name, [*self.outputs, *self.offers])}"
                )
        return function(*leading, **values)

    def offers_for(self, *functions: Callable[..., Any], outputs: bool = False) -> dict[str, Offer]:
        """The offers that these functions name, and with `outputs` those that the outputs they name do."""
        names = [name for function in functions for name in named_arguments(function)]
        through = self.outputs if outputs else {}
        for name in names:  # The list grows while it is read.
            if name in through:
                names += [inner for inner in named_arguments(through[name]) if inner not in names]
        return {name: offer for name, offer in self.offers.items() if name in names and name not in through}


class Beliefs:
    """The beliefs around one trial of one sequence. A rule gets it as `trial`, and a measure as `beliefs`.

    Each output is an attribute, in nats, as in `trial.shannon` or `trial.mean_sd_before`. A rule can't read
    those that depend on what it does.
    """

    def __init__(self, names: Namespace, ask: Ask, units: str = "nats") -> None:
        self._names, self._ask, self._units, self._steps = names, ask, units, 0

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._names.outputs:
            raise InputError(f"There is no output {name!r}. {suggest(name, self._names.outputs)}")
        return self._evaluate(self._names.outputs[name])

    def _evaluate(self, function: MeasureFunction) -> Array:
        """A function that has no units of its own sees information in the units that are reported."""
        known: dict[str, Any] = {BELIEFS: self}
        for name in named_arguments(function):
            if name in self._names.outputs:
                in_nats = description_of(self._names.outputs[name]).units == INFORMATION
                converts = in_nats and description_of(function).units != INFORMATION
                known[name] = (
                    getattr(self, name) * UNITS_PER_NAT[self._units] if converts else getattr(self, name)
                )
        return jnp.asarray(self._names.call(self._ask, function, **known), float)

    def _query(self, name: str, *about: Any, operand: Any = None) -> Any:
        return self._ask(query := Query(name, about), self._names.type_of(query), operand)

    def log_evidence(self, under: str = "belief") -> Array:
        """log P(x) under the "belief", the "prior", or the "last" belief, before this trial's hazard."""
        CHECK.one_of(("belief", "prior", "last"), under=under)
        return self._query("log_evidence", under)

    def divergence(self, first: str, second: str) -> Array:
        """KL(first ‖ second), among "belief", "prior", "posterior", "scaled_likelihood" and "next"."""
        CHECK.one_of((*DENSITIES, "next"), first=first, second=second)
        return self._query("divergence", first, second)

    def bounded_step(self, odds: Any) -> Blend:
        """The blend q ∝ belief^(1−γ)·p̂^γ at which KL(q ‖ belief) = KL(p̂ ‖ belief)·odds/(1 + odds)."""
        if jnp.ndim(odds):
            raise InputError(
                f"The odds of a bounded step must be one number, not of shape {jnp.shape(odds)}."
            )
        self._steps += 1
        return on_path(*self._query("bounded_step", self._steps, operand=odds))


def evaluate(function: MeasureFunction, names: Namespace, units: str, ask: Ask) -> Array:
    """A measure's value, as it is reported."""
    value = Beliefs(names, ask, units)._evaluate(function)
    return value * UNITS_PER_NAT[units] if description_of(function).units == INFORMATION else value


def primitive(description: Description, query: str, *about: Any) -> MeasureFunction:
    """An output that an engine or a learner gives directly."""
    return measure(*description)(lambda beliefs: beliefs._query(query, *about))


@measure("-log P(x; belief)", INFORMATION)
def shannon(beliefs: Beliefs) -> Array:
    return -beliefs.log_evidence()


@measure("KL(Bayes posterior || belief)", INFORMATION)
def bayesian(beliefs: Beliefs) -> Array:
    return beliefs.divergence("posterior", "belief")


@measure("KL(belief || Bayes posterior)", INFORMATION)
def bayesian_reverse(beliefs: Beliefs) -> Array:
    return beliefs.divergence("belief", "posterior")


@measure("KL(belief || scaled likelihood)", INFORMATION)
def confidence_corrected(beliefs: Beliefs) -> Array:
    return beliefs.divergence("belief", "scaled_likelihood")


@measure("log P(x; prior) - log P(x; belief)", INFORMATION)
def log_bayes_factor(beliefs: Beliefs) -> Array:
    return beliefs.log_evidence("prior") - beliefs.log_evidence("last")


@measure("KL(next belief || belief)", INFORMATION)
def belief_shift(beliefs: Beliefs) -> Array:
    return beliefs.divergence("next", "belief")


@measure("1 - P(x; belief)")
def state_prediction_error(beliefs: Beliefs) -> Array:
    return -jnp.expm1(beliefs._query("log_probability"))


@measure("x - prediction", "as the observation")
def prediction_error(beliefs: Beliefs) -> Array:
    return jnp.where(beliefs._query("counted"), beliefs._query("prediction_error"), jnp.nan)


@measure("sum of |x - prediction|", "as the observation")
def absolute_error(beliefs: Beliefs) -> Array:
    return jnp.abs(beliefs._query("prediction_error")).sum()


@measure("sum of (x - prediction)^2", "as the observation, squared")
def squared_error(beliefs: Beliefs) -> Array:
    return jnp.square(beliefs._query("prediction_error")).sum()


@measure("(next prediction - prediction) / prediction_error")
def learning_rate(beliefs: Beliefs, prediction_error: Array) -> Array:
    defined = (prediction_error != 0) & jnp.isfinite(prediction_error)
    change = jnp.where(defined, beliefs._query("prediction_change"), 0)
    return jnp.where(defined, change / jnp.where(defined, prediction_error, 1), jnp.nan)


_PRIMITIVES = {
    "postdictive": ("KL(predictive density before || predictive density under the next belief)", INFORMATION),
    "gamma": ("the rule's adaptation rate", "1"),
    "prediction": ("E[x] before the trial", "as the observation"),
    "ess": ("effective sample size of the worst served density", "1"),
    "retention_power": ("the power to which the belief was raised before the trial", "1"),
    **{f"{factor}_power": (f"the power of the {factor} in the next belief", "1") for factor in Blend._fields},
}
MEASURES: dict[str, MeasureFunction] = {
    **{
        function.__name__: function
        for function in (
            *(shannon, bayesian, bayesian_reverse, confidence_corrected, log_bayes_factor, belief_shift),
            *(state_prediction_error, prediction_error, absolute_error, squared_error, learning_rate),
        )
    },
    **{name: primitive(Description(*described), name) for name, described in _PRIMITIVES.items()},
}


def statistics_of(site: Site) -> tuple[Statistic, ...]:
    discrete = site.density is not None and site.density.extent == "discrete"
    return ("mean", "sd", "mode", "probabilities") if discrete else ("mean", "sd", "mode")


@functools.lru_cache(maxsize=256)
def available_measures(sites: Iterable[Site]) -> dict[str, MeasureFunction]:
    """Every output of a model with these latent and local sites."""
    measures = dict(MEASURES)
    for moment, suffix in (("after", ""), ("before", "_before")):
        described = Description(f"entropy of the belief {moment} the trial", INFORMATION)
        measures[f"entropy{suffix}"] = primitive(described, "entropy", moment)
        for site in (site for site in sites if site.role != "local" or moment == "after"):
            query, under = ("summary", moment), f"the belief {moment} the trial"
            if site.role == "local":
                query, under = (LOCAL, "posterior"), "its posterior on the trial"
            for statistic in statistics_of(site):
                units = "1" if statistic == "probabilities" else f"as {site.name}"
                described = Description(f"{statistic} of {site.name} under {under}", units)
                measures[f"{site.name}_{statistic}{suffix}"] = primitive(
                    described, *query, site.name, statistic
                )
    return measures
