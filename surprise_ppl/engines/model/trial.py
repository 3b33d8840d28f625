"""One trial's inputs in every lane: what was observed, and what is wrong with them."""

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.model.evaluation import Evaluation
from surprise_ppl.engines.model.indices import find_lookups
from surprise_ppl.engines.model.program import Program
from surprise_ppl.engines.model.sites import Site
from surprise_ppl.numerics.lanes import anywhere, flatten

PREVIOUS = "previous"
_ONLY_OBSERVATION = "Only the observation may be NaN on a trial that was observed"
_WIDTHS = ("scale", "scale_tril")  # parameters on which the predictive mean does not depend


class Fault(NamedTuple):
    """Something that can be wrong with a trial, and the arguments whose values would show it."""

    cause: str
    arguments: tuple[str, ...] = ()
    improper: bool = False  # the inputs are valid, but the scaled likelihood does not exist
    retry: bool = False  # an engine with more resources might succeed


type Finding = tuple[Fault, Array]


class Trial:
    """NaN marks an absent value. The model sees a harmless number in its place, so gradients stay finite."""

    def __init__(self, program: Program, constants: Sequence[Array], arguments: Mapping[str, Array]) -> None:
        self.program = program
        self._raw = Evaluation(program, constants, arguments)
        self._gaps = {name: jnp.isnan(value) for name, value in arguments.items()}
        filled = {
            name: jnp.where(self._gaps[name], float(program.arguments[name].kind == "real"), value)
            for name, value in arguments.items()
        }
        self.model = Evaluation(program, constants, filled)
        self._weights = {site.name: self._weight(site) for site in program.observed}
        something = self._any(anywhere(weight != 0) for weight in self._weights.values())
        self.observed = something & ~self.lacks({PREVIOUS} & set(arguments))
        self._has_data = something

    @property
    def arguments(self) -> Mapping[str, Array]:
        """As they were given, with their NaNs."""
        return self._raw.arguments

    def replaced(self, arguments: Mapping[str, Array]) -> Trial:
        """A trial with other values for these arguments. They may have more lanes, if this one has one."""
        lanes = next(iter(arguments.values())).shape[-1]
        kept = {name: jnp.broadcast_to(v, (*v.shape[:-1], lanes)) for name, v in self.arguments.items()}
        return Trial(self.program, self._raw.constants, {**kept, **arguments})

    def frozen(self) -> Trial:
        """The same trial, with no gradient."""
        return Trial(self.program, *jax.lax.stop_gradient((self._raw.constants, self.arguments)))

    def _any(self, flags: Iterable[Array]) -> Array:
        lanes = next(iter(self._gaps.values())).shape[-1]
        return functools.reduce(operator.or_, flags, jnp.zeros(lanes, bool))

    def lacks(self, names: Iterable[str]) -> Array:
        """Whether any of these arguments holds a NaN."""
        return self._any(anywhere(self._gaps[name]) for name in names)

    def _absent(self, site: Site) -> Array:
        """Which elements of the site's value derive from a NaN."""
        names = self.program.observed_through(site)
        if all(not self.program.arguments[name].shape for name in names):
            return jnp.broadcast_to(self.lacks(names), (*site.shape, self.lacks(names).size))
        filled = self.model.value(site.value)
        absent = (self._raw.value(site.value) != filled) & ~jnp.isnan(filled)
        # A lookup or a `where` can swallow a NaN. Then the gaps are taken as they lie in the argument.
        for gaps in (self._gaps[name] for name in names):
            if gaps.shape == absent.shape:
                absent = jnp.where(flatten(absent).sum(axis=0) < flatten(gaps).sum(axis=0), gaps, absent)
            else:
                absent |= anywhere(gaps) & ~anywhere(absent)
        return absent

    def _weight(self, site: Site) -> Array:
        if site.is_factor:
            absent = self.lacks(self.program.observed_through(site))
        else:
            absent = self._absent(site).all(axis=_event_axes(site))
        return jnp.where(absent, 0.0, self.model.value(site.weight))

    def weight(self, site: Site) -> Array:
        """The power of each batch element's density: its scale, or 0 if it is masked or absent."""
        return self._weights[site.name] if site.name in self._weights else self.model.value(site.weight)

    def value(self, site: Site) -> Array:
        """The observation, with zero wherever it carries no weight."""
        counted = jnp.expand_dims(self.weight(site) != 0, _event_axes(site))
        return jnp.where(counted, self.model.value(site.value).astype(float), 0.0)

    def outcome(self, site: Site) -> Array:
        """The observation, with NaN wherever it carries no weight."""
        counted = jnp.expand_dims(self.weight(site) != 0, _event_axes(site))
        return jnp.where(counted, self.value(site), jnp.nan)

    def unpredictable(self, site: Site) -> Array:
        """Whether an argument that the site's mean needs is absent, or is an invalid index."""
        if site.density:
            names = self.program.arguments_behind([site.density["mean"]])
        else:
            names = self.program.arguments_behind(s for name, s in site.parameters if name not in _WIDTHS)
        invalid = (flag for fault, flag in self._index_findings() if set(fault.arguments) & set(names))
        return self.lacks(names) | self._any(invalid)

    def findings(self) -> list[Finding]:
        """Each possible fault with the lanes that have it, causes before their consequences."""
        program = self.program
        excused = {*program.observation_arguments, PREVIOUS}
        gaps = [
            (
                Fault(_ONLY_OBSERVATION, (name,)),
                self.lacks([name]),
            )
            for name in program.arguments
            if name not in excused
        ]
        sites = [finding for site in program.observed for finding in self._site_findings(site)]
        return [
            *self._flag_findings(),
            *self._gaps_beside_an_observation(),
            *((fault, flag & self.observed) for fault, flag in gaps),
            *((fault, flag & self._has_data) for fault, flag in self._index_findings()),
            *((fault, flag & self._has_data) for fault, flag in sites),
        ]

    def _flag_findings(self) -> Iterator[Finding]:
        """These hold on every trial, since a flag may itself mask the observation."""
        for name, value in self.model.arguments.items():
            if self.program.arguments[name].kind == "boolean":
                fault = Fault(f"{name} is a flag, so it must be true or false, 1 or 0", (name,))
                yield fault, anywhere((value != 0) & (value != 1))

    def _gaps_beside_an_observation(self) -> Iterator[Finding]:
        """In `obs=x - baseline`, the observation is x: the site's namesake, or else the first argument."""
        for site in self.program.observed:
            names = [name for name in self.program.observed_through(site) if name != PREVIOUS]
            for name in sorted(names, key=lambda name: name != site.name)[1:]:
                own = site.name if site.name in names else names[0]
                yield Fault(_ONLY_OBSERVATION, (name,)), self.lacks([name]) & ~self.lacks([own])

    def prior_findings(self) -> list[Finding]:
        gaps = [
            (Fault("An argument of the prior can't be NaN", (name,)), self.lacks([name]))
            for name in self.program.prior_arguments
        ]
        sites = self.program.latents + self.program.conditions
        return gaps + [finding for site in sites for finding in self._site_findings(site)]

    def _index_findings(self) -> Iterator[Finding]:
        for name, argument in self.program.arguments.items():
            if argument.kind == "integer":
                value = self.model.arguments[name]
                fault = Fault(f"The model uses {name} as an index or a count, so it must be whole", (name,))
                yield fault, anywhere((value != jnp.floor(value)) | jnp.isinf(value))
        for lookup in find_lookups(self.program):
            ranges = " and ".join(f"0 to {limit}" for limit in lookup.limits)
            fault = Fault(f"An index in the model is outside its range, {ranges}", lookup.arguments)
            outside = self.model.in_each_lane(functools.partial(lookup.out_of_range, self.program.graph))
            yield fault, outside & ~self.lacks(lookup.arguments)

    def _site_findings(self, site: Site) -> Iterator[Finding]:
        behind = self.program.arguments_behind
        where = f"site {site.name!r} ({site.label})"
        weight = self.weight(site)
        counted = weight != 0
        fault = Fault(f"The scale of {where} must be finite and 0 or more", tuple(behind([site.weight])))
        yield fault, anywhere(~((weight >= 0) & jnp.isfinite(weight)))
        if not site.observed:
            yield fault._replace(cause=f"The prior of {where} can't be masked"), anywhere(~counted)
        elif site.event_shape and not site.is_factor:
            fault = Fault(
                f"The value of {where} must be NaN as a whole or not at all", tuple(behind([site.value]))
            )
            yield fault, anywhere(self._absent(site).any(axis=_event_axes(site)) & counted)
        for part, requirement, holds in site.validities:
            if self.program.has_densities and holds in self.program.forms:
                continue  # it is judged at each node
            fault = Fault(f"The {part} of {where} must be {requirement}", tuple(behind([holds])))
            yield fault, anywhere(~self.model.value(holds) & counted)


def _event_axes(site: Site) -> tuple[int, ...]:
    return tuple(range(len(site.batch_shape), len(site.shape)))
