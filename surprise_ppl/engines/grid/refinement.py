"""The grid engine, whose mesh follows the belief.

On each trial it estimates each box's error in every integral that is needed, and splits the boxes that err.
When the pool of boxes is full, it starts afresh from a coarser mesh.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.grid.hidden_peaks import CeilingSpace, Suspect, bounded, hidden_mass
from surprise_ppl.engines.grid.mesh import Frame, Mesh, lobatto
from surprise_ppl.engines.interface import (
    BELIEF,
    LOCAL,
    POSTERIOR,
    SCALED_LIKELIHOOD,
    Blend,
    Engine,
    Learn,
    Needs,
)
from surprise_ppl.engines.nodes.conditioning import (
    CLEARLY_DIVERGENT,
    DIVERGENT,
    Ceilings,
    NodeBelief,
    NodeConditioning,
    Nodes,
    densities_used,
    integral,
    rim_share,
    rim_tolerance,
    times,
    weighted,
)
from surprise_ppl.engines.nodes.filtering import NodeEngine, NodeFilter, Placement
from surprise_ppl.engines.nodes.space import Space, floored, is_ruled_out, log_zero
from surprise_ppl.engines.predictive import possible_outcomes, supposing
from surprise_ppl.errors import InputError
from surprise_ppl.model.guides import may_hide_peaks
from surprise_ppl.model.trial import Fault, Trial
from surprise_ppl.numerics.arrays import total

MOST_DIMENSIONS = 3
MOST_NODES = 2**24
# By the number of continuous dimensions.
_ORDERS = (2, 16, 12, 10)
_BOXES = (1, 64, 192, 384)
_MOST_BOXES = (1, 4096, 3072, 1536)


@dataclass(frozen=True)
class Grid:
    """Deterministic and differentiable quadrature.

    Args:
        tolerance: The error allowed in each box, as a share of the whole integral.
        boxes: How many boxes the mesh may use for each hypothesis. By default it suits the
            model, and `observe` raises it if it proves too few. For a belief that moves, it is the
            number of coarse nodes on the longest axis.
    """

    tolerance: float = 1e-7
    boxes: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.tolerance, float) and 1e-13 <= self.tolerance <= 1e-2):
            raise InputError(f"Grid's tolerance must be from 1e-13 to 0.01, not {self.tolerance!r}.")
        if self.boxes is not None and not (isinstance(self.boxes, int) and self.boxes >= 8):
            raise InputError(f"Grid's boxes must be a whole number, 8 or more, not {self.boxes!r}.")


def grid_obstacle(space: Space, settings: Grid) -> str | None:
    """Why the grid can't hold this model's beliefs, if it can't."""
    dimensions = len(space.extents)
    if dimensions > MOST_DIMENSIONS:
        return f"it has {dimensions} continuous dimensions, and the grid takes up to {MOST_DIMENSIONS}"
    nodes = _boxes(space, settings) * _ORDERS[dimensions] ** dimensions
    return (
        f"its grid would have {nodes:,} nodes, and the limit is {MOST_NODES:,}"
        if nodes > MOST_NODES
        else None
    )


def _needs_ceilings(space: Space) -> bool:
    """Whether the nodes' own values might not show every peak."""
    return bool(space.extents) and may_hide_peaks(space.program, any_link=True)


def _boxes(space: Space, settings: Grid) -> int:
    each = settings.boxes if settings.boxes and space.extents else _BOXES[len(space.extents)]
    return each * math.prod(space.choices)


@dataclass(frozen=True)
class GridEngine(NodeEngine):
    settings: Grid
    grown: bool = False  # whether the number of boxes is the engine's own choice
    name = "grid"
    islands = 0

    @property
    def description(self) -> str:
        parts = [f"{len(self.space.extents)} continuous dimension(s)"] * bool(self.space.extents)
        parts += [f"{math.prod(self.space.choices):,} hypotheses"] * bool(self.space.choices)
        return f"a grid over {' and '.join(parts)}; {self.reason}"

    def stronger(self) -> Engine | None:
        dimensions = len(self.space.extents)
        boxes = 4 * (self.settings.boxes or _BOXES[dimensions])
        # Only a model with many peaks can need to grow more than once.
        grows_again = self.grown and _needs_ceilings(self.space) and boxes <= _MOST_BOXES[dimensions]
        larger, may_grow = replace(self.settings, boxes=boxes), self.settings.boxes is None or grows_again
        if may_grow and not grid_obstacle(self.space, larger):
            return replace(self, settings=larger, grown=True)
        return self.fallback

    def start(self, settings: Trial, needs: Needs, seed: Array) -> GridFilter:
        boxes, order = _boxes(self.space, self.settings), _ORDERS[len(self.space.extents)]
        return GridFilter(self.space, settings, needs, boxes, order, self.settings.tolerance)


