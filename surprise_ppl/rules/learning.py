"""The learning rules. π is the belief, π₀ the prior, L the trial's likelihood and p̂ the scaled likelihood."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import POSTERIOR, Belief, Beliefs, Blend, Encounter, on_path
from surprise_ppl.numerics.arrays import held
from surprise_ppl.numerics.special import bounded_exp
from surprise_ppl.rules.base import Parameter, Rule, between
from surprise_ppl.rules.bound import bounded_step


@dataclass(frozen=True)
class Bayes(Rule):
    """π ← π·L. Nothing is ever forgotten."""

    forgets = False

    def learn(self, encounter: Encounter) -> tuple[Blend, None]:
        return POSTERIOR, None


@dataclass(frozen=True)
class Leaky(Rule):
    """π ← π^ω·π₀^(1−ω) before each trial, with ω the `retention`, and then Bayes' rule."""

    retention: Parameter = between(0, 1)

    def prepare(self, beliefs: Beliefs, belief: Belief) -> Belief:
        return beliefs.forget(belief, self.retention)

    def learn(self, encounter: Encounter) -> tuple[Blend, None]:
        return POSTERIOR, None


@dataclass(frozen=True)
class Delta(Rule):
    """π ← π^(1−γ)·p̂^γ, with γ the fixed `rate`. Once π is as wide as the noise, it is the delta rule."""

    rate: Parameter = between(0, 1)
    has_gamma = works_by_block = needs_scaled_likelihood = True

    def learn(self, encounter: Encounter) -> tuple[Blend, Array]:
        return on_path(self.rate, 1 - self.rate), self.rate


@dataclass(frozen=True)
class SMiLe(Rule):
    """Surprise-minimisation learning (Faraji, Preuschoff & Gerstner): π ← q_γ ∝ π^(1−γ)·p̂^γ.

    γ solves KL(q_γ ‖ π) = KL(p̂ ‖ π)·mS/(1+mS), where S = KL(π ‖ p̂) in nats. The greater `m`, the more
    readily the belief changes.
    """

    m: Parameter = between(0, math.inf)
    has_gamma = works_by_block = needs_scaled_likelihood = needs_bound = True

    def learn(self, encounter: Encounter) -> tuple[Blend, Array]:
        blend = bounded_step(encounter, self.m)
        return blend, jnp.asarray(blend.likelihood)


@dataclass(frozen=True)
class VariationalSMiLe(Rule):
    """Variational SMiLe (Liakoni, Modirshanechi, Gerstner & Brea 2021): π ← π^(1−γ)·π₀^γ·L.

    γ = m·BF/(1 + m·BF), where BF = P(x; π₀)/P(x; π). With m = h/(1−h), γ is the probability of a change
    under a hazard h.
    """

    m: Parameter = between(0, math.inf)
    has_gamma = works_by_block = needs_prior_evidence = True

    def learn(self, encounter: Encounter) -> tuple[Blend, Array]:
        log_factor = encounter.log_prior_evidence() - encounter.log_evidence()
        some = self.m > 0
        log_odds = jnp.log(jnp.where(some, self.m, 1)) + log_factor
        # At m = 0 this spelling has the same value, and a slope.
        gamma = jnp.where(
            some, jax.nn.sigmoid(log_odds), jnp.where(some, 0, self.m) * bounded_exp(log_factor)
        )
        gamma, rest = held((gamma, jnp.where(some, jax.nn.sigmoid(-log_odds), 1 - gamma)))
        return Blend(belief=rest, prior=gamma, likelihood=1), gamma
