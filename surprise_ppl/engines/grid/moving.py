"""The grid engine for beliefs that move. They have no history to replay, so they are carried through each step.

Two filters run side by side, one on coarse nodes and one on fine nodes that also reach further. On each trial
the coarse one takes its step again and again, until its nodes suit every density that the trial needs. The fine
one then gives the results. Their difference holds the errors of all trials so far, and must stay small.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import logit

from surprise_ppl.engines.grid.hidden_peaks import bounded
from surprise_ppl.engines.grid.lines import LIMITS, LOWEST, Kind, Line, Pieces, Resolution, placed
from surprise_ppl.engines.grid.refinement import Grid
from surprise_ppl.engines.grid.steps import gaussian_step, general_step, in_front, log_total
from surprise_ppl.engines.interface import (
    BELIEF,
    DENSITIES,
    LEAK,
    LEARN,
    LOCAL,
    POSTERIOR,
    SCALED_LIKELIHOOD,
    Blend,
    Cost,
    Engine,
    Forgetting,
    Learn,
    Needs,
    Statistic,
    is_constant,
)
from surprise_ppl.engines.nodes.conditioning import (
    DIVERGENT,
    NodeBelief,
    NodeConditioning,
    Nodes,
    densities_used,
    integral,
    rim_share,
    times,
    weighted,
)
from surprise_ppl.engines.nodes.filtering import NodeEngine, NodeFilter, with_gradient_of
from surprise_ppl.engines.nodes.history import Shares
from surprise_ppl.engines.nodes.space import Space, density_of, floored, is_ruled_out, local_obstacle
from surprise_ppl.engines.predictive import Predictives
from surprise_ppl.model.functions import Query
from surprise_ppl.model.graph import Slot, find_forms
from surprise_ppl.model.guides import may_hide_peaks
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics.arrays import held, select
from surprise_ppl.numerics.circle import wrapped

# By the number of continuous axes: the coarse nodes on an axis that the likelihood reads, the factor by which
# a stronger engine has more, and the most that it may have.
_NODES, _GROWTH, _MOST_NODES = {1: 192, 2: 52, 3: 44}, {1: 2, 2: 1.7, 3: 1.5}, {1: 1536, 2: 270, 3: 72}
_UNREAD_SHARE = 0.35  # An axis that only sets another's step is learnt slowly, and needs fewer nodes.
_MOST_HYPOTHESES = 32
_MOST_ROUNDS = 24
_PROBES = np.array([-1.0, 1.0])[:, None] * 2.0 ** np.arange(100)
_UNRESOLVED = Fault(
    "The grid can't follow this moving belief to its accuracy with the nodes that it has. Give it more with "
    'engine=sp.engines.Grid(boxes=...), or use engine="particles"',
    retry=True,
)


def moving_grid_obstacle(program: Program, asked_for: bool) -> str | None:
    """Why the grid can't hold this model's beliefs, or would be too slow to take unless it is `asked_for`."""
    space = Space(program)
    for site in program.latents:
        if site.shape:
            return f"site {site.name!r} is an array, and beside a state it takes only single numbers"
        if len(program.forms[site.value].sites) > 1:
            return f"the support of site {site.name!r} depends on another site"
    for site in program.states:
        if site.kind is dist.Delta and not (site.is_discrete or _gaussian_parameters(program, site)):
            return f"the step of site {site.name!r} has no density"
    if not 1 <= len(space.extents) <= max(_NODES):
        return f"it has {len(space.extents)} continuous sites, and beside a state it takes 1 to {max(_NODES)}"
    if math.prod(space.choices) > _MOST_HYPOTHESES:
        return f"its discrete sites have over {_MOST_HYPOTHESES} joint values"
    moving = [site for site in program.states if not site.is_discrete]
    fixed = [site for site in program.latents if not site.is_discrete and site not in moving]
    # Behrens's learner has two states, and a fixed latent that only sets the size of a step.
    is_quick = not fixed or (len(moving) == 2 and fixed[0].name not in _read(program))
    if not (asked_for or (is_quick and len(moving) <= 2)):
        return 'it has three continuous states, or a fixed latent beside one. Ask for engine="grid"'
    return local_obstacle(program)


def _read(program: Program) -> set[str]:
    return set().union(*map(program.parents, program.observed + program.locals))


@functools.lru_cache(maxsize=256)
def _gaussian_parameters(program: Program, site: Site) -> tuple[Slot, ...]:
    """The mean and any scale of a step, if it is Gaussian about a linear function of the last value."""
    if site.kind not in (dist.Normal, dist.Delta) or density_of(site).extent != "real":
        return ()
    forms = find_forms(program.graph, only=program.last_of(site).name)
    mean, *scale = (site["v"],) if site.kind is dist.Delta else (site["loc"], site["scale"])
    return (
        (mean, *scale) if (mean not in forms or forms[mean].affine) and forms.keys().isdisjoint(scale) else ()
    )


@dataclass(frozen=True)
class MovingGridEngine(NodeEngine):
    settings: Grid
    size: int  # the coarse nodes on the longest axis
    name = "grid"

    @classmethod
    def of(cls, program: Program, settings: Grid, fallback: Engine | None) -> MovingGridEngine:
        space = Space(program)
        size = max(settings.boxes or _NODES[len(space.extents)], 32)
        return cls(space, "the model has a state", fallback, settings, size)

    @property
    def description(self) -> str:
        return f"a grid that follows {', '.join(repr(site.name) for site in self.space.sites)} as they move"

    def cost(self, needs: Needs) -> Cost:
        return Cost(batched=False, slow=True)

    def refusal(self, query: Query) -> str | None:
        if query.name == "mix" and query.about == (1,):
            return (
                "the reduced Bayesian model needs a closed form. Use ChangePoint, which the grid runs exactly"
            )
        return super().refusal(query)

    def stronger(self) -> Engine | None:
        dimensions = len(self.space.extents)
        size = round(self.size * _GROWTH[dimensions])
        may_grow = self.settings.boxes is None and size <= _MOST_NODES[dimensions]
        return replace(self, size=size) if may_grow else self.fallback

    def start(self, settings: Trial, needs: Needs, seed: Array) -> MovingFilter:
        tolerance = min(self.settings.tolerance * (1e3 if len(self.space.extents) == 1 else 1e4), 0.05)
        # A hazard leaves a peak for each past change, and these need more nodes.
        return MovingFilter(self.space, settings, needs, round(self.size * 1.5**needs.mixes), tolerance)


class MovingBelief(NamedTuple):
    """Log densities have an axis for each site, and are densities of the grid's coordinates."""

    knots: tuple[Array, ...]  # of each continuous axis
    coarse: Array
    fine: Array


