"""A moving belief on one trial, and the checks on its accuracy.

Two filters run side by side, one on coarse nodes and one on fine nodes that also reach further. The fine one
gives the results. Their difference holds the errors of all trials so far, and must stay small.
"""

import functools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.grid.hidden_peaks import bounded
from surprise_ppl.engines.grid.lines import LOWEST, Line
from surprise_ppl.engines.interface import (
    BELIEF,
    DENSITIES,
    POSTERIOR,
    SCALED_LIKELIHOOD,
    Blend,
    Forgetting,
    Statistic,
    is_constant,
)
from surprise_ppl.engines.nodes.conditioning import (
    DIVERGENT,
    NodeBelief,
    NodeConditioning,
    Nodes,
    integral,
    rim_share,
    times,
    weighted,
)
from surprise_ppl.engines.nodes.filtering import NodeFilter, with_gradient_of
from surprise_ppl.engines.nodes.history import Shares
from surprise_ppl.engines.nodes.space import density_of, floored, is_ruled_out
from surprise_ppl.engines.predictive import Predictives
from surprise_ppl.model.functions import Query
from surprise_ppl.model.guides import may_hide_peaks
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics.arrays import select
from surprise_ppl.numerics.circle import wrapped

_UNRESOLVED = Fault(
    "The grid can't follow this moving belief to its accuracy with the nodes that it has. Give it more with "
    'engine=sp.engines.Grid(boxes=...), leave any sd out of `outputs`, or use engine="particles"',
    retry=True,
)


class MovingBelief(NamedTuple):
    """Log densities have an axis for each site, and are densities of the grid's coordinates."""

    knots: tuple[Array, ...]  # of each continuous axis
    coarse: Array
    fine: Array


class Tensor(NamedTuple):
    """Every combination of the nodes of some lines."""

    lines: list[Line]
    nodes: Nodes
    log_jacobian: Array  # from the grid's coordinates to the sites as the model declares them

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(line.nodes) for line in self.lines)

    def declared(self, log_density: Array) -> Array:
        return floored(log_density.reshape(self.log_jacobian.shape) - self.log_jacobian)

    def held(self, declared: Array) -> Array:
        return jnp.maximum(declared + self.log_jacobian, LOWEST).reshape(self.shape)


