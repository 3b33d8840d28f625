"""The forward algorithm: the exact filter for a model whose latents and locals are all discrete.

The belief is a mass on each joint value of the latents, with those of the states varying slowest. Arrays have
the axes (joint values, 1, sequences).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import (
    BELIEF,
    MIX,
    POSTERIOR,
    Blend,
    Cost,
    Forgetting,
    Learn,
    Needs,
    Statistic,
    is_constant,
    step_local_refusal,
)
from surprise_ppl.engines.nodes.conditioning import (
    CONTRADICTED,
    Weighted,
    discrete_summary,
    integral,
    marginal,
)
from surprise_ppl.engines.nodes.filtering import NodeEngine
from surprise_ppl.engines.nodes.points import (
    PointConditioning,
    log_density,
    log_of,
    normalised,
    violations,
)
from surprise_ppl.engines.nodes.space import Points, Space, choices_of, floored, is_ruled_out, joint_values
from surprise_ppl.model.functions import Query
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics.arrays import anywhere, greatest, held, select, sum_of_products

MOST_TERMS = 2**20  # In one step, or in one likelihood.
_DENSE = 1e-100  # If no transition is rarer, a mass that underflows can't matter after the step.
_SAME = 1e-12
_DISJOINT = Fault(
    "The rule blends the belief with a prior that rules out all that the belief allows. Give every value a "
    "positive probability in the initial distribution"
)


def forward_engine(program: Program, choice: Any, queries: frozenset[Query]) -> ForwardEngine | str:
    """The engine for a rule that asks these queries, or why the model is not for it."""
    if continuous := [site for site in program.summarised if not site.is_discrete]:
        return f"site {continuous[0].name!r} is not discrete"
    if program.entanglement:
        return program.entanglement
    engine = ForwardEngine(Space(program), "", None, queries)
    if engine.terms > MOST_TERMS:
        return f"a trial has {engine.terms:,} terms to sum, and it takes up to {MOST_TERMS:,}"
    return engine


def _count(sites: Any) -> int:
    return math.prod(choices_of(sites))


@dataclass(frozen=True)
class ForwardEngine(NodeEngine):
    of_rule: frozenset[Query]
    name = "grid"

    @property
    def description(self) -> str:
        return f"the forward algorithm over {_count(self.space.program.latents):,} joint values"

    @property
    def terms(self) -> int:
        program = self.space.program
        return _count(program.latents) * max(_count(program.step_sites), _count(program.trial_locals))

    def cost(self, needs: Needs) -> Cost:
        count = _count(self.space.program.latents)  # The terms of a step are read in turn, and seldom stored.
        return Cost(held=max(count, self.terms // 4), read=count, forgets=True, hoists=True)

    def refusal(self, query: Query) -> str | None:
        if query.name == MIX:  # A mixture of such beliefs is one, so no component is ever lost.
            return None
        return super().refusal(query) or step_local_refusal(self.space.program, query, self.of_rule)

    def start(self, settings: Trial, needs: Needs, seed: Array) -> ForwardFilter:
        program = self.space.program
        sites = (*program.states, *(site for site in program.latents if site.role == "fixed"))
        initial = joint_values([program.last_of(site) for site in sites])
        prior = normalised(log_density(settings, program.initial + program.conditions, initial)[:, None])
        found = violations(settings, program.initial + program.conditions, initial)
        found.append((CONTRADICTED, is_ruled_out(prior.log_normaliser)))
        return ForwardFilter(settings, needs, sites, Masses.of(prior), found)

    def same(self, first: Masses, second: Masses) -> Array:
        one, other = floored(first.log_mass), floored(second.log_mass)
        return ~anywhere(~(jnp.abs(one - other) <= _SAME * (1 + jnp.abs(one))))


class Masses(NamedTuple):
    """mass = factor·exp(level). The parts keep a mass that underflows, yet need no logarithm."""

    mass: Array
    factor: Array
    level: Array

    @classmethod
    def of(cls, density: Weighted) -> Masses:
        return cls(density.mass, jnp.ones_like(density.mass), floored(density.log_density))

    @property
    def log_mass(self) -> Array:
        return jnp.log(self.factor) + self.level


class _Predicted(NamedTuple):
    masses: Masses
    last: Masses  # Before the step.
    unmixed: Masses  # Before the hazard.
    findings: list[Finding]


@dataclass(frozen=True)
class ForwardFilter:
    settings: Trial
    needs: Needs
    sites: tuple[Site, ...]  # The latents, in the order of the joint values.
    prior: Masses
    of_prior: list[Finding]

    @cached_property
    def step_locals(self) -> list[Site]:
        return [site for site in self.settings.program.step_sites if site.role == "local"]

    def _paths(self) -> Points:
        program = self.settings.program
        return joint_values([*map(program.last_of, program.states), *self.step_locals, *self.sites])

    def log_steps(self, trial: Trial) -> Array:
        """log P(locals, states | last, fixed), as (last, locals, states, fixed, sequences)."""
        program = trial.program
        states, logs = _count(program.states), log_density(trial, program.step_sites, self._paths())
        logs = floored(logs.reshape(states, _count(self.step_locals), states, -1, logs.shape[-1]))
        return floored(logs - jax.nn.logsumexp(logs, axis=(1, 2), keepdims=True))

    def _stepped(self, belief: Masses, trial: Trial) -> Masses:
        """π(j) ← Σᵢ π(i)·P(j | i)."""
        logs, shape = jax.nn.logsumexp(self.log_steps(trial), axis=1), belief.mass.shape
        steps = jnp.exp(logs)

        def in_logs() -> Masses:
            last = belief.log_mass.reshape(len(logs), 1, -1, shape[-1])
            return Masses.of(normalised(jax.nn.logsumexp(last + logs, axis=0).reshape(shape)))

        def directly() -> Masses:
            mass = sum_of_products(belief.mass[:, None], steps)
            return Masses(mass, mass, jnp.zeros_like(mass))

        if len(logs) < shape[0]:  # No step restores a fixed value whose mass has underflowed.
            return in_logs()
        return jax.lax.cond((steps > _DENSE).all(), directly, in_logs)

    def predict(self, belief: Masses, forgetting: Forgetting, trial: Trial) -> _Predicted:
        (retention, hazard, _), last = forgetting, belief
        found = [*self.of_prior, *violations(trial, trial.program.step_sites, self._paths())]
        if trial.program.states:
            belief = self._stepped(belief, trial)
        if not is_constant(retention, 1):
            leaked = normalised(retention * belief.log_mass + (1 - retention) * self.prior.level)
            found.append((_DISJOINT, is_ruled_out(leaked.log_normaliser)))
            belief = Masses.of(leaked)
        if is_constant(hazard, 0):
            return _Predicted(belief, last, belief, found)
        stayed, renewed = log_of(jnp.asarray(1.0 - hazard)), log_of(jnp.asarray(hazard, float))
        mixed = normalised(jnp.logaddexp(stayed + belief.log_mass, renewed + self.prior.level))
        return _Predicted(Masses.of(mixed), last, belief, found)

    def condition_on(self, belief: _Predicted, trial: Trial, learn: Learn) -> ForwardConditioning:
        return ForwardConditioning(self, belief, trial)

    def summary(self, belief: Masses, site: str, statistic: Statistic) -> Array:
        (latent,) = (latent for latent in self.sites if latent.name == site)
        return discrete_summary(self.settings, latent, marginal(belief.mass, self.sites, latent), statistic)

    def entropy(self, belief: Masses) -> Array:
        return -integral(belief.mass * belief.log_mass)


class ForwardConditioning(PointConditioning):
    def __init__(self, filter_: ForwardFilter, predicted: _Predicted, trial: Trial) -> None:
        self._filter, self._predicted, belief = filter_, predicted, predicted.masses
        logs = belief.log_mass, filter_.prior.level, predicted.unmixed.log_mass
        super().__init__(filter_.needs, trial, joint_values(filter_.sites), trial.program.trial_locals, *logs)
        self.before: Any = belief

        level = held(belief.level + self._log_likelihood)
        peak = jax.lax.stop_gradient(greatest(level)[0])
        mass = held(belief.factor * jnp.exp(level - peak))
        whole = integral(mass)
        log_whole = held(jnp.log(whole))
        self._posterior = Masses(mass * (1 / whole), belief.factor, level - peak - log_whole)
        self._known[BELIEF] = Weighted(belief.log_mass, belief.mass, jnp.zeros_like(whole))
        self._known[POSTERIOR] = Weighted(self._posterior.log_mass, self._posterior.mass, peak + log_whole)

    def local_summary(self, site: str, statistic: Statistic) -> Array:
        sites = self._filter.step_locals
        if not (local := next((one for one in sites if one.name == site), None)):
            return super().local_summary(site, statistic)
        logs = self._filter.log_steps(self.trial)
        shape = (len(logs), -1, logs.shape[-1])
        logs += self._predicted.last.log_mass.reshape(shape)[:, None, None] + self._log_likelihood.reshape(
            shape
        )
        mass = jax.nn.softmax(jax.nn.logsumexp(logs, axis=(0, 2, 3)), axis=0)
        return discrete_summary(self.trial, local, marginal(mass, sites, local), statistic)

    def next_belief(self, blend: Blend) -> Any:
        if blend is POSTERIOR:
            return self._posterior
        return select(self.trial.observed, Masses.of(self.density(blend)), self.before)

    def findings(self, blend: Blend) -> list[Finding]:
        disjoint = is_ruled_out(self.density(blend).log_normaliser) & self.trial.observed
        return [*self._predicted.findings, *super().findings(blend), (_DISJOINT, disjoint)]
