"""Finding how a model can be called: which arguments are real, which are indices, which set shapes."""

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from numpyro.primitives import Messenger

from surprise_ppl.engines.model.program import Argument, Kind, Program, Source, trace_program
from surprise_ppl.errors import InputError

type Model = Callable[..., Any]
type _Modes = dict[str, Kind | Literal["static"]]

_FEW_ARGUMENTS = 6  # with more, only pairs of them are tried as integers and booleans


class Offer(NamedTuple):
    """What the caller has for one argument."""

    shape: tuple[int, ...]
    boolean: bool = False
    value: Any = None  # set if it is one known value for all trials and lanes
    source: Source = "changing"


def source_of(values: Any, trial_axis: int | None) -> Source:
    """A column is steady if it has several trials, and one value in each sequence apart from NaN."""
    if trial_axis is None:
        return "sequence"
    if isinstance(values, jax.core.Tracer) or values.shape[trial_axis] < 2:
        return "changing"
    low, high = (extreme.reduce(np.asarray(values), trial_axis) for extreme in (np.fmin, np.fmax))
    return "changing" if (low < high).any() or np.isnan(low).all() else "steady"


def model_name(model: Model) -> str:
    inner = _unwrapped(model)
    return getattr(getattr(inner, "func", inner), "__name__", type(inner).__name__)


def parameters_of(model: Model, keywords: Iterable[str] = ()) -> dict[str, inspect.Parameter]:
    """The model's named arguments, in order, and then the `keywords` if it takes **kwargs."""
    if not callable(model):
        raise InputError(f"The model must be a NumPyro function, not {model!r}.")
    parameters = inspect.signature(_unwrapped(model)).parameters
    named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    if any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
        named |= {
            name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
            for name in keywords
            if name not in named
        }
    return named


def _unwrapped(model: Model) -> Model:
    while isinstance(model, Messenger) and model.fn is not None:
        model = model.fn
    return model


def read_model(
    model: Model, offers: Mapping[str, Offer], static: Mapping[str, Any], densities: bool = False
) -> tuple[Program, list[Any]]:
    """Trace the model with as many real-valued inputs as it accepts, so that new values compile nothing."""

    def attempt(modes: _Modes) -> tuple[Program, list[Any]]:
        traced = [
            Argument(name, offers[name].shape, mode) for name, mode in modes.items() if mode != "static"
        ]
        held = {name: offers[name].value for name, mode in modes.items() if mode == "static"}
        sources = {name: offer.source for name, offer in offers.items()}
        program, constants = trace_program(model, traced, {**static, **held}, densities, sources)
        _refuse_negated_integers(program)
        return program, constants

    plain: _Modes = {name: "boolean" if offer.boolean else "real" for name, offer in offers.items()}
    signature = tuple((name, *offer[:2], offer.value is None) for name, offer in offers.items()), densities
    remembered = _remembered_modes(model if isinstance(model, Hashable) else object(), signature)
    errors = []
    for modes in itertools.chain([remembered or plain], _stricter_modes(plain, offers)):
        try:
            result = attempt(modes)
        except InputError:
            raise
        except Exception as error:  # the model is the user's code, and may raise anything
            errors.append(error)
            continue
        if errors:
            modes, result = _relaxed(modes, plain, attempt, result)
        remembered.update(modes)
        return _canonical(result[0]), result[1]
    raise _explained(model, offers, errors)


@functools.lru_cache(maxsize=256)
def _remembered_modes(model: Hashable, signature: Hashable) -> _Modes:
    return {}


@functools.lru_cache(maxsize=256)
def _canonical(program: Program) -> Program:
    """The first of all equal programs, which already holds its analyses."""
    return program


def _stricter_modes(plain: _Modes, offers: Mapping[str, Offer]) -> Iterator[_Modes]:
    held: _Modes = {name: "static" for name, offer in offers.items() if offer.value is not None}
    others = [name for name in plain if name not in held]
    kinds: tuple[Kind, ...] = ("integer", "boolean")
    for size in range(3 + (len(others) <= _FEW_ARGUMENTS)):
        for names, chosen in itertools.product(
            itertools.combinations(others, size), itertools.product(kinds, repeat=size)
        ):
            yield {**plain, **held, **dict(zip(names, chosen, strict=True))}
    yield {**plain, **held, **dict.fromkeys(others, "integer")}


def _refuse_negated_integers(program: Program) -> None:
    """~1 is −2, which is as true as ~0. An argument that is negated so must be a boolean."""
    for step in program.graph.steps:
        if step.name == "not" and program.graph.types[step.inputs[0]].dtype != bool:
            behind = program.arguments_behind(step.inputs)
            if any(program.arguments[name].kind == "integer" for name in behind):
                raise TypeError("`~` is applied to an integer")


def _relaxed[Result](
    modes: _Modes, plain: _Modes, attempt: Callable[[_Modes], Result], result: Result
) -> tuple[_Modes, Result]:
    """Loosen each argument as far as the model allows."""
    for name in plain:
        for looser in (plain[name], "integer"):
            if modes[name] == looser:
                break
            try:
                result = attempt({**modes, name: looser})
            except Exception:
                continue
            modes = {**modes, name: looser}
            break
    return modes, result


def _explained(model: Model, offers: Mapping[str, Offer], errors: list[Exception]) -> InputError:
    # An attempt that merely lacked an integer or a known value hides the model's real complaint.
    stricter = errors[1:]
    error = next((e for e in stricter if "integer" not in str(e) and "bool" not in str(e)), stricter[-1])
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerArrayConversionError):
        cause = (
            "it needs the value of a trial's data, a swept parameter or a latent site while it is traced. "
            "Use jax.numpy (jnp.where) in place of NumPy, math and `if`; an argument that sets a shape "
            "can't be swept"
        )
    else:
        cause = f"{type(error).__name__}: {str(error).partition('\n')[0].rstrip('.')}"
    shapes = ", ".join(f"{name} of shape {offer.shape}" for name, offer in offers.items())
    failure = InputError(f"The model {model_name(model)} fails on one trial ({shapes}): {cause}.")
    failure.__cause__ = error
    return failure
