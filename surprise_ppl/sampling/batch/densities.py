"""The densities that a batch's measures compare, each sampled and normalised when first needed."""

from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.errors import InputError
from surprise_ppl.model.sites import log_density
from surprise_ppl.sampling.batch.question import Question, UnavailableError
from surprise_ppl.sampling.montecarlo.bridge import LEAST_OVERLAP, log_normaliser
from surprise_ppl.sampling.montecarlo.density import Density
from surprise_ppl.sampling.montecarlo.doubts import FEWEST_EFFECTIVE, doubts_about
from surprise_ppl.sampling.montecarlo.estimates import Estimate
from surprise_ppl.sampling.montecarlo.nuts import Draws, Effort, sample
from surprise_ppl.sampling.montecarlo.space import Space, State
from surprise_ppl.sampling.montecarlo.traced import Traced

_PRIOR_SURPLUS = 4  # the prior's draws cost little, and the likelihood varies most over them


class Factors(NamedTuple):
    """Which of the three a density is the product of."""

    prior: bool = False
    given: bool = False
    data: bool = False


def traced_terms(question: Question, space: Space) -> Traced:
    """Each latent site's log prior, each one's log Jacobian, the conditions, and the two log likelihoods."""

    def terms(state: State) -> Array:
        priors = [log_density(state.sites[name]) for name in space.latents]
        given = question.given.log_likelihood(state.values) if question.given else 0.0
        data = sum(log_density(state.sites[site.name]) for site in question.data.program.observed)
        conditions = sum((log_density(state.sites[name]) for name in space.conditions), 0.0)
        return jnp.stack([*priors, *state.log_jacobians.values(), conditions, given, data])

    return space.traced(terms)


def product(terms: Traced, factors: Factors, sites: np.ndarray) -> Density:
    """`sites` flags the latent sites whose own terms count."""
    return Density(terms, np.array([*sites * factors.prior, *sites, *factors], float))


class Sampled:
    def __init__(self, name: str, factors: Factors, space: Space, terms: Traced, effort: Effort) -> None:
        self.name, self._space, self._effort = name, space, effort
        self.density = product(terms, factors, np.ones(len(space.latents)))
        self.is_prior = factors == Factors(prior=True) and space.normalised
        self.doubts: list[str] = []

    @cached_property
    def draws(self) -> Draws:
        space, effort, rng = self._space, self._effort, self._effort.rng(self.name)
        if not space.size:
            return Draws(np.zeros((1, 1, 0)), {})
        if self.is_prior:
            return Draws(space.scattered(rng, _PRIOR_SURPLUS * effort.chains * effort.draws)[None], {})
        return self.accept(sample(self.density, space.scattered(rng), effort, rng))

    def accept(self, draws: Draws) -> Draws:
        self.draws = draws
        self.doubts += doubts_about(self.name, draws, self._space.owners)
        return draws

    @cached_property
    def log_normaliser(self) -> Estimate:
        if self.is_prior:
            return Estimate(0.0)
        if not self._space.size:
            estimate = Estimate(self.density.log(self.draws.rows).item())
        else:
            estimate, overlap = log_normaliser(
                self.name, self.density, self.draws, self._effort.rng(f"{self.name} bridge")
            )
            doubt = (
                f"The {self.name} overlaps poorly with its Gaussian fit (by {overlap:.0f} draws), so "
                "its normaliser is uncertain. Take more draws, or reparameterise the model."
            )
            if overlap < LEAST_OVERLAP:
                raise UnavailableError(doubt)
            if overlap < FEWEST_EFFECTIVE:
                self.doubts.append(doubt)
        if not np.isfinite(estimate.value):
            raise InputError(f"The {self.name} has no mass that could be found: the data seem impossible.")
        return estimate
