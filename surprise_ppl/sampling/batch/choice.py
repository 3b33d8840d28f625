"""Choosing how a batch's measures are computed, and which of them."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.model.sites import log_density, run
from surprise_ppl.sampling.batch.closed_form import ClosedForm
from surprise_ppl.sampling.batch.from_density import FromDensity
from surprise_ppl.sampling.batch.from_prior_draws import from_prior_draws
from surprise_ppl.sampling.batch.question import DEFAULT_OUTPUTS, Answers, Question, UnavailableError
from surprise_ppl.sampling.batch.supplied import Supplied
from surprise_ppl.sampling.montecarlo.estimates import Estimate
from surprise_ppl.sampling.montecarlo.nuts import Effort
from surprise_ppl.sampling.montecarlo.traced import Traced

_ENGINES = ("auto", "conjugate", "draws")
_MOST_PROBED = 64  # coordinates in which a flat scaled likelihood is examined unasked


@dataclass(frozen=True)
class Means:
    engine: str
    prior: Any
    posterior: Any
    effort: Effort

    def __post_init__(self) -> None:
        if not (isinstance(self.engine, str) and self.engine in _ENGINES):
            raise InputError(f"A batch has no engine {self.engine!r}. {suggest(self.engine, _ENGINES)}")


def choose_answers(question: Question, means: Means) -> tuple[str, Answers]:
    """The engine's name, and its answers."""
    _require_one_prior(question)
    needs_draws = question.is_marginal or means.prior is not None or means.posterior is not None
    if means.engine == "conjugate" and needs_draws:
        raise InputError('engine="conjugate" takes no `prior`, `posterior` or `sites`. Use engine="auto".')
    if means.engine != "draws" and not needs_draws:
        try:
            return "conjugate", ClosedForm(question)
        except InputError:
            if means.engine == "conjugate":
                raise
    posterior = None if means.posterior is None else Supplied.of("posterior", means.posterior, question.space)
    if means.prior is None:
        return "draws", FromDensity(question, means.effort, posterior)
    prior = Supplied.of("prior", means.prior, question.space)
    return "draws", from_prior_draws(question, means.effort, prior, posterior)


def estimates(
    question: Question, answers: Answers, asked: tuple[str, ...] | None
) -> tuple[dict[str, Estimate], list[str]]:
    """The outputs, and why any default one is left out."""
    found, omitted = {}, []
    for name in asked or DEFAULT_OUTPUTS:
        optional = not asked and name == "confidence_corrected"
        costly = question.reference == "flat" and not isinstance(answers, ClosedForm)
        if optional and costly and question.space.size > _MOST_PROBED:
            omitted.append(f"With over {_MOST_PROBED} latent dimensions, {name} is computed only on request.")
            continue
        try:
            found[name] = answers.estimate(name)
        except UnavailableError as reason:
            if not optional:
                raise
            omitted.append(str(reason))
    return found, omitted


def _require_one_prior(question: Question) -> None:
    """An argument that reaches the prior must be the same in both batches."""
    if (given := question.given) is None:
        return
    space = question.space
    if differing := sorted({site.name for site in given.program.conditions} ^ {*space.conditions}):
        raise InputError(
            f"Site {differing[0]!r} belongs to the prior with only one of `data` and `given`. Give the "
            "arguments that it reads in the same way in both."
        )

    def log_priors(point: Array) -> dict[str, Array]:
        state = space.state(
            point, {name: jnp.zeros(space.latents[name].shape, int) for name in space.named("discrete")}
        )
        earlier = run(given.model, lambda message: state.values[message["name"]])
        return {
            name: jnp.stack([log_density(state.sites[name]), log_density(earlier[name])])
            for name in (*space.latents, *space.conditions)
        }

    point = np.random.default_rng(0).standard_normal(space.size)
    for name, (now, before) in Traced.of(log_priors, point).once(point).items():
        if not np.isclose(now, before, rtol=1e-12, atol=0, equal_nan=True):
            raise InputError(
                f"Site {name!r} has one prior with `data` and another with `given`. An argument that reaches "
                "the prior must be the same in both."
            )
