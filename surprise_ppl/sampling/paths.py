"""A moving belief, drawn by NUTS over the whole path of its states.

The model's own function is run on every trial, so nothing here rests on an engine. The discrete sites are
summed out trial by trial. A Gaussian site is written as its mean plus scaled noise, so a step may be zero.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import biject_to
from scipy.optimize import minimize

from surprise_ppl.errors import InputError
from surprise_ppl.model.graph import jittered
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import Message, Site, Values, arbitrary_value, elements, log_density, run
from surprise_ppl.sampling.nuts import Draws, Effort, sample
from surprise_ppl.sampling.peaks import Gaussian, Mixture
from surprise_ppl.sampling.space import Density, Latent, Space, Traced

_MOST_COORDINATES, _MOST_TERMS = 2500, 2**14
_NUDGE = 1e-4  # The step of the differences that give the Hessian.
_LOG_ZERO = -1e30  # It keeps the gradient of a sum finite where all its terms are ruled out.


@dataclass(frozen=True)
class Path:
    """One sequence up to a trial. Its point holds the initial sites, and then each trial's in turn."""

    program: Program
    space: Space  # Of the first trial.
    call: Callable[[Mapping[str, Any]], Any]  # It runs the model on one trial's arguments.
    arguments: Mapping[str, Any]
    counted: Mapping[str, Any]  # For each observed site, the elements that each trial observed.

    def _latent(self, site: Site) -> Latent:
        return self.space.latents[self.program.last_of(site).name if site.role == "state" else site.name]

    def _size(self, sites: Sequence[Site]) -> int:
        return sum(math.prod(self._latent(site).free_shape) for site in sites)

    @property
    def _each_trial(self) -> tuple[Site, ...]:
        return self.program.states + self.program.locals

    @property
    def _length(self) -> int:
        return len(next(iter(self.counted.values())))

    @property
    def owners(self) -> np.ndarray:
        """The site of each coordinate."""
        sites = self.program.initial + self._each_trial * self._length
        return np.repeat([site.name for site in sites], [self._size([site]) for site in sites])

    def _options(self, sites: Sequence[Site]) -> list[Any]:
        discrete = [site for site in sites if site.is_discrete]
        return [self._latent(site).choices for site in discrete for _ in range(math.prod(site.shape))]

    def _table(self, sites: Sequence[Site]) -> dict[str, np.ndarray]:
        """Every joint value of those of the sites that are discrete."""
        rows, table = np.array([*itertools.product(*self._options(sites))], int), {}
        for site in (site for site in sites if site.is_discrete):
            own, rows = np.split(rows, [math.prod(site.shape)], axis=1)
            table[site.name] = own.reshape(-1, *site.shape)
        return table

    def _count(self, sites: Sequence[Site]) -> int:
        return math.prod(map(len, self._options(sites)))

    @property
    def _held(self) -> list[Site]:
        """The latents, with the fixed ones first."""
        return sorted(self.program.latents, key=lambda site: site.role == "state")

    def require_reach(self) -> None:
        sites = self._held + list(self._each_trial)
        if angles := self.space.named("circular"):
            raise InputError(f"`belief_draws` can't follow a path that has the angle {angles[0]!r} in it.")
        if any(options is None for options in self._options(sites)) or self._count(sites) > _MOST_TERMS:
            raise InputError("`belief_draws` can't sum over so many values of the discrete sites.")
        if len(self.owners) > _MOST_COORDINATES:
            raise InputError(
                f"The path up to this trial has {len(self.owners):,} coordinates, and `belief_draws` takes "
                f"up to {_MOST_COORDINATES:,}. Choose an earlier `trial`."
            )

    def _placed(self, site: Site, message: Message, free: Array) -> tuple[Array, Array]:
        """A continuous site's value, and the log density of its coordinates."""
        fn, discrete = elements(message)[0], {one.name for one in self.program.unobserved if one.is_discrete}
        if not (site.scaled or self.program.parents(site) & discrete):
            noise = -0.5 * jnp.sum(free**2)
            if type(fn) is dist.Normal:
                return fn.loc + fn.scale * free, noise
            if type(fn) is dist.MultivariateNormal:
                return fn.loc + jnp.matvec(jnp.linalg.cholesky(jittered(fn.covariance_matrix)), free), noise
            if type(fn) is dist.Delta:
                return jnp.broadcast_to(fn.v, site.shape), noise
        transform = biject_to(message["fn"].support)
        value = transform(free)
        return value, log_density({**message, "value": value}) + transform.log_abs_det_jacobian(
            free, value
        ).sum()

    def _visit(
        self,
        sites: Sequence[Site],
        free: Array,
        given: Values,
        arguments: Mapping[str, Any],
        powers: Mapping[str, Any],
    ) -> tuple[Array, dict[str, Array]]:
        """The log density of these sites and of those in `powers`, and the continuous ones' values."""
        parts, logs, values = {}, [jnp.zeros(())], {}
        for site in (site for site in sites if not site.is_discrete):
            own, free = jnp.split(free, [self._size([site])])
            parts[site.name] = site, own.reshape(self._latent(site).free_shape)

        def choose(message: Message) -> Array:
            if (name := message["name"]) not in parts:
                return given[name] if name in given else arbitrary_value(message)
            values[name], log = self._placed(parts[name][0], message, parts[name][1])
            logs.append(log)
            return values[name]

        messages = run(functools.partial(self.call, arguments), choose)
        powers = {**powers, **{site.name: 1.0 for site in sites if site.is_discrete}}
        return jnp.maximum(
            sum(logs) + sum(log_density(messages[name], power) for name, power in powers.items()), _LOG_ZERO
        ), values

    def at(self, point: Array) -> tuple[Array, dict[str, Array]]:
        """The log density with each joint value of the discrete latents, and the others' last values."""
        program, held = self.program, self._held
        lasts = {site.name: program.last_of(site).name for site in held}
        before, drawn = self._table([program.last_of(site) for site in held]), self._table(self._each_trial)
        counts = self._count(held), self._count(self._each_trial)
        states = self._count(program.states)
        start, rest = jnp.split(point, [self._size(program.initial)])

        def begin(discrete: Values) -> tuple[Array, dict[str, Array]]:
            return self._visit(
                program.initial, start, discrete, {}, {site.name: 1.0 for site in program.conditions}
            )

        def step(carried: Any, trial: Any) -> tuple[Any, None]:
            (logs, values), (free, arguments, counted) = carried, trial

            def visit(last: Values, present: Values) -> tuple[Array, dict[str, Array]]:
                return self._visit(self._each_trial, free, {**values, **last, **present}, arguments, counted)

            over_present = jax.vmap(visit, (None, 0), axis_size=counts[1])
            added, moved = jax.vmap(over_present, (0, None), axis_size=counts[0])(before, drawn)
            joint = (logs[:, None] + added).reshape(counts[0] // states, states, states, -1)
            moved = {lasts[name]: value[0, 0] for name, value in moved.items() if name in lasts}
            return (jax.nn.logsumexp(joint, axis=(1, 3)).ravel(), {**values, **moved}), None

        logs, values = jax.vmap(begin, axis_size=counts[0])(before)
        trials = rest.reshape(self._length, self._size(self._each_trial)), self.arguments, self.counted
        (logs, last), _ = jax.lax.scan(step, (logs, {name: one[0] for name, one in values.items()}), trials)
        return logs, {name: last[own] for name, own in lasts.items() if own in last}

    def _density(self, mean: Any, factor: Any) -> Density:
        def terms(standard: Array, _: Array) -> Array:
            return jax.nn.logsumexp(self.at(mean + jnp.dot(factor, standard))[0])[None]

        return Density(Traced.of(terms, np.zeros(len(mean)), np.int64(0)), np.ones(1), np.zeros(1, int))

    def _peak(self) -> tuple[np.ndarray, np.ndarray]:
        """The mode, and a factor of the inverse Hessian there. NUTS runs in the coordinates that they set."""
        origin = np.zeros(len(self.owners))
        density, slope = self._density(origin, 1.0), jax.jit(jax.value_and_grad(lambda point, of: -of(point)))
        value, gradient = slope(origin, density)
        if not (value < -_LOG_ZERO / 2 and np.isfinite(gradient).all()):
            raise InputError(
                "NUTS can't start on this path, whose density is zero or has no slope. Only a Gaussian step "
                "that reads no discrete site may have no spread."
            )
        mode = minimize(lambda at: jax.device_get(slope(at, density)), origin, jac=True, method="L-BFGS-B").x
        nudges = _NUDGE * np.eye(len(mode))
        hessian = np.array([slope(mode + by, density)[1] - slope(mode - by, density)[1] for by in nudges]) / (
            2 * _NUDGE
        )
        curvatures, axes = np.linalg.eigh(np.nan_to_num(hessian + hessian.T) / 2)
        return mode, axes / np.sqrt(np.maximum(np.abs(curvatures), _NUDGE))

    def draw(self, effort: Effort, rng: np.random.Generator) -> tuple[Draws, dict[str, np.ndarray]]:
        """The draws of the whole path, and the latents' values at its end."""
        self.require_reach()
        if size := len(self.owners):
            mean, factor = self._peak()
            unit = Mixture([Gaussian(np.zeros(size), np.eye(size))], np.ones(1))
            drawn = sample(self._density(mean, factor), unit, effort, rng)
            drawn = drawn._replace(points=mean + drawn.points @ factor.T)
        else:
            shape = effort.chains, effort.draws
            drawn = Draws(np.zeros((*shape, 0)), {"diverging": np.zeros(shape, bool)})
        logs, values = Traced.of(self.at, np.zeros(size)).each(drawn.rows)
        chosen = (logs + rng.gumbel(size=logs.shape)).argmax(axis=1)
        return drawn, values | {name: table[chosen] for name, table in self._table(self._held).items()}
