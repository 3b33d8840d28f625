"""Following the belief with the mesh: split the boxes that err, and start afresh when the pool is full."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.grid.assessment import Assessment, assess
from surprise_ppl.engines.grid.mesh import Frame, Mesh
from surprise_ppl.engines.interface import Learner
from surprise_ppl.engines.model.trial import Fault, Trial
from surprise_ppl.engines.nodes.belief import NodeBelief, Nodes, weighted
from surprise_ppl.engines.nodes.beliefs import NodeBeliefs, Placement
from surprise_ppl.engines.nodes.encounter import DIVERGENT, NodeEncounter
from surprise_ppl.engines.nodes.space import floored, log_zero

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
    nodes: Nodes
    log_density: Array
    mesh: Mesh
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
            frame = Frame.around(space, space.draw_prior(self.settings.frozen(), jax.random.key(0), 255))
        mesh = Mesh.roots(space, frame, self.boxes)
        nodes = self._nodes(mesh, jnp.arange(self.boxes))
        history = self.empty_history(1, self.demands.capacity if space.extents else 1)
        return NodeBelief(nodes, nodes.log_prior, history, mesh._replace(stale=jnp.zeros_like(mesh.used)))

    def _nodes(self, mesh: Mesh, boxes: Array) -> Nodes:
        position, log_weight, rim = mesh.nodes(self.space, self.order, boxes)
        log_volume = floored(log_weight + self.space.log_jacobian(self.settings, position))
        log_volume = jnp.where(mesh.used[boxes, None], log_volume, log_zero(log_volume))
        return Nodes(position, log_volume, floored(self.space.log_prior(self.settings, position)), rim)

    def place(self, belief: NodeBelief, trial: Trial, rule: Learner) -> Placement:
        tolerance = max(self.tolerance, 300 * float(jnp.finfo(belief.log_density.dtype).eps))

        def improve(search: _Search) -> _Search:
            mesh = search.mesh
            current = NodeBelief(search.nodes, search.log_density, belief.history, mesh)
            assessment = self._assess(current, trial, rule, tolerance)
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
            nodes, log_density, mesh = self._evaluated(search.nodes, search.log_density, mesh, belief.history)
            return _Search(
                nodes,
                log_density,
                mesh,
                assessment,
                resolved,
                finished,
                search.rounds + 1,
                search.restarts + full,
            )

        mesh, no = belief.layout, jnp.zeros((), bool)
        unknown = Assessment(jnp.zeros_like(mesh.low), mesh.used, no[None], no[None], no[None])
        start = _Search(
            belief.nodes, belief.log_density, mesh, unknown, no, no, jnp.asarray(0), jnp.asarray(0)
        )
        end = lax.while_loop(lambda search: ~search.finished, improve, start)
        found = end.assessment
        # The last trial left the belief with a total of 1. A mesh that finds another has lost a peak.
        whole = weighted(end.nodes, end.log_density).log_normaliser
        lost = belief.history.is_normalised & (jnp.abs(whole) > 1e3 * tolerance)
        findings = [
            (_UNRESOLVED, (~end.resolved | lost) & ~(found.improper & self.demands.must_scale)),
            (_OUT_OF_REACH, found.out_of_reach),
            (DIVERGENT, found.divergent & self.demands.must_scale),
        ]
        placed = NodeBelief(end.nodes, end.log_density, belief.history, end.mesh)
        return Placement(placed, found.improper | found.divergent, findings)

    def _assess(self, belief: NodeBelief, trial: Trial, rule: Learner, tolerance: float) -> Assessment:
        nodes, mesh = belief.nodes, belief.layout
        log_likelihood = self.space.log_likelihood(trial, nodes.position)[0]
        # Where the model overflows to NaN the mesh closes in on a cliff, which is a rim like any other.
        narrowest = mesh.width.min(axis=0)[:, None]
        cliff = jnp.isnan(log_likelihood).any(axis=0) & (narrowest < _SLIVER)
        belief = belief._replace(nodes=nodes._replace(rim=jnp.where(cliff, 0.01 / narrowest, nodes.rim)))
        encounter = NodeEncounter(self.space, self.demands, belief, trial, log_likelihood, jnp.asarray(False))
        values = [
            element
            for site in self.space.sites
            for element in self.space.value(self.settings, site.value, nodes.position).reshape(
                -1, *nodes.rim.shape
            )
        ]
        return assess(encounter, rule.learn(encounter)[0], values, self.demands, self.order, tolerance)

    def _coarsened(self, old: Mesh, massive: Array) -> Mesh:
        """The least mesh that is nearly as fine as the old one wherever that mattered."""

        def refine(state: tuple[Mesh, Array]) -> tuple[Mesh, Array]:
            excess = state[0].excess_width(old, massive, touching=False)
            chosen = excess.max(axis=0) > _GRADING
            return state[0].split(chosen, excess.argmax(axis=0)), chosen.any() & ~state[0].used.all()

        roots = Mesh.roots(self.space, old.frame, self.boxes)
        mesh, _ = lax.while_loop(lambda state: state[1], refine, (roots, jnp.asarray(True)))
        return mesh

    def _evaluated(
        self, nodes: Nodes, log_density: Array, mesh: Mesh, history: Any
    ) -> tuple[Nodes, Array, Mesh]:
        """Only new boxes replay the history. The others have accumulated it."""
        at_once = max(2, _NODES_AT_ONCE // len(log_density))

        def evaluate(state: tuple[Nodes, Array, Array]) -> tuple[Nodes, Array, Array]:
            *held, stale = state
            (boxes,) = jnp.nonzero(stale, size=at_once, fill_value=jnp.argmax(stale))
            fresh = self._nodes(mesh, boxes)
            new = [fresh, self.replay(history).log_belief(fresh.position)]
            nodes, log_density = jax.tree.map(lambda old, part: old.at[..., boxes, :].set(part), held, new)
            return nodes, log_density, stale.at[boxes].set(False)

        nodes, log_density, stale = lax.while_loop(
            lambda state: state[2].any(), evaluate, (nodes, log_density, mesh.stale)
        )
        emptied = jnp.where(mesh.used[:, None], nodes.log_volume, log_zero(log_density))
        return nodes._replace(log_volume=emptied), log_density, mesh._replace(stale=stale)
