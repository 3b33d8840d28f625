"""Reading and checking what `surprise` is asked: a batch of data, and the model bound to it."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to
from numpyro.primitives import Messenger

from surprise_ppl.drivers.request import Request
from surprise_ppl.drivers.sequences import as_mapping, is_table
from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.model.graph import Lookup, Slot
from surprise_ppl.model.program import Argument, Kind, Program, Source, model_name, trace_program
from surprise_ppl.model.sites import (
    BoundModel,
    Message,
    Values,
    elements,
    isolated,
    log_density,
    run,
    shape_of,
    sites_at,
    where_counted,
)
from surprise_ppl.sampling.estimates import Estimate, tail_index
from surprise_ppl.sampling.space import Space, Traced

_KINDS: dict[str, Kind] = {"f": "real", "i": "integer", "u": "integer", "b": "boolean"}
_PRIOR_DRAWS = 1024
OUTPUTS = ("shannon", "bayesian", "confidence_corrected", "bayesian_reverse", "log_bayes_factor")
DEFAULT_OUTPUTS = OUTPUTS[:3]
_UNRELIABLE_TAIL, _INFINITE_TAIL = 0.6, 0.9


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
        if not program.is_static:
            raise InputError(
                f"The model {name} has a state or a local, which need a sequence of trials. Use sp.observe."
            )
        if not program.latents:
            raise InputError(
                f"The model {name} has no latent site, so there is nothing to hold a belief about."
            )
        # A latent can index a JAX array, but not a NumPy one.
        arguments |= jax.device_put({name: arguments[name] for name in program.arguments})
        _validate(functools.partial(model, **arguments), program, constants, arguments, source)
        # What NaNs are left belong to elements that were not observed, and would spoil gradients.
        for name in set(gaps) & set(program.arguments) - set(program.observation_arguments):
            arguments[name] = jax.device_put(np.nan_to_num(arguments[name], nan=1.0))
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
    """Add to `given` the single values that only `data` has, so that no default silently replaces them."""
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
        with isolated(), np.errstate(all="ignore"):
            sites = run(functools.partial(model, **{**arguments, **changes}), _random_value)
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


def _random_value(message: Message) -> Any:
    support, shape = message["fn"].support, shape_of(message)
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


def _validate(
    model: BoundModel, program: Program, constants: Sequence[Any], arguments: Mapping[str, Any], source: str
) -> None:
    """Check the batch against the model's supports and constraints, before anything is computed from it."""
    graph, lookups = program.graph, program.lookups
    known = dict(zip(graph.constants, constants, strict=True))
    known |= {slot: arguments[name] for name, slot in program.slots.items()}

    def at(slots: Iterable[Slot], latents: Values) -> dict[Slot, Any]:
        slots = list(slots)
        return dict(zip(slots, graph.evaluate(slots, known, latents), strict=True))

    def everything() -> tuple[dict[Slot, Any], list[Any]]:
        slots = [
            slot for site in program.sites for slot in (site.weight, *(v.holds for v in site.validities))
        ]
        slots += [slot for site in program.sites for slot in (site.value, *dict(site.parameters).values())]
        return at(slots, {}), [lookup.out_of_range(graph, known) for lookup in lookups]

    def for_some_latents(slot: Slot) -> np.ndarray:
        space = Space.of(model, program)
        if not space.can_draw:
            return np.ones(graph.shape(slot), bool)
        draws = space.prior_values(_PRIOR_DRAWS, np.random.default_rng(0))
        example = {name: rows[0] for name, rows in draws.items()}
        return Traced.of(lambda latents: at([slot], latents)[slot], example).each(draws).any(axis=0)

    values, outside = Traced.of(everything).once()
    for lookup, is_outside in zip(lookups, outside, strict=True):
        if is_outside:
            raise _index_error(lookup, arguments, source)
    for site in program.sites:
        for part, requirement, holds in site.validities:
            broken = ~values[holds] & (values[site.weight] != 0)
            if broken.any() and holds in program.forms:
                broken &= ~for_some_latents(holds)
            if broken.any():
                index = tuple(np.argwhere(broken)[0].tolist())
                found = np.array2string(
                    values[site.value if part == "value" else site[part]][index], threshold=8
                )
                raise InputError(
                    f"The {part} of site {site.name!r} ({site.label}) must be {requirement}. "
                    f"Found {found}{_element(index)} with `{source}`."
                )
    if not any(values[site.weight].any() for site in program.observed):
        raise InputError(f"Nothing in `{source}` was observed: every element is NaN or masked.")


def _element(index: tuple[int, ...]) -> str:
    return f" at element {list(index)}" if index else ""


def _index_error(lookup: Lookup, arguments: Mapping[str, Any], source: str) -> InputError:
    ranges = " and ".join(f"0 to {limit}" for limit in lookup.limits)
    name = lookup.arguments[0]
    values = np.asarray(arguments[name])
    suspects = np.argwhere((values < 0) | (values > max(lookup.limits)))
    index = tuple(suspects[0].tolist()) if len(suspects) else None
    found = f"It comes from {name}" if index is None else f"Found {name} = {values[index]}{_element(index)}"
    return InputError(f"An index in the model is outside its range, {ranges}. {found} in `{source}`.")


class UnavailableError(InputError):
    """A measure has no number. It is left out of the defaults, and is an error if it is asked for."""


def improper(site: str | None = None) -> UnavailableError:
    over = "the latent sites" if site is None else f"site {site!r}"
    return UnavailableError(
        f"The likelihood of `data` has no finite integral over {over}, so under the flat reference there is "
        'no scaled likelihood, which confidence_corrected needs. Use reference="prior".'
    )


def tail_doubts(estimate: Estimate, source: str) -> list[str]:
    """Draws give a finite mean even where the true one is infinite, so their tail must be examined."""
    index = tail_index(estimate.influences[source]) if source in estimate.influences else 0.0
    finding = f"The log ratio of the densities has a heavy tail under the {source} (index {index:.2f})"
    if index > _INFINITE_TAIL:
        raise UnavailableError(
            f"{finding}, so the divergence is infinite, or too large for draws to estimate. "
            "Use a prior with lighter tails, which keeps any noise scale away from 0."
        )
    return [f"{finding}, so a divergence and its standard error may be too small."] * (
        index > _UNRELIABLE_TAIL
    )


class Answers(Protocol):
    """A way to compute the measures."""

    doubts: list[str]

    @property
    def description(self) -> str: ...

    def estimate(self, output: str) -> Estimate: ...


@dataclass(frozen=True)
class Question:
    """The new data, the earlier data that set the belief, and the sites that the divergences are about."""

    data: Batch
    given: Batch | None
    sites: tuple[str, ...] | None
    reference: Reference

    def __post_init__(self) -> None:
        shapes = {site.name: site.shape for site in self.data.program.latents}
        for name in self.sites or ():
            if name not in shapes:
                raise InputError(
                    f"`sites` has {name!r}, which is not a latent sample site. {suggest(name, shapes)}"
                )
        earlier = {site.name: site.shape for site in (self.given or self.data).program.latents}
        for name in {**shapes, **earlier}:
            if shapes.get(name) != earlier.get(name):
                raise InputError(
                    f"The latent site {name!r} has shape {shapes.get(name)} with `data` but "
                    f"{earlier.get(name)} with `given`. Both must be about the same latents: declare every "
                    "unit's, and pick those of a batch with an index argument."
                )

    @cached_property
    def space(self) -> Space:
        return Space.of(self.data.model, self.data.program)

    @property
    def is_marginal(self) -> bool:
        return self.sites is not None and len(self.sites) < len(self.data.program.latents)
