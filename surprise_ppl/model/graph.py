"""A traced model as a flat list of JAX primitives, and what can be proved about the model from them.

This is the only module that reads jaxprs. `Graph` flattens one, `find_forms` proves how each value depends on
the latent sites, and `find_lookups` finds the indices. A primitive that has no rule here is evaluated like
any other, but nothing is proved about its result. The model then counts as not conjugate.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, Literal, Primitive

# This identity marks a latent site's value. `Graph.evaluate` puts the caller's value in its place.
latent_marker = Primitive("latent")
latent_marker.def_abstract_eval(lambda placeholder, *, name: placeholder)

_INLINED = {"jit", "pjit", "closed_call", "eval_jaxpr", "core_call"}
_KEPT_WHOLE = "checked"  # No analysis needs to look inside a validity check.
_CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}
_PASS_VALUES_ON = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "select_n"}

type Slot = int


class Step(NamedTuple):
    """One application of a primitive."""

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
    """Steps that read and write numbered slots. Graphs that compute the same function have the same `key`.

    The numbers and arrays that a model closes over are inputs (`constants`), and are not part of the key.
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

    def operations_on(self, slot: Slot) -> set[str]:
        """The primitives that are applied to a value or to copies of it. "index" is a cast to integers."""
        copies, operations = {slot}, set()
        for step in self.steps:
            if copies.isdisjoint(step.inputs):
                continue
            if step.name not in _PASS_VALUES_ON:
                operations.add(step.name)
            elif self.types[step.outputs[0]].dtype.kind == "f":
                copies.update(step.outputs)
            else:
                operations.add("index")
        return operations | ({"result"} if not copies.isdisjoint(self.outputs) else set())

    def evaluate(
        self,
        slots: Sequence[Slot],
        known: Mapping[Slot, Any],
        latents: Mapping[str, Any],
        apply: Callable[[Step, Sequence[Any]], Sequence[Any]] = Step.apply,
    ) -> list[Any]:
        """The values of these slots. A latent that is not given takes an arbitrary valid value."""
        values = {**self.literals, **known}
        for step in self.needed_for(slots, latents)[0]:
            if step.primitive is latent_marker:
                name = step.params["name"]
                results = [latents[name] if name in latents else values[step.inputs[0]]]
            else:
                results = list(apply(step, [values[slot] for slot in step.inputs]))
            values.update(zip(step.outputs, results, strict=True))
        return [values[slot] for slot in slots]


def jittered(covariance: Array) -> Array:
    """With a rounding error added to its diagonal, so that even a singular one has a Cholesky factor."""
    limits = jnp.finfo(covariance.dtype)
    return covariance + jnp.eye(covariance.shape[-1]) * (256 * limits.eps * covariance + limits.tiny**0.5)


