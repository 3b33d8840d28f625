"""A model's latent sites as one vector of coordinates, and its densities at many points at once."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logsumexp

from surprise_ppl.model.distributions import SEED, VALUE, Density, Extent
from surprise_ppl.model.graph import Slot
from surprise_ppl.model.intervals import PointFunction
from surprise_ppl.model.program import Program
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Trial
from surprise_ppl.numerics.arrays import total

type Points = Mapping[str, Array]  # Each site's coordinates, with the points on a first axis.

_MOST_CASES = 1024


def density_of(site: Site) -> Density:
    assert site.density
    return site.density


def log_zero(like: Array) -> float:
    """A finite stand-in for log 0, which can be multiplied by a power of 0."""
    return -1e200 if like.dtype.itemsize == 8 else -1e32


def is_ruled_out(log_density: Array) -> Array:
    return log_density < log_zero(log_density) * 1e-10


def floored(log_density: Array) -> Array:
    """NaN and infinities count as zero density. They arise far out, where the model overflows."""
    return jnp.where(
        jnp.isfinite(log_density) & ~is_ruled_out(log_density), log_density, log_zero(log_density)
    )


def choices_of(sites: Iterable[Site]) -> list[int]:
    """How many values each element of these discrete sites takes."""
    return [density_of(site).choices for site in sites for _ in range(math.prod(site.shape))]


def joint_values(sites: Sequence[Site], points: Points | None = None) -> Points:
    """Every joint value of these discrete sites. For each, any other `points` come in turn."""
    choices, count = choices_of(sites), count_of(points or {})
    indices = jnp.indices((*choices, count), float).reshape(len(choices) + 1, -1)
    found = {name: jnp.concatenate([one] * math.prod(choices)) for name, one in (points or {}).items()}
    for site in sites:
        own, indices = indices[: math.prod(site.shape)], indices[math.prod(site.shape) :]
        found[site.name] = own.T.reshape(-1, *site.shape)
    return found


def count_of(points: Points) -> int:
    return next((len(one) for one in points.values()), 1)


def local_obstacle(program: Program) -> str | None:
    """Why the model's locals can't be summed out of its likelihood, if they can't."""
    for site in program.locals:
        if not site.is_discrete:
            return f"the local {site.name!r} is continuous"
        if site in program.step_sites:
            return f"a step reads the local {site.name!r}"
    for site in program.observed:
        steps, _ = program.graph.needed_for([site.weight, site.value])
        if {step.params.get("name") for step in steps} & {local.name for local in program.locals}:
            return f"a local sets the mask, the scale or the value of site {site.name!r}"
    count = Space(program).cases
    return (
        f"its locals have {count:,} joint values, and the limit is {_MOST_CASES:,}" * (count > _MOST_CASES)
        or None
    )


