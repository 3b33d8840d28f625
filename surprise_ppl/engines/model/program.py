"""A NumPyro function, traced for one trial."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from surprise_ppl.engines.model.forms import Form, find_forms
from surprise_ppl.engines.model.graph import Graph, Slot
from surprise_ppl.engines.model.sites import Site, record_sites
from surprise_ppl.errors import InputError

type Kind = Literal["real", "integer", "boolean"]
# An argument is a parameter, a variable with no trial dimension, or a column that is steady or changing.
type Source = Literal["parameter", "sequence", "steady", "changing"]
_COLUMNS = ("steady", "changing")
DTYPES: dict[Kind, type] = {"real": float, "integer": int, "boolean": bool}


class Argument(NamedTuple):
    """An argument whose value is an input of the compiled program."""

    name: str
    shape: tuple[int, ...]
    kind: Kind


class Program:
    """Programs that compute the same thing are equal, so compiled code is found again by content.

    A redefined function therefore compiles nothing, and a changed global is never served stale.

    The prior is the product of the `latents`' and the `conditions`' densities, normalised. A trial's
    likelihood is the product of the `observed` sites' densities, and the first of those is predicted.
    """

    def __init__(self, graph: Graph, arguments: Iterable[Argument], sites: Iterable[Site]) -> None:
        self.graph = graph
        self.arguments = {argument.name: argument for argument in arguments}
        self.slots = dict(zip(self.arguments, graph.inputs, strict=True))
        self.sites = tuple(sites)
        self.latents = tuple(site for site in self.sites if not site.observed)
        self.conditions = tuple(site for site in self.sites if site.in_prior)
        of_trial = [site for site in self.sites if site.observed and not site.in_prior]
        self.observed = tuple(sorted(of_trial, key=self._lacks_own_data))
        self.has_densities = any(site.density for site in self.sites)
        self._key = (graph.key, tuple(self.arguments.values()), self.sites)
        self._hash = hash(self._key)

    def _lacks_own_data(self, site: Site) -> bool:
        return set(self.arguments_behind([site.value])).isdisjoint(site.fed_by)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    @cached_property
    def forms(self) -> dict[Slot, Form]:
        return find_forms(self.graph)

    def arguments_behind(self, slots: Iterable[Slot]) -> list[str]:
        """The arguments on which these values depend, other than through a latent."""
        _, needed = self.graph.needed_for(slots, given=[site.name for site in self.latents])
        return [name for name, slot in self.slots.items() if slot in needed]

    def arguments_of(self, sites: Iterable[Site]) -> list[str]:
        """The arguments that shape these sites' distributions."""
        return self.arguments_behind(slot for site in sites for slot in (site.weight, *site.inputs))

    @cached_property
    def observation_arguments(self) -> list[str]:
        return list(dict.fromkeys(name for site in self.observed for name in self.observed_through(site)))

    def observed_through(self, site: Site) -> list[str]:
        """The arguments that make a site's observation. A factor's is the first column that it uses."""
        return list(site.fed_by)

    @cached_property
    def prior_arguments(self) -> list[str]:
        values = self.arguments_behind(site.value for site in self.conditions)
        return list(dict.fromkeys([*self.arguments_of(self.latents + self.conditions), *values]))


def trace_program(
    model: Callable[..., Any],
    arguments: Iterable[Argument],
    static: Mapping[str, Any],
    densities: bool,
    sources: Mapping[str, Source],
    of_data: Collection[str] = (),
) -> tuple[Program, list[Any]]:
    """The program, and the arrays that the model closes over. `static` values are passed as they are.

    `of_data` names sites that are known to read data, perhaps through the static values.
    """
    arguments = list(arguments)
    sites: list[Site] = []

    def run(*values: jax.Array) -> list[jax.Array]:
        kept: list[jax.Array] = []

        def keep(value: jax.Array) -> int:
            kept.append(value)
            return len(kept) - 1

        traced = {argument.name: value for argument, value in zip(arguments, values, strict=True)}
        sites.extend(record_sites(model, {**static, **traced}, keep, densities))
        return kept

    types = [jax.ShapeDtypeStruct(shape, jnp.result_type(DTYPES[kind])) for _, shape, kind in arguments]
    graph, constants = Graph.of(jax.make_jaxpr(run)(*types))
    unsorted = Program(graph, arguments, (_in_slots(site, graph.outputs) for site in sites))
    for site in unsorted.sites:  # only constants may broadcast, since the data's dimensions have a meaning
        behind = site.misfit and unsorted.arguments_behind([site.value, *site.inputs])
        if behind and any(sources[name] != "parameter" for name in behind):
            raise InputError(site.misfit)
    return Program(graph, arguments, _with_roles(unsorted, sources, of_data)), constants


def _with_roles(program: Program, sources: Mapping[str, Source], of_data: Collection[str]) -> Iterator[Site]:
    """The sites, with each observed one assigned to the trial or to the prior.

    A site belongs to the trial if a column gives its value or its mask, or if its distribution reads an
    observation or a column that changes. Any other would say the same thing on every trial, so it counts
    once, in the prior. If it involves no latent either, as a conditioned hyperparameter does, it is left out.
    """

    def columns_behind(*slots: Slot) -> list[str]:
        return [name for name in program.arguments_behind(slots) if sources[name] in _COLUMNS]

    own = {
        site.name: columns[:1] if site.is_factor else program.arguments_behind([site.value])
        for site in program.sites
        if site.observed and (columns := columns_behind(site.evidence))
    }
    observations = [name for names in own.values() for name in names if sources[name] in _COLUMNS]
    for site in program.sites:
        read = columns_behind(*site.inputs)
        shared = [name for name in read if name in observations]
        if not site.observed or site.name in own:
            yield replace(site, fed_by=tuple(own.get(site.name, ())))
        elif site.name in of_data or columns_behind(site.weight):
            yield replace(site, fed_by=tuple(shared[:1]))
        elif shared or any(sources[name] == "changing" for name in read):
            fed_by = (shared or observations)[:1] or program.arguments_behind([site.value])
            yield replace(site, fed_by=tuple(fed_by))
        elif any(slot in program.forms for slot in (site.value, site.weight, *site.inputs)):
            yield replace(site, in_prior=True)


def _in_slots(site: Site, slots: list[Slot]) -> Site:
    """The site, with the numbers of the traced function's outputs replaced by the graph's slots."""
    return replace(
        site,
        value=slots[site.value],
        weight=slots[site.weight],
        inputs=tuple(slots[number] for number in site.inputs),
        parameters=tuple((name, slots[number]) for name, number in site.parameters),
        density=site.density and site.density.renumbered(slots),
        validities=tuple(validity._replace(holds=slots[validity.holds]) for validity in site.validities),
    )