class MovingConditioning(NodeConditioning):
    """The stepped belief, after the rule's leak and hazard, with the trial's likelihood."""

    def __init__(
        self,
        owner: NodeFilter,
        mesh: Tensor,
        stepped: Array,
        forgetting: Forgetting,
        trial: Trial,
        improper: Array,
    ) -> None:
        self.owner, self.mesh, nodes, space = owner, mesh, mesh.nodes, owner.space
        self.stepped = self._unmixed = weighted(nodes, mesh.declared(stepped))
        if not is_constant(retention := forgetting.retention, 1):
            leaked = retention * self.stepped.log_density + (1 - retention) * nodes.log_prior
            self._unmixed = weighted(nodes, floored(leaked))
        belief = self._unmixed.log_density
        if owner.needs.mixes:
            shares = Shares(jnp.asarray(1 - forgetting.hazard, float), jnp.asarray(forgetting.hazard, float))
            belief = floored(shares.log_mixture(belief, weighted(nodes, nodes.log_prior).log_density))

        log_likelihood = space.log_likelihood(trial.frozen(), nodes.position)[0]
        if owner.needs.gradients:  # Where the model overflows, a node borrows the best node's gradient.
            position, heights = nodes.position, lax.stop_gradient(belief + floored(log_likelihood))
            best = position.reshape(len(position), -1)[:, heights.argmax(), None, None, None]
            frozen = functools.partial(space.log_likelihood, trial.frozen())
            _, slope = jax.jvp(frozen, (position,), (jnp.ones_like(position),))
            is_tame = (jnp.abs(log_likelihood) + jnp.abs(slope[0]) < -LOWEST) & trial.observed
            tamed = space.log_likelihood(trial, jnp.where(is_tame, position, best))[0]
            log_likelihood = with_gradient_of(log_likelihood, tamed)
            nodes = nodes._replace(
                position=jnp.where(is_tame | (weighted(nodes, belief).mass > 0), position, best)
            )
        self.log_likelihood = floored(log_likelihood)
        super().__init__(
            space, owner.needs, NodeBelief(nodes, belief, None, mesh), trial, log_likelihood, improper
        )

    @cached_property
    def unmixed(self) -> list[Any]:
        return [self._unmixed, weighted(self.nodes, self._unmixed.log_density + self.log_likelihood)]

    def log_evidence(self, under: str = "belief") -> Array:
        return self.unmixed[1].log_normaliser if under == "last" else super().log_evidence(under)

    def after(self, blend: Blend) -> NodeBelief:
        density = select(self.trial.observed, *(self.density(one).log_density for one in (blend, BELIEF)))
        return self.before._replace(log_density=floored(density))

    def hidden_peaks(self) -> Array:
        """The nodes beside which interval arithmetic finds a peak of the likelihood that would matter."""
        space, needs = self.space, self._needs
        if len(space.extents) > 1 and not may_hide_peaks(space.program):
            return jnp.zeros(self.nodes.rim.shape, bool)
        sides = self.mesh.shape[: len(space.extents)]
        ceiling = floored(
            bounded(space, self.trial, space.likelihood_sites, self.nodes.position, sides).ceiling[0]
        )
        bases = [self.before.log_density, *[self.nodes.log_prior] * needs.prior]
        if needs.scaled_likelihood:
            reference = self.nodes.log_prior * (needs.reference == "prior")
            bases.append(jnp.where(self.improper, bases[0], reference))
        logs = jnp.stack(bases) + self.mesh.log_jacobian
        highest = (logs + self.log_likelihood).max(axis=(1, 2), keepdims=True)
        matters = (logs + ceiling > highest - 16).any(axis=0)
        hidden = (ceiling > self.log_likelihood + 0.5) & self.trial.observed
        # On a line, a few peaks are worth finding wherever they are, since later trials may add to them.
        return hidden & (matters | ((len(space.extents) == 1) & (hidden.any(axis=1).sum() <= 12)))


