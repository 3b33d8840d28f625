"""An engine of nodes at work on one model: forgetting, meeting trials, and summarising."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import Demands, Learner, Statistic
from surprise_ppl.engines.nodes.belief import (
    NodeBelief,
    circular_moments,
    expectation,
    integral,
    times,
    weighted,
)
from surprise_ppl.engines.nodes.encounter import NodeEncounter
from surprise_ppl.engines.nodes.history import History, TemperedReplay
from surprise_ppl.engines.nodes.regimes import RegimeReplay, Regimes
from surprise_ppl.engines.nodes.replay import Replay
from surprise_ppl.engines.nodes.space import Space, density_of, floored
from surprise_ppl.engines.nodes.targets import Targets
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Finding, Trial
from surprise_ppl.numerics.newton import climb


class Placement(NamedTuple):
    """A belief on nodes that suit a trial."""

    belief: NodeBelief
    improper: Array
    findings: Sequence[Finding]
    likelihood_ceiling: Array | None = None


@jax.custom_jvp
def _with_gradient_of(value: Array, other: Array) -> Array:
    """`other` is computed only if a gradient is taken."""
    return value


_with_gradient_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


@dataclass(frozen=True)
class NodeBeliefs:
    """A subclass says where the nodes go."""

    space: Space
    settings: Trial
    demands: Demands
    negligible_weight: ClassVar[float]  # of a past trial

    @property
    def prior(self) -> NodeBelief:
        raise NotImplementedError

    def place(self, belief: NodeBelief, trial: Trial, rule: Learner) -> Placement:
        """Nodes for this trial. Nothing that it is given has a gradient."""
        raise NotImplementedError

    def empty_history(self, islands: int, capacity: int) -> History | Regimes:
        return (Regimes if self.demands.mixes else History).empty(
            self.settings, self.demands, islands, capacity
        )

    def replay(self, history: History | Regimes) -> Replay:
        """Of a belief's `log_density`."""
        kind = RegimeReplay if self.demands.mixes else TemperedReplay
        return kind(self.space, self.settings, history, self.negligible_weight)

    def _present_replay(self, belief: NodeBelief) -> Replay:
        replay = self.replay(belief.history)
        return replace(replay, shares=belief.shares()) if isinstance(replay, RegimeReplay) else replay

    def resumed(self, leaves: Sequence[Array]) -> tuple[NodeBelief, Array]:
        """A saved belief, and whether this model gives the densities that it holds on its nodes."""
        structure: Any = jax.tree.structure(self.prior._replace(ceilings=None))
        belief = structure.unflatten(leaves[: structure.num_leaves])
        position, matters = belief.nodes.position, weighted(belief.nodes, belief.log_density).mass > 1e-9
        gaps = (
            self.space.log_prior(self.settings, position) - belief.nodes.log_prior,
            self.replay(belief.history).log_belief(position) - belief.log_density,
        )
        return belief, jnp.where(matters, jnp.abs(jnp.stack(gaps)) < 1e-4, True).all()

    def encounter(self, belief: NodeBelief, trial: Trial, improper: Any = False) -> NodeEncounter:
        """The encounter on the belief's present nodes."""
        log_likelihood = self.space.log_likelihood(trial, belief.nodes.position)[0]
        return NodeEncounter(self.space, self.demands, belief, trial, log_likelihood, jnp.asarray(improper))

    def forget(self, belief: NodeBelief, retention: Array) -> NodeBelief:
        def faded(own: Array, prior: Array) -> Array:
            return floored(retention * own + (1 - retention) * prior)

        if ceilings := belief.ceilings:
            ceilings = ceilings._replace(belief=jax.lax.stop_gradient(faded(ceilings.belief, ceilings.prior)))
        log_density = faded(belief.log_density, belief.nodes.log_prior)
        return belief._replace(
            log_density=log_density, history=belief.history.faded(retention), ceilings=ceilings
        )

    def mix(self, belief: NodeBelief, hazard: Array) -> NodeBelief:
        return belief._replace(history=belief.history.mixed(hazard))

    def meet(self, belief: NodeBelief, trial: Trial, rule: Learner) -> NodeEncounter:
        improper, findings, ceiling = jnp.zeros(1, bool), list[Finding](), None
        if self.space.extents:
            frozen, frozen_rule = jax.lax.stop_gradient((belief, rule))
            placed, improper, found, ceiling = self._frozen().place(frozen, trial.frozen(), frozen_rule)
            belief, findings = placed._replace(history=belief.history), list(found)
        log_likelihood = self.space.log_likelihood(trial.frozen(), belief.nodes.position)[0]
        if self.demands.gradients:
            belief, log_likelihood = self._with_gradients(belief, trial, log_likelihood)
        return NodeEncounter(
            self.space, self.demands, belief, trial, log_likelihood, improper, findings, ceiling
        )

    def _frozen(self) -> NodeBeliefs:
        return replace(self, settings=self.settings.frozen())

    def _with_gradients(
        self, belief: NodeBelief, trial: Trial, log_likelihood: Array
    ) -> tuple[NodeBelief, Array]:
        """Nodes stay put under differentiation. One whose values overflow borrows another's gradient."""
        nodes, space = belief.nodes, self.space
        limit = float(jnp.finfo(log_likelihood.dtype).max) ** 0.2
        values = jax.lax.stop_gradient(
            [belief.log_density, nodes.log_prior, log_likelihood, nodes.log_volume]
        )
        tame = (jnp.abs(jnp.stack(values)) < limit).all(axis=0)
        best = _at_peak(nodes.position, jnp.where(tame, values[0] + values[2], -jnp.inf))
        position = jnp.where(tame, nodes.position, best[:, None, None]) if space.extents else nodes.position
        log_likelihood = _with_gradient_of(log_likelihood, space.log_likelihood(trial, position)[0])
        if not space.extents:
            return belief, log_likelihood
        nodes = nodes._replace(
            log_prior=_with_gradient_of(nodes.log_prior, space.log_prior(self.settings, position)),
            log_volume=_with_gradient_of(nodes.log_volume, space.log_jacobian(self.settings, position)),
        )
        replayed = self.replay(belief.history).differentiable_log_belief(position)
        return belief._replace(
            nodes=nodes, log_density=_with_gradient_of(belief.log_density, replayed)
        ), log_likelihood

    def entropy(self, belief: NodeBelief) -> Array:
        density = weighted(belief.nodes, belief.log_present())
        return -integral(times(density.mass, density.log_density))

    def summary(self, belief: NodeBelief, site: str, statistic: Statistic) -> Array:
        (latent,) = (latent for latent in self.space.sites if latent.name == site)
        if statistic == "mode":
            return self._mode(belief, latent)
        density, nodes = density_of(latent), belief.nodes
        mass = weighted(nodes, belief.log_present()).mass
        values = self.space.value(self.settings, latent.value, nodes.position)
        if statistic == "probabilities":
            choices = self.settings.model.value(density["values"])[:, None, None]
            return integral(mass * (jnp.expand_dims(values, -4) == choices))
        if density.get("period") is not None:
            circle = (self.settings.model.value(density[name]) for name in ("period", "low"))
            return circular_moments(mass, values, *circle)[statistic == "sd"]
        if statistic == "mean":
            return expectation(nodes, mass, values)
        centre = jax.lax.stop_gradient(integral(times(mass, values)))[..., None, None, :]
        variance = expectation(nodes, mass, (values - centre) ** 2)
        return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))

    def _mode(self, belief: NodeBelief, site: Site) -> Array:
        nodes = belief.nodes
        if not self.space.extents:
            index = jnp.argmax(self.summary(belief, site.name, "probabilities"), axis=-2)
            return self.settings.model.value(density_of(site)["values"])[index, 0].astype(float)
        reached = jnp.where(floored(nodes.log_volume) > -1e30, belief.log_present(), -jnp.inf)
        start = _at_peak(nodes.position, reached)[:, :1, None]
        frozen, one = self._frozen(), jnp.ones((1, 1))
        replay = frozen._present_replay(jax.lax.stop_gradient(belief))
        peak = climb(
            Targets(replay, frozen.settings, one, 0 * one, 0 * one, jacobian=0.0), start, enough=1e-12
        )
        position = peak.position
        if self.demands.gradients:  # by the implicit function theorem, through one more Newton step
            replay = self._present_replay(belief)
            slope = jax.grad(lambda at: replay.differentiable_log_belief(at).mean())(position)
            step = jax.scipy.linalg.cho_solve((peak.factor[0, 0], True), slope[:, 0])
            position = _with_gradient_of(position, step[:, None])
        return self.space.value(self.settings, site.value, position)[..., 0, :]


def _at_peak(position: Array, heights: Array) -> Array:
    """Each island's highest node, as (coordinates, islands)."""
    islands = heights.shape[-1]
    best = heights.reshape(-1, islands).argmax(axis=0)
    return position.reshape(len(position), -1, islands)[:, best, jnp.arange(islands)]