class Assessment(NamedTuple):
    error: Array  # (axes, boxes), as a share of the integral
    massive: Array  # the boxes that matter
    out_of_reach: Array  # a belief has mass beyond the rim
    improper: Array
    divergent: Array


class _Integrands:
    """Each is scaled so that an error in its sum is of the size that the outputs feel."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self.values: list[Array] = []

    def add(self, integrand: Array, counts: Array | bool = True, relative: bool = False) -> Array:
        """Returns whether it runs off the rim. If it clearly does, no mesh would resolve it."""
        share, size = rim_share(self._nodes, integrand), integral(jnp.abs(integrand))
        wanted = counts & (share < CLEARLY_DIVERGENT) & (size > 0)
        self.values.append(jnp.where(wanted, integrand / (size if relative else jnp.maximum(size, 1)), 0))
        return counts & (share * jnp.minimum(size, 1) > rim_tolerance(integrand))


def assess(
    conditioning: NodeConditioning,
    blend: Blend,
    values: list[Array],
    steepness: Array,
    needs: Needs,
    order: int,
    tolerance: float,
) -> Assessment:
    """`values` are the elements of the latent sites, on the nodes. `steepness` is the likelihood's."""
    mesh, nodes = conditioning.before.layout, conditioning.nodes
    dimensions = len(mesh.low)
    has_tails = set(conditioning.space.extents) != {"bounded"}
    integrands = _Integrands(conditioning.nodes)
    used = densities_used(needs)
    beyond = {density: integrands.add(conditioning.density(density).mass) for density in dict.fromkeys(used)}
    for density in conditioning.unmixed if needs.mixes else ():
        integrands.add(density.mass)
    improper = beyond.get(SCALED_LIKELIHOOD, jnp.zeros(1, bool))
    out_of_reach = beyond[BELIEF] | beyond[POSTERIOR]

    def add_divergence(first: Blend, second: Blend, counts: Array | bool = True) -> Array:
        p, q = conditioning.density(first), conditioning.density(second)
        ratio = q.log_density - p.log_density
        return integrands.add(times(p.mass, jnp.where(is_ruled_out(ratio), 0, ratio)), counts)

    divergent = jnp.zeros(1, bool)
    add_divergence(POSTERIOR, BELIEF)
    if needs.scaled_likelihood:
        divergent |= add_divergence(BELIEF, SCALED_LIKELIHOOD, ~improper)
    if needs.bound:
        divergent |= add_divergence(SCALED_LIKELIHOOD, BELIEF, ~improper)
    if not has_tails:  # On a bounded support they are finite, so the nodes fell short.
        out_of_reach, divergent = out_of_reach | divergent, jnp.zeros(1, bool)
    if needs.asks("prediction", "prediction_error", "prediction_change", "postdictive"):
        means = conditioning.means.reshape(-1, *conditioning.nodes.rim.shape)
        integrands.add(times(conditioning.density(BELIEF).mass, total(means)), relative=True)
    if needs.asks(LOCAL):
        integrands.values.append(conditioning.density(POSTERIOR).mass * conditioning.case_shares)
    if needs.asks("postdictive") and dimensions == 1:
        integrands.values.append(_predictive_integrands(conditioning, blend))
    first_error, first_massive = _errors(integrands.values, dimensions, order, tolerance)

    # Where the rule moves is known only once the rest is resolved.
    settled = (first_error.max() <= tolerance) & ~((improper | divergent) & needs.must_scale)
    integrands, mass = _Integrands(conditioning.nodes), conditioning.density(blend).mass
    out_of_reach |= integrands.add(mass, settled)
    for value in values if needs.asks("summary") else ():
        deviation = value - integral(times(mass, value))
        integrands.add(times(mass, value), settled, relative=True)
        integrands.add(times(mass, deviation**2), settled, relative=True)
    error, massive = _errors(integrands.values, dimensions, order, tolerance)

    def suspect(density: Blend, counts: Array | bool) -> Suspect:
        flat = needs.reference == "flat" and (needs.must_scale or density is SCALED_LIKELIHOOD)
        parts = conditioning.density(density).log_density, conditioning.ceiling(density)
        log_density, ceiling = (jnp.where(counts, part, -jnp.inf) for part in parts)
        return Suspect(log_density, ceiling, nodes.log_prior * (not flat))

    if ceilings := conditioning.before.ceilings:
        suspects = [suspect(density, ~runs_off) for density, runs_off in beyond.items()]
        if blend is not POSTERIOR:
            suspects.append(suspect(blend, settled))
        steepness = jnp.maximum(steepness, ceilings.steepness[..., 0])
        hidden = hidden_mass(conditioning.space, mesh, nodes.position, nodes.log_volume, suspects, steepness)
        error = jnp.maximum(error, hidden)
    error = jnp.maximum(first_error, error)
    return Assessment(error, first_massive | massive, out_of_reach, improper, divergent)