class CheckedConditioning(MovingConditioning):
    """The fine filter on a trial. Each value that is asked of it must agree with the coarse filter's."""

    def beside(
        self,
        coarse: MovingConditioning,
        knots: tuple[Array, ...],
        hidden: Array,
        invalid: list[Finding],
        tolerance: float,
    ) -> CheckedConditioning:
        self._coarse, self._knots, self._hidden, self._invalid_steps = coarse, knots, hidden, invalid
        self._tolerance = tolerance
        pairs = [(BELIEF, SCALED_LIKELIHOOD)] * self._needs.scaled_likelihood
        self._divergent = jnp.zeros(1, bool)
        for p, q in (
            map(self.density, pair) for pair in pairs + [(SCALED_LIKELIHOOD, BELIEF)] * self._needs.bound
        ):
            ratio = q.log_density - p.log_density
            integrand = times(p.mass, jnp.where(is_ruled_out(ratio), 0, ratio))
            self._divergent |= self._runs_off(integrand) & ~self.improper & self.trial.observed
        self.improper |= self._divergent
        return self

    def _runs_off(self, integrand: Array) -> Array:
        size = jnp.minimum(integral(jnp.abs(integrand)), 1)
        return rim_share(self.nodes, integrand) * size > self._tolerance / 4

    def next_belief(self, blend: Blend) -> MovingBelief:  # type: ignore[override]
        coarse, fine = (one.mesh.held(one.after(blend).log_density) for one in (self._coarse, self))
        return MovingBelief(self._knots, lax.stop_gradient(coarse), fine)

    def findings(self, blend: Blend) -> list[Finding]:
        tolerance, needs = self._tolerance, self._needs
        failed = self._hidden | ~(jnp.abs(self.stepped.log_normaliser) < tolerance)
        for density in (BELIEF, POSTERIOR, blend):
            failed |= self._runs_off(self.density(density).mass)
        for fine, gap, scale in self._comparisons(lax.stop_gradient(blend)):
            # A line reaches far enough to show that a moment or a divergence is infinite.
            excused = ~jnp.isfinite(fine) & (len(self.space.extents) == 1)
            failed |= ~((jnp.abs(gap) <= tolerance * scale) | excused).all()
        refused = self.improper & needs.must_scale
        own = [(DIVERGENT, self._divergent & needs.must_scale), (_UNRESOLVED, failed & ~refused)]
        is_lost = ~(jnp.abs(self.stepped.log_normaliser) < 1)  # Then the other faults would mislead.
        return [*self._invalid_steps, (_UNRESOLVED, is_lost), *super().findings(blend), *own]

    def _comparisons(self, blend: Blend) -> Iterator[tuple[Array, Array, Array]]:
        """Each value on the fine nodes, its difference from that on the coarse ones, and its natural unit."""
        owner, both = self.owner, (self, self._coarse)
        moments = {"before": [one.before for one in both], "after": [one.after(blend) for one in both]}

        def compared(values: Iterable[Array], counts: Any = True) -> tuple[Array, Array, Array]:
            fine, coarse = (jnp.where(counts, value, 0) for value in values)
            return fine, fine - coarse, jnp.maximum(jnp.abs(fine), 1)

        queries = {Query("log_evidence", ("belief",)), Query("divergence", ("posterior", "belief"))}
        if self._needs.asks("bounded_step"):
            queries |= {Query("divergence", ("belief", "scaled_likelihood")[::order]) for order in (1, -1)}
        for query in sorted(queries | self._needs.queries, key=str):
            name, about = query
            match name:
                case "log_evidence":
                    yield compared(one.log_evidence(*about) for one in both)
                case "divergence":
                    pair = [(DENSITIES | {"next": blend})[density] for density in about]
                    counts = self.trial.observed & ~(self.improper & ("scaled_likelihood" in about))
                    yield compared((one.divergence(*pair) for one in both), counts)
                case "entropy":
                    yield compared(map(owner.entropy, moments[about[0]]))
                case "local":
                    found = (one.local_summary(about[1], "probabilities") for one in both)
                    yield compared(found, self.trial.observed)
                case "summary":
                    yield self._summaries(moments[about[0]], *about[1:])
                case "postdictive":
                    yield compared(
                        (Predictives.of(one, blend).divergence() for one in both), self.trial.observed
                    )
                case "prediction" | "prediction_error" | "prediction_change":
                    under = blend if name == "prediction_change" else BELIEF
                    fine, coarse = (one.prediction(under) for one in both)
                    spread = integral(
                        times(self.density(under).mass, jnp.abs(self.means - fine[..., None, None, :]))
                    )
                    yield fine, self._gap(fine, coarse), spread + 1e-6 * jnp.abs(fine)

    def _summaries(
        self, beliefs: list[NodeBelief], site: str, statistic: Statistic
    ) -> tuple[Array, Array, Array]:
        owner = self.owner
        fine, coarse = (owner.summary(belief, site, statistic) for belief in beliefs)
        (latent,) = (latent for latent in self.space.sites if latent.name == site)
        gap, sd = fine - coarse, owner.summary(beliefs[0], site, "sd")
        scale = jnp.where(jnp.isfinite(sd), sd, 1 + jnp.abs(fine))
        if (slot := density_of(latent).get("period")) is not None:
            period = owner.settings.model.value(slot)
            return fine, jnp.where(jnp.isfinite(sd), wrapped(gap, period, -period / 2), 0), scale
        return fine, gap, jnp.ones(1) if latent.is_discrete else scale
