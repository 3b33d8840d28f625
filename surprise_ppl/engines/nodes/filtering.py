"""An engine of nodes at work: what it refuses, its steps from trial to trial, and its summaries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.interface import (
    LEAK,
    LEARN,
    MIX,
    POSTERIOR,
    Cost,
    Engine,
    Forgetting,
    Learn,
    Needs,
    Reference,
    Statistic,
    block_refusal,
    is_constant,
    uses_scaled_likelihood,
)
from surprise_ppl.engines.nodes.conditioning import (
    NodeBelief,
    NodeConditioning,
    circular_moments,
    expectation,
    integral,
    root,
    times,
    weighted,
)
from surprise_ppl.engines.nodes.history import (
    History,
    RegimeReplay,
    Regimes,
    Replay,
    StepReplay,
    Steps,
    TemperedReplay,
    with_slope,
)
from surprise_ppl.engines.nodes.space import Space, density_of, floored
from surprise_ppl.model.functions import Query
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Finding, Trial
from surprise_ppl.numerics.newton import climb


@dataclass(frozen=True)
class NodeEngine(Engine):
    space: Space
    reason: str  # why it was chosen
    fallback: Engine | None

    def cost(self, needs: Needs) -> Cost:
        return Cost(batched=False, slow=True, remembers=True)

    def is_worthwhile(self, query: Query, reference: Reference) -> bool:
        return not (uses_scaled_likelihood(query) and reference == "flat" and self.space.underdetermined)

    @property
    def class_axes(self) -> Mapping[str, bool]:
        site = self.space.program.observed[0]
        mean = density_of(site).get("mean")
        has_classes = mean is not None and self.space.program.graph.shape(mean) != site.shape
        found = {site.name: has_classes or site.label == "Multinomial"}
        form = self.space.program.forms.get(dict(site.parameters).get("probs", -1))
        # Markers stand for coordinates here, so a site is matched by its slot, not by its form.
        return found | {
            s.name: found[site.name] and bool(form) and self._is_probs(s) for s in self.space.sites
        }

    def _is_probs(self, latent: Site) -> bool:
        graph, slot = self.space.program.graph, self.space.program.observed[0]["probs"]
        while slot != latent.value and (step := graph.producers.get(slot)):
            if step.name not in ("broadcast_in_dim", "squeeze", "dynamic_slice", "convert_element_type"):
                return False
            slot = step.inputs[0]
        return slot == latent.value

    def refusal(self, query: Query) -> str | None:
        observed, pair = self.space.program.observed[0], query.about if query.name == "divergence" else ()
        if query == Query(MIX, (1,)):
            return (
                "the reduced Bayesian model, which has one component, needs the conjugate engine. Another "
                f"would run because {self.reason}. It runs ChangePoint exactly, if you leave `components` out"
            )
        if refused := block_refusal(self.space.program.site_of_blocks, query):
            return refused
        if query.name.startswith("prediction") and density_of(observed).get("mean") is None:
            return f"NumPyro gives no mean for site {observed.name!r} ({observed.label})"
        if not self.space.extents:
            return None
        if query.name == "summary" and query.about[2] == "mode" and len(self.space.sites) > 1:
            return "the mode of one site among several has no accurate estimate. Use its mean"
        if pair[:1] == ("prior",) or (pair[:1] == ("scaled_likelihood",) and pair[1] != "belief"):
            return (
                "that divergence may be infinite in its tails, which only the conjugate engine would notice"
            )
        return None

    def stronger(self) -> Engine | None:
        return self.fallback


class Targets(NamedTuple):
    """Several densities. Positions are (coordinates, targets, points), and powers (targets, 1)."""

    replay: Replay
    trial: Trial
    belief: Array
    prior: Array
    likelihood: Array
    jacobian: float = 1.0

    def log_prior(self, position: Array) -> Array:
        space, settings = self.replay.space, self.replay.settings
        return floored(space.log_prior(settings, position) + space.log_jacobian(settings, position))

    def _rest(self, position: Array) -> Array:
        space, settings = self.replay.space, self.replay.settings
        return (
            self.prior * floored(space.log_prior(settings, position))
            + self.likelihood * floored(space.log_likelihood(self.trial, position)[0])
            + self.jacobian * floored(space.log_jacobian(settings, position))
        )

    def log_density(self, position: Array) -> Array:
        return self.belief * self.replay.log_belief(position, pooled=True) + self._rest(position)

    def log_density_and_slope(self, position: Array) -> tuple[Array, Array]:
        parts = zip(self.replay.log_belief_and_slope(position), with_slope(self._rest, position), strict=True)
        value, slope = (jnp.where(self.belief != 0, self.belief * past, 0) + rest for past, rest in parts)
        return value, slope


class Placement(NamedTuple):
    """A belief on nodes that suit a trial."""

    belief: NodeBelief
    improper: Array
    findings: Sequence[Finding]
    likelihood_ceiling: Array | None = None


@jax.custom_jvp
def with_gradient_of(value: Array, other: Array) -> Array:
    """`other` is computed only if a gradient is taken."""
    return value


with_gradient_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


@dataclass(frozen=True)
class NodeFilter:
    """A subclass says where the nodes go."""

    space: Space
    settings: Trial
    needs: Needs
    negligible_weight: ClassVar[float]  # of a past trial

    @property
    def prior(self) -> NodeBelief:
        raise NotImplementedError

    def place(self, belief: NodeBelief, trial: Trial, learn: Learn) -> Placement:
        """Nodes for this trial. Nothing that it is given has a gradient."""
        raise NotImplementedError

    @property
    def _kinds(self) -> tuple[Any, Any]:
        """The simplest history that can describe the rule's beliefs, and its replay."""
        if not self.needs.mixes:
            return History, TemperedReplay
        plain = Query(LEARN, POSTERIOR) in self.needs.queries and not self.needs.asks(LEAK)
        return (Regimes, RegimeReplay) if plain else (Steps, StepReplay)

    def empty_history(self, islands: int, capacity: int) -> Any:
        return self._kinds[0].empty(self.settings, self.needs, islands, capacity)

    def replay(self, history: Any) -> Replay:
        """Of a belief's `log_density`, which leaves out a pending hazard."""
        return self._kinds[1](self.space, self.settings, history, self.negligible_weight)

    def _present_replay(self, belief: NodeBelief) -> Replay:
        replay: Any = self.replay(belief.history)
        return replace(replay, shares=belief.shares()) if self.needs.mixes else replay

    def resumed(self, leaves: Sequence[Array]) -> tuple[NodeBelief, Array] | None:
        """A saved belief, and whether this model gives the densities that it holds on its nodes."""
        if not self.space.extents:
            return None
        structure: Any = jax.tree.structure(self.prior._replace(ceilings=None))
        belief = structure.unflatten(leaves[: structure.num_leaves])
        position, matters = belief.nodes.position, weighted(belief.nodes, belief.log_density).mass > 1e-9
        gaps = (
            self.space.log_prior(self.settings, position) - belief.nodes.log_prior,
            self.replay(belief.history).log_belief(position) - belief.log_density,
        )
        return belief, jnp.where(matters, jnp.abs(jnp.stack(gaps)) < 1e-4, True).all()

    def on_present_nodes(self, belief: NodeBelief, trial: Trial, improper: Any = False) -> NodeConditioning:
        """The trial's likelihood on the nodes that the belief has."""
        log_likelihood = self.space.log_likelihood(trial, belief.nodes.position)[0]
        return NodeConditioning(self.space, self.needs, belief, trial, log_likelihood, jnp.asarray(improper))

    def predict(self, belief: NodeBelief, forgetting: Forgetting, trial: Trial) -> NodeBelief:
        """A hazard stays pending, since the mixture's parts are normalised on the next trial's nodes."""
        if not is_constant(forgetting.retention, 1):
            belief = self._leaked(belief, forgetting.retention)
        return (
            belief._replace(history=belief.history.mixed(forgetting.hazard)) if self.needs.mixes else belief
        )

    def _leaked(self, belief: NodeBelief, retention: Array | float) -> NodeBelief:
        def faded(own: Array, prior: Array) -> Array:
            return floored(retention * own + (1 - retention) * prior)

        if ceilings := belief.ceilings:
            ceilings = ceilings._replace(belief=jax.lax.stop_gradient(faded(ceilings.belief, ceilings.prior)))
        log_density = faded(belief.log_density, belief.nodes.log_prior)
        return belief._replace(
            log_density=log_density, history=belief.history.faded(retention), ceilings=ceilings
        )

    def condition_on(self, belief: NodeBelief, trial: Trial, learn: Learn) -> NodeConditioning:
        improper, findings, ceiling = jnp.zeros(1, bool), list[Finding](), None
        if self.space.extents:
            frozen, frozen_learn = jax.lax.stop_gradient((belief, learn))
            placed, improper, found, ceiling = self._frozen().place(frozen, trial.frozen(), frozen_learn)
            belief, findings = placed._replace(history=belief.history), list(found)
        log_likelihood = self.space.log_likelihood(trial.frozen(), belief.nodes.position)[0]
        if self.needs.gradients:
            belief, log_likelihood = self._with_gradients(belief, trial, log_likelihood)
        return NodeConditioning(
            self.space, self.needs, belief, trial, log_likelihood, improper, findings, ceiling
        )

    def _frozen(self) -> NodeFilter:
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
        log_likelihood = with_gradient_of(log_likelihood, space.log_likelihood(trial, position)[0])
        if not space.extents:
            return belief, log_likelihood
        nodes = nodes._replace(
            log_prior=with_gradient_of(nodes.log_prior, space.log_prior(self.settings, position)),
            log_volume=with_gradient_of(nodes.log_volume, space.log_jacobian(self.settings, position)),
        )
        replayed = self.replay(belief.history).differentiable_log_belief(position)
        return belief._replace(
            nodes=nodes, log_density=with_gradient_of(belief.log_density, replayed)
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
        return root(expectation(nodes, mass, (values - centre) ** 2))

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
        if self.needs.gradients:  # One more Newton step has the implicit function's gradient.
            replay = self._present_replay(belief)
            slope = jax.grad(lambda at: replay.differentiable_log_belief(at).mean())(position)
            step = jax.scipy.linalg.cho_solve((peak.factor[0, 0], True), slope[:, 0])
            position = with_gradient_of(position, step[:, None])
        return self.space.value(self.settings, site.value, position)[..., 0, :]


def _at_peak(position: Array, heights: Array) -> Array:
    """Each island's highest node, as (coordinates, islands)."""
    islands = heights.shape[-1]
    best = heights.reshape(-1, islands).argmax(axis=0)
    return position.reshape(len(position), -1, islands)[:, best, jnp.arange(islands)]
