"""Functions that compiled code recognises by what they compute, so that new data compile nothing."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro import handlers

from surprise_ppl.model.graph import Graph

_NUMBERS_AT_ONCE = 2**19
_MOST_ROWS_AT_ONCE = 1024


@dataclasses.dataclass(frozen=True)
class _Code:
    key: Hashable
    results: Any
    graph: Graph = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """A function of one pytree, as a pytree whose leaves are the arrays that it closed over."""

    constants: list[Any]
    code: _Code = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[[Any], Any], example: Any) -> Traced:
        with handlers.block(), numpyro.validation_enabled(False):
            # JAX would serve a function that it has seen before from its cache, with stale constants.
            jaxpr, results = jax.make_jaxpr(lambda one: function(one), return_shape=True)(example)
        graph, constants = Graph.of(jaxpr)
        return cls(jax.device_put(constants), _Code(graph.key, jax.tree.structure(results), graph))

    def __call__(self, argument: Any) -> Any:
        graph = self.code.graph
        values = [*self.constants, *jax.tree.leaves(argument)]
        known = dict(zip(graph.constants + graph.inputs, values, strict=True))
        return jax.tree.unflatten(self.code.results, graph.evaluate(graph.outputs, known, {}))

    def rows_at_once(self, copies: int = 1) -> int:
        """How many evaluations, each in so many `copies`, keep the intermediate arrays small."""
        graph = self.code.graph
        largest = max([1, *(math.prod(graph.shape(slot)) for slot in graph.producers)])
        return max(1, min(_MOST_ROWS_AT_ONCE, _NUMBERS_AT_ONCE // largest) // copies)

    def once(self, argument: Any) -> Any:
        return jax.device_get(_once(self, argument))

    def each(self, rows: Any) -> Any:
        """The results for each position on the arrays' first axis."""
        return in_chunks(functools.partial(_each, self), rows, self.rows_at_once())


_once = jax.jit(Traced.__call__)


@jax.jit
def _each(function: Traced, rows: Any) -> Any:
    return jax.vmap(function)(rows)


def in_chunks(function: Callable[[Any], Any], rows: Any, size: int) -> Any:
    """A batched function of any number of rows, called with one shape only."""
    count = len(jax.tree.leaves(rows)[0])
    results = []
    for start in range(0, count, size):
        chosen = np.minimum(np.arange(start, start + size), count - 1)
        results.append(function(jax.tree.map(lambda leaf, chosen=chosen: leaf[chosen], rows)))
    return jax.tree.map(lambda *parts: np.concatenate([np.asarray(part) for part in parts])[:count], *results)
