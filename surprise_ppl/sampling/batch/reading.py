"""A batch of data as the model's arguments, and the model bound to them."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.primitives import Messenger

from surprise_ppl.drivers.datasets import as_mapping, is_table
from surprise_ppl.drivers.plan import Request
from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.program import Argument, Kind, Program, Source, model_name, trace_program
from surprise_ppl.model.sites import (
    BoundModel,
    Message,
    Values,
    elements,
    log_density,
    run,
    sites_at,
    where_counted,
)
from surprise_ppl.sampling.batch.validation import validate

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
        program, constants = _traced(model, source, arguments, data)
        if not program.observed:
            raise InputError(
                f"The model {name} has no observed site: none takes `{source}`, as in "
                'numpyro.sample("x", ..., obs=x).'
            )
        if not program.latents:
            raise InputError(
                f"The model {name} has no latent site, so there is nothing to hold a belief about."
            )
        validate(functools.partial(model, **arguments), program, constants, arguments, source)
        # What NaNs are left belong to elements that were not observed, and would spoil gradients.
        for name in set(gaps) & set(program.arguments) - set(program.observation_arguments):
            arguments[name] = np.nan_to_num(arguments[name], nan=1.0)
        return cls(functools.partial(model, **arguments), program)

    def log_likelihood(self, values: Values) -> jax.Array:
        sites = sites_at(self.model, values, self.program.observed)
        return sum(map(log_density, sites.values()), jnp.zeros(()))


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


def _traced(
    model: Messenger, source: str, arguments: Mapping[str, Any], data: Mapping[str, Any]
) -> tuple[Program, list[Any]]:
    """Arrays are the program's inputs if the model allows it, so that a fault can be traced back to them."""
    inputs = [Argument(name, v.shape, _KINDS[v.dtype.kind]) for name, v in arguments.items() if _is_array(v)]
    sources: dict[str, Source] = dict.fromkeys(arguments, "parameter")
    sources |= {name: "changing" if _is_array(v) and v.ndim else "steady" for name, v in data.items()}
    for attempt in (inputs, []):
        try:
            untraced = data.keys() - {argument.name for argument in attempt}
            of_data = _sites_reached_by(untraced, model, arguments) if untraced else ()
            return trace_program(model, attempt, arguments, False, sources, of_data)
        except InputError:
            raise
        except Exception as error:  # the model is the user's code, and may raise anything
            cause = error
    shapes = ", ".join(f"{name} of shape {shape}" for name, shape, _ in inputs)
    complaint = f"{type(cause).__name__}: {str(cause).partition('\n')[0].rstrip('.')}"
    raise InputError(f"The model {model_name(model)} fails on `{source}` ({shapes}): {complaint}.") from cause


def _sites_reached_by(names: Iterable[str], model: Messenger, arguments: Mapping[str, Any]) -> set[str]:
    """The observed sites that read these arguments, which can't be traced. Each is altered to find out."""

    def readings(changes: Mapping[str, Any], whole: bool) -> dict[str, list[Any]]:
        with handlers.block(), numpyro.validation_enabled(False), np.errstate(all="ignore"):
            sites = run(functools.partial(model, **{**arguments, **changes}), _arbitrary_value)
        return {
            name: jax.tree.leaves([site["value"], site["scale"]])
            + (jax.tree.leaves(site["fn"]) if whole or not jnp.size(site["value"]) else [])
            for name, site in sites.items()
            if site["is_observed"]
        }

    reached = set()
    for name in names:
        if not (_is_array(value := arguments[name]) or isinstance(value, int)):
            return set(readings({}, False))  # an object may hold any data
        whole, values = np.ndim(value) > 0, np.asarray(value)
        before = readings({}, whole)
        for altered in (values + 1, values * -1, values == 0):
            altered = altered.astype(values.dtype)
            try:
                after = readings({name: altered if _is_array(value) else altered.item()}, whole)
            except Exception:  # the altered value may be a shape or an index that does not fit
                continue
            reached |= {site for site in before if not _are_equal(before[site], after.get(site, []))}
    return reached


def _arbitrary_value(message: Message) -> Any:
    support, shape = message["fn"].support, message["fn"].shape(message["kwargs"].get("sample_shape") or ())
    if support.is_discrete:
        return support.feasible_like(jnp.zeros(shape, int))
    transform = biject_to(support)
    return transform(jnp.asarray(np.random.default_rng(0).normal(size=transform.inverse_shape(shape))))


def _are_equal(first: list[Any], second: list[Any]) -> bool:
    same = functools.partial(np.array_equal, equal_nan=True)
    return len(first) == len(second) and all(map(same, first, second, strict=True))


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
