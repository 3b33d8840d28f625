"""The learning rules. π is the belief, π₀ the prior, L the trial's likelihood and p̂ the scaled likelihood."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import POSTERIOR, Belief, Beliefs, Blend, Encounter, on_path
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
    has_gamma = needs_scaled_likelihood = True

    def learn(self, encounter: Encounter) -> tuple[Blend, Array]:
        return on_path(self.rate, 1 - self.rate), self.rate


@dataclass(frozen=True)
class SMiLe(Rule):
    """Surprise-minimisation learning (Faraji, Preuschoff & Gerstner): π ← q_γ ∝ π^(1−γ)·p̂^γ.

    γ solves KL(q_γ ‖ π) = KL(p̂ ‖ π)·mS/(1+mS), where S = KL(π ‖ p̂) in nats. The greater `m`, the more
    readily the belief changes.
    """

    m: Parameter = between(0, math.inf)
    has_gamma = needs_scaled_likelihood = needs_bound = True

    def learn(self, encounter: Encounter) -> tuple[Blend, Array]:
        blend = bounded_step(encounter, self.m)
        return blend, jnp.asarray(blend.likelihood)