def _predictive_integrands(conditioning: NodeConditioning, blend: Blend) -> Array:
    """A row for each outcome that the trial might have had."""

    def row(outcome: Array, log_weight: Array) -> Array:
        joint = conditioning.joined(BELIEF, supposing(conditioning.trial, outcome))
        return jnp.nan_to_num(joint.mass * jnp.exp(joint.log_normaliser + log_weight), posinf=0)

    return (
        jax.vmap(row)(*possible_outcomes(conditioning, conditioning.trial, blend))
        * conditioning.trial.observed
    )


def _errors(integrands: list[Array], dimensions: int, order: int, tolerance: float) -> tuple[Array, Array]:
    """From the highest Legendre coefficients along each axis, which measure what a box fails to resolve."""
    values = jnp.concatenate([rows.reshape(-1, *rows.shape[-3:-1]) for rows in integrands])
    count, _, boxes = values.shape
    mass = total(jnp.abs(values).swapaxes(0, 1))
    errors = []
    for axis in range(dimensions):
        lines = values.reshape(count, order**axis, order, -1).transpose(2, 0, 1, 3)
        top = jnp.abs(jnp.tensordot(lobatto(order).roughness, lines, 1)).reshape(2, count, -1, boxes)
        rough = total((top[0] + top[1]).swapaxes(0, 1))
        # Quadrature has twice the order of interpolation. In one dimension we can afford not to count on it.
        errors.append(rough if dimensions == 1 else rough * jnp.minimum(2 * rough / (mass + 1e-30), 1))
    return jnp.stack(errors).max(axis=1), mass.max(axis=0) > 10 * tolerance