class _Pending(NamedTuple):
    """The step waits for the outcome, which helps to decide where the new nodes go."""

    belief: MovingBelief
    forgetting: Forgetting


class _Mesh(NamedTuple):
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


class _Search(NamedTuple):
    knots: tuple[Array, ...]
    proposed: tuple[Array, ...]
    found: Any  # what was computed on `knots`
    settled: Array
    rounds: Array


def _on_model_scale(coordinates: Array, kind: Kind) -> Array:
    """The model takes an angle as the logit of its share of a turn."""
    return logit((coordinates % 1).clip(1e-15, 1 - 1e-15)) if kind == "circle" else coordinates


def _along(values: Array, axis: int, count: int) -> Array:
    return values.reshape([-1 if other == axis else 1 for other in range(count)])


def _broadcasting(function: Callable[..., Any], arrays: Mapping[str, Array]) -> Any:
    """Apply a function of single numbers. Work is not repeated along the axes that it doesn't depend on."""
    count = max((array.ndim for array in arrays.values()), default=0)
    if not count:
        return function(arrays)
    arrays = {name: jnp.expand_dims(array, range(count - array.ndim)) for name, array in arrays.items()}
    mapped = {name: array for name, array in arrays.items() if len(array) > 1}
    shared = {name: array[0] for name, array in arrays.items() if name not in mapped}
    if not mapped:
        return jax.tree.map(lambda result: result[None], _broadcasting(function, shared))
    return jax.vmap(lambda own: _broadcasting(function, shared | own))(mapped)


