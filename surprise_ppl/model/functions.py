"""Rules, measures and learners are written for one sequence. Here each is traced once, and run on a batch.

A function gets its inputs by asking for them, and each request is a `Query`. Tracing the function therefore
shows what it needs, and its graph shows which of its results needs what.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.errors import InputError
from surprise_ppl.model.graph import Graph, Slot
from surprise_ppl.model.program import DTYPES, Argument, Modes, Offer, Program, with_argument_types
from surprise_ppl.model.trial import Finding, Inputs

ARGUMENT = "argument"  # The query for a column of the data, or for an entry of `params`.


class Query(NamedTuple):
    name: str
    about: tuple[Any, ...] = ()


class Ask(Protocol):
    def __call__(self, query: Query, like: Any = None, operand: Any = None) -> Any:
        """Return the answer, a pytree with the shapes and types of `like`. It may depend on the `operand`."""


type Answer = Callable[[Query, Array | None], Any]  # Its arrays have the batch axis last.


def real(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.result_type(float))


@dataclass(frozen=True)
class Value:
    """A traced array in a function's result."""

    slot: Slot
    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True, eq=False)
class Function:
    """Functions that compute the same thing are equal, so a changed global is never served stale.

    `result` is the function's own, with a `Value` for each traced array. Plain numbers stay as they are, so
    that an engine can leave out a term whose power is 0.
    """

    program: Program  # Its arguments are those that come from the data or from `params`.
    constants: list[Any]  # They are NumPy arrays.
    inputs: Mapping[Query, tuple[Slot, ...]]
    operands: Mapping[Query, Slot]
    result: Any

    @functools.cached_property
    def _key(self) -> Hashable:
        leaves, structure = jax.tree.flatten(self.result)
        numbers = tuple(constant.tobytes() for constant in self.constants)
        return (
            self.program,
            numbers,
            *map(tuple, (self.inputs.items(), self.operands.items(), leaves)),
            structure,
        )

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Function) and self._key == other._key)

    def _direct_queries(self, slots: Iterable[Slot]) -> list[Query]:
        _, needed = self.program.graph.needed_for(slots)
        return [query for query, own in self.inputs.items() if not needed.isdisjoint(own)]

    def queries(self, part: Any) -> list[Query]:
        """The queries on which this part of the result depends."""
        found = self._direct_queries(_slots(part))
        for query in found:  # The list grows while it is read.
            if query in self.operands:
                found += [one for one in self._direct_queries([self.operands[query]]) if one not in found]
        return found

    @functools.cached_property
    def all_queries(self) -> list[Query]:
        return self.queries(self.result)

    def arguments(self, part: Any) -> list[str]:
        return [query.about[0] for query in self.queries(part) if query.name == ARGUMENT]

    def read(self, arguments: Mapping[str, Array]) -> Inputs:
        return Inputs(
            self.program, self.constants, {name: arguments[name] for name in self.program.arguments}
        )

    def findings(self, arguments: Mapping[str, Array]) -> list[Finding]:
        """Arguments that are not the whole numbers, flags or indices that the function takes them for."""
        inputs = self.read(arguments)
        return [*inputs.flag_findings(), *inputs.index_findings()]

    def evaluate(self, part: Any, arguments: Mapping[str, Array], answer: Answer) -> Any:
        """This part of the result, for a batch. Only the queries that it depends on are answered."""
        graph, filled = self.program.graph, self.read(arguments).model.arguments
        constants = dict(zip(graph.constants, self.constants, strict=True))

        @functools.cache
        def answered(query: Query) -> list[Array]:
            if query.name == ARGUMENT:
                return [filled[query.about[0]]]
            operand = compute([self.operands[query]])[0] if query in self.operands else None
            return jax.tree.leaves(answer(query, operand))

        def compute(slots: list[Slot]) -> list[Array]:
            known = {
                slot: jnp.asarray(value, graph.types[slot].dtype)
                for query in self._direct_queries(slots)
                for slot, value in zip(self.inputs[query], answered(query), strict=True)
            }
            size = max((value.shape[-1] for value in known.values() if value.ndim), default=1)
            known = {
                slot: jnp.broadcast_to(value, (*graph.shape(slot), size)) for slot, value in known.items()
            }
            return jax.vmap(
                lambda known: graph.evaluate(slots, constants | known, {}), -1, -1, axis_size=size
            )(known)

        slots = _slots(part)
        values = dict(zip(slots, compute(slots) if slots else [], strict=True))
        return jax.tree.map(lambda leaf: values[leaf.slot] if isinstance(leaf, Value) else leaf, part)


