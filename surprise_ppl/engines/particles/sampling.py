"""Drawing each trial's nodes: from the targets' peaks, and by tempering if that serves them badly."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.interface import BELIEF, PRIOR, SCALED_LIKELIHOOD, Blend, Learner
from surprise_ppl.engines.model.trial import Fault, Trial
from surprise_ppl.engines.nodes.belief import NodeBelief, Nodes, weighted
from surprise_ppl.engines.nodes.beliefs import NodeBeliefs, Placement
from surprise_ppl.engines.nodes.climbing import Targets
from surprise_ppl.engines.nodes.encounter import DIVERGENT, densities_used
from surprise_ppl.engines.nodes.space import floored, is_ruled_out
from surprise_ppl.engines.particles.laplace import Fit, fit_peaks
from surprise_ppl.engines.particles.proposal import Components, draw, log_proposal
from surprise_ppl.engines.particles.tails import examine_tails
from surprise_ppl.engines.particles.tempering import POPULATION, fit_mixture, resample, temper

# Effective sample sizes, as shares of the draws that are aimed at one target.
_GOOD, _COLLAPSED = 0.3, 0.02
_PEAK_ROUNDS, _ROUNDS = 2, 4  # the third adds tempering, and the last distrusts the peaks
_PEAKS = 4  # components for each target at its peaks; without tempering, half as many
_STARTS = 4  # from the prior, and as many from the belief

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


@dataclass(frozen=True)
class ParticleBeliefs(NodeBeliefs):
    draws: int  # for each island
    islands: int
    key: Array
    negligible_weight = 1e-7

    @property
    def _fixed(self) -> list[Blend]:
        return densities_used(self.demands)

    @property
    def _target_count(self) -> int:
        """The fixed densities and the rule's own, made up to a power of two with more of the last."""
        return 4 if len(self._fixed) < 4 else 8

    @property
    def _draws(self) -> int:
        return self.draws * self._target_count // 4

    @property
    def prior(self) -> NodeBelief:
        """Its nodes only suggest where to look. Every trial draws its own."""
        draws = self._prior_draws(self.key, self._draws * self.islands)
        position = draws.reshape(len(draws), self._draws, 1, self.islands)
        log_prior = floored(self.space.log_prior(self.settings, position))
        nodes = Nodes(
            position,
            -log_prior * ~is_ruled_out(log_prior) - jnp.log(self._draws),
            log_prior,
            jnp.zeros_like(log_prior),
        )
        layout = Layout(draws[:, : self._target_count * 2], jnp.array([0.5, 0, 0.5, 0.5]), jnp.asarray(0))
        return NodeBelief(
            nodes,
            log_prior,
            self.empty_history(self.islands, self.demands.capacity),
            layout,
        )

    def _prior_draws(self, key: Array, count: int) -> Array:
        return jnp.nan_to_num(
            self.space.draw_prior(self.settings.frozen(), key, count), posinf=30, neginf=-30
        )

    def _targets(self, history: Any, trial: Trial, blends: list[Blend]) -> Targets:
        belief, prior, likelihood, reference = jnp.asarray(blends, float).T[..., None]
        if self.demands.reference == "prior":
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

    def place(self, belief: NodeBelief, trial: Trial, rule: Learner) -> Placement:
        history, layout = belief.history, belief.layout
        trial_key = jax.random.fold_in(self.key, layout.trials)
        each = self._draws * self.islands / self._target_count

        known_mass = weighted(belief.nodes, belief.log_density).log_normaliser

        def attempt(last: _Round) -> _Round:
            starting, drawing = jax.random.split(jax.random.fold_in(trial_key, last.number))
            blends = [*self._fixed, *[Blend(*last.layout.blend)] * (self._target_count - len(self._fixed))]
            targets = self._targets(history, trial, blends)
            fit = fit_peaks(targets, self._starts(last, starting), _PEAKS)
            improper, divergent = self._tails(fit.components, history, trial)
            # Draws aimed at an improper density would be wasted, so they go to the belief.
            wasted = improper & jnp.asarray([blend is SCALED_LIKELIHOOD for blend in blends])
            fit = _where_leading(wasted, jax.tree.map(lambda part: part[:1], fit), fit)
            nodes = self._nodes(targets, fit, last.number, drawing)
            log_density = self.replay(history).log_belief(nodes.position)

            encounter = self.encounter(
                NodeBelief(nodes, log_density, history, layout), trial, improper | divergent
            )
            blend, _ = rule.learn(encounter)
            lost = self._has_lost_mass(encounter.unmixed[0].log_normaliser - known_mass)
            share = jnp.where(lost, 0, encounter.effective_sample_size(blend)[0] / each)
            anchors = fit.components.centre[:, :2].reshape(-1, len(nodes.position)).T
            powers = jnp.stack([jnp.mean(jnp.asarray(power, float)) for power in blend])
            new = Layout(anchors, jnp.where(trial.observed, powers, layout.blend), layout.trials + 1)
            finished = (share > _GOOD) | (last.number + 1 == _ROUNDS) | (improper & self.demands.must_scale)
            return _Round(nodes, log_density, new, share, improper, divergent, finished, last.number + 1)

        no = jnp.zeros((), bool)
        start = _Round(belief.nodes, belief.log_density, layout, jnp.zeros(()), no, no, no, jnp.asarray(0))
        end = lax.while_loop(lambda state: ~state.finished, attempt, start)
        unusable = (end.improper | end.divergent)[None]
        findings = [
            (DIVERGENT, end.divergent[None] & self.demands.must_scale),
            (_COLLAPSE, ~(end.sample_share > _COLLAPSED) & ~(unusable & self.demands.must_scale)),
        ]
        return Placement(NodeBelief(end.nodes, end.log_density, history, end.layout), unusable, findings)

    def _has_lost_mass(self, change: Array) -> Array:
        """Weights can be even and yet miss a whole region. Then two sets of draws disagree on the total."""
        if not self.space.prior_is_normalised:
            return jnp.asarray(False)
        return ~(jnp.abs(change.mean()) <= 0.02 + jnp.minimum(5 * change.std() / self.islands**0.5, 0.3))

    def _starts(self, last: _Round, key: Array) -> Array:
        from_prior, from_belief = jax.random.split(key)
        mass = weighted(last.nodes, last.log_density).mass[:, 0, 0]
        held = last.nodes.position[:, resample(from_belief, jnp.log(mass), _STARTS), 0, 0]
        starts = jnp.concatenate([last.layout.anchors, held, self._prior_draws(from_prior, _STARTS)], axis=1)
        return jnp.broadcast_to(starts[:, None], (len(starts), self._target_count, starts.shape[1]))

    def _nodes(self, targets: Targets, fit: Fit, attempt: Array, key: Array) -> Nodes:
        drawing, seeding, moving, defending = jax.random.split(key, 4)

        def drawn(components: Components, from_prior: int = 0) -> tuple[Array, Array]:
            flat = jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), components)
            position = draw(flat, drawing, self._draws - from_prior, self.islands)[:, :, None]
            if not from_prior:
                return position, -log_proposal(flat, position) - jnp.log(self._draws)
            others = self._prior_draws(defending, from_prior * self.islands)
            position = jnp.concatenate([position, others.reshape(-1, from_prior, 1, self.islands)], axis=1)
            return position, -jnp.logaddexp(
                log_proposal(flat, position) + jnp.log(self._draws - from_prior),
                targets.log_prior(position) + jnp.log(from_prior),
            )

        def with_tempering() -> tuple[Array, Array]:
            fitted = fit_mixture(temper(targets, self._prior_draws(seeding, POPULATION), moving), _PEAKS)
            fitted = _where_leading(jnp.isfinite(fitted.factor).all(axis=(-2, -1)), fitted, fit.components)
            trusted = (fit.unserved < 1) & (attempt < _ROUNDS - 1)  # a false peak would do harm
            peaks = _where_leading(trusted, fit.components, fitted)
            both = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), peaks, fitted)
            # Only the prior itself has the shape of a funnel's neck, so it gives some of the draws.
            count = 2 * _PEAKS * self._target_count
            return drawn(both, self._draws // 4 // count * count * self.space.prior_is_normalised)

        position, log_weight = lax.cond(
            (attempt >= _PEAK_ROUNDS) | (fit.unserved.max() > 0.01),
            with_tempering,
            lambda: drawn(jax.tree.map(lambda part: part[:, : _PEAKS // 2], fit.components)),
        )
        log_volume = floored(log_weight + self.space.log_jacobian(self.settings, position))
        log_prior = floored(self.space.log_prior(self.settings, position))
        return Nodes(position, log_volume, log_prior, jnp.zeros_like(log_volume))

    def _tails(self, components: Components, history: Any, trial: Trial) -> tuple[Array, Array]:
        """Whether the scaled likelihood, and whether a divergence that involves it, runs off to infinity."""
        if not self.demands.scaled_likelihood:
            return jnp.asarray(False), jnp.asarray(False)
        widest = PRIOR if self.demands.mixes else BELIEF
        pair = jnp.array([self._fixed.index(widest), self._fixed.index(SCALED_LIKELIHOOD)])
        main = jax.tree.map(lambda part: part[pair, :1], components)
        others = self._targets(history, trial, [SCALED_LIKELIHOOD, widest])
        improper, divergent = examine_tails(main, others, self.demands)
        return improper & trial.observed[0], divergent & trial.observed[0]