def apply_at_zero(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
    """`Step.apply` for a model's steps, whose variance is zero when no time has elapsed.

    There a root has no finite slope, and a covariance has no Cholesky factor. Both are given one.
    """
    if step.name == "cholesky":
        return step.apply([jittered(operands[0])])
    if step.name not in ("sqrt", "pow"):
        return step.apply(operands)
    base, *others = operands
    (smooth,), (exact,) = (
        step.apply([jnp.where(base == 0, 1, base), *others]),
        step.apply(lax.stop_gradient(operands)),
    )
    return [jnp.where(base == 0, exact, smooth)]


_FREE = {"broadcast_in_dim", "reshape", "squeeze", "iota"}  # These cost less to repeat than to store.


def hoisted[Result](function: Callable[..., Result], *examples: Any) -> Callable[..., Result]:
    """The same function, with all that does not depend on its arguments computed now.

    XLA would repeat that work on every pass of a loop.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    graph, constants = Graph.of(traced)
    known, later = graph.literals | dict(zip(graph.constants, constants, strict=True)), []

    def apply(step: Step, values: dict[Slot, Any]) -> None:
        values.update(zip(step.outputs, step.apply([values[slot] for slot in step.inputs]), strict=True))

    for step in graph.needed_for(graph.outputs)[0]:
        if steady := known.keys() >= set(step.inputs):
            apply(step, known)
        if not steady or step.name in _FREE:
            later.append(step)

    def run(*arguments: Any) -> Result:
        values = known | dict(zip(graph.inputs, jax.tree.leaves(arguments), strict=True))
        for step in later:
            apply(step, values)
        return jax.tree.unflatten(jax.tree.structure(shapes), [values[slot] for slot in graph.outputs])

    return run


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


@dataclass(frozen=True)
class Form:
    """What is known of a value that depends on the latents θ. Below, c and b are free of θ."""

    sites: frozenset[str]
    affine: bool = False  # c·θ + b, with any matrix c
    selective: bool = False  # each element depends on one element θᵢ of one site
    power: float | None = None  # each element is c·θᵢ^power
    copied: bool = False  # each element is θᵢ or 1 − θᵢ
    complemented: bool = False  # 1 − θᵢ may occur
    in_order: bool = False  # the last axis is still the site's last axis


_ALL = slice(None)
# Primitives that only move elements about, with the operands that are moved. The others are indices.
MOVED_OPERANDS = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "slice", "copy", "unstack"), _ALL),
    **dict.fromkeys(("transpose", "rev", "concatenate", "stack", "split", "tile", "pad"), _ALL),
    **dict.fromkeys(("dynamic_slice", "gather"), slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
}
_ORDER_KEEPING = {"broadcast_in_dim", "reshape", "squeeze", "slice", "copy", "unstack", "select_n"}
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}


def find_forms(graph: Graph, only: str | None = None) -> dict[Slot, Form]:
    """The form of every slot that depends on a latent, or on the `only` one. It holds for all inputs."""
    forms: dict[Slot, Form] = {}
    scalar_sites = set()
    for step in graph.steps:
        operands = [forms.get(slot) for slot in step.inputs]
        if step.primitive is latent_marker:
            name = step.params["name"]
            if only not in (None, name):
                continue
            form = Form(frozenset([name]), affine=True, selective=True, power=1, copied=True, in_order=True)
            if math.prod(graph.shape(step.outputs[0])) == 1:
                scalar_sites.add(name)
        elif any(operands):
            sites = frozenset().union(*(operand.sites for operand in operands if operand))
            scalar = len(sites) == 1 and sites <= scalar_sites
            form = _FormRules(graph, step, operands, Form(sites, selective=scalar)).form()
        else:
            continue
        forms.update(dict.fromkeys(step.outputs, form))
    return forms


@dataclass
class _FormRules:
    """Derives the form of one step's result from the forms of its operands."""

    graph: Graph
    step: Step
    operands: Sequence[Form | None]
    unknown: Form  # the result when nothing can be proved

    @property
    def scalar(self) -> bool:
        """Whether a single number is the only latent involved, so that no sum can mix elements."""
        return self.unknown.selective

    def form(self) -> Form:
        name, first, last = self.step.name, self.operands[0], self.operands[-1]
        if name in MOVED_OPERANDS:
            return self._move()
        if name in ("add", "add_any", "sub"):
            return self._add()
        if first and last and name in ("mul", "div"):
            return self._product(first, last, -1 if name == "div" else 1)
        if last and not first and name in ("div", "mul"):
            return self._raise(last, -1 if name == "div" else 1)
        if name == "dot_general" and not (first and last):
            return self._mix(first or last)
        if first and not any(self.operands[1:]):
            return self._transform(first)
        return self.unknown

    def _transform(self, form: Form) -> Form:
        """Primitives in which only the first operand depends on the latents."""
        name, params = self.step.name, self.step.params
        if name == "convert_element_type":
            return form if jnp.issubdtype(params["new_dtype"], jnp.floating) else self.unknown
        if name in ("neg", "mul", "div"):
            return self._raise(form, 1)
        if name in ("reduce_sum", "cumsum"):
            return self._mix(form)
        if name in ("cholesky", "triangular_solve") and self.scalar:
            return self._raise(form, 0.5 if name == "cholesky" else -1)
        exponent = params["y"] if name == "integer_pow" else _EXPONENTS.get(name)
        if name == "pow":
            exponent = self.graph.number(self.step.inputs[1])
        return self.unknown if exponent is None else self._raise(form, exponent)

    def _raise(self, form: Form, exponent: float) -> Form:
        """c·value^exponent, element by element."""
        power = None if form.power is None else form.power * exponent
        affine = form.affine and exponent == 1  # A power of 1 is not enough, since √(θ²) is |θ|.
        return Form(form.sites, affine=affine, selective=form.selective, power=power)

    def _product(self, first: Form, second: Form, exponent: int) -> Form:
        if not self.scalar or first.power is None or second.power is None:
            return self.unknown
        power = first.power + exponent * second.power
        return replace(self.unknown, power=power)

    def _mix(self, form: Form | None) -> Form:
        """A linear map with constant coefficients."""
        assert form
        return replace(self.unknown, affine=form.affine, power=form.power if self.scalar else None)

    def _common_power(self, part: slice) -> float | None:
        """The power that these operands share. Zero is a multiple of any power of a scalar."""
        powers = {
            form.power if form else None
            for form, slot in zip(self.operands[part], self.step.inputs[part], strict=True)
            if form or not (self.scalar and self.graph.number(slot) == 0)
        }
        return powers.pop() if len(powers) == 1 else None

    def _add(self) -> Form:
        forms = [form for form in self.operands if form]
        result = replace(
            self.unknown,
            affine=all(form.affine for form in forms),
            selective=self.scalar or (len(forms) == 1 and forms[0].selective),
            power=self._common_power(_ALL) if self.scalar else None,
        )
        if self.step.name == "sub" and self.graph.number(self.step.inputs[0]) == 1 and forms[0].copied:
            return replace(result, copied=True, complemented=True)
        return result

    def _move(self) -> Form:
        part = MOVED_OPERANDS[self.step.name]
        moved = self.operands[part]
        forms = [form for form in moved if form]
        if len(forms) < sum(map(bool, self.operands)):  # an index depends on the latents
            return self.unknown
        pure = len(forms) == len(moved) and len(self.unknown.sites) == 1
        selective = self.scalar or (pure and all(form.selective for form in forms))
        return Form(
            self.unknown.sites,
            affine=all(form.affine for form in forms),
            selective=selective,
            power=self._common_power(part) if selective else None,
            copied=pure and all(form.copied for form in forms),
            complemented=any(form.complemented for form in forms),
            in_order=pure and all(form.in_order for form in forms) and self._keeps_last_axis(),
        )

    def _keeps_last_axis(self) -> bool:
        last_axis = self.graph.shape(self.step.inputs[MOVED_OPERANDS[self.step.name]][0])[-1:]
        if "slice_sizes" in self.step.params:
            return tuple(self.step.params["slice_sizes"][-1:]) == last_axis
        return self.step.name in _ORDER_KEEPING and self.graph.shape(self.step.outputs[0])[-1:] == last_axis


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


def find_lookups(graph: Graph, arguments_behind: Callable[[list[Slot]], list[str]]) -> list[Lookup]:
    """The indices that depend on the model's arguments. JAX would silently clamp or wrap a bad one."""

    def wrap_flags(index: Slot) -> list[Slot]:
        step = graph.producers.get(index)
        if step and step.name in _RESHAPING:
            return [flag for operand in step.inputs for flag in wrap_flags(operand)]
        if step and step.name == "select_n" and arguments_behind([index]):
            test = graph.producers.get(step.inputs[0])
            if test and test.name == "lt" and test.inputs[0] == step.inputs[1]:
                return [step.inputs[0]] if graph.number(test.inputs[1]) == 0 else []
        return []

    found: list[tuple[Slot, tuple[int, ...]]] = []
    for step in graph.steps:
        if step.params.get("mode") == lax.GatherScatterMode.CLIP:
            continue
        if step.name.startswith("scatter"):
            axes = step.params["dimension_numbers"].scatter_dims_to_operand_dims
            found.append((step.inputs[1], tuple(graph.shape(step.inputs[0])[axis] - 1 for axis in axes)))
        if step.name not in ("gather", "dynamic_slice"):
            continue
        shape, sizes = graph.shape(step.inputs[0]), step.params["slice_sizes"]
        limits = [length - size for length, size in zip(shape, sizes, strict=True)]
        if step.name == "gather":
            axes = step.params["dimension_numbers"].start_index_map
            found.append((step.inputs[1], tuple(limits[axis] for axis in axes)))
        else:
            found += [(index, (limit,)) for index, limit in zip(step.inputs[1:], limits, strict=True)]
    return [
        Lookup(index, limits, tuple(wrap_flags(index)), tuple(arguments))
        for index, limits in found
        if (arguments := arguments_behind([index]))
    ]