def _slots(part: Any) -> list[Slot]:
    return list(dict.fromkeys(leaf.slot for leaf in jax.tree.leaves(part) if isinstance(leaf, Value)))


def trace_function(function: Callable[[Ask], Any], offers: Mapping[str, Offer], subject: str) -> Function:
    """`offers` has the arguments that it may ask for, and `subject` names it in an error."""

    def attempt(modes: Modes) -> tuple[Program, Function]:
        arguments = [Argument(name, offers[name].shape, mode) for name, mode in modes.items()]  # type: ignore[arg-type]
        types: dict[Query, Any] = {
            Query(ARGUMENT, (name,)): jax.ShapeDtypeStruct(shape, jnp.result_type(DTYPES[kind]))
            for name, shape, kind in arguments
        }
        # The first pass finds the queries. Their answers are inputs of the second, which finds no more.
        while not (traced := _trace(function, types, arguments, subject)):
            pass
        return traced.program, traced

    plain = {name: offer._replace(value=None) for name, offer in offers.items()}
    return with_argument_types(attempt, plain, {}, subject)[1]


def _trace(
    function: Callable[[Ask], Any], types: dict[Query, Any], arguments: list[Argument], subject: str
) -> Function | None:
    """Returns None if the function asked something new, which is then added to `types`."""
    known, operands, flat = dict(types), dict[Query, Array](), list[Any]()

    def run(*answers: Any) -> list[Array]:
        given = dict(zip(known, answers, strict=True))

        def ask(query: Query, like: Any = None, operand: Any = None) -> Any:
            if operand is not None:
                operands[query] = jnp.asarray(operand, float)
            if query in given:
                return given[query]
            return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), types.setdefault(query, like))

        leaves, structure = jax.tree.flatten(function(ask))
        flat[:] = structure, [leaf if isinstance(leaf, int | float) else jnp.asarray(leaf) for leaf in leaves]
        return [*(leaf for leaf in flat[1] if isinstance(leaf, Array)), *operands.values()]

    jaxpr = jax.make_jaxpr(run)(*known.values())
    if len(types) > len(known):
        return None
    graph, constants = Graph.of(jaxpr)
    if any(isinstance(constant, jax.core.Tracer) for constant in constants):
        raise InputError(
            f"{subject} holds a value that JAX is tracing. Make it a field of type sp.Parameter, or give it "
            "in `params`."
        )
    inputs, outputs = iter(graph.inputs), iter(graph.outputs)
    result = [Value(next(outputs), v.shape, v.dtype) if isinstance(v, Array) else v for v in flat[1]]
    return Function(
        Program(graph, arguments, ()),
        [np.asarray(constant) for constant in constants],
        {query: tuple(next(inputs) for _ in jax.tree.leaves(like)) for query, like in known.items()},
        dict(zip(operands, outputs, strict=True)),
        flat[0].unflatten(result),
    )


def types_of(part: Any) -> Any:
    """The shape and type of each leaf of a result."""

    def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
        if isinstance(leaf, Value | jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        return jax.ShapeDtypeStruct((), jnp.result_type(type(leaf)))

    return jax.tree.map(type_of, part)


def with_state_types[Traced](
    initial: Any, trace: Callable[[Any], tuple[Traced, list[Any]]], subject: str
) -> tuple[Traced, Any]:
    """Trace the steps with types for the state that they leave unchanged, and return those types too.

    A count that starts as the integer 0 may so become real, and one number may become a vector. `trace` is
    given the state's types, and also returns each new state that the steps make.
    """
    types = types_of(initial)
    for _ in range(1 + len(jax.tree.leaves(types))):
        traced, states = trace(types)
        try:
            wider = jax.tree.map(_common_type, types, *map(types_of, states))
        except ValueError:
            break
        if wider == types:
            return traced, types
        types = wider
    shown = [jax.tree.map(lambda leaf: list(leaf.shape), types_of(one)) for one in (initial, states[-1])]
    raise InputError(
        f"{subject} must return a state of the same structure and shapes as `init` does. It has the shapes "
        f"{shown[1]} in place of {shown[0]}."
    )


def _common_type(*types: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    shape = np.broadcast_shapes(*(one.shape for one in types))
    return jax.ShapeDtypeStruct(shape, jnp.result_type(*(one.dtype for one in types)))


def conformed(values: Any, types: Any, size: int) -> Any:
    """The values with these shapes and types, and a batch axis of this size."""
    return jax.tree.map(
        lambda value, like: jnp.broadcast_to(jnp.asarray(value, like.dtype), (*like.shape, size)),
        values,
        types,
    )
