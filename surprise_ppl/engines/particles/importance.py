"""The particle engine. It draws each trial's nodes at the targets' peaks, and tempers if that serves badly.

The targets are the densities that the trial's outputs integrate over. An eighth of the draws come from a
Cauchy distribution about the belief, which covers its tails. In a model that may hide peaks, the search for
them also follows the model's guides; half of the draws go to the peaks by their mass, a quarter to a product
of histograms, and an eighth to the prior. In any other model, the peaks get all the rest.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from surprise_ppl.engines.interface import BELIEF, PRIOR, SCALED_LIKELIHOOD, Blend, Learn, Needs, Statistic
from surprise_ppl.engines.nodes.conditioning import DIVERGENT, NodeBelief, Nodes, densities_used, weighted
from surprise_ppl.engines.nodes.filtering import NodeEngine, NodeFilter, Placement, Targets
from surprise_ppl.engines.nodes.space import Space, density_of, floored, is_ruled_out
from surprise_ppl.engines.particles.peaks import Fit, fit_peaks, guided_starts
from surprise_ppl.engines.particles.proposal import (
    POPULATION,
    Components,
    Source,
    allocate,
    fit_mixture,
    from_cauchy,
    from_product,
    from_tables,
    pooled,
    resample,
    temper,
)
from surprise_ppl.engines.particles.tails import diverges, examine_tails
from surprise_ppl.errors import InputError
from surprise_ppl.model.guides import may_hide_peaks
from surprise_ppl.model.trial import Fault, Trial

MOST_DIMENSIONS = 200
MOST_HYPOTHESES = 16
ISLANDS = 16
_FEWEST_DRAWS, _MOST_DRAWS = 2**10, 2**22


@dataclass(frozen=True)
class Particles:
    """Adaptive importance sampling, with a standard error for every output.

    Args:
        draws: How many for each trial, rounded up to a power of two. They are shared among 16
            independent islands, whose spread gives the standard errors.
    """

    draws: int = 2**14

    def __post_init__(self) -> None:
        if not (isinstance(self.draws, int) and _FEWEST_DRAWS <= self.draws <= _MOST_DRAWS):
            raise InputError(
                f"Particles' draws must be a whole number from {_FEWEST_DRAWS:,} to {_MOST_DRAWS:,}, "
                f"not {self.draws!r}."
            )


def particle_obstacle(space: Space) -> str | None:
    """Why particles can't hold this model's beliefs, if they can't."""
    if not space.extents:
        return "it has only discrete latent sites, which the grid enumerates exactly"
    if (hypotheses := math.prod(space.choices)) > MOST_HYPOTHESES:
        return (
            f"its discrete latent sites have {hypotheses:,} joint values, and particles take up to "
            f"{MOST_HYPOTHESES}. Sum those sites out with a mixture"
        )
    if len(space.extents) > MOST_DIMENSIONS:
        return f"it has {len(space.extents):,} dimensions, and particles take up to {MOST_DIMENSIONS}"
    return None


@dataclass(frozen=True)
class ParticleEngine(NodeEngine):
    settings: Particles
    name = "particles"
    islands = ISLANDS

    @property
    def description(self) -> str:
        return f"particles in {len(self.space.extents)} dimension(s); {self.reason}"

    def start(self, settings: Trial, needs: Needs, seed: Array) -> ParticleFilter:
        draws = 2 ** (self.settings.draws - 1).bit_length() // ISLANDS
        return ParticleFilter(self.space, settings, needs, draws, ISLANDS, jax.random.key(seed))


# Effective sample sizes, as shares of the draws that are aimed at one target.
_GOOD, _COLLAPSED = 0.3, 0.02
_PEAK_ROUNDS, _ROUNDS = 2, 4  # The later rounds add tempering.
_PEAKS = 4  # Each target has this many components at its peaks, or half as many without tempering.
_STARTS = 4  # This many starts come from the prior, and as many from the belief.
_SLIGHT = 1e-4  # A peak with less of the mass gets no component.
# Where peaks may hide, slight ones are kept too. They can hold much of a variance, or grow on a later trial.
_MANY_PEAKS, _VERY_SLIGHT = 16, 1e-20
_GROUPS = 32  # Each target's draws at its peaks are allocated in this many equal groups.
_OVERDISPERSION = 4.0

