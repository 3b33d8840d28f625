"""Finding indices that are out of range, which JAX would clamp or wrap in silence."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.model.graph import Graph, Slot
from surprise_ppl.engines.model.program import Program

_RESHAPING = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "concatenate", "stack"}


class Lookup(NamedTuple):
    """An index that depends on the model's arguments."""

    slot: Slot
    limits: tuple[int, ...]  # the greatest valid value of each component
    wrapped: tuple[Slot, ...]  # the flags with which JAX counts negative indices from the end
    arguments: tuple[str, ...]

    def out_of_range(self, graph: Graph, known: Mapping[Slot, Any]) -> Array:
        index, *wrapped = graph.evaluate([self.slot, *self.wrapped], known, {})
        flags = [(index < 0) | (index > jnp.asarray(self.limits, index.dtype)), *wrapped]
        return jnp.stack([jnp.any(flag) for flag in flags]).any()


def find_lookups(program: Program) -> list[Lookup]:
    graph = program.graph
    found: list[tuple[Slot, tuple[int, ...]]] = []
    for step in graph.steps:
        if "slice_sizes" not in step.params or step.params.get("mode") == lax.GatherScatterMode.CLIP:
            continue
        shape, sizes = graph.shape(step.inputs[0]), step.params["slice_sizes"]
        limits = [length - size for length, size in zip(shape, sizes, strict=True)]
        if step.name == "gather":
            axes = step.params["dimension_numbers"].start_index_map
            found.append((step.inputs[1], tuple(limits[axis] for axis in axes)))
        else:
            found += [(index, (limit,)) for index, limit in zip(step.inputs[1:], limits, strict=True)]
    return [
        Lookup(index, limits, tuple(_wrap_flags(program, index)), tuple(arguments))
        for index, limits in found
        if (arguments := program.arguments_behind([index]))
    ]


def _wrap_flags(program: Program, index: Slot) -> list[Slot]:
    graph = program.graph
    step = graph.producers.get(index)
    if step and step.name in _RESHAPING:
        return [flag for operand in step.inputs for flag in _wrap_flags(program, operand)]
    if step and step.name == "select_n" and program.arguments_behind([index]):
        test = graph.producers.get(step.inputs[0])
        if (
            test
            and test.name == "lt"
            and test.inputs[0] == step.inputs[1]
            and graph.number(test.inputs[1]) == 0
        ):
            return [step.inputs[0]]
    return []
