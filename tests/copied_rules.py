"""Each built-in rule, written again as a user would write it, with public names alone."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

import surprise_ppl as sp


@dataclass(frozen=True)
class Bayes(sp.Rule):
    def learn(self, trial):
        return sp.Blend(belief=1, likelihood=1), None


@dataclass(frozen=True)
class Leaky(Bayes):
    retention: sp.Parameter = sp.between(0, 1)

    def forget(self):
        return sp.Forgetting(retention=self.retention)


@dataclass(frozen=True)
class Delta(sp.Rule):
    rate: sp.Parameter = sp.between(0, 1)

    def learn(self, trial):
        return sp.Blend(belief=1 - self.rate, likelihood=self.rate, reference=self.rate), self.rate


@dataclass(frozen=True)
class SMiLe(sp.Rule):
    m: sp.Parameter = sp.between(0, math.inf)

    def learn(self, trial):
        blend = trial.bounded_step(self.m * trial.confidence_corrected)
        return blend, blend.likelihood


@dataclass(frozen=True)
class VariationalSMiLe(sp.Rule):
    m: sp.Parameter = sp.between(0, math.inf)

    def learn(self, trial):
        gamma = jax.nn.sigmoid(jnp.log(self.m) + trial.log_bayes_factor)
        return sp.Blend(belief=1 - gamma, prior=gamma, likelihood=1), gamma


@dataclass(frozen=True)
class ChangePoint(sp.Rule):
    hazard: sp.Parameter = sp.between(0, 1)
    components: int | None = 5

    def forget(self):
        return sp.Forgetting(hazard=self.hazard, components=self.components)

    def learn(self, trial):
        gamma = self.hazard * jnp.exp(trial.log_evidence("prior") + trial.shannon)
        return sp.Blend(belief=1, likelihood=1), gamma


@dataclass(frozen=True)
class ReducedBayes(ChangePoint):
    components: int = 1