_COLLAPSE = Fault(
    "The particles have collapsed: too few draws carry the weight of the belief or of the scaled likelihood. "
    "Use more with engine=sp.engines.Particles(draws=...), write hierarchical sites in non-centred form, or "
    'if the likelihood is flat along some direction, use reference="prior"'
)


class Layout(NamedTuple):
    anchors: Array  # (d, points), the last components' centres, from which peaks are sought again
    blend: Array  # the rule's last powers, a first guess at its next
    trials: Array


class _Round(NamedTuple):
    nodes: Nodes
    log_density: Array
    layout: Layout
    sample_share: Array
    improper: Array
    divergent: Array
    finished: Array
    number: Array


def _where_leading[Tree](flags: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(
        lambda a, b: jnp.where(flags.reshape(flags.shape + (1,) * (b.ndim - flags.ndim)), a, b),
        chosen,
        otherwise,
    )


def _joined(first: Components, second: Components) -> Components:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), first, second)


@dataclass(frozen=True)
class ParticleFilter(NodeFilter):
    draws: int  # for each island
    islands: int
    key: Array
    negligible_weight = 1e-7

    @property
    def _fixed(self) -> list[Blend]:
        return densities_used(self.needs)

    @property
    def _target_count(self) -> int:
        """The fixed densities and the rule's own, made up to a power of two with more of the last."""
        return 4 if len(self._fixed) < 4 else 8

    @property
    def _draws(self) -> int:
        return self.draws * self._target_count // 4

    @cached_property
    def _guided(self) -> bool:
        return may_hide_peaks(self.space.program)

    @property
    def _groups(self) -> int:
        return min(_GROUPS, self._draws // 2 // self._target_count)

    @property
    def _widest(self) -> Blend:
        return PRIOR if self.needs.mixes else BELIEF

    @property
    def prior(self) -> NodeBelief:
        """Its nodes only suggest where to look. Every trial draws its own."""
        draws = self._prior_draws(self.key, self._draws * self.islands)
        position = draws.reshape(len(draws), self._draws, 1, self.islands)
        log_prior = floored(self.space.log_prior(self.settings, position))
        log_drawn = floored(self.space.log_draw_density(self.settings, position))
        nodes = Nodes(
            position,
            -log_drawn * ~is_ruled_out(log_drawn) - jnp.log(self._draws),
            log_prior,
            jnp.zeros_like(log_prior),
        )
        layout = Layout(draws[:, : self._target_count * 2], jnp.array([0.5, 0, 0.5, 0.5]), jnp.asarray(0))
        return NodeBelief(
            nodes,
            log_prior,
            self.empty_history(self.islands, self.needs.capacity),
            layout,
        )

    def _prior_draws(self, key: Array, count: int) -> Array:
        return jnp.nan_to_num(
            self.space.draw_prior(self.settings.frozen(), key, count), posinf=30, neginf=-30
        )

    def _targets(self, history: Any, trial: Trial, blends: list[Blend]) -> Targets:
        belief, prior, likelihood, reference = jnp.asarray(blends, float).T[..., None]
        if self.needs.reference == "prior":
            prior += reference
        # With nothing observed there is no scaled likelihood, and the belief takes its place.
        unscaled = (reference > 0) & ~trial.observed
        return Targets(
            self.replay(history),
            trial,
            jnp.where(unscaled, 1, belief),
            jnp.where(unscaled, 0, prior),
            likelihood,
        )

    def place(self, belief: NodeBelief, trial: Trial, learn: Learn) -> Placement:
        history, layout = belief.history, belief.layout
        trial_key = jax.random.fold_in(self.key, layout.trials)
        each = self._draws * self.islands / self._target_count

        known_mass = weighted(belief.nodes, belief.log_density).log_normaliser

        def attempt(last: _Round) -> _Round:
            starting, drawing = jax.random.split(jax.random.fold_in(trial_key, last.number))
            blends = [*self._fixed, *[Blend(*last.layout.blend)] * (self._target_count - len(self._fixed))]
            targets = self._targets(history, trial, blends)
            count, slight = (_MANY_PEAKS, _VERY_SLIGHT) if self._guided else (_PEAKS, _SLIGHT)
            fit = fit_peaks(targets, self._starts(last, targets, starting), count, slight, self._guided)
            improper, divergent = self._tails(fit.components, history, trial)
            # Draws aimed at an improper density would be wasted, so they go to the belief.
            wasted = improper & jnp.asarray([blend is SCALED_LIKELIHOOD for blend in blends])
            fit = _where_leading(wasted, jax.tree.map(lambda part: part[:1], fit), fit)
            nodes = self._nodes(targets, fit, last.number, drawing)
            log_density = self.replay(history).log_belief(nodes.position)

            conditioning = self.on_present_nodes(
                NodeBelief(nodes, log_density, history, layout), trial, improper | divergent
            )
            blend = learn(self, conditioning)
            lost = self._has_lost_mass(conditioning.unmixed[0].log_normaliser - known_mass)
            share = jnp.where(lost, 0, conditioning.effective_sample_size(blend)[0] / each)
            centres = jnp.concatenate([fit.components.centre, fit.components.hypothesis], axis=-1)
            anchors = centres[:, :2].reshape(-1, len(nodes.position)).T
            powers = jnp.stack([jnp.mean(jnp.asarray(power, float)) for power in blend])
            new = Layout(anchors, jnp.where(trial.observed, powers, layout.blend), layout.trials + 1)
            finished = (share > _GOOD) | (last.number + 1 == _ROUNDS) | (improper & self.needs.must_scale)
            return _Round(nodes, log_density, new, share, improper, divergent, finished, last.number + 1)

        no = jnp.zeros((), bool)
        start = _Round(belief.nodes, belief.log_density, layout, jnp.zeros(()), no, no, no, jnp.asarray(0))
        end = lax.while_loop(lambda state: ~state.finished, attempt, start)
        unusable = (end.improper | end.divergent)[None]
        findings = [
            (DIVERGENT, end.divergent[None] & self.needs.must_scale),
            (_COLLAPSE, ~(end.sample_share > _COLLAPSED) & ~(unusable & self.needs.must_scale)),
        ]
        return Placement(NodeBelief(end.nodes, end.log_density, history, end.layout), unusable, findings)

    def summary(self, belief: NodeBelief, site: str, statistic: Statistic) -> Array:
        """A moment that diverges is infinite, or NaN if it is a mean with tails on both sides."""
        result = super().summary(belief, site, statistic)
        (latent,) = (latent for latent in self.space.sites if latent.name == site)
        extent = density_of(latent).extent
        # In a one-peak model, only a scale can give anything heavy tails.
        heavy = ("real", "half") if self._guided else ("half",)
        axes = [axis for axis, own in enumerate(self.space.extents) if own in heavy]
        if statistic not in ("mean", "sd") or extent not in ("real", "half") or not axes:
            return result
        frozen = lax.stop_gradient(belief)
        position, heights = frozen.nodes.position[:, :, 0, 0], frozen.log_present() + frozen.nodes.log_volume
        replay, centre = self._frozen()._present_replay(frozen), position[:, heights[:, 0, 0].argmax()]
        infinite = diverges(replay, centre, axes, latent.value, power=1 if statistic == "mean" else 2)
        two_sided = statistic == "mean" and extent == "real"
        beyond = jnp.nan if two_sided else jnp.inf * jnp.sign(lax.stop_gradient(result))
        return jnp.where(infinite[..., None], beyond, result)

    def _has_lost_mass(self, change: Array) -> Array:
        """Weights can be even and yet miss a whole region. Then two sets of draws disagree on the total."""
        if not self.space.prior_is_normalised:
            return jnp.asarray(False)
        return ~(jnp.abs(change.mean()) <= 0.02 + jnp.minimum(5 * change.std() / self.islands**0.5, 0.3))

    def _starts(self, last: _Round, targets: Targets, key: Array) -> Array:
        """The points from which peaks are sought, as (coordinates, targets, points)."""
        from_prior, from_belief, guiding = jax.random.split(key, 3)
        mass = weighted(last.nodes, last.log_density).mass[:, 0, 0]
        count = _MANY_PEAKS if self._guided else _STARTS
        held = last.nodes.position[:, resample(from_belief, jnp.log(mass), count), 0, 0]
        drawn = self._prior_draws(from_prior, count)
        parts = [held, drawn]
        if self._guided:
            guided = guided_starts(self.space, targets.trial, targets.replay.history, held, drawn, guiding)
            parts = [held[:, :: count // _STARTS], self._dispersed(drawn), self._last_peaks(last), guided]
        starts = jnp.concatenate([last.layout.anchors, *parts], axis=1)
        return jnp.broadcast_to(starts[:, None], (len(starts), self._target_count, starts.shape[1]))

    def _dispersed(self, drawn: Array) -> Array:
        """Draws from the prior, of which half are moved outwards, with each hypothesis in turn."""
        choices, continuous = self.space.choices, drawn[: len(self.space.extents)]
        centre, index = continuous.mean(axis=1, keepdims=True), np.arange(drawn.shape[1])
        spread = centre + (continuous - centre) * np.where(index < len(index) // 2, 1, _OVERDISPERSION)
        return jnp.vstack(
            [spread, *(np.unravel_index(index % math.prod(choices), choices) if choices else ())]
        )

    def _last_peaks(self, last: _Round) -> Array:
        """The highest node at each peak of the rule's target, whose first groups have one peak each."""
        size, rows = self._draws // 2 // self._target_count, slice(None, self._draws // 2)
        position = last.nodes.position[:, rows][:, -size:].reshape(len(last.nodes.position), self._groups, -1)
        highest = last.log_density[rows][-size:].reshape(self._groups, -1).argmax(axis=1)
        return position[:, jnp.arange(self._groups), highest][:, :_MANY_PEAKS]

    def _nodes(self, targets: Targets, fit: Fit, attempt: Array, key: Array) -> Nodes:
        sample = self._sample_many_peaks if self._guided else self._sample_few_peaks
        position, log_weight = (part[..., None, :] for part in sample(targets, fit, attempt, key))
        log_volume = floored(log_weight + self.space.log_jacobian(self.settings, position))
        log_prior = floored(self.space.log_prior(self.settings, position))
        return Nodes(position, log_volume, log_prior, jnp.zeros_like(log_volume))

    def _sample_few_peaks(
        self, targets: Targets, fit: Fit, attempt: Array, key: Array
    ) -> tuple[Array, Array]:
        drawing, tempering, defending, from_prior = jax.random.split(key, 4)
        cauchy, rest = self._from_cauchy(fit, defending, self._draws // 8), self._draws * 7 // 8

        def at_peaks() -> tuple[Array, Array]:
            components = jax.tree.map(lambda part: part[:, : _PEAKS // 2], fit.components)
            return pooled([from_tables(components, drawing, rest, self.islands), cauchy])

        def with_tempering() -> tuple[Array, Array]:
            fitted = self._tempered(targets, fit, tempering)
            # On the last attempt the wider copies give way to tempering, but the peaks themselves stay.
            kept = ~fit.peakless[:, None] & ((attempt < _ROUNDS - 1) | (fit.shares > 0))
            both = _joined(_where_leading(kept, fit.components, fitted), fitted)
            # Only the prior itself has the shape of a funnel's neck, so it gives some of the draws.
            unit = 2 * _PEAKS * self._target_count
            tabulated = (rest - self._draws // 4 * self.space.prior_is_normalised) // unit * unit
            tables = from_tables(both, drawing, tabulated, self.islands)
            if self.space.prior_is_normalised:
                return pooled([tables, cauchy, self._from_prior(from_prior, rest - tabulated)])
            return pooled([tables, self._from_cauchy(fit, defending, self._draws - tabulated)])

        unserved = fit.peakless | (fit.shares[:, _PEAKS // 2 :].sum(axis=1) > 0.01)
        return lax.cond((attempt >= _PEAK_ROUNDS) | unserved.any(), with_tempering, at_peaks)

    def _sample_many_peaks(
        self, targets: Targets, fit: Fit, attempt: Array, key: Array
    ) -> tuple[Array, Array]:
        drawing, tempering, defending, from_prior, crossing = jax.random.split(key, 5)
        components, shares = fit.components, fit.shares
        if not self.space.choices:  # Tempering moves only continuous coordinates.
            tempers = (attempt >= _PEAK_ROUNDS) | fit.peakless.any()
            unused = jax.tree.map(lambda part: part[:, :_PEAKS], components)
            fitted = lax.cond(tempers, lambda: self._tempered(targets, fit, tempering), lambda: unused)
            components = _joined(components, fitted)
            shares = jnp.concatenate([shares, jnp.full((len(shares), _PEAKS), tempers / _PEAKS)], axis=1)
        assert fit.product
        prior_count = self._draws // 8 * self.space.prior_is_normalised
        return pooled(
            [
                from_tables(
                    components, drawing, self._draws // 2, self.islands, allocate(shares, self._groups)
                ),
                from_product(fit.product, crossing, self._draws // 4, self.islands),
                self._from_cauchy(fit, defending, self._draws // 4 - prior_count),
                *([self._from_prior(from_prior, prior_count)] if prior_count else []),
            ]
        )

    def _tempered(self, targets: Targets, fit: Fit, key: Array) -> Components:
        """Components fitted to a tempered population. The peaks' stand in for any that fail."""
        seeding, moving = jax.random.split(key)
        fitted = fit_mixture(temper(targets, self._prior_draws(seeding, POPULATION), moving), _PEAKS)
        peaks = jax.tree.map(lambda part: part[:, :_PEAKS], fit.components)
        return _where_leading(jnp.isfinite(fitted.factor).all(axis=(-2, -1)), fitted, peaks)

    def _from_cauchy(self, fit: Fit, key: Array, count: int) -> Source:
        """About the main peaks of the beliefs before and after the trial."""
        pair = jnp.array([self._fixed.index(self._widest), self._target_count - 1])
        return from_cauchy(jax.tree.map(lambda part: part[pair, 0], fit.components), key, count, self.islands)

    def _from_prior(self, key: Array, count: int) -> Source:
        space, settings = self.space, self.settings
        return Source(
            self._prior_draws(key, count * self.islands).reshape(-1, count, self.islands),
            lambda at: floored(space.log_draw_density(settings, at) + space.log_jacobian(settings, at)),
        )

    def _tails(self, components: Components, history: Any, trial: Trial) -> tuple[Array, Array]:
        """Whether the scaled likelihood, and whether a divergence that involves it, runs off to infinity."""
        if not self.needs.scaled_likelihood:
            return jnp.asarray(False), jnp.asarray(False)
        pair = jnp.array([self._fixed.index(self._widest), self._fixed.index(SCALED_LIKELIHOOD)])
        main = jax.tree.map(lambda part: part[pair, :1], components)
        others = self._targets(history, trial, [SCALED_LIKELIHOOD, self._widest])
        improper, divergent = examine_tails(main, others, self.needs)
        return improper & trial.observed[0], divergent & trial.observed[0]
