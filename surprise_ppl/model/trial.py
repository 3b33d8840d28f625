"""A program evaluated on one trial's inputs: what was observed, and what is wrong with the inputs.

The last axis of every array is the batch axis, with one entry for each sequence.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.model.graph import MOVED_OPERANDS, Slot, Step
from surprise_ppl.model.program import DTYPES, Program
from surprise_ppl.model.sites import Site
from surprise_ppl.numerics.arrays import anywhere, flatten

type _Known = Mapping[Slot, Any]


@dataclass(frozen=True)
class Evaluation:
    """A program with values for its inputs. Arguments and results have the batch axis last."""

    program: Program
    constants: Sequence[Array]
    arguments: Mapping[str, Array]

    def per_sequence[Result](self, compute: Callable[[_Known], Result]) -> Result:
        """Map `compute` over the batch axis. It is given the graph's inputs for one sequence."""
        program = self.program
        constants = dict(zip(program.graph.constants, self.constants, strict=True))
        inputs = {
            program.slots[name]: value.astype(DTYPES[program.arguments[name].kind])
            for name, value in self.arguments.items()
        }
        return jax.vmap(lambda inputs: compute({**constants, **inputs}), in_axes=-1, out_axes=-1)(inputs)

    def _one(self, slot: Slot, known: _Known, latents: Mapping[str, Any], *apply: Any) -> Array:
        return jnp.asarray(self.program.graph.evaluate([slot], known, latents, *apply)[0])

    def _filled(self, sites: Sequence[Site], value: float) -> dict[str, Array]:
        types = self.program.graph.types
        return {site.name: jnp.full(site.shape, value, types[site.value].dtype) for site in sites}

    def value(self, slot: Slot, latents: float | None = None) -> Array:
        """The slot's value, with every latent set to the given number."""
        filled = {} if latents is None else self._filled(self.program.unobserved, latents)
        return self.per_sequence(lambda known: self._one(slot, known, filled))

    def derivative(self, slot: Slot, sites: Sequence[Site], joint: bool) -> Array:
        """The coefficients of a value that is affine in these sites, on a new first axis.

        There is one for each latent element if `joint`. Otherwise the value must be selective, and
        there is only that of the element which it selects.
        """
        sizes = [math.prod(site.shape) for site in sites]
        zeros = self._filled(sites, 0.0)

        def along(known: _Known, direction: Array) -> Array:
            parts = jnp.split(direction, [sum(sizes[: end + 1]) for end in range(len(sizes) - 1)])
            tangents = {site.name: part.reshape(site.shape) for site, part in zip(sites, parts, strict=True)}
            return jax.jvp(lambda at: self._one(slot, known, at).astype(float), (zeros,), (tangents,))[1]

        directions = jnp.eye(sum(sizes)) if joint else jnp.ones((1, sum(sizes)))
        return self.per_sequence(lambda known: jax.vmap(lambda row: along(known, row))(directions))

    def source(self, slot: Slot, site: Site) -> Array:
        """For a selective value, the flat index of the site's element that each element depends on."""
        forms, graph = self.program.forms, self.program.graph
        size = math.prod(site.shape)
        if size == 1:
            return self.per_sequence(lambda _: jnp.zeros(graph.shape(slot), int))

        def follow(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
            carried = [operand for slot, operand in zip(step.inputs, operands, strict=True) if slot in forms]
            if not carried or step.name in MOVED_OPERANDS:
                return step.apply(operands)
            (output,) = step.outputs
            return [jnp.broadcast_to(carried[0], graph.shape(output)).astype(graph.types[output].dtype)]

        indices = {site.name: jnp.arange(size, dtype=float).reshape(site.shape)}
        return self.per_sequence(lambda known: self._one(slot, known, indices, follow)).astype(int)


PREVIOUS = "previous"
ONLY_OBSERVATION = "Only the observation may be NaN on a trial that was observed"
_WIDTHS = ("scale", "scale_tril")  # parameters on which the predictive mean does not depend


class Fault(NamedTuple):
    """Something that can be wrong with a trial, and the arguments whose values would show it."""

    cause: str
    arguments: tuple[str, ...] = ()
    improper: bool = False  # the inputs are valid, but the scaled likelihood does not exist
    retry: bool = False  # an engine with more resources might succeed


type Finding = tuple[Fault, Array]


class Inputs:
    """A program's arguments on one trial.

    NaN marks an absent value. `model` has a harmless number in its place, so that gradients stay finite.
    """

    def __init__(self, program: Program, constants: Sequence[Array], arguments: Mapping[str, Array]) -> None:
        self.program = program
        self._raw = Evaluation(program, constants, arguments)
        self._gaps = {name: jnp.isnan(value) for name, value in arguments.items()}
        filled = {
            name: jnp.where(self._gaps[name], float(program.arguments[name].kind == "real"), value)
            for name, value in arguments.items()
        }
        self.model = Evaluation(program, constants, filled)

    @property
    def arguments(self) -> Mapping[str, Array]:
        """As they were given, with their NaNs."""
        return self._raw.arguments

    def _any(self, flags: Iterable[Array]) -> Array:
        sequences = max((gaps.shape[-1] for gaps in self._gaps.values()), default=1)
        return functools.reduce(operator.or_, flags, jnp.zeros(sequences, bool))

    def lacks(self, names: Iterable[str]) -> Array:
        """Whether any of these arguments holds a NaN."""
        return self._any(anywhere(self._gaps[name]) for name in names)

    def unusable(self, names: Sequence[str]) -> Array:
        """Whether any of these arguments is absent, or is an invalid index."""
        invalid = (flag for fault, flag in self.index_findings() if set(fault.arguments) & set(names))
        return self.lacks(names) | self._any(invalid)

    def flag_findings(self) -> Iterator[Finding]:
        """These hold on every trial, since a flag may itself mask the observation."""
        for name, value in self.model.arguments.items():
            if self.program.arguments[name].kind == "boolean":
                fault = Fault(f"{name} is a flag, so it must be true or false, 1 or 0", (name,))
                yield fault, anywhere((value != 0) & (value != 1))

    def index_findings(self) -> Iterator[Finding]:
        for name, argument in self.program.arguments.items():
            if argument.kind == "integer":
                value = self.model.arguments[name]
                fault = Fault(f"{name} is used as an index or a count, so it must be whole", (name,))
                yield fault, anywhere((value != jnp.floor(value)) | jnp.isinf(value))
        for lookup in self.program.lookups:
            ranges = " and ".join(f"0 to {limit}" for limit in lookup.limits)
            fault = Fault(f"An index is outside its range, {ranges}", lookup.arguments)
            outside = self.model.per_sequence(functools.partial(lookup.out_of_range, self.program.graph))
            yield fault, outside & ~self.lacks(lookup.arguments)


class Trial(Inputs):
    """A model's arguments on one trial, and the elements of its sites that were observed."""

    def __init__(self, program: Program, constants: Sequence[Array], arguments: Mapping[str, Array]) -> None:
        super().__init__(program, constants, arguments)
        self._weights = {site.name: self._weight(site) for site in program.observed}
        something = self._any(anywhere(weight != 0) for weight in self._weights.values())
        self.observed = something & ~self.lacks({PREVIOUS} & set(arguments))
        self._has_data = something

    def replaced(self, arguments: Mapping[str, Array]) -> Trial:
        """A trial with other values for these arguments. If this one has one sequence, they may have many."""
        sequences = next(iter(arguments.values())).shape[-1]
        kept = {name: jnp.broadcast_to(v, (*v.shape[:-1], sequences)) for name, v in self.arguments.items()}
        return Trial(self.program, self._raw.constants, {**kept, **arguments})

    def frozen(self) -> Trial:
        """The same trial, with no gradient."""
        return Trial(self.program, *jax.lax.stop_gradient((self._raw.constants, self.arguments)))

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
        return self.unusable([*names, *self.program.arguments_of(self.program.trial_locals)])

    def findings(self) -> list[Finding]:
        """Each possible fault with the sequences that have it. Causes come before their consequences."""
        program = self.program
        excused = {*program.observation_arguments, PREVIOUS}
        gaps = [
            (
                Fault(ONLY_OBSERVATION, (name,)),
                self.lacks([name]),
            )
            for name in program.arguments
            if name not in excused
        ]
        sites = [one for site in program.trial_locals + program.observed for one in self._site_findings(site)]
        return [
            *self.flag_findings(),
            *self._gaps_beside_an_observation(),
            *((fault, flag & self.observed) for fault, flag in gaps),
            *((fault, flag & self._has_data) for fault, flag in self.index_findings()),
            *((fault, flag & self._has_data) for fault, flag in sites),
        ]

    def _gaps_beside_an_observation(self) -> Iterator[Finding]:
        """In `obs=x - baseline`, the observation is x: the site's namesake, or else the first argument."""
        for site in self.program.observed:
            names = [name for name in self.program.observed_through(site) if name != PREVIOUS]
            for name in sorted(names, key=lambda name: name != site.name)[1:]:
                own = site.name if site.name in names else names[0]
                yield Fault(ONLY_OBSERVATION, (name,)), self.lacks([name]) & ~self.lacks([own])

    def prior_findings(self) -> list[Finding]:
        gaps = [
            (Fault("An argument of the prior can't be NaN", (name,)), self.lacks([name]))
            for name in self.program.prior_arguments
        ]
        sites = self.program.initial + self.program.conditions
        return gaps + [finding for site in sites for finding in self._site_findings(site)]

    def step_findings(self) -> list[Finding]:
        """These hold on every trial, since a state steps before a missing one too."""
        found: list[Finding] = []
        for site in self.program.step_sites:
            cause = f"Even a missing trial runs {site.described}, so its arguments can't be NaN or invalid"
            found += [
                (Fault(cause, (name,)), self.unusable([name])) for name in self.program.arguments_of([site])
            ]
            found += self._site_findings(site)
        return found

    def _site_findings(self, site: Site) -> Iterator[Finding]:
        behind, where = self.program.arguments_behind, site.described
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
