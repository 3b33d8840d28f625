"""The contract of a learner, and the parameters that learners and rules share."""

import dataclasses
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution

from surprise_ppl.errors import InputError

type Parameter = Any
"""A number is fixed, a list is swept, a DataArray aligns by dimension, and a distribution is fitted."""

_ANY_NUMBER = (-math.inf, math.inf)


def between(low: float, high: float, *, default: Any = dataclasses.MISSING) -> Any:
    """Declare a parameter of a rule or a learner, with its closed range."""
    return dataclasses.field(default=default, metadata={"range": (low, high)})


class Parameterised:
    """A dataclass whose parameters are checked against their ranges, and are the leaves of a JAX pytree."""

    def __init_subclass__(cls) -> None:
        def flatten(part: Parameterised) -> tuple[Any, Any]:
            values = parameters(part)
            return tuple(values.values()), (tuple(values), tuple(options(part).items()))

        def unflatten(static: Any, values: Any) -> Parameterised:
            return _unchecked(cls, dict(zip(static[0], values, strict=True)) | dict(static[1]))

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __post_init__(self) -> None:
        for name, value in parameters(self).items():
            leaves = jax.tree.leaves(value)
            if isinstance(value, Distribution) or any(isinstance(one, jax.core.Tracer) for one in leaves):
                continue
            low, high = ranges(self)[name]
            for one in np.ravel(np.asarray(value, object)):
                if not (isinstance(one, int | float | np.number) and low <= one <= high):
                    raise InputError(f"{requirement(self, name)}, not {one!r}.")


class Learner(Parameterised):
    """Anything that can be run over trials. A subclass is a frozen dataclass, written for one sequence.

    Fields of type `sp.Parameter` can be swept and fitted, and other fields are fixed options. The methods
    are traced by JAX. Their later arguments come from the data or from `params`, by name.
    """

    def init(self, *args: Any, **kwargs: Any) -> Any:
        """Return the state before the first trial: an array, or any pytree of arrays."""
        raise InputError(f"The learner {type(self).__name__} must define `init`.")

    def predict(self, state: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return the state and a dict of outputs before the outcome. It runs on missing trials too."""
        return state, {}

    def update(self, state: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return the state and a dict of outputs after the outcome, which is the next argument.

        It counts only on trials whose outcome was observed. On the others its outputs are NaN.
        A third value may map messages to conditions. The run stops, with its message, where one is true.
        """
        raise InputError(f"The learner {type(self).__name__} must define `update`.")


def _fields(part: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(part) if dataclasses.is_dataclass(part) else ()


def ranges(part: Parameterised | type[Parameterised]) -> dict[str, tuple[float, float]]:
    """The range of each field that is a parameter. A subclass that redefines a field keeps its range."""
    found: dict[str, tuple[float, float]] = {}
    for ancestor in reversed((part if isinstance(part, type) else type(part)).__mro__):
        for field in _fields(ancestor):
            if "range" in field.metadata:
                found[field.name] = field.metadata["range"]
            elif field.type is Parameter or str(field.type).endswith("Parameter"):
                found.setdefault(field.name, _ANY_NUMBER)
    return found


def parameters(part: Parameterised) -> dict[str, Parameter]:
    """The parameters' values. One that is left at a default of None is an option instead."""
    optional = {field.name for field in _fields(part) if field.default is None}
    values = {name: getattr(part, name) for name in ranges(part)}
    return {name: value for name, value in values.items() if value is not None or name not in optional}


def options(part: Parameterised) -> dict[str, Any]:
    taken = parameters(part)
    return {field.name: getattr(part, field.name) for field in _fields(part) if field.name not in taken}


def requirement(part: Parameterised, name: str) -> str:
    low, high = ranges(part)[name]
    span = f", {low:g} or more" if high == math.inf else f", from {low:g} to {high:g}"
    return f"{type(part).__name__}'s {name} must be a number{'' if (low, high) == _ANY_NUMBER else span}"


def with_parameters[Part: Parameterised](part: Part, values: Mapping[str, Any]) -> Part:
    """A copy with these values, which are not checked, since they may be traced."""
    return _unchecked(type(part), options(part) | dict(values))


def with_fields[Part: Parameterised](part: Part, values: Mapping[str, Any]) -> Part:
    """A checked copy, with those of the values that name its fields."""
    own = {field.name: values[field.name] for field in _fields(part) if field.name in values}
    return dataclasses.replace(part, **own) if own else part  # type: ignore[type-var]


def fold_params(model: Any, params: Any) -> tuple[Any, Any]:
    """Move into a learner the entries of `params` that name its fields. A model keeps them all."""
    if not (isinstance(model, Learner) and isinstance(params, Mapping)):
        return model, params
    fields = {field.name for field in _fields(model)}
    return with_fields(model, params), {name: value for name, value in params.items() if name not in fields}


def _unchecked[Part](kind: type[Part], values: Mapping[str, Any]) -> Part:
    part = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(part, name, value)
    return part


def require_dataclass(part: Parameterised) -> None:
    """Without the decorator, a field would be the marker that `between` returns, or would be lost."""
    members = (member for ancestor in type(part).__mro__[:-1] for member in vars(ancestor).values())
    markers = any(isinstance(member, dataclasses.Field) for member in members)
    if markers or (getattr(part, "__dict__", None) and not dataclasses.is_dataclass(part)):
        raise InputError(f"{type(part).__name__} must be decorated with @dataclass(frozen=True).")


def named_arguments(function: Callable[..., Any], after: int = 0) -> dict[str, inspect.Parameter]:
    """The arguments that are filled by name, which follow `after` positional ones."""
    listed = list(inspect.signature(function).parameters.values())[after:]
    bound = getattr(function, "keywords", {})
    return {
        one.name: one
        for one in listed
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD) and one.name not in bound
    }


def learner_arguments(learner: Learner) -> dict[str, inspect.Parameter]:
    """The arguments of all three methods, with the outcome first."""
    found = named_arguments(learner.update, after=1)
    if not found:
        raise InputError(
            f"The learner {type(learner).__name__} must define `update(self, state, x)`, with x the outcome."
        )
    for name, argument in (named_arguments(learner.predict, after=1) | named_arguments(learner.init)).items():
        if name not in found or argument.default is argument.empty:
            found[name] = argument
    return found


def address(named: Any) -> str:
    """Where a class or a function was defined. Saved streams and fits refer to it by this."""
    return f"{named.__module__}:{named.__qualname__}"


def find_class[Part: Parameterised](base: type[Part], name: str) -> type[Part]:
    """The subclass with this address or name, among those defined so far. Nothing is imported.

    The latest definition at the address is taken. Failing that, a built-in class of that name is, and then
    the latest of any, since a script's classes have another address when it is imported.
    """
    short = name.rpartition(":")[2].rpartition(".")[2]
    namesakes = [kind for kind in _descendants(base) if kind.__name__ == short][::-1]
    if not namesakes:
        raise InputError(f"{short} is not defined here. Import the module that defines it first.")
    built_in = ":" not in name or is_built_in(name)
    return min(namesakes, key=lambda kind: (address(kind) != name, is_built_in(address(kind)) != built_in))


def find_function(name: str) -> Callable[..., Any] | None:
    """The function at this address, if its module is imported already."""
    module, _, qualified = name.partition(":")
    return getattr(sys.modules.get(module), qualified, None)


def is_built_in(name: str) -> bool:
    return name.startswith(f"{__package__}.")


def _descendants[Part](base: type[Part]) -> Iterator[type[Part]]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)
