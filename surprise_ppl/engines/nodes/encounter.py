"""A belief on nodes facing one trial. Every quantity is a sum over the nodes."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import BELIEF, POSTERIOR, PRIOR, SCALED_LIKELIHOOD, Blend, Demands
from surprise_ppl.engines.nodes.belief import (
    NodeBelief,
    Weighted,
    circular_moments,
    expectation,
    integral,
    times,
    weighted,
)
from surprise_ppl.engines.nodes.space import Space, density_of, floored, is_ruled_out
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics.arrays import linear_combination, one_hot
from surprise_ppl.numerics.circle import wrapped
from surprise_ppl.numerics.special import divergence_terms

PRIOR_POSTERIOR = Blend(prior=1, likelihood=1)
DIVERGENT = Fault(
    "A divergence between the belief and the scaled likelihood is infinite, or too nearly so to compute, "
    'because the tails of one are too heavy for the other. Use reference="prior", or a prior whose tails '
    "match the likelihood's. Beside a Normal prior, a Student-t needs more than 2 degrees of freedom",
    improper=True,
)
_NAN_DENSITY = Fault(
    "The model's density is NaN for values of the latent that the belief allows. Keep every distribution's "
    "parameters valid over the prior's whole support: scales positive, and probabilities from 0 to 1"
)
_CONTRADICTED = Fault(
    "The model's constant observations and factors have probability zero under its prior. Check their values"
)
_IMPOSSIBLE = Fault(
    "The observation has probability zero under the belief. Check the data, or give the model a lapse rate"
)


def densities_used(demands: Demands) -> list[Blend]:
    """Besides the one that the rule moves to."""
    return [
        BELIEF,
        POSTERIOR,
        *[SCALED_LIKELIHOOD] * demands.scaled_likelihood,
        *[PRIOR, PRIOR_POSTERIOR] * demands.prior_evidence,
    ]


class _Factors(NamedTuple):
    """The log densities of which every blend is made."""

    belief: Array
    prior: Array
    scaled: Array
    likelihood: Array

    def blended(self, blend: Blend) -> Array:
        return linear_combination(
            *zip((blend.belief, blend.prior, blend.reference, blend.surplus), self, strict=True)
        )


class NodeEncounter:
    def __init__(
        self,
        space: Space,
        demands: Demands,
        belief: NodeBelief,
        trial: Trial,
        log_likelihood: Array,
        improper: Array,
        found: Sequence[Finding] = (),
        likelihood_ceiling: Array | None = None,
    ) -> None:
        self.before, self.nodes, self.improper = belief, belief.nodes, improper
        self.space, self._demands, self.trial, self._found = space, demands, trial, found
        self._site = space.program.observed[0]
        self._invalid = jnp.isnan(log_likelihood)
        self._log_likelihood = floored(log_likelihood)
        self._known: dict[Blend, Weighted] = {}
        self._factors = self._log_factors(belief.log_present(), self.nodes.log_prior, self._log_likelihood)
        if belief.ceilings and likelihood_ceiling is not None:
            self._ceilings = self._log_factors(
                belief.log_present(ceiling=True), belief.ceilings.prior, floored(likelihood_ceiling)
            )
        self.density(BELIEF)  # now, since the first request could come from inside a rule's loop

    def _log_factors(self, belief: Array, prior: Array, likelihood: Array) -> _Factors:
        scaled = likelihood + (prior if self._demands.reference == "prior" else 0)
        return _Factors(
            belief, prior, jnp.where(self.trial.observed & ~self.improper, scaled, belief), likelihood
        )

    def ceiling(self, blend: Blend) -> Array:
        """The ceiling of the blend's normalised log density."""
        return jax.lax.stop_gradient(self._ceilings.blended(blend) - self.density(blend).log_normaliser)

    def density(self, blend: Blend) -> Weighted:
        fixed = all(isinstance(weight, int | float) for weight in blend)
        if fixed and blend in self._known:
            return self._known[blend]
        result = weighted(self.nodes, self._factors.blended(blend))
        if fixed:
            self._known[blend] = result
        return result

    @cached_property
    def unmixed(self) -> list[Weighted]:
        """The belief's `log_density` and its posterior, whatever share the pending hazards leave them."""
        if not self._demands.mixes:
            return [self.density(BELIEF), self.density(POSTERIOR)]
        return [weighted(self.nodes, self.before.log_density + added) for added in (0, self._log_likelihood)]

    def log_evidence(self) -> Array:
        return self.density(POSTERIOR).log_normaliser - self.density(BELIEF).log_normaliser

    def log_prior_evidence(self) -> Array:
        return self.density(PRIOR_POSTERIOR).log_normaliser - self.density(PRIOR).log_normaliser

    def log_settled_evidence(self) -> Array:
        if not self._demands.mixes:
            return self.log_evidence()
        belief, posterior = self.unmixed
        stayed = posterior.log_normaliser - belief.log_normaliser
        return self.before.history.settled.log_mixture(stayed, self.log_prior_evidence())

    def log_predictive(self, blend: Blend, trial: Trial) -> Array:
        return self.joined(blend, trial).log_normaliser

    def joined(self, blend: Blend, trial: Trial) -> Weighted:
        """The blend times another trial's likelihood."""
        log_likelihood = floored(self.space.log_likelihood(trial, self.nodes.position)[0])
        return weighted(self.nodes, self.density(blend).log_density + log_likelihood)

    def shift(self, blend: Blend) -> Array:
        return self.divergence(blend, BELIEF)

    def divergence(self, first: Blend, second: Blend) -> Array:
        p, q = self.density(first), self.density(second)
        ratio = jnp.where(p.mass + q.mass > 0, q.log_density - p.log_density, 0)
        terms = divergence_terms(p.mass, q.mass, ratio)
        excluded = integral(jnp.where(is_ruled_out(ratio), p.mass, 0)) > self._negligible_mass
        return jnp.where(excluded, jnp.inf, integral(jnp.where(is_ruled_out(ratio), q.mass, terms)))

    @property
    def _negligible_mass(self) -> float:
        """Among hypotheses any mass counts. Far out on a continuum, a zero may only be an overflow."""
        return 1e-9 if self.space.extents else 0.0

    def curvature(self, point: Blend) -> Array:
        mass = self.density(point).mass
        direction = self._factors.scaled - self._factors.belief
        deviation = direction - integral(times(mass, direction))
        return integral(times(mass, deviation) * deviation)

    @cached_property
    def means(self) -> Array:
        """The observation's mean at each node."""
        return self.space.value(self.trial, density_of(self._site)["mean"], self.nodes.position)

    def _circle(self) -> tuple[Array, Array] | None:
        density = density_of(self._site)
        if density.get("period") is None:
            return None
        return self.trial.model.value(density["period"]), self.trial.model.value(density["low"])

    def prediction(self, blend: Blend) -> Array:
        mass = self.density(blend).mass
        if circle := self._circle():
            resultant = self.space.value(self.trial, density_of(self._site)["resultant"], self.nodes.position)
            return circular_moments(times(mass, resultant), self.means, *circle)[0]
        return expectation(self.nodes, mass, self.means)

    def outcome(self) -> Array:
        value = self.trial.outcome(self._site)
        shape = self.space.program.graph.shape(density_of(self._site)["mean"])
        if shape == self._site.shape:
            return value
        return jnp.moveaxis(jnp.where(jnp.isnan(value), jnp.nan, one_hot(value, shape[-1])), 0, -2)

    def prediction_error(self) -> Array:
        return self._gap(self.outcome(), self.prediction(BELIEF))

    def prediction_change(self, blend: Blend) -> Array:
        return self._gap(self.prediction(blend), self.prediction(BELIEF))

    def _gap(self, first: Array, second: Array) -> Array:
        circle = self._circle()
        return wrapped(first - second, circle[0], -circle[0] / 2) if circle else first - second

    def effective_sample_size(self, blend: Blend) -> Array:
        """Over all islands together."""
        used = [
            *map(self.density, [*densities_used(self._demands), blend]),
            *self.unmixed * self._demands.mixes,
        ]
        return jnp.stack([(1 / integral(density.mass**2)).sum() for density in used]).min()[None]

    def adopt(self, blend: Blend) -> NodeBelief:
        density, before, trial = self.density(blend), self.before, self.trial
        level = jax.lax.stop_gradient(density.log_normaliser)
        if self._demands.mixes:
            reached = ~is_ruled_out(self.nodes.log_prior + self.nodes.log_volume)
            ratio = jnp.where(reached, jax.lax.stop_gradient(density.log_density - self.nodes.log_prior), 0)
            history = before.history.extended(trial, before.shares(), level, ratio.max(axis=(0, 1)))
        else:
            history = before.history.extended(trial, blend, level, self._demands.reference == "prior")
        log_density = jnp.where(trial.observed, floored(density.log_density), before.log_density)
        if ceilings := before.ceilings:
            ceiling = jnp.where(trial.observed, floored(self.ceiling(blend)), ceilings.belief)
            ceilings = ceilings._replace(belief=ceiling)
        return before._replace(log_density=log_density, history=history, ceilings=ceilings)

    def findings(self, blend: Blend) -> list[Finding]:
        invalid = integral(jnp.where(self._invalid, self.density(BELIEF).mass, 0)) > 1e-6
        impossible = is_ruled_out(self.log_evidence())
        own = [(_NAN_DENSITY, invalid.any()[None]), (_IMPOSSIBLE, impossible.any()[None])]
        if self.space.program.conditions:
            own.insert(0, (_CONTRADICTED, is_ruled_out(self.density(BELIEF).log_normaliser).any()[None]))
        return [*own, *self._found]
