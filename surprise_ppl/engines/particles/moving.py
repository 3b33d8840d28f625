"""The particle filter, for any model with states or locals that no exact engine takes.

Each particle takes the model's own step and is weighted by the likelihood, as in the bootstrap filter of
Gordon, Salmond & Smith (1993). Independent islands give the standard errors. Such a belief has no density, so
whatever needs one is refused.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.interface import (
    BELIEF,
    LEAK,
    LEARN,
    LOCAL,
    MIX,
    POSTERIOR,
    Blend,
    Cost,
    Forgetting,
    Learn,
    Needs,
    Statistic,
    step_local_refusal,
    uses_scaled_likelihood,
)
from surprise_ppl.engines.nodes.conditioning import (
    PRIOR_POSTERIOR,
    circular_moments,
    discrete_summary,
    integral,
    root,
    times,
)
from surprise_ppl.engines.nodes.filtering import NodeEngine
from surprise_ppl.engines.nodes.points import (
    PointConditioning,
    at_points,
    log_density,
    log_elements,
    log_of,
    normalised,
    violations,
)
from surprise_ppl.engines.nodes.space import Points, Space, choices_of, density_of, floored, log_zero
from surprise_ppl.engines.particles.importance import ISLANDS, Particles
from surprise_ppl.model.distributions import SEED
from surprise_ppl.model.functions import Query
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Fault, Finding, Trial

_FIRST_DRAWS, _GROWTH, _MOST_DRAWS = 2**16, 4, 2**20  # Unless the user changes their number.
_MOST_SUMMED = 16  # Joint values of discrete locals. More are drawn instead.


class _Limits(NamedTuple):
    error: float  # The standard error of a log evidence, in nats.
    scatter: float  # The variance of a latent's mean among the islands, as a share of its own variance.
    draws: float  # An island's effective sample size.


# Within the first limits the error is under 0.05 nats. Beyond the second, a standard error would hide a bias.
_PRECISE, _SOUND = _Limits(0.015, 0.02, 64), _Limits(0.1, 0.15, 8)
_NO_DENSITY = "that needs the belief's density, which moving particles don't have"
_COLLAPSED = Fault(
    "Too few particles carry the belief: the outcome is too surprising for them, or a fixed latent has been "
    "learnt too well. Use more with engine=sp.engines.Particles(draws=...), or give the noise heavier tails, "
    "or let the fixed latent move"
)


def particle_filter(program: Program, choice: Any, queries: frozenset[Query]) -> MovingParticles | str:
    """The engine for a rule that asks these queries, or why particles can't take the model."""
    for site in program.unobserved:
        if site.scaled or (site.is_discrete and site.event_shape):
            return f"{site.described} can't be drawn, since it is scaled or is one discrete vector"
    if isinstance(choice, Particles) and choice != Particles():
        return MovingParticles(Space(program), "", None, queries, 2 ** (choice.draws - 1).bit_length(), False)
    return MovingParticles(Space(program), "", None, queries, _FIRST_DRAWS, True)


def _summed_locals(program: Program) -> tuple[Site, ...]:
    sites = program.trial_locals
    few = all(site.is_discrete for site in sites) and math.prod(choices_of(sites)) <= _MOST_SUMMED
    return sites if few else ()


