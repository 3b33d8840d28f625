"""A model's latent sites as one unconstrained vector, and densities over that vector.

Discrete sites are not part of the vector. Their joint configurations are listed in a table, and summed over.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from scipy.special import logsumexp

from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.distributions import elementwise
from surprise_ppl.model.graph import Graph
from surprise_ppl.model.guides import has_shifted_sigmoid, may_hide_peaks
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import (
    BoundModel,
    Message,
    Values,
    arbitrary_value,
    elements,
    isolated,
    run,
    shape_of,
)
from surprise_ppl.numerics.circle import is_circular, wrapped

_MOST_CONFIGURATIONS = 1024
_FARTHEST = 700.0  # This coordinate stands for a draw that rounding put on the edge of its support.
_SUM_OUT = "Sum it out in the model, for example with dist.MixtureSameFamily"
_NUMBERS_AT_ONCE, _MOST_ROWS_AT_ONCE = 2**19, 1024


@dataclass(frozen=True)
class _Code:
    key: Hashable
    results: Any
    graph: Graph = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """A function as a pytree, whose leaves are the arrays that it closed over.

    Compiled code recognises it by what it computes, so new data of the same shape compile nothing.
    """

    constants: list[Any]
    code: _Code = field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., Any], *examples: Any) -> Traced:
        with isolated():
            # JAX would serve a function that it has seen before from its cache, with stale constants.
            jaxpr, results = jax.make_jaxpr(lambda given: function(*given), return_shape=True)(examples)
        graph, constants = Graph.of(jaxpr)
        return cls(jax.device_put(constants), _Code(graph.key, jax.tree.structure(results), graph))

    def __call__(self, *arguments: Any) -> Any:
        graph = self.code.graph
        values = [*self.constants, *jax.tree.leaves(arguments)]
        known = dict(zip(graph.constants + graph.inputs, values, strict=True))
        return jax.tree.unflatten(self.code.results, graph.evaluate(graph.outputs, known, {}))

    @property
    def cost(self) -> int:
        """The size of the largest intermediate array."""
        graph = self.code.graph
        return max([1, *(math.prod(graph.shape(slot)) for slot in graph.producers)])

    def once(self, *arguments: Any) -> Any:
        return jax.device_get(_once(self, *arguments))

    def each(self, *rows: Any) -> Any:
        """The results for each position on the arrays' first axis."""
        return in_chunks(functools.partial(_each, self), rows, self.cost)


_once = jax.jit(Traced.__call__)


@jax.jit
def _each(function: Callable[..., Any], *rows: Any) -> Any:
    return jax.vmap(lambda *row: function(*row))(*rows)


