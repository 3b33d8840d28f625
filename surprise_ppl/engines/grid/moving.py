"""The grid engine for beliefs that move. They have no history to replay, so their values take each step.

On each trial a coarse copy of the belief repeats its step until its nodes suit every density that the trial
needs. The belief itself then steps once, onto finer nodes in the same places.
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

from surprise_ppl.engines.grid.comparison import CheckedConditioning, MovingBelief, MovingConditioning, Tensor
from surprise_ppl.engines.grid.lines import LIMITS, LOWEST, Kind, Line, Pieces, Resolution, placed
from surprise_ppl.engines.grid.refinement import Grid
from surprise_ppl.engines.grid.steps import gaussian_step, general_step, in_front, log_total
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
    Statistic,
)
from surprise_ppl.engines.nodes.conditioning import (
    NodeBelief,
    Nodes,
    densities_used,
    integral,
    weighted,
)
from surprise_ppl.engines.nodes.filtering import NodeEngine, NodeFilter
from surprise_ppl.engines.nodes.space import Space, density_of, floored, local_obstacle
from surprise_ppl.model.functions import Query
from surprise_ppl.model.graph import Slot, find_forms
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics.arrays import held

# By the number of continuous axes: the coarse nodes on an axis that the likelihood reads, the factor by which
# a stronger engine has more, and the most that it may have.
_NODES, _GROWTH, _MOST_NODES = {1: 192, 2: 48, 3: 40}, {1: 2, 2: 1.7, 3: 1.5}, {1: 1536, 2: 270, 3: 60}
_UNREAD_SHARE = 0.42  # An axis that only sets another's step is learnt slowly, and needs fewer nodes.
_MOST_HYPOTHESES = 32
_MOST_ROUNDS = 24
_PROBES = np.array([-1.0, 1.0])[:, None] * 2.0 ** np.arange(100)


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
        if query == Query(MIX, (1,)):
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


class _Pending(NamedTuple):
    """The step waits for the outcome, which helps to decide where the new nodes go."""

    belief: MovingBelief
    forgetting: Forgetting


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
            return Resolution(58 / self.size, 23 / self.size, depth=24, near=2500, moments=2, far=1e8)
        moments = 1 + (self.needs.asks("summary") or self.needs.scaled_likelihood)
        depth = 18 * max(self.size / 48, 1) ** 0.5
        return Resolution(min(22 / self.size, 0.5), 40 / self.size, depth, 0, moments, 1e30)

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

    def _mesh(self, knots: Sequence[Array], fine: bool) -> Tensor:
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
        return Tensor(lines, Nodes(position, log_weight + log_jacobian, log_prior, rim), log_jacobian)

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
            return gaussian_step(old, values, new, zero + slope, zero + shift, sum(scale, zero), resolved)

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

    def _search(self, knots: tuple[Array, ...], assess: Callable[[Tensor], tuple[Any, Any]]) -> _Search:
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
    def prior(self) -> MovingBelief:  # type: ignore[override]
        def assess(mesh: Tensor) -> tuple[None, Any]:
            density = mesh.held(mesh.nodes.log_prior)
            return None, placed(
                mesh.lines, density[None], None, jnp.zeros(mesh.shape, bool), self._resolution
            )

        def first_knots(site: Site, kind: Kind) -> Array:
            is_read = self._is_a_line or site.name in _read(self.space.program)
            count = self.size if is_read else max(round(self.size * _UNREAD_SHARE), 16)
            return jnp.linspace(*((0, 1) if kind == "circle" else (-8, 8)), count)

        start = tuple(
            map(first_knots, self.space.sites, self._kinds_of_axes[: len(self.space.extents)], strict=False)
        )
        knots = self._frozen()._search(start, assess).knots

        def on(mesh: Tensor) -> Array:
            # If it is known to sum to 1, the first step's check shows whether the nodes found all of it.
            known, values = self.space.prior_is_normalised, mesh.nodes.log_prior
            return mesh.held(values if known else weighted(mesh.nodes, values).log_density)

        return MovingBelief(knots, on(self._mesh(knots, False)), on(self._mesh(knots, True)))

    def _frozen(self) -> MovingFilter:
        return replace(self, settings=self.settings.frozen(), needs=self.needs._replace(gradients=False))

    def resumed(self, leaves: Sequence[Array]) -> None:
        return None

    def predict(self, belief: MovingBelief, forgetting: Forgetting, trial: Trial) -> _Pending:  # type: ignore[override]
        return _Pending(belief, forgetting)

    def condition_on(self, pending: _Pending, trial: Trial, learn: Learn) -> CheckedConditioning:  # type: ignore[override]
        (belief, forgetting), frozen, frozen_trial = pending, self._frozen(), trial.frozen()
        constant = jax.tree.map(
            lambda one: lax.stop_gradient(one) if isinstance(one, Array) else one, forgetting
        )
        old, source, learn = self._lines(belief.knots, False), *lax.stop_gradient((belief.coarse, learn))

        def assess(mesh: Tensor) -> tuple[Any, Any]:
            stepped = frozen._stepped(frozen_trial, source, old, mesh.lines)
            return frozen._assess(mesh, stepped, constant, frozen_trial, learn)

        search = frozen._search(belief.knots, assess)
        knots, (stepped, improper, hidden) = lax.stop_gradient((search.knots, search.found))
        coarse = MovingConditioning(
            frozen, frozen._mesh(knots, False), stepped, constant, frozen_trial, improper
        )
        mesh = self._mesh(knots, True)
        step = jax.checkpoint(lambda v: self._stepped(trial, v, self._lines(belief.knots, True), mesh.lines))
        fine = CheckedConditioning(self, mesh, step(belief.fine), forgetting, trial, improper)
        earlier = frozen._mesh(belief.knots, False)
        both = (earlier.nodes, earlier.declared(source)), (coarse.nodes, coarse.stepped.log_density)
        return fine.beside(
            coarse, knots, hidden, list(frozen._invalid_steps(frozen_trial, both)), self.tolerance
        )

    def _invalid_steps(self, trial: Trial, beliefs: Sequence[tuple[Nodes, Array]]) -> Iterator[Finding]:
        """Parameters that read a latent, and are invalid where one of these beliefs has mass."""
        for site in self.space.program.states:
            for part, requirement, holds in site.validities:
                if holds in self.space.program.forms:
                    shares = (
                        integral(
                            weighted(nodes, belief).mass
                            * (1 - self.space.value(trial, holds, nodes.position))
                        )
                        for nodes, belief in beliefs
                    )
                    fault = Fault(
                        f"The {part} of {site.described} must be {requirement}, whatever the latents"
                    )
                    yield fault, sum(shares, jnp.zeros(1)) > 1e-6

    def _assess(
        self, mesh: Tensor, stepped: Array, forgetting: Forgetting, trial: Trial, learn: Learn
    ) -> tuple[Any, Any]:
        needs, improper = self.needs, self._is_improper(mesh, trial)
        conditioning = MovingConditioning(self, mesh, stepped, forgetting, trial, improper)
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

    def _is_improper(self, mesh: Tensor, trial: Trial) -> Array:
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
