"""A traced model as a flat list of JAX primitives, which can be evaluated, inspected and compared."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, Literal, Primitive

# The identity, marking a latent site's value. Evaluation puts the caller's values there.
latent_marker = Primitive("latent")
latent_marker.def_abstract_eval(lambda placeholder, *, name: placeholder)

_INLINED = {"jit", "pjit", "closed_call", "eval_jaxpr", "core_call"}
_KEPT_WHOLE = "checked"  # validity checks, whose insides no analysis needs
_CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}

type Slot = int


class Step(NamedTuple):
    primitive: Primitive
    params: Mapping[str, Any]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]

    @property
    def name(self) -> str:
        return self.primitive.name

    def called(self, names: Iterable[str]) -> str | None:
        """Which of these functions with a custom derivative it calls, if any."""
        return _called(self.name, self.params, names)

    def apply(self, operands: Sequence[Any]) -> Sequence[Any]:
        result = self.primitive.bind(*operands, **self.primitive.get_bind_params(self.params))
        return result if self.primitive.multiple_results else [result]


class Graph:
    """Values live in numbered slots. Two graphs are equal when they compute the same function.

    The numbers and arrays that a model closes over are inputs (`constants`), and take no part in that.
    """

    def __init__(self) -> None:
        self.types: list[Any] = []
        self.steps: list[Step] = []
        self.literals: dict[Slot, Any] = {}
        self.constants: list[Slot] = []
        self.inputs: list[Slot] = []
        self.outputs: list[Slot] = []
        self.producers: dict[Slot, Step] = {}
        self.key: Hashable = ()
        self._whole: Sequence[str] | None = None

    @classmethod
    def of(cls, traced: Any, whole: Sequence[str] | None = None) -> tuple[Graph, list[Any]]:
        """The graph of a jaxpr, and the values of its constants.

        Validity checks and functions with custom derivatives are single steps. If `whole` is given, only
        the functions that it names are.
        """
        graph, constants = cls(), list[Any]()
        graph._whole = whole
        graph.inputs = [graph._new_slot(var.aval) for var in getattr(traced, "jaxpr", traced).invars]
        graph.outputs = graph._include(traced, graph.inputs, constants)
        graph.key = (
            tuple((type_.shape, type_.dtype) for type_ in graph.types),
            tuple((slot, np.asarray(value).tobytes()) for slot, value in graph.literals.items()),
            tuple((step.name, _params_key(step), step.inputs, step.outputs) for step in graph.steps),
            tuple(graph.outputs),
        )
        return graph, constants

    def _new_slot(self, type_: Any) -> Slot:
        self.types.append(type_)
        return len(self.types) - 1

    def _include(self, traced: Any, inputs: Sequence[Slot], constants: list[Any]) -> list[Slot]:
        jaxpr = getattr(traced, "jaxpr", traced)

        def hold(type_: Any, value: Any) -> Slot:
            self.constants.append(self._new_slot(type_))
            constants.append(value)
            return self.constants[-1]

        def read(atom: Any, is_exponent: bool = False) -> Slot:
            if not isinstance(atom, Literal):
                return slots[atom]
            if np.ndim(atom.val) or not (is_exponent or _is_structural(atom.val)):
                return hold(atom.aval, np.asarray(atom.val, getattr(atom.aval, "dtype", None)))
            self.literals[slot := self._new_slot(atom.aval)] = atom.val
            return slot

        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
            slots[var] = hold(var.aval, value)
        for equation in jaxpr.eqns:
            operands = tuple(read(atom, equation.primitive.name == "pow") for atom in equation.invars)
            if self._is_inlined(equation.primitive.name, equation.params):
                (body,) = filter(_is_jaxpr, equation.params.values())
                results = self._include(body, operands, constants)
            else:
                results = [self._new_slot(var.aval) for var in equation.outvars]
                self.steps.append(Step(equation.primitive, equation.params, operands, tuple(results)))
                self.producers.update(dict.fromkeys(results, self.steps[-1]))
            slots.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _is_inlined(self, name: str, params: Mapping[str, Any]) -> bool:
        if self._whole is None:
            return name in _INLINED and params.get("name") != _KEPT_WHOLE
        return name in _INLINED | _CUSTOM_DERIVATIVES and not _called(name, params, self._whole)

    def shape(self, slot: Slot) -> tuple[int, ...]:
        return self.types[slot].shape

    def number(self, slot: Slot) -> float | None:
        """The number that fills a slot, if the model's code fixes it."""
        if slot in self.literals:
            return float(self.literals[slot])
        step = self.producers.get(slot)
        if step and step.name in ("broadcast_in_dim", "reshape", "convert_element_type"):
            number = self.number(step.inputs[0])
            return None if number is None else float(np.asarray(number).astype(self.types[slot].dtype))
        return None

    def needed_for(self, slots: Iterable[Slot], given: Iterable[str] = ()) -> tuple[list[Step], set[Slot]]:
        """The steps that compute these slots, and all the slots involved, with the `given` latents known."""
        needed, steps = set(slots), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                steps.append(step)
                if not (step.primitive is latent_marker and step.params["name"] in given):
                    needed.update(step.inputs)
        return steps[::-1], needed

    def evaluate(
        self,
        slots: Sequence[Slot],
        known: Mapping[Slot, Any],
        latents: Mapping[str, Any],
        apply: Callable[[Step, Sequence[Any]], Sequence[Any]] = Step.apply,
    ) -> list[Any]:
        """The values of these slots. A latent that is not given takes a valid value of no significance."""
        values = {**self.literals, **known}
        for step in self.needed_for(slots, latents)[0]:
            if step.primitive is latent_marker:
                name = step.params["name"]
                results = [latents[name] if name in latents else values[step.inputs[0]]]
            else:
                results = list(apply(step, [values[slot] for slot in step.inputs]))
            values.update(zip(step.outputs, results, strict=True))
        return [values[slot] for slot in slots]


def _called(primitive: str, params: Mapping[str, Any], names: Iterable[str]) -> str | None:
    if primitive not in _CUSTOM_DERIVATIVES:
        return None
    (body,) = filter(_is_jaxpr, params.values())
    function = getattr(body, "jaxpr", body).debug_info.func_name
    return next((name for name in names if name in function), None)


def _is_structural(number: Any) -> bool:
    """Whether a number could bear on a model's form, as the 1 in 1 − θ does."""
    return np.asarray(number).dtype.kind != "f" or abs(number) in (0, 0.5, 1, 2, np.inf)


def _is_jaxpr(value: Any) -> bool:
    return isinstance(getattr(value, "jaxpr", value), Jaxpr)


def _params_key(step: Step) -> Hashable:
    # A custom derivative's rule is a new closure at each trace, and is not part of the function's value.
    skipped = callable if step.name in _CUSTOM_DERIVATIVES else lambda _: False
    return tuple(
        (name, _value_key(value))
        for name, value in step.params.items()
        if not (skipped(value) or name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd"))
    )


@functools.lru_cache(maxsize=1024)
def _jaxpr_key(jaxpr: Any) -> Hashable:
    graph, constants = Graph.of(jaxpr)
    return graph.key, tuple(np.asarray(constant).tobytes() for constant in constants)


def _value_key(value: Any) -> Hashable:
    if _is_jaxpr(value):
        return _jaxpr_key(value)
    if isinstance(value, tuple | list):
        return tuple(map(_value_key, value))
    return value if isinstance(value, Hashable) else repr(value)