@dataclass(frozen=True)
class Space:
    """A position has coordinates on its first axis: the continuous ones, then the discrete ones' indices.

    Discrete locals are no part of it. Each of their joint values is a *case*, and the likelihood sums them.
    """

    program: Program

    @cached_property
    def sites(self) -> list[Site]:
        return sorted(self.program.latents, key=lambda site: density_of(site).extent == "discrete")

    @property
    def prior_sites(self) -> list[Site]:
        return [*map(self.program.last_of, self.sites), *self.program.conditions]

    @cached_property
    def locals(self) -> list[Site]:
        return [site for site in self.program.trial_locals if site.is_discrete]

    @property
    def likelihood_sites(self) -> list[Site]:
        return [*self.program.observed, *self.locals]

    @property
    def cases(self) -> int:
        return math.prod(choices_of(self.locals))

    @property
    def prior_is_normalised(self) -> bool:
        return not (self.program.conditions or any(site.scaled for site in self.sites))

    def _each_coordinate(self) -> Iterable[Density]:
        for density in map(density_of, self.sites):
            yield from [density] * math.prod(density.coordinate_shape)

    @cached_property
    def extents(self) -> list[Extent]:
        """Of each continuous coordinate."""
        return [d.extent for d in self._each_coordinate() if d.extent and d.extent != "discrete"]

    @cached_property
    def choices(self) -> list[int]:
        """How many values each discrete coordinate takes."""
        return [density.choices for density in self._each_coordinate() if density.choices]

    @cached_property
    def underdetermined(self) -> bool:
        """Whether a trial has fewer numbers than the latent has unbounded coordinates to pin down."""
        values = sum(math.inf if site.is_factor else math.prod(site.shape) for site in self.program.observed)
        return sum(extent != "bounded" for extent in self.extents) > values

    def _latents(self, point: Array, hypothesis: Array) -> dict[str, Array]:
        latents = {}
        for discrete, values in enumerate((point, hypothesis)):
            for site in self.sites:
                if (density_of(site).extent == "discrete") == discrete:
                    shape = density_of(site).coordinate_shape
                    own, values = values[: math.prod(shape)], values[math.prod(shape) :]
                    latents[site.name] = latents[self.program.last_of(site).name] = own.reshape(shape)
        return latents

    def _reader(self, known: Mapping[Slot, Any], point: Array, hypothesis: Array) -> Callable[..., list[Any]]:
        """It takes slots to their values. With `by_case`, those have the cases on a new first axis."""

        def read(*slots: Slot, by_case: bool = False) -> list[Any]:
            def given(case: Mapping[str, Any]) -> list[Any]:
                return self.program.graph.evaluate(slots, known, {**self._latents(point, hypothesis), **case})

            return jax.vmap(given)(joint_values(self.locals)) if by_case else given({})

        return read

    def _at[Result](
        self, trial: Trial, position: Array, compute: Callable[[Callable[..., list[Any]]], Result]
    ) -> Result:
        """Results have the axes (*own, sequences, *nodes). `compute` is given a reader of slots."""

        def of_sequence(known: Mapping[Slot, Any]) -> Result:
            def at_point(point: Array) -> Result:
                return compute(self._reader(known, point[: len(self.extents)], point[len(self.extents) :]))

            return jax.vmap(at_point, in_axes=1, out_axes=-1)(position.reshape(len(position), -1))

        def arranged(values: Array) -> Array:
            return values.swapaxes(-1, -2).reshape(*values.shape[:-2], values.shape[-1], *position.shape[1:])

        return jax.tree.map(arranged, trial.model.per_sequence(of_sequence))

    def value(self, trial: Trial, slot: Slot, position: Array, by_case: bool = False) -> Array:
        """(*own, *nodes), for a trial with one sequence. `by_case` puts the cases before those axes."""
        values = self._at(trial, position, lambda read: jnp.asarray(read(slot, by_case=by_case)[0], float))
        return values.squeeze(values.ndim - position.ndim)

    def _elements(self, read: Callable[..., list[Any]], sites: Iterable[Site]) -> list[Array]:
        """The log density of each site's elements, case by case. It is NaN where a parameter is invalid."""
        elements = []
        for site in sites:
            conditions = [v for v in site.validities if v.holds in self.program.forms]
            slots = density_of(site)["log_density"], *(v.holds for v in conditions)
            log_density, *met = read(*slots, by_case=self._has_cases(site))
            for condition, holds in reversed(list(zip(conditions, met, strict=True))):
                log_density = jnp.where(holds, log_density, -jnp.inf if condition.part == VALUE else jnp.nan)
            elements.append(log_density.ravel())
        return elements

    def _has_cases(self, site: Site) -> bool:
        return bool(self.locals) and site in self.likelihood_sites

    def _case_totals(self, trial: Trial, sites: Sequence[Site], elements: Iterable[Array]) -> Array:
        """(cases, sequences, *nodes). Each site's elements are (cases × elements, sequences, *nodes)."""
        totals = []
        for site, values in zip(sites, elements, strict=True):
            values = values.reshape(self.cases if self._has_cases(site) else 1, -1, *values.shape[1:])
            weight = trial.weight(site)
            weight = weight.reshape(-1, 1, weight.shape[-1], *[1] * (values.ndim - 3))
            weight = jnp.ones_like(weight) if site.role == "local" else weight
            totals.append(total(jnp.where(weight != 0, weight * values.swapaxes(0, 1), 0)))
        return sum(totals[1:], totals[0])

    def weighted_total(self, trial: Trial, sites: Sequence[Site], elements: Iterable[Array]) -> Array:
        """The sites' joint log density, with scales and masks, and with the locals summed out."""
        totals = self._case_totals(trial, sites, elements)
        return totals[0] if len(totals) == 1 else logsumexp(totals, axis=0)

    def case_shares(self, trial: Trial, position: Array, given_outcome: bool) -> Array:
        """Each case's probability at each node, as (cases, *nodes), for a trial with one sequence."""
        sites = self.likelihood_sites if given_outcome else self.locals
        elements = self._at(trial, position, lambda read: self._elements(read, sites))
        return jax.nn.softmax(floored(self._case_totals(trial, sites, elements)[:, 0]), axis=0)

    def _log_density(self, trial: Trial, sites: Iterable[Site], position: Array) -> Array:
        """(the trial's sequences, *nodes)."""
        sites = list(sites)
        return self.weighted_total(
            trial, sites, self._at(trial, position, lambda read: self._elements(read, sites))
        )

    def point_function(
        self, known: Mapping[Slot, Any], sites: Sequence[Site], mixed: bool = False
    ) -> PointFunction:
        """The log density of each site's elements, in the sequence whose inputs are `known`.

        `mixed` sums each element over the cases, which shows that they are a mixture's components.
        """

        def elements(point: Array, hypothesis: Array) -> list[Array]:
            found = self._elements(self._reader(known, point, hypothesis), sites)
            return [
                logsumexp(values.reshape(self.cases, -1), axis=0)
                if mixed and self._has_cases(site)
                else values
                for site, values in zip(sites, found, strict=True)
            ]

        return PointFunction(elements, jnp.zeros(len(self.extents)), jnp.zeros(len(self.choices)))

    def log_likelihood(self, trial: Trial, position: Array) -> Array:
        """(the trial's sequences, *nodes), and zero where nothing was observed."""
        observed = trial.observed.reshape(-1, *[1] * (position.ndim - 1))
        return jnp.where(observed, self._log_density(trial, self.likelihood_sites, position), 0)

    def log_prior(self, settings: Trial, position: Array) -> Array:
        """With the model's conditions, which leave it unnormalised."""
        return self._log_density(settings, self.prior_sites, position)[0]

    def log_jacobian(self, settings: Trial, position: Array) -> Array:
        """Of the map from coordinates to the sites as the model declares them."""
        slots = [slot for site in self.sites if (slot := density_of(site).get("log_jacobian")) is not None]
        return sum((self.value(settings, slot, position) for slot in slots), jnp.zeros(position.shape[1:]))

    def draw_prior(self, settings: Trial, key: Array, count: int) -> Array:
        """Positions drawn from the prior, except that the discrete sites' values are equally likely."""
        continuous = [site for site in self.program.latents if density_of(site).extent != "discrete"]

        def draw(known: Mapping[Slot, Any], seeds: Array, hypothesis: Array) -> Array:
            drawn = self._latents(jnp.zeros(len(self.extents)), hypothesis)
            for site, seed in zip(continuous, seeds, strict=True):
                (drawn[site.name],) = self.program.graph.evaluate(
                    [density_of(site)["draw"]], known, {**drawn, SEED: seed}
                )
            return jnp.concatenate([value.ravel() for value in (drawn[site.name] for site in continuous)])

        seeds = jax.random.bits(key, (count, len(continuous)), jnp.uint32)
        choices = jnp.asarray(self.choices, int)
        hypotheses = jax.random.randint(key, (count, len(choices)), 0, choices).astype(float)
        draws = settings.model.per_sequence(lambda known: jax.vmap(partial(draw, known))(seeds, hypotheses))
        return jnp.concatenate([draws[..., 0].T, hypotheses.T])

    def log_draw_density(self, settings: Trial, position: Array) -> Array:
        """The log density of `draw_prior`'s draws, on the sites as the model declares them."""
        continuous = [site for site in self.sites if density_of(site).extent != "discrete"]
        return self._log_density(settings, continuous, position)[0] - math.log(math.prod(self.choices))