@dataclass(frozen=True)
class MovingParticles(NodeEngine):
    of_rule: frozenset[Query]
    draws: int
    grows: bool  # A run that is not precise enough starts again with more draws.
    name = "particles"
    islands = ISLANDS

    @property
    def description(self) -> str:
        return f"a particle filter with {self.draws:,} draws"

    def cost(self, needs: Needs) -> Cost:
        return Cost(batched=False, slow=True, recomputes=True)

    def refusal(self, query: Query) -> str | None:
        program, name, about = self.space.program, query.name, query.about
        powers = Blend(*about) if name == LEARN else POSTERIOR
        if (
            name in (LEAK, "entropy")
            or uses_scaled_likelihood(query)
            or powers._replace(likelihood=0) != BELIEF
        ):
            return _NO_DENSITY
        if name == "divergence" and "prior" in about:
            return _NO_DENSITY
        if name in ("summary", LOCAL) and about[2] == "mode":
            return "a mode has no estimate with a standard error. Use the mean or the probabilities"
        if program.entanglement and (name == MIX or (name == "log_evidence" and "prior" in about)):
            return program.entanglement
        if name in ("divergence", "postdictive", "prediction_change") or powers != POSTERIOR:
            if program.entanglement:
                return program.entanglement
            if program.trial_locals != _summed_locals(program):
                return f"that needs the likelihood with site {program.trial_locals[0].name!r} integrated out"
        return super().refusal(query) or step_local_refusal(program, query, self.of_rule)

    def stronger(self) -> MovingParticles | None:
        return replace(self, draws=_GROWTH * self.draws) if self.grows and self.draws < _MOST_DRAWS else None

    def final(self) -> MovingParticles:
        return replace(self, grows=False)

    def start(self, settings: Trial, needs: Needs, seed: Array) -> Any:
        limits = _PRECISE if self.stronger() else _SOUND
        return MovingFilter(settings, needs, self.draws // ISLANDS, limits, jax.random.key(seed))


class Cloud(NamedTuple):
    points: Points  # They run through the islands first.
    log_mass: Array  # (draws, 1, islands)
    trials: Array


class _Predicted(NamedTuple):
    cloud: Cloud  # It also has the values of the other sites that were drawn on this trial.
    log_prior: Array
    log_last: Array
    findings: list[Finding]


def _without_value(logs: Array) -> Array:
    """Zero, with this gradient. It carries gradients through a discrete draw (Ścibior & Wood 2021)."""
    return logs - lax.stop_gradient(logs)


def _drawn(
    trial: Trial, sites: Sequence[Site], given: Points, count: int, key: Array
) -> tuple[Points, Array]:
    """The points, with a draw of each of these sites in turn, and a log weight of zero."""
    points, score = dict(given), jnp.zeros(count)
    for site, own in zip(sites, jax.random.split(key, len(sites)), strict=True):
        density = density_of(site)
        if not site.is_discrete:
            seeded = {
                **points,
                SEED: jax.random.bits(own, (), jnp.uint32) + jnp.arange(count, dtype=jnp.uint32),
            }
            draws = at_points(trial, seeded, lambda read, slot=density["draw"]: read(slot)[0])  # type: ignore[misc]
            points[site.name] = jnp.moveaxis(draws[..., 0], -1, 0)
            continue

        def log_mass(index: Array, site: Site = site) -> Array:
            chosen = {**points, site.name: jnp.full((count, *site.shape), index)}
            return jnp.moveaxis(
                at_points(trial, chosen, lambda read: log_elements(read, site, trial))[..., 0], -1, 0
            )

        logs = jax.vmap(log_mass)(jnp.arange(density.choices, dtype=float))
        edges = jnp.exp(logs).cumsum(axis=0)
        index = (edges[:-1] <= edges[-1] * jax.random.uniform(own, edges.shape[1:])).sum(axis=0)
        score += _without_value(jnp.take_along_axis(logs, index[None], 0)).reshape(count, -1).sum(axis=1)
        points[site.name] = index.astype(float)
    return points, score


def _resampled(cloud: Cloud, draws: int, key: Array) -> Cloud:
    """Systematic resampling, in each island whose weights have become uneven."""
    logs, mass = (part[:, 0] for part in normalised(cloud.log_mass)[:2])
    columns = jnp.arange(ISLANDS)
    ends = jnp.floor(
        draws * lax.stop_gradient(mass).cumsum(axis=0)[:-1] + jax.random.uniform(key, (ISLANDS,))
    )
    index = jnp.zeros((draws, ISLANDS), int).at[ends.astype(int), columns].add(1, mode="drop").cumsum(axis=0)
    chosen = _without_value(logs[index, columns])
    if len(mass) == draws:
        is_even = (mass**2).sum(axis=0) < 2 / draws
        index, chosen = (
            jnp.where(is_even, jnp.arange(draws)[:, None], index),
            jnp.where(is_even, logs, chosen),
        )
    points = {name: one[(index * ISLANDS + columns).ravel()] for name, one in cloud.points.items()}
    return Cloud(points, normalised(chosen[:, None]).log_density, cloud.trials)


def _summary(trial: Trial, site: Site, points: Points, mass: Array, statistic: Statistic) -> Array:
    density = density_of(site)
    values = at_points(trial, points, lambda read: jnp.asarray(read(site.value)[0], float))
    values = values.reshape(*site.shape, *mass.shape)
    if site.is_discrete:
        choices = trial.model.value(density["values"])[:, None, None]
        return discrete_summary(
            trial, site, integral(mass * (jnp.expand_dims(values, -4) == choices)), statistic
        )
    if density.get("period") is not None:
        circle = (trial.model.value(density[name]) for name in ("period", "low"))
        return circular_moments(mass, values, *circle)[statistic == "sd"]
    mean = integral(times(mass, values))
    return (
        mean if statistic == "mean" else root(integral(times(mass, (values - mean[..., None, None, :]) ** 2)))
    )


@dataclass(frozen=True)
class MovingFilter:
    settings: Trial
    needs: Needs
    draws: int  # In each island.
    limits: _Limits
    key: Array

    def _from_prior(self, draws: int, key: Array) -> Cloud:
        program, settings = self.settings.program, self.settings
        points, score = _drawn(settings, program.initial, {}, draws * ISLANDS, key)
        logs = floored(log_density(settings, program.conditions, points)[:, 0] + score)
        own = {site.name: points[program.last_of(site).name] for site in program.latents}
        return Cloud(own, normalised(logs.reshape(draws, 1, ISLANDS)).log_density, jnp.zeros((), int))

    @property
    def prior(self) -> Cloud:
        """A cloud is twice as large if each trial adds fresh draws of the prior."""
        return self._from_prior(self.draws * (1 + self.needs.prior), jax.random.fold_in(self.key, 0))

    def predict(self, belief: Cloud, forgetting: Forgetting, trial: Trial) -> _Predicted:
        program, trials = trial.program, belief.trials + 1
        keys = jax.random.split(jax.random.fold_in(self.key, trials), 4)
        kept = _resampled(belief, self.draws, keys[0])
        lasts = {program.last_of(site).name: kept.points[site.name] for site in program.latents}
        points, score = _drawn(trial, program.step_sites, lasts, self.draws * ISLANDS, keys[1])
        log_mass = log_last = log_prior = kept.log_mass + score.reshape(kept.log_mass.shape)
        found = violations(self.settings, program.initial + program.conditions, lasts)
        found = [(fault, flag & (trials == 1)) for fault, flag in found]
        found += violations(trial, program.step_sites, points)
        for site in program.states:
            fault = Fault(f"A draw from {site.described} left the support of its initial distribution")
            found.append((fault, jnp.isnan(points[site.name]).any()[None]))
        if self.needs.prior:
            fresh = self._from_prior(self.draws, keys[2])
            points = {
                name: jnp.concatenate([one, fresh.points.get(name, one)]) for name, one in points.items()
            }
            none, hazard = jnp.full_like(log_mass, log_zero(log_mass)), jnp.asarray(forgetting.hazard, float)
            log_last, log_prior = jnp.concatenate([log_mass, none]), jnp.concatenate([none, fresh.log_mass])
            log_mass = floored(
                jnp.concatenate([log_of(1 - hazard) + log_mass, log_of(hazard) + fresh.log_mass])
            )
        if not _summed_locals(program):
            points, score = _drawn(trial, program.trial_locals, points, log_mass.size, keys[3])
            log_mass, log_prior, log_last = (
                one + score.reshape(one.shape) for one in (log_mass, log_prior, log_last)
            )
        return _Predicted(Cloud(points, log_mass, trials), log_prior, log_last, found)

    def condition_on(self, belief: _Predicted, trial: Trial, learn: Learn) -> MovingConditioning:
        return MovingConditioning(self, belief, trial)

    def summary(self, belief: Cloud, site: str, statistic: Statistic) -> Array:
        (latent,) = (latent for latent in self.settings.program.latents if latent.name == site)
        return _summary(self.settings, latent, belief.points, normalised(belief.log_mass).mass, statistic)


class MovingConditioning(PointConditioning):
    def __init__(self, filter_: MovingFilter, predicted: _Predicted, trial: Trial) -> None:
        (cloud, *logs, self._of_step), self._limits = predicted, filter_.limits
        super().__init__(
            filter_.needs, trial, cloud.points, _summed_locals(trial.program), cloud.log_mass, *logs
        )
        self.before: Any = cloud

    def local_summary(self, site: str, statistic: Statistic) -> Array:
        (local,) = (one for one in self.trial.program.locals if one.name == site)
        if local in self._summed:
            return super().local_summary(site, statistic)
        return _summary(self.trial, local, self.before.points, self.density(POSTERIOR).mass, statistic)

    def next_belief(self, blend: Blend) -> Any:
        points = {site.name: self.before.points[site.name] for site in self.trial.program.latents}
        logs = jnp.where(self.trial.observed, self.density(blend).log_density, self.before.log_mass)
        return Cloud(points, floored(logs), self.before.trials)

    def _weighted_densities(self, blend: Blend) -> list[Any]:
        """Those that the outputs rest on. Under a hazard the prior's counts only by its share."""
        needs, used = self._needs, [self.density(POSTERIOR), self.density(blend)]
        if Query("log_evidence", ("last",)) in needs.queries or (needs.prior and not needs.mixes):
            used += [self.density(PRIOR_POSTERIOR), self.unmixed[1]]
        return used

    def effective_sample_size(self, blend: Blend) -> Array:
        return jnp.stack(
            [(1 / integral(one.mass**2)).sum() for one in self._weighted_densities(blend)]
        ).min()[None]

    def findings(self, blend: Blend) -> list[Finding]:
        limits, mass = self._limits, self.density(POSTERIOR).mass
        errors = jnp.stack([one.log_normaliser.std() for one in self._weighted_densities(blend)])
        sound = (errors / math.sqrt(ISLANDS - 1) <= limits.error).all()
        sound &= self.effective_sample_size(blend) >= limits.draws * ISLANDS
        # Copies of a few particles can have even weights. They show in how the islands disagree.
        for site in self.trial.program.latents:
            values = jnp.moveaxis(self.before.points[site.name], 0, -1).reshape(-1, *mass.shape)
            means = integral(times(mass, values))
            within = integral(times(mass, (values - means[:, None, None]) ** 2)).mean(axis=-1)
            sound &= ~(means.var(axis=-1) > limits.scatter * within + 1e-20).any()
        collapsed = _COLLAPSED._replace(retry=True), ~sound & self.trial.observed
        *invalid, impossible = super().findings(blend)
        return [*self._of_step, *invalid, (impossible[0]._replace(retry=True), impossible[1]), collapsed]
