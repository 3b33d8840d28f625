"""A model's latent sites as one unconstrained vector, and a table of the discrete sites' configurations."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to, constraints

from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.distributions import elementwise
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import BoundModel, Message, Values, elements, run
from surprise_ppl.numerics.circle import is_circular, wrapped
from surprise_ppl.sampling.montecarlo.density import Density
from surprise_ppl.sampling.montecarlo.traced import Traced

_MOST_CONFIGURATIONS = 1024
_FARTHEST = 700.0  # stands for a draw that rounding put on the edge of its support
_SUM_OUT = "Sum it out in the model, for example with dist.MixtureSameFamily"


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
    turns: Mapping[str, np.ndarray] = field(default_factory=dict)  # of each circle's coordinate

    @classmethod
    def of(cls, model: BoundModel, program: Program) -> Space:
        latents = {}

        def describe(message: Message) -> Any:
            latent = latents[message["name"]] = _describe(message)
            support = message["fn"].support
            if latent.kind == "discrete":
                return support.feasible_like(jnp.zeros(latent.shape, int))
            return biject_to(support)(jnp.zeros(latent.free_shape))

        with handlers.block(), numpyro.validation_enabled(False):
            run(model, describe)
        return cls(model, latents, tuple(site.name for site in program.conditions))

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

    def traced(self, function: Callable[[State], Any]) -> Traced:
        """A function of a point. Its results have the configurations on their first axis."""
        configurations = self.configurations

        def at(point: Array) -> Any:
            if configurations:
                return jax.vmap(lambda discrete: function(self.state(point, discrete)))(configurations)
            return jax.tree.map(lambda result: result[None], function(self.state(point, {})))

        return Traced.of(at, np.zeros(self.size))

    def values(self, points: np.ndarray, configurations: np.ndarray | int = 0) -> dict[str, np.ndarray]:
        every = self.traced(lambda state: state.values).each(points)
        return {name: every[name][np.arange(len(points)), configurations] for name in self.latents}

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

    def facing(self, density_on: Callable[[Space], Density], rng: np.random.Generator) -> Space:
        """The space with each circle cut opposite the density's peak, which is then not cut in two."""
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
    shape = whole.shape(message["kwargs"].get("sample_shape") or ())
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
