"""Following the belief with the mesh: split the boxes that err, and start afresh when the pool is full."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.grid.assessment import Assessment, assess
from surprise_ppl.engines.grid.hidden_peaks import CeilingSpace, bounded
from surprise_ppl.engines.grid.mesh import Frame, Mesh
from surprise_ppl.engines.interface import Learner
from surprise_ppl.engines.nodes.belief import Ceilings, NodeBelief, Nodes, weighted
from surprise_ppl.engines.nodes.beliefs import NodeBeliefs, Placement
from surprise_ppl.engines.nodes.encounter import DIVERGENT, NodeEncounter
from surprise_ppl.engines.nodes.space import floored, log_zero
from surprise_ppl.model.trial import Fault, Trial

_GRADING = 4.5  # how many times wider a box may be than a neighbour that matters
_MOST_ROUNDS = 400
_MOST_RESTARTS = 2
_NODES_AT_ONCE = 128
_SLIVER = 2.0**-14

_UNRESOLVED = Fault(
    "The grid can't resolve the belief or the scaled likelihood with the boxes that it has. Give it more "
    'with engine=sp.engines.Grid(boxes=...), or use engine="particles". If the likelihood is flat along '
    'some direction, use reference="prior"',
    retry=True,
)
_OUT_OF_REACH = Fault(
    "The belief has mass nearer to the edge of a site's support than floating point can hold, as under "
    "concentrations below about 0.5. Use a firmer prior, or declare the site on a log or logit scale"
)


class _Search(NamedTuple):
    belief: NodeBelief  # without its history, which does not change
    likelihood_ceiling: Array
    assessment: Assessment
    resolved: Array
    finished: Array
    rounds: Array
    restarts: Array


@dataclass(frozen=True)
class GridBeliefs(NodeBeliefs):
    boxes: int
    order: int
    tolerance: float
    negligible_weight = 1e-13

    @property
    def prior(self) -> NodeBelief:
        space, frame = self.space, Frame(*[jnp.zeros(0)] * 4)
        if space.extents:
            draws = space.draw_prior(self.settings.frozen(), jax.random.key(0), 255)
            frame = Frame.around(space, draws[: len(space.extents)])
        mesh = Mesh.roots(space, frame, self.boxes)
        nodes = self._nodes(mesh, jnp.arange(self.boxes))
        history = self.empty_history(1, self.demands.capacity if space.extents else 1)
        belief = NodeBelief(nodes, nodes.log_prior, history, mesh)
        return with_stale_ceilings(belief) if space.extents else belief

    def resumed(self, leaves: Sequence[Array]) -> tuple[NodeBelief, Array]:
        belief, matches = super().resumed(leaves)
        return with_stale_ceilings(belief), matches

    def _nodes(self, mesh: Mesh, boxes: Array) -> Nodes:
        position, log_weight, rim = mesh.nodes(self.space, self.order, boxes)
        log_volume = floored(log_weight + self.space.log_jacobian(self.settings, position))
        log_volume = jnp.where(mesh.used[boxes, None], log_volume, log_zero(log_volume))
        return Nodes(position, log_volume, floored(self.space.log_prior(self.settings, position)), rim)

    def place(self, belief: NodeBelief, trial: Trial, rule: Learner) -> Placement:
        tolerance = max(self.tolerance, 300 * float(jnp.finfo(belief.log_density.dtype).eps))
        history = belief.history

        def improve(search: _Search) -> _Search:
            current = self._evaluated(search.belief._replace(history=history))
            mesh = current.layout
            assessment, ceiling = self._assess(current, trial, rule, tolerance)
            error = jnp.where(mesh.used, assessment.error, 0)
            if len(error) > 1:  # a ridge that leaves a fine box could pass unseen through a coarse one
                error = lax.cond(
                    error.max() > tolerance,
                    lambda: error,
                    lambda: tolerance * mesh.excess_width(mesh, assessment.massive, touching=True) / _GRADING,
                )
            chosen = error.max(axis=0) > tolerance
            resolved, full = ~chosen.any(), chosen.sum() > (~mesh.used).sum()
            finished = (
                resolved | (full & (search.restarts == _MOST_RESTARTS)) | (search.rounds == _MOST_ROUNDS)
            )
            mesh = lax.switch(
                jnp.where(finished, 0, 1 + full),
                [
                    lambda: mesh,
                    lambda: mesh.split(chosen, error.argmax(axis=0)),
                    lambda: self._coarsened(mesh, assessment.massive),
                ],
            )
            current = current._replace(history=None, layout=mesh)
            return _Search(
                current, ceiling, assessment, resolved, finished, search.rounds + 1, search.restarts + full
            )

        mesh, no, none = belief.layout, jnp.zeros((), bool), jnp.asarray(0)
        unknown = Assessment(jnp.zeros_like(mesh.low), mesh.used, no[None], no[None], no[None])
        start = _Search(belief._replace(history=None), belief.log_density, unknown, no, no, none, none)
        end = lax.while_loop(lambda search: ~search.finished, improve, start)
        found, placed = end.assessment, end.belief._replace(history=history)
        # The prior has a total of 1, and so has the belief that the last trial left. A mesh that finds
        # another total has lost a peak, now or then.
        whole = weighted(placed.nodes, placed.log_density).log_normaliser
        is_prior = (history.length == 0) & self.space.prior_is_normalised & ~found.out_of_reach
        lost = (history.is_normalised | is_prior) & (jnp.abs(whole) > 1e3 * tolerance)
        findings = [
            (_UNRESOLVED, (~end.resolved | lost) & ~(found.improper & self.demands.must_scale)),
            (_OUT_OF_REACH, found.out_of_reach),
            (DIVERGENT, found.divergent & self.demands.must_scale),
        ]
        return Placement(placed, found.improper | found.divergent, findings, end.likelihood_ceiling)

    def _assess(
        self, belief: NodeBelief, trial: Trial, rule: Learner, tolerance: float
    ) -> tuple[Assessment, Array]:
        """The mesh's errors, and the ceiling of the trial's likelihood on it."""
        nodes, mesh = belief.nodes, belief.layout
        likelihood = bounded(self.space, trial, self.space.program.observed, nodes.position)
        log_likelihood, ceiling = (jnp.where(trial.observed, part[0], 0) for part in likelihood[:2])
        # Where the model overflows to NaN the mesh closes in on a cliff, which is a rim like any other.
        narrowest = mesh.width.min(axis=0)[:, None]
        cliff = jnp.isnan(log_likelihood).any(axis=0) & (narrowest < _SLIVER)
        belief = belief._replace(nodes=nodes._replace(rim=jnp.where(cliff, 0.01 / narrowest, nodes.rim)))
        encounter = NodeEncounter(
            self.space, self.demands, belief, trial, log_likelihood, jnp.asarray(False), (), ceiling
        )
        values = [
            element
            for site in self.space.sites
            for element in self.space.value(self.settings, site.value, nodes.position).reshape(
                -1, *nodes.rim.shape
            )
        ]
        blend = rule.learn(encounter)[0]
        return assess(
            encounter, blend, values, likelihood.steepness, self.demands, self.order, tolerance
        ), ceiling

    def _coarsened(self, old: Mesh, massive: Array) -> Mesh:
        """The least mesh that is nearly as fine as the old one wherever that mattered."""

        def refine(state: tuple[Mesh, Array]) -> tuple[Mesh, Array]:
            excess = state[0].excess_width(old, massive, touching=False)
            chosen = excess.max(axis=0) > _GRADING
            return state[0].split(chosen, excess.argmax(axis=0)), chosen.any() & ~state[0].used.all()

        roots = Mesh.roots(self.space, old.frame, self.boxes)
        mesh, _ = lax.while_loop(lambda state: state[1], refine, (roots, jnp.asarray(True)))
        return mesh

    def _evaluated(self, belief: NodeBelief) -> NodeBelief:
        """Only new boxes replay the history. The others have accumulated it."""
        mesh, at_once = belief.layout, max(2, _NODES_AT_ONCE // len(belief.log_density))
        replay = replace(self.replay(belief.history), space=CeilingSpace(self.space.program))

        def evaluate(state: tuple[Any, Array]) -> tuple[Any, Array]:
            held, stale = state
            (boxes,) = jnp.nonzero(stale, size=at_once, fill_value=jnp.argmax(stale))
            fresh = self._nodes(mesh, boxes)
            prior = bounded(self.space, self.settings, self.space.prior_sites, fresh.position)
            value, ceiling = jnp.split(replay.log_belief(fresh.position.repeat(2, axis=-1)), 2, axis=-1)
            new = fresh, value, Ceilings(ceiling, floored(prior.ceiling[0]), prior.steepness[..., None])
            held = jax.tree.map(lambda old, part: old.at[..., boxes, :].set(part), held, new)
            return held, stale.at[boxes].set(False)

        start = (belief.nodes, belief.log_density, belief.ceilings), mesh.stale
        (nodes, log_density, ceilings), stale = lax.while_loop(lambda state: state[1].any(), evaluate, start)
        nodes = nodes._replace(
            log_volume=jnp.where(mesh.used[:, None], nodes.log_volume, log_zero(log_density))
        )
        return NodeBelief(nodes, log_density, belief.history, mesh._replace(stale=stale), ceilings)


def with_stale_ceilings(belief: NodeBelief) -> NodeBelief:
    """The belief with room for ceilings, which its next trial will compute."""
    mesh = belief.layout
    ceilings = Ceilings(belief.log_density, belief.nodes.log_prior, jnp.zeros_like(mesh.low)[..., None])
    return belief._replace(layout=mesh._replace(stale=mesh.used), ceilings=jax.lax.stop_gradient(ceilings))
