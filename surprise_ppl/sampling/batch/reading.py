"""A batch of data as the model's arguments, and the model bound to them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from surprise_ppl.drivers.datasets import as_mapping, is_table
from surprise_ppl.drivers.plan import Request
from surprise_ppl.engines.model.program import Argument, Kind, Program, trace_program
from surprise_ppl.engines.model.reading import model_name
from surprise_ppl.errors import InputError, listed
from surprise_ppl.sampling.batch.validation import validate
from surprise_ppl.sampling.montecarlo.sites import BoundModel, Message, elements, where_counted

_KINDS: dict[str, Kind] = {"f": "real", "i": "integer", "u": "integer", "b": "boolean"}


@dataclass(frozen=True)
class Batch:
    model: BoundModel
    program: Program

    @classmethod
    def of(cls, request: Request, source: str, data: Mapping[str, Any], params: Mapping[str, Any]) -> Batch:
        """`source` is the name of the argument through which the user gave the data."""
        name = model_name(request.model)
        if both := sorted(data.keys() & params.keys()):
            raise InputError(f"{listed(both)} is given by both `{source}` and `params`. Keep one.")
        arguments = {**params, **data}
        if lacking := [
            a for a, p in request.signature.items() if a not in arguments and p.default is p.empty
        ]:
            raise InputError(f"The model {name} needs {listed(lacking)}, from `{source}` or from `params`.")
        gaps = [name for name, value in data.items() if _is_array(value) and np.isnan(value).any()]
        model: Any = _Observing(request.model, has_gaps=bool(gaps))
        program, constants = _traced(model, source, arguments)
        if not program.observed:
            raise InputError(
                f"The model {name} has no observed site: none takes `{source}`, as in "
                'numpyro.sample("x", ..., obs=x).'
            )
        if not program.latents:
            raise InputError(
                f"The model {name} has no latent site, so there is nothing to hold a belief about."
            )
        if data.keys() <= program.arguments.keys():
            for site in program.observed:
                if site.is_factor and not program.observed_through(site):
                    raise InputError(
                        f"The factor {site.name!r} uses no data, but would count as likelihood. "
                        "Put what it says into the prior's distribution."
                    )
        validate(functools.partial(model, **arguments), program, constants, arguments, source)
        # What NaNs are left belong to elements that were not observed, and would spoil gradients.
        for name in set(gaps) & set(program.arguments) - set(program.observation_arguments):
            arguments[name] = np.nan_to_num(arguments[name], nan=1.0)
        return cls(functools.partial(model, **arguments), program)


def as_arguments(request: Request, source: str, data: Any) -> dict[str, Any]:
    if is_table(data):
        data = {name: data[name] for name in request.signature if name in data}
    arguments = {name: _numbers(source, name, value) for name, value in as_mapping(request, data).items()}
    if not arguments:
        raise InputError(f"`{source}` feeds none of the model's arguments, {listed(request.signature)}.")
    return arguments


def completed(request: Request, given: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with the single values that only `data` has. A default must not stand in for them unseen."""
    first = next(name for name in request.signature if name in data)
    if lacking := [name for name in data if name not in given and (name == first or np.ndim(data[name]))]:
        raise InputError(
            f"`data` has {listed(lacking)}, which `given` lacks. Add it there, or put it in `params` if it "
            "is the same for both."
        )
    return {**data, **given}


def _numbers(source: str, name: str, value: Any) -> Any:
    """Arrays in double precision. Anything else, such as an integer that sets a shape, stays as it is."""
    if not (isinstance(value, list | tuple | float) or hasattr(value, "shape")):
        return value
    try:
        array = np.ma.filled(value.astype(float), np.nan) if np.ma.isMaskedArray(value) else np.asarray(value)
        array = array.astype({"b": bool, "i": int, "u": int}.get(array.dtype.kind, float))
    except TypeError, ValueError:
        raise InputError(
            f"{name} in `{source}` must be an array of numbers, with rows of one length. Number any labels."
        ) from None
    if not array.size:
        raise InputError(f"{name} in `{source}` is empty.")
    return jnp.asarray(array) if isinstance(value, jax.Array) else array


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array)


def _traced(model: Messenger, source: str, arguments: Mapping[str, Any]) -> tuple[Program, list[Any]]:
    """Arrays are the program's inputs if the model allows it, so that a fault can be traced back to them."""
    inputs = [Argument(name, v.shape, _KINDS[v.dtype.kind]) for name, v in arguments.items() if _is_array(v)]
    for attempt in (inputs, []):
        try:
            return trace_program(model, attempt, arguments, densities=False)
        except InputError:
            raise
        except Exception as error:  # the model is the user's code, and may raise anything
            cause = error
    shapes = ", ".join(f"{name} of shape {shape}" for name, shape, _ in inputs)
    complaint = f"{type(cause).__name__}: {str(cause).partition('\n')[0].rstrip('.')}"
    raise InputError(f"The model {model_name(model)} fails on `{source}` ({shapes}): {complaint}.") from cause


class _Observing(Messenger):
    """Gives each observed site its value's shape, as a plate would, and leaves out elements that are NaN."""

    def __init__(self, fn: Any, has_gaps: bool) -> None:
        super().__init__(fn)
        self._has_gaps = has_gaps

    def process_message(self, message: Message) -> None:
        if not (message["type"] == "sample" and message["is_observed"] and jnp.size(message["value"])):
            return
        value, shape = jnp.asarray(message["value"]), message["fn"].shape()
        broadcast = jnp.broadcast_shapes(value.shape, shape)
        if np.prod(broadcast) > value.size:
            raise InputError(
                f"Site {message['name']!r} has shape {shape}, but its observation has shape {value.shape}, "
                "so values would be counted more than once."
            )
        fn, weight = elements(message)
        value = value.reshape(broadcast)
        if self._has_gaps:
            counted = ~jnp.isnan(value).all(axis=tuple(range(-fn.event_dim, 0)))
            value, weight = where_counted(counted, fn, value), jnp.where(counted, weight, 0.0)
        unscaled = isinstance(weight, float) and weight == 1
        fn = fn.expand(broadcast[: len(broadcast) - fn.event_dim])
        message.update(fn=fn, value=value, scale=None if unscaled else weight)