@dataclass(frozen=True)
class MovingFilter(NodeFilter):
    size: int
    tolerance: float

    @cached_property
    def _kinds_of_axes(self) -> list[Kind]:
        densities = map(density_of, self.space.sites)
        return ["circle" if one.get("period") is not None else one.extent or "real" for one in densities]

    @property
    def _is_a_line(self) -> bool:
        return len(self.space.extents) == 1

    @property
    def _resolution(self) -> Resolution:
        if self._is_a_line:
            return Resolution(58 / self.size, 23 / self.size, depth=24, near=2500, far=1e8)
        return Resolution(min(24 / self.size, 0.5), 44 / self.size, 18 * max(self.size / 52, 1), 0, 1e30)

    def _lines(self, knots: Sequence[Array], fine: bool) -> list[Line]:
        continuous = [Line.of(one, kind, fine) for one, kind in zip(knots, self._kinds_of_axes, strict=False)]
        discrete = [
            Line(jnp.arange(count, dtype=float), jnp.ones(count), "discrete") for count in self.space.choices
        ]
        return continuous + discrete

    def _flat(self, values: Array, lines: Sequence[Line]) -> Array:
        """From an axis for each site to (continuous nodes, hypotheses, 1)."""
        whole = jnp.broadcast_to(values, [len(line.nodes) for line in lines])
        return whole.reshape(-1, math.prod(self.space.choices), 1)

    def _position(self, lines: Sequence[Line]) -> Array:
        each = (_along(_on_model_scale(one.nodes, one.kind), at, len(lines)) for at, one in enumerate(lines))
        return jnp.stack([self._flat(coordinates, lines) for coordinates in each])

    def _mesh(self, knots: Sequence[Array], fine: bool) -> _Mesh:
        lines, log_weight, log_jacobian, rim = self._lines(knots, fine), *[jnp.zeros(())] * 3
        for axis, (site, line) in enumerate(zip(self.space.sites, lines, strict=True)):
            along = functools.partial(_along, axis=axis, count=len(lines))
            log_weight += along(jnp.log(line.weights))
            log_jacobian += along(self._log_jacobian(self.settings, site, line.nodes))
            if fine and line.kind in ("real", "half", "bounded"):
                # Tails are judged on the scale where a power law falls exponentially.
                unit = jnp.abs(line.nodes - line.nodes[len(line.nodes) // 2]) if line.kind == "real" else 1
                rim += along((unit / line.weights).at[1:-1].set(0))
        log_weight, log_jacobian, rim = (self._flat(part, lines) for part in (log_weight, log_jacobian, rim))
        position = self._position(lines)
        log_prior = floored(self.space.log_prior(self.settings, position))
        return _Mesh(lines, Nodes(position, log_weight + log_jacobian, log_prior, rim), log_jacobian)

    def _evaluate(self, trial: Trial, slots: Sequence[Slot], coordinates: Mapping[str, Array]) -> list[Array]:
        """The slots' values. The sites' coordinates, by name, broadcast against each other."""
        program, kinds = self.space.program, {}
        for site, kind in zip(self.space.sites, self._kinds_of_axes, strict=True):
            kinds[site.name] = kinds[program.last_of(site).name] = kind
        known = jax.tree.map(lambda values: values[..., 0], trial.model.per_sequence(dict))
        read = {step.params.get("name") for step in program.graph.needed_for(slots, coordinates)[0]}
        latents = {name: _on_model_scale(at, kinds[name]) for name, at in coordinates.items() if name in read}
        return _broadcasting(
            lambda at: [*map(jnp.asarray, program.graph.evaluate(slots, known, at))], latents
        )

    def _log_jacobian(self, trial: Trial, site: Site, coordinates: Array) -> Array:
        density = density_of(site)
        if site.is_discrete:
            return jnp.zeros_like(coordinates)
        if (period := density.get("period")) is not None:
            return jnp.log(trial.model.value(period)[0]) + jnp.zeros_like(coordinates)
        (found,) = self._evaluate(trial, [density["log_jacobian"]], {site.name: coordinates})
        return jnp.broadcast_to(found, coordinates.shape)

    def _stepped(self, trial: Trial, values: Array, old: Sequence[Line], new: Sequence[Line]) -> Array:
        """The log density after every state's step, on the new lines. Each step reads the earlier ones."""
        sites, program = self.space.sites, self.space.program
        for site in sorted(sites, key=lambda site: (site.role == "state", program.sites.index(site))):
            axis = sites.index(site)
            coordinates = {
                other.name: jnp.moveaxis(_along(line.nodes, at, len(sites)), axis, -1)
                for at, (other, line) in enumerate(zip(sites, new, strict=True))
            }
            moved = self._step(trial, site, old[axis], jnp.moveaxis(values, axis, -1), coordinates)
            values = jnp.moveaxis(jnp.maximum(floored(moved), LOWEST), -1, axis)
        return values

    def _step(self, trial: Trial, site: Site, old: Line, values: Array, at: Mapping[str, Array]) -> Array:
        """Along the last axis. `at` holds the coordinates of the new nodes."""
        program, new = self.space.program, at[site.name]
        last = program.last_of(site)

        def unmoved() -> Array:
            return values if site.is_discrete else Pieces.through(old, values).at(old, new)

        def kernel(before: Array, trial: Trial = trial) -> Array:
            (found,) = self._evaluate(
                trial, [density_of(site)["log_density"]], {**at, last.name: held(before)}
            )
            found = jnp.maximum(floored(held(found) + self._log_jacobian(trial, site, new)), LOWEST)
            return jnp.broadcast_to(held(found), jnp.broadcast_shapes(found.shape, before.shape))

        if site.role != "state":
            return unmoved()
        if site.is_discrete:
            return log_total(in_front(values) + kernel(_along(old.nodes, 0, values.ndim + 1)))
        if slots := _gaussian_parameters(program, site):
            zero = jnp.zeros([1] * values.ndim)
            (shift, *scale), (slope, *_) = jax.jvp(
                lambda before: self._evaluate(trial, slots, {**at, last.name: before}), (zero,), (zero + 1,)
            )
            # The trapezoid rule is within 10⁻⁶ on an sd of 0.85 cells, and within 10⁻¹³ on one of 1.25.
            resolved = min(0.12 * self.size**0.5, 1.25)
            return gaussian_step(
                old, values, new, *(zero + part for part in (slope, shift, sum(scale))), resolved
            )

        def moved() -> Array:
            order = max(5, len(old.nodes) // (24 if self._is_a_line else 12))
            return general_step(
                old, values, new, kernel, functools.partial(kernel, trial=trial.frozen()), order
            )

        parameters = dict(site.parameters)
        if not parameters.keys() >= {"loc", "scale"}:
            return moved()
        # When no time has elapsed the step has no density, and leaves the state as it is.
        loc, scale, value = self._evaluate(
            trial, [site["loc"], site["scale"], last.value], {**at, last.name: new}
        )
        is_centred = jnp.isclose(loc, new if site.kind is dist.LogNormal else value, 1e-12, 1e-12)
        return lax.cond(((scale == 0) & is_centred).all(), unmoved, moved)

    def _search(self, knots: tuple[Array, ...], assess: Callable[[_Mesh], tuple[Any, Any]]) -> _Search:
        """Move the nodes until they suit what `assess` finds on them. It returns that, and the placement."""

        def attempt(knots: tuple[Array, ...], rounds: Array) -> _Search:
            found, axes = assess(self._mesh(knots, fine=False))
            proposed = tuple(jnp.where(fits, old, new) for old, (new, fits) in zip(knots, axes, strict=True))
            return _Search(knots, proposed, found, jnp.stack([fits for _, fits in axes]).all(), rounds + 1)

        none = jnp.zeros((), int)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt := jax.jit(attempt), knots, none))
        return lax.while_loop(
            lambda search: ~search.settled & (search.rounds < _MOST_ROUNDS),
            lambda search: attempt(search.proposed, search.rounds),
            blank._replace(proposed=knots),
        )

    @property
    def prior(self) -> MovingBelief:
        def assess(mesh: _Mesh) -> tuple[None, Any]:
            density = mesh.held(mesh.nodes.log_prior)
            return None, placed(
                mesh.lines, density[None], None, jnp.zeros(mesh.shape, bool), self._resolution
            )

        def first_knots(site: Site, kind: Kind) -> Array:
            is_read = self._is_a_line or site.name in _read(self.space.program)
            count = self.size if is_read else max(round(self.size * _UNREAD_SHARE), 16)
            return jnp.linspace(*((0, 1) if kind == "circle" else (-8, 8)), count)

        start = tuple(map(first_knots, self.space.sites[: len(self.space.extents)], self._kinds_of_axes))
        knots = self._frozen()._search(start, assess).knots

        def on(mesh: _Mesh) -> Array:
            # If it is known to sum to 1, the first step's check shows whether the nodes found all of it.
            known, values = self.space.prior_is_normalised, mesh.nodes.log_prior
            return mesh.held(values if known else weighted(mesh.nodes, values).log_density)

        return MovingBelief(knots, on(self._mesh(knots, False)), on(self._mesh(knots, True)))

    def _frozen(self) -> MovingFilter:
        return replace(self, settings=self.settings.frozen(), needs=self.needs._replace(gradients=False))

    def resumed(self, leaves: Sequence[Array]) -> None:
        return None

    def predict(self, belief: MovingBelief, forgetting: Forgetting, trial: Trial) -> _Pending:
        return _Pending(belief, forgetting)

    def condition_on(self, pending: _Pending, trial: Trial, learn: Learn) -> _CheckedConditioning:
        (belief, forgetting), frozen, frozen_trial = pending, self._frozen(), trial.frozen()
        constant = Forgetting(
            *(lax.stop_gradient(one) if isinstance(one, Array) else one for one in forgetting)
        )
        old, source, learn = self._lines(belief.knots, False), *lax.stop_gradient((belief.coarse, learn))

        def assess(mesh: _Mesh) -> tuple[Any, Any]:
            stepped = frozen._stepped(frozen_trial, source, old, mesh.lines)
            return frozen._assess(mesh, stepped, constant, frozen_trial, learn)

        search = frozen._search(belief.knots, assess)
        knots, (stepped, improper, hidden) = lax.stop_gradient((search.knots, search.found))
        coarse = _Conditioning(frozen, frozen._mesh(knots, False), stepped, constant, frozen_trial, improper)
        mesh = self._mesh(knots, True)
        step = jax.checkpoint(lambda v: self._stepped(trial, v, self._lines(belief.knots, True), mesh.lines))
        fine = _CheckedConditioning(self, mesh, step(belief.fine), forgetting, trial, improper)
        return fine.beside(coarse, knots, hidden)

    def _assess(
        self, mesh: _Mesh, stepped: Array, forgetting: Forgetting, trial: Trial, learn: Learn
    ) -> tuple[Any, Any]:
        needs, improper = self.needs, self._is_improper(mesh, trial)
        conditioning = _Conditioning(self, mesh, stepped, forgetting, trial, improper)
        blends = densities_used(needs)
        if Query(LEARN, POSTERIOR) not in needs.queries:
            blends.append(learn(self, conditioning))
        densities = [conditioning.density(blend).log_density for blend in blends]
        densities += [one.log_density for one in conditioning.unmixed] * needs.mixes
        densities += [mesh.declared(stepped)] * needs.asks(LEAK)
        stacked = jnp.stack([jnp.nan_to_num(mesh.held(density), nan=LOWEST) for density in densities])
        hidden = conditioning.hidden_peaks()
        likelihood = conditioning.log_likelihood.reshape(mesh.shape) if self._is_a_line else None
        axes = placed(mesh.lines, stacked, likelihood, hidden.reshape(mesh.shape), self._resolution)
        return (stepped, improper, hidden.any()), axes

    def _is_improper(self, mesh: _Mesh, trial: Trial) -> Array:
        """Whether the likelihood's integral goes on growing, as far along any axis as it can be evaluated."""
        if not self.needs.scaled_likelihood or self.needs.reference == "prior":
            return jnp.zeros(1, bool)
        if self.space.underdetermined:
            return trial.observed
        whole = weighted(mesh.nodes, floored(self.space.log_likelihood(trial, mesh.nodes.position)[0]))
        improper = jnp.zeros(1, bool)
        for axis, line in enumerate(mesh.lines):
            if line.kind in ("real", "half"):
                probes = _PROBES.clip(-LIMITS[line.kind], LIMITS[line.kind]).ravel()
                lines = [
                    line._replace(nodes=jnp.asarray(probes)) if one is line else one for one in mesh.lines
                ]
                values = self.space.log_likelihood(trial, self._position(lines))[0]
                values = jnp.moveaxis(values.reshape([len(one.nodes) for one in lines]), axis, -1)
                values += np.log(np.abs(probes)) if line.kind == "real" else probes
                values = values.reshape(-1, *_PROBES.shape)
                last = jnp.where(jnp.isnan(values), 0, np.arange(_PROBES.shape[1])).max(
                    axis=-1, keepdims=True
                )
                improper |= (jnp.take_along_axis(values, last, -1) > whole.log_normaliser - 14).any()
        return improper & trial.observed

    def _on_nodes(self, belief: MovingBelief | NodeBelief) -> NodeBelief:
        if isinstance(belief, NodeBelief):
            return belief
        mesh = self._mesh(belief.knots, True)
        return NodeBelief(mesh.nodes, mesh.declared(belief.fine), None, mesh)

    def entropy(self, belief: MovingBelief | NodeBelief) -> Array:
        return super().entropy(self._on_nodes(belief))

    def summary(self, belief: MovingBelief | NodeBelief, site: str, statistic: Statistic) -> Array:
        return super().summary(self._on_nodes(belief), site, statistic)

    def _mode(self, belief: NodeBelief, site: Site) -> Array:
        """The highest of many points between the nodes, and then the top of a parabola."""
        (line,), values = belief.layout.lines, belief.log_density.ravel()
        pieces, best = Pieces.through(line, values), values.argmax()
        points = jnp.linspace(line.at(best - 1), line.at(best + 1), 257)
        heights = pieces.at(line, points)
        top = heights.argmax().clip(1, len(points) - 2)
        left, middle, right = (heights[top + side] for side in (-1, 0, 1))
        offset = (right - left) / jnp.maximum(2 * (2 * middle - left - right), 1e-30)
        peak = points[top] + (points[1] - points[0]) * offset.clip(-1, 1)
        return self._evaluate(self.settings, [site.value], {site.name: peak[None]})[0]


class _Conditioning(NodeConditioning):
    """The stepped belief, after the rule's leak and hazard, with the trial's likelihood."""

    def __init__(
        self,
        owner: MovingFilter,
        mesh: _Mesh,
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


class _CheckedConditioning(_Conditioning):
    """The fine filter on a trial. Each value that is asked of it must agree with the coarse filter's."""

    def beside(self, coarse: _Conditioning, knots: tuple[Array, ...], hidden: Array) -> _CheckedConditioning:
        self._coarse, self._knots, self._hidden = coarse, knots, hidden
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
        return rim_share(self.nodes, integrand) * size > self.owner.tolerance / 4

    def next_belief(self, blend: Blend) -> MovingBelief:
        coarse, fine = (one.mesh.held(one.after(blend).log_density) for one in (self._coarse, self))
        return MovingBelief(self._knots, lax.stop_gradient(coarse), fine)

    def findings(self, blend: Blend) -> list[Finding]:
        tolerance, needs = self.owner.tolerance, self._needs
        failed = self._hidden | ~(jnp.abs(self.stepped.log_normaliser) < tolerance)
        for density in (BELIEF, POSTERIOR, blend):
            failed |= self._runs_off(self.density(density).mass)
        for fine, gap, scale in self._comparisons(lax.stop_gradient(blend)):
            # A line reaches far enough to show that a moment or a divergence is infinite.
            excused = ~jnp.isfinite(fine) & self.owner._is_a_line
            failed |= ~((jnp.abs(gap) <= tolerance * scale) | excused).all()
        refused = self.improper & needs.must_scale
        own = [(DIVERGENT, self._divergent & needs.must_scale), (_UNRESOLVED, failed & ~refused)]
        is_lost = ~(jnp.abs(self.stepped.log_normaliser) < 1)  # Then the other faults would mislead.
        return [(_UNRESOLVED, is_lost[None].ravel()), *super().findings(blend), *own]

    def _comparisons(self, blend: Blend) -> Iterator[tuple[Array, Array, Array]]:
        """Each value on the fine nodes, its difference from that on the coarse ones, and its natural unit."""
        owner, both = self.owner, (self, self._coarse)
        moments = {"before": [one.before for one in both], "after": [one.after(blend) for one in both]}

        def compared(compute: Callable[[Any], Array], counts: Any = True) -> tuple[Array, Array, Array]:
            fine, coarse = (jnp.where(counts, compute(one), 0) for one in both)
            return fine, fine - coarse, jnp.maximum(jnp.abs(fine), 1)

        queries = {Query("log_evidence", ("belief",)), Query("divergence", ("posterior", "belief"))}
        for query in sorted(queries | self._needs.queries, key=str):
            match query.name, *query.about:
                case "log_evidence", under:
                    yield compared(lambda one, under=under: one.log_evidence(under))
                case "divergence", *pair:
                    first, second = ((DENSITIES | {"next": blend})[name] for name in pair)
                    counts = self.trial.observed & ~(self.improper & ("scaled_likelihood" in pair))
                    yield compared(lambda one, pair=(first, second): one.divergence(*pair), counts)
                case "bounded_step", _:
                    for two in ((BELIEF, SCALED_LIKELIHOOD), (SCALED_LIKELIHOOD, BELIEF)):
                        yield compared(lambda one, two=two: one.divergence(*two))
                case "entropy", moment:
                    yield compared(lambda one, moment=moment: owner.entropy(moments[moment][one is not self]))
                case (name, _, site, statistic) if name == LOCAL and statistic != "mode":
                    yield compared(
                        lambda one, site=site: one.local_summary(site, "probabilities"), self.trial.observed
                    )
                case "summary", moment, site, statistic:
                    yield self._summaries(moments[moment], site, statistic)
                case ("postdictive",):
                    yield compared(lambda one: Predictives.of(one, blend).divergence(), self.trial.observed)
                case ("prediction" | "prediction_error" | "prediction_change" as name,):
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
