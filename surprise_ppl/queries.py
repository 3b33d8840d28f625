"""What rules and measures can ask about a trial: the type of each answer, and how an engine gives it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from surprise_ppl.engines import predictive
from surprise_ppl.engines.interface import (
    BELIEF,
    DENSITIES,
    LOCAL,
    Blend,
    Filter,
    uses_scaled_likelihood,
)
from surprise_ppl.measures import PARAMETER
from surprise_ppl.model.functions import (
    ARGUMENT,
    Query,
    real,
)
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import Site
from surprise_ppl.plan import (
    SAMPLE_SIZE,
)
from surprise_ppl.smile import bounded_step

STATE = Query("state")
_POWERS = {f"{factor}_power": factor for factor in Blend._fields}
OF_OUTCOME = ("prediction", "prediction_error", "prediction_change", "counted")  # These have its shape.
_AFTER_LEARNING = ("postdictive", "gamma", "prediction_change", "retention_power", SAMPLE_SIZE, *_POWERS)
_ALWAYS_DEFINED = ("summary", "entropy", "retention_power", SAMPLE_SIZE)


def depends_on_rule(query: Query) -> bool:
    of_next = query.name == "divergence" and "next" in query.about
    return of_next or query.name in _AFTER_LEARNING or query.about[:1] == ("after",)


def is_for_engine(query: Query) -> bool:
    return query.name not in (ARGUMENT, PARAMETER, STATE.name)


def answer_type(program: Program, query: Query) -> Any:
    """The shape and type of an answer for one sequence. It raises if no engine could answer."""
    site = program.observed[0]
    if query.name in OF_OUTCOME:
        shape = site.shape
        if site.density and (mean := site.density.get("mean")) is not None:
            shape = program.graph.shape(mean)
        elif site.kind in (dist.CategoricalProbs, dist.CategoricalLogits):
            shape = program.graph.shape(site.parameters[0][1])
        return jax.ShapeDtypeStruct(shape, bool) if query.name == "counted" else real(*shape)
    if query.name in ("summary", LOCAL):
        latent = site_named(program, query.about[1])
        choices = [latent.density.choices] if latent.density and query.about[2] == "probabilities" else []
        return real(*latent.shape, *choices)
    return (real(), real()) if query.name == "bounded_step" else real()


def site_named(program: Program, name: str) -> Site:
    return next(site for site in program.sites if site.name == name)


def obstacle(program: Program, query: Query) -> str | None:
    """Why the model has no answer to this query, on any engine."""
    if query.name == "log_probability":
        dense = [site for site in program.observed if not (site.outcomes and site.outcomes.are_discrete)]
        return f"site {dense[0].name!r} has a density, not a probability. Use shannon" if dense else None
    return predictive.obstacle(program) if query.name == "postdictive" else None


class Answers:
    """Answers to the queries of a rule and of the measures, on one trial."""

    def __init__(
        self, parameters: Mapping[str, Array], state: Any, filter_: Filter, conditioning: Any
    ) -> None:
        self.parameters, self.state, self.filter, self.conditioning = parameters, state, filter_, conditioning
        self.after_learning: dict[str, Any] = {}
        self._known: dict[Query, Any] = {}

    def __call__(self, query: Query, operand: Array | None) -> Any:
        if operand is not None:
            step = bounded_step(self.conditioning, operand)
            return step.likelihood, step.belief
        if query not in self._known:
            self._known[query] = self._answer(query)
        return self._known[query]

    def _answer(self, query: Query) -> Any:
        conditioning, learnt = self.conditioning, self.after_learning
        match query.name, *query.about:
            case "parameter", name:
                return self.parameters[name]
            case ("state",):
                return self.state
            case "log_evidence" | "log_probability", *under:
                return conditioning.log_evidence(*under)
            case "divergence", "next", "belief":
                return conditioning.shift(learnt["next"])
            case "divergence", *pair:
                return conditioning.divergence(*((DENSITIES | learnt)[name] for name in pair))
            case ("prediction",):
                return conditioning.prediction(BELIEF)
            case ("counted",):
                return self._counted | ~conditioning.trial.observed
            case ("prediction_error",):
                return jnp.where(self._counted, conditioning.prediction_error(), 0)
            case ("prediction_change",):
                return conditioning.prediction_change(learnt["next"])
            case ("postdictive",):
                return self.predictives.divergence()
            case ("ess",):
                return conditioning.effective_sample_size(learnt["next"])
            case "local", _, site, statistic:
                return conditioning.local_summary(site, statistic)
            case "summary" | "entropy", moment, *which:
                belief = learnt["after"] if moment == "after" else conditioning.before
                return getattr(self.filter, query.name)(belief, *which)
        return getattr(learnt["next"], _POWERS[query.name]) if query.name in _POWERS else learnt[query.name]

    @cached_property
    def _counted(self) -> Array:
        """Which elements of the outcome were observed."""
        trial = self.conditioning.trial
        site, axes = trial.program.observed[0], answer_type(trial.program, Query("prediction")).ndim
        return (trial.weight(site) != 0).reshape(*site.batch_shape, *[1] * (axes - len(site.batch_shape)), -1)

    @cached_property
    def predictives(self) -> predictive.Predictives:
        return predictive.Predictives.of(self.conditioning, self.after_learning["next"])

    def undefined(self, query: Query) -> Array:
        trial = self.conditioning.trial
        if query.name == "prediction":
            return trial.unpredictable(trial.program.observed[0])
        if query.name in _ALWAYS_DEFINED:
            return jnp.asarray(False)
        return ~trial.observed | (self.conditioning.improper if uses_scaled_likelihood(query) else False)
