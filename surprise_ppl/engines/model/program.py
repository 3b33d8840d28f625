"""A NumPyro function, traced for one trial."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from surprise_ppl.engines.model.forms import Form, find_forms
from surprise_ppl.engines.model.graph import Graph, Slot
from surprise_ppl.engines.model.sites import Site, record_sites

type Kind = Literal["real", "integer", "boolean"]
DTYPES: dict[Kind, type] = {"real": float, "integer": int, "boolean": bool}


class Argument(NamedTuple):
    """An argument whose value is an input of the compiled program."""

    name: str
    shape: tuple[int, ...]
    kind: Kind


class Program:
    """Programs that compute the same thing are equal, so compiled code is found again by content.

    A redefined function therefore compiles nothing, and a changed global is never served stale.
    """

    def __init__(self, graph: Graph, arguments: Iterable[Argument], sites: Iterable[Site]) -> None:
        self.graph = graph
        self.arguments = {argument.name: argument for argument in arguments}
        self.slots = dict(zip(self.arguments, graph.inputs, strict=True))
        self.sites = tuple(sites)
        self.latents = tuple(site for site in self.sites if not site.observed)
        self.observed = tuple(site for site in self.sites if site.observed)
        self.has_densities = any(site.density for site in self.sites)
        self._key = (graph.key, tuple(self.arguments.values()), self.sites)
        self._hash = hash(self._key)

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
        return self.arguments_behind(
            slot for site in sites for slot in (site.weight, *dict(site.parameters).values())
        )

    @cached_property
    def observation_arguments(self) -> list[str]:
        return list(dict.fromkeys(name for site in self.observed for name in self.observed_through(site)))

    def observed_through(self, site: Site) -> list[str]:
        """The arguments that make a site's observation. A factor's is the first argument that it uses."""
        return self.arguments_behind([site.evidence])[: 1 if site.is_factor else None]

    @cached_property
    def prior_arguments(self) -> list[str]:
        return self.arguments_of(self.latents)


def trace_program(
    model: Callable[..., Any], arguments: Iterable[Argument], static: Mapping[str, Any], densities: bool
) -> tuple[Program, list[Any]]:
    """The program, and the arrays that the model closes over. `static` values are passed as they are."""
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
    return Program(graph, arguments, (_in_slots(site, graph.outputs) for site in sites)), constants


def _in_slots(site: Site, slots: list[Slot]) -> Site:
    """The site, with the numbers of the traced function's outputs replaced by the graph's slots."""
    return replace(
        site,
        value=slots[site.value],
        weight=slots[site.weight],
        parameters=tuple((name, slots[number]) for name, number in site.parameters),
        density=site.density and site.density.renumbered(slots),
        validities=tuple(validity._replace(holds=slots[validity.holds]) for validity in site.validities),
    )