_GRADING = 4.5  # A box may be this many times wider than a neighbour that matters.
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
class GridFilter(NodeFilter):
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
        history = self.empty_history(1, self.needs.capacity if space.extents else 1)
        belief = NodeBelief(nodes, nodes.log_prior, history, mesh)
        return self._with_stale_ceilings(belief)

    def resumed(self, leaves: Sequence[Array]) -> tuple[NodeBelief, Array] | None:
        found = super().resumed(leaves)
        return found and (self._with_stale_ceilings(found[0]), found[1])

    def _with_stale_ceilings(self, belief: NodeBelief) -> NodeBelief:
        """The belief with room for ceilings, which its next trial will compute, if the model needs them."""
        if not _needs_ceilings(self.space):
            return belief
        mesh = belief.layout
        ceilings = Ceilings(belief.log_density, belief.nodes.log_prior, jnp.zeros_like(mesh.low)[..., None])
        return belief._replace(layout=mesh._replace(stale=mesh.used), ceilings=lax.stop_gradient(ceilings))

    def _nodes(self, mesh: Mesh, boxes: Array) -> Nodes:
        position, log_weight, rim = mesh.nodes(self.space, self.order, boxes)
        log_volume = floored(log_weight + self.space.log_jacobian(self.settings, position))
        log_volume = jnp.where(mesh.used[boxes, None], log_volume, log_zero(log_volume))
        return Nodes(position, log_volume, floored(self.space.log_prior(self.settings, position)), rim)

    def place(self, belief: NodeBelief, trial: Trial, learn: Learn) -> Placement:
        tolerance = max(self.tolerance, 300 * float(jnp.finfo(belief.log_density.dtype).eps))
        history = belief.history

        def improve(search: _Search) -> _Search:
            current = self._evaluated(search.belief._replace(history=history))
            mesh = current.layout
            assessment, ceiling = self._assess(current, trial, learn, tolerance)
            error = jnp.where(mesh.used, assessment.error, 0)
            if len(error) > 1:  # A ridge that leaves a fine box could pass unseen through a coarse one.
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
            (_UNRESOLVED, (~end.resolved | lost) & ~(found.improper & self.needs.must_scale)),
            (_OUT_OF_REACH, found.out_of_reach),
            (DIVERGENT, found.divergent & self.needs.must_scale),
        ]
        return Placement(placed, found.improper | found.divergent, findings, end.likelihood_ceiling)

    def _assess(
        self, belief: NodeBelief, trial: Trial, learn: Learn, tolerance: float
    ) -> tuple[Assessment, Array]:
        """The mesh's errors, and the ceiling of the trial's likelihood on it."""
        nodes, mesh = belief.nodes, belief.layout
        if belief.ceilings:
            *bounds, steepness = bounded(self.space, trial, self.space.likelihood_sites, nodes.position)
            log_likelihood, ceiling = (jnp.where(trial.observed, part[0], 0) for part in bounds)
        else:
            log_likelihood = ceiling = self.space.log_likelihood(trial, nodes.position)[0]
            steepness = mesh.width
        # Where the model overflows to NaN the mesh closes in on a cliff, which is a rim like any other.
        narrowest = mesh.width.min(axis=0)[:, None]
        cliff = jnp.isnan(log_likelihood).any(axis=0) & (narrowest < _SLIVER)
        belief = belief._replace(nodes=nodes._replace(rim=jnp.where(cliff, 0.01 / narrowest, nodes.rim)))
        conditioning = NodeConditioning(
            self.space, self.needs, belief, trial, log_likelihood, jnp.asarray(False), (), ceiling
        )
        values = [
            element
            for site in self.space.sites
            for element in self.space.value(self.settings, site.value, nodes.position).reshape(
                -1, *nodes.rim.shape
            )
        ]
        blend = learn(self, conditioning)
        return assess(conditioning, blend, values, steepness, self.needs, self.order, tolerance), ceiling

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
        replay = self.replay(belief.history)

        def densities(position: Array) -> tuple[Array, Ceilings | None]:
            if not belief.ceilings:
                return replay.log_belief(position), None
            prior = bounded(self.space, self.settings, self.space.prior_sites, position)
            both = replace(replay, space=CeilingSpace(self.space.program)).log_belief(
                position.repeat(2, axis=-1)
            )
            value, ceiling = jnp.split(both, 2, axis=-1)
            return value, Ceilings(ceiling, floored(prior.ceiling[0]), prior.steepness[..., None])

        def evaluate(state: tuple[Any, Array]) -> tuple[Any, Array]:
            held, stale = state
            (boxes,) = jnp.nonzero(stale, size=at_once, fill_value=jnp.argmax(stale))
            fresh = self._nodes(mesh, boxes)
            new = fresh, *densities(fresh.position)
            held = jax.tree.map(lambda old, part: old.at[..., boxes, :].set(part), held, new)
            return held, stale.at[boxes].set(False)

        start = (belief.nodes, belief.log_density, belief.ceilings), mesh.stale
        (nodes, log_density, ceilings), stale = lax.while_loop(lambda state: state[1].any(), evaluate, start)
        nodes = nodes._replace(
            log_volume=jnp.where(mesh.used[:, None], nodes.log_volume, log_zero(log_density))
        )
        return NodeBelief(nodes, log_density, belief.history, mesh._replace(stale=stale), ceilings)