def in_chunks(function: Callable[..., Any], rows: tuple[Any, ...], cost: int, copies: int = 1) -> Any:
    """Call a batched function on chunks of one size. A row takes so many `copies` of the `cost` in memory."""
    size = max(1, min(_MOST_ROWS_AT_ONCE, _NUMBERS_AT_ONCE // cost) // copies)
    count, results = len(jax.tree.leaves(rows)[0]), []
    for start in range(0, count, size):
        chosen = np.minimum(np.arange(start, start + size), count - 1)
        results.append(function(*jax.tree.map(operator.itemgetter(chosen), rows)))
    return jax.tree.map(lambda *parts: np.concatenate([np.asarray(part) for part in parts])[:count], *results)


class Density(NamedTuple):
    """An unnormalised log density: Σ power·term. Those that differ only in `powers` share compiled code."""

    terms: Traced  # It takes a point and the index of a configuration.
    powers: np.ndarray
    configurations: np.ndarray  # all the indices

    def __call__(self, point: Array, configuration: Any = None) -> Array:
        """The log density as a JAX function. Without a configuration, the discrete sites are summed out."""
        if configuration is None and len(self.configurations) > 1:
            return jax.nn.logsumexp(jax.vmap(lambda one: self(point, one))(self.configurations))
        terms = self.terms(point, self.configurations[0] if configuration is None else configuration)
        return (jnp.where(self.powers != 0, terms, 0) * self.powers).sum()

    def log(self, points: np.ndarray, configurations: np.ndarray | int | None = None) -> np.ndarray:
        """The same for arrays, whose last axis holds the coordinates. NaN counts as zero density."""
        if configurations is None or len(self.configurations) == 1:
            logs = self.log_joint(points)
            return logs[..., 0] if logs.shape[-1] == 1 else logsumexp(logs, axis=-1)
        rows = as_rows(points), np.broadcast_to(configurations, points.shape[:-1]).ravel()
        logs = in_chunks(functools.partial(_each, self), rows, self.terms.cost)
        return np.where(np.isnan(logs), -np.inf, logs).reshape(points.shape[:-1])

    def log_joint(self, points: np.ndarray) -> np.ndarray:
        """The log density in each configuration, on a last axis in place of the coordinates."""
        logs = in_chunks(functools.partial(_log_joint, self), (as_rows(points),), self.cost)
        return np.where(np.isnan(logs), -np.inf, logs).reshape(*points.shape[:-1], -1)

    def gradients(self, points: np.ndarray) -> np.ndarray:
        return in_chunks(functools.partial(_gradients, self), (points,), self.cost)

    @property
    def cost(self) -> int:
        return self.terms.cost * len(self.configurations)


def as_rows(points: np.ndarray) -> np.ndarray:
    return points.reshape(math.prod(points.shape[:-1]), points.shape[-1])


@jax.jit
def _log_joint(density: Density, points: Array) -> Array:
    return jax.vmap(lambda point: jax.vmap(lambda one: density(point, one))(density.configurations))(points)


@jax.jit
def _gradients(density: Density, points: Array) -> Array:
    return jax.vmap(jax.grad(lambda point: density(point)))(points)


class Latent(NamedTuple):
    shape: tuple[int, ...]
    free_shape: tuple[int, ...]  # of its unconstrained coordinates
    kind: str  # "real", "constrained", "circular" or "discrete"
    choices: np.ndarray | None  # of each element of a discrete site, if they can be listed
    normalised: bool
    circle: Any = None  # an angle's (period, least value)


class State(NamedTuple):
    """The latent sites at one point and configuration."""

    values: Values
    sites: dict[str, Message]
    log_jacobians: dict[str, Array]


@dataclass(frozen=True)
class Space:
    model: BoundModel
    latents: Mapping[str, Latent]
    conditions: tuple[str, ...]  # the observed sites that belong to the prior
    may_hide_peaks: bool
    turns: Mapping[str, np.ndarray] = field(
        default_factory=dict
    )  # Each angle's coordinate is rotated by this.

    @classmethod
    def of(cls, model: BoundModel, program: Program) -> Space:
        with isolated():
            sites = run(model, arbitrary_value)
        latents = {name: _describe(site) for name, site in sites.items() if not site["is_observed"]}
        conditions = tuple(site.name for site in program.conditions)
        return cls(model, latents, conditions, may_hide_peaks(program) or has_shifted_sigmoid(program))

    def named(self, *kinds: str) -> list[str]:
        return [name for name, latent in self.latents.items() if latent.kind in kinds]

    @cached_property
    def owners(self) -> np.ndarray:
        """The site to which each coordinate belongs."""
        return np.repeat(list(self.latents), [math.prod(one.free_shape) for one in self.latents.values()])

    @property
    def size(self) -> int:
        return len(self.owners)

    @property
    def can_draw(self) -> bool:
        """Whether the latent sites have probability distributions from which the model can draw."""
        return all(latent.normalised for latent in self.latents.values())

    @property
    def normalised(self) -> bool:
        """Whether those draws are the prior's, with no condition to reweight them."""
        return self.can_draw and not self.conditions

    @cached_property
    def configurations(self) -> dict[str, np.ndarray]:
        """Each discrete site's value in every joint configuration."""
        names, options = self.named("discrete"), []
        for name in names:
            shape, choices = self.latents[name].shape, self.latents[name].choices
            if choices is None:
                raise InputError(f"The values of the discrete site {name!r} can't be listed. {_SUM_OUT}.")
            options += [choices] * math.prod(shape)
        if math.prod(map(len, options)) > _MOST_CONFIGURATIONS:
            raise InputError(
                f"The discrete latent {listed(names)} has more than {_MOST_CONFIGURATIONS} configurations, "
                f"too many to enumerate. {_SUM_OUT}."
            )
        table = np.array(list(itertools.product(*options)), int)
        ends = np.cumsum([math.prod(self.latents[name].shape) for name in names], dtype=int)
        parts = zip(names, np.split(table, ends, axis=1), strict=False)
        return {name: part.reshape(-1, *self.latents[name].shape) for name, part in parts}

    def groups(self, sites: Iterable[str]) -> np.ndarray:
        """For each configuration, a number that it shares with those in which these sites are the same."""
        tables = [table.reshape(len(table), -1) for n, table in self.configurations.items() if n in sites]
        if not tables:
            return np.zeros(max(map(len, self.configurations.values()), default=1), int)
        return np.unique(np.hstack(tables), axis=0, return_inverse=True)[1].ravel()

    def state(self, point: Array, discrete: Values) -> State:
        log_jacobians = dict.fromkeys(self.latents, jnp.zeros(()))

        def constrained(message: Message) -> Array:
            name = message["name"]
            if name in discrete:
                return discrete[name]
            first, last = np.flatnonzero(self.owners == name)[[0, -1]]
            free = point[first : last + 1].reshape(self.latents[name].free_shape)
            transform = biject_to(message["fn"].support)
            value = transform(free)
            log_jacobians[name] = jnp.sum(transform.log_abs_det_jacobian(free, value))
            return self._turned(name, value, 1)

        sites = run(self.model, constrained)
        return State({name: sites[name]["value"] for name in self.latents}, sites, log_jacobians)

    def _traced(self, function: Callable[[State], Any]) -> Traced:
        """The function, of a point and the index of a configuration."""

        def at(point: Array, index: Array) -> Any:
            discrete = {name: jnp.asarray(table)[index] for name, table in self.configurations.items()}
            return function(self.state(point, discrete))

        return Traced.of(at, np.zeros(self.size), np.int64(0))

    def density(self, terms: Callable[[State], Array], powers: np.ndarray) -> Density:
        return Density(self._traced(terms), powers, np.arange(len(self.groups([]))))

    def values(self, points: np.ndarray, configurations: np.ndarray | int = 0) -> dict[str, np.ndarray]:
        every = self._traced(lambda state: state.values).each(
            points, np.broadcast_to(configurations, len(points))
        )
        return {name: every[name] for name in self.latents}

    def points(self, values: Values) -> np.ndarray:
        """The unconstrained form of each row of values. It is NaN where they are outside the support."""

        def unconstrained(values: Values) -> Array:
            sites, parts = run(self.model, lambda message: values[message["name"]]), [jnp.zeros(0)]
            for name in dict.fromkeys(self.owners.tolist()):
                free = biject_to(sites[name]["fn"].support).inv(self._turned(name, values[name], -1)).ravel()
                parts.append(jnp.where(jnp.isinf(free), jnp.sign(free) * _FARTHEST, free))
            return jnp.concatenate(parts)

        return Traced.of(unconstrained, {name: rows[0] for name, rows in values.items()}).each(values)

    def prior_values(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        def draw(seed: Array) -> Values:
            sites = run(handlers.seed(self.model, jax.random.key(seed)), lambda _: None)
            return {name: sites[name]["value"] for name in self.latents}

        return Traced.of(draw, np.int64(0)).each(rng.integers(2**62, size=count))

    def scattered(self, rng: np.random.Generator, count: int = 256) -> np.ndarray:
        """Points from which to look for a density: the prior's draws, if it has any."""
        if self.can_draw:
            return self.points(self.prior_values(count, rng))
        return rng.uniform(-2, 2, (count, self.size))

    def rotated(self, density_on: Callable[[Space], Density], rng: np.random.Generator) -> Space:
        """Rotate each angle's coordinate so that its ends lie opposite the density's peak."""
        if not self.named("circular"):
            return self
        scattered = self.scattered(rng)
        around = np.vstack([scattered, rng.logistic(size=scattered.shape)])
        values = self.values(around[[density_on(self).log(around).argmax()]])
        circles = {name: self.latents[name].circle for name in self.named("circular")}
        turns = {name: values[name][0] - low - period / 2 for name, (period, low) in circles.items()}
        return replace(self, turns=turns)

    def _turned(self, name: str, value: Array, direction: int) -> Array:
        circle = self.latents[name].circle
        return value if circle is None else wrapped(value + direction * self.turns.get(name, 0.0), *circle)


def _describe(message: Message) -> Latent:
    whole, (fn, weight) = message["fn"], elements(message)
    shape = shape_of(message)
    normalised = bool(np.all(np.asarray(weight) == 1)) and not isinstance(fn, dist.ImproperUniform)
    support = elementwise(fn.support)
    if support.is_discrete:
        choices = np.unique(fn.enumerate_support(expand=False)) if fn.has_enumerate_support else None
        return Latent(shape, (0,), "discrete", choices, normalised)
    free_shape = biject_to(whole.support).inverse_shape(shape)
    if is_circular(support):
        low, high = np.asarray(support.lower_bound), np.asarray(support.upper_bound)
        return Latent(shape, free_shape, "circular", None, normalised, (high - low, low))
    kind = "real" if isinstance(support, type(constraints.real)) else "constrained"
    return Latent(shape, free_shape, kind, None, normalised)
