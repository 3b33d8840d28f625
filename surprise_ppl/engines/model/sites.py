"""Running a NumPyro function under tracing, and recording its sample sites."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints

from surprise_ppl.engines.model.densities import Density, Keep, elementwise, from_coordinate, with_density
from surprise_ppl.engines.model.graph import Slot, latent_marker
from surprise_ppl.engines.model.outcomes import Outcomes
from surprise_ppl.engines.model.validity import (
    Validity,
    event_dim,
    parameter_constraints,
    validity,
    value_validities,
)
from surprise_ppl.errors import InputError


@dataclass(frozen=True)
class Site:
    """A sample site. Its parameters and weight are broadcast over its whole batch."""

    name: str
    kind: type
    observed: bool  # it has a value, from a trial's data or from a constant
    batch_shape: tuple[int, ...]
    event_shape: tuple[int, ...]
    plates: tuple[str | None, ...]  # one for each batch axis
    scaled: bool
    value: Slot
    weight: Slot  # scale × mask
    parameters: tuple[tuple[str, Slot], ...]
    validities: tuple[Validity, ...]
    joined: int  # how many of the last batch axes `to_event` made into one event
    density: Density | None
    outcomes: Outcomes | None  # of an observed site that is no factor
    inputs: tuple[Slot, ...]  # every traced value in its distribution, nested distributions included
    misfit: str | None = None  # why its value can't be a trial's observation, if it had to be broadcast
    in_prior: bool = False  # it is observed, but reads no trial's data
    fed_by: tuple[str, ...] = ()  # the arguments whose NaN leaves it out of a trial

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch_shape + self.event_shape

    @property
    def is_factor(self) -> bool:
        """Whether it is a `numpyro.factor`, which adds to the log density and has no value."""
        return self.kind is dist.Unit

    @property
    def evidence(self) -> Slot:
        """The value through which the data enter an observed site."""
        return self["log_factor"] if self.is_factor else self.value

    @property
    def label(self) -> str:
        return self.kind.__name__.removesuffix("Probs").removesuffix("Logits")

    def __getitem__(self, parameter: str) -> Slot:
        return dict(self.parameters)[parameter]


def record_sites(
    model: Callable[..., Any], arguments: Mapping[str, Any], keep: Keep, densities: bool
) -> list[Site]:
    """The model's sites. `keep` is given each array that they refer to, and returns its number."""
    latents: dict[str, Density | None] = {}

    def placeholder(message: dict[str, Any]) -> Array | None:
        if message["type"] != "sample" or message["value"] is not None:
            return None
        if is_intervened_on(message):
            return stand_in(message)
        name, whole = message["name"], message["fn"]
        shape = whole.shape(message["kwargs"].get("sample_shape") or ())
        if densities:
            value, latents[name] = from_coordinate(name, whole, unwrap(whole, None)[0], shape, keep)
            return value
        latents[name] = None
        return latent_marker.bind(_valid_value(elementwise(whole.support), shape), name=name)

    # `block` hides the observer from a NumPyro model that may be calling us.
    with handlers.block(), numpyro.validation_enabled(False):
        trace = handlers.trace(handlers.substitute(model, substitute_fn=placeholder)).get_trace(**arguments)
        return [
            _record(message, keep, latents.get(name, Density(()) if densities else None))
            for name, message in trace.items()
            if message["type"] == "sample" and (message["is_observed"] or name in latents)
        ]


def is_intervened_on(message: dict[str, Any]) -> bool:
    """Whether this is the copy of a site that `handlers.do` leaves behind. Nothing reads its value."""
    return "_intervener_id" in message


def stand_in(message: dict[str, Any]) -> Array:
    return jnp.zeros(message["fn"].shape(message["kwargs"].get("sample_shape") or ()))


def _traced_inside(fn: dist.Distribution) -> Iterator[Array]:
    for leaf in jax.tree.leaves(vars(fn), is_leaf=lambda part: isinstance(part, dist.Distribution)):
        if isinstance(leaf, dist.Distribution):
            yield from _traced_inside(leaf)
        elif isinstance(leaf, jax.core.Tracer):
            yield leaf


def _valid_value(support: constraints.Constraint, shape: tuple[int, ...]) -> Array:
    # Uneven values, so that probabilities which don't sum to one can't pass for a simplex.
    uneven = 0.3 + 0.2 * np.sin(np.arange(np.prod(shape)) ** 2 + 1.0).reshape(shape)
    if isinstance(support, type(constraints.simplex)):
        return jnp.asarray(uneven / uneven.sum(axis=-1, keepdims=True))
    if isinstance(support, type(constraints.unit_interval)):
        return jnp.asarray(uneven)
    if isinstance(support, type(constraints.real)):
        return jnp.zeros(shape)
    if isinstance(support, type(constraints.positive)):
        return jnp.ones(shape)
    dtype = int if support.is_discrete else float
    return jnp.asarray(support.feasible_like(jnp.zeros(shape, dtype)), dtype)


def _record(message: dict[str, Any], keep: Keep, density: Density | None) -> Site:
    name, value, whole = message["name"], jnp.asarray(message["value"]), message["fn"]
    misfit = None
    if message["is_observed"] and value.shape != whole.shape():
        misfit = (
            f"Site {name!r} has shape {whole.shape()}, but one trial's observation has shape {value.shape}. "
            "Several sequences need a Dataset with named dimensions. Several observations in one trial "
            "need a plate of that size, and their dimension after `trial`."
        )
        try:
            value = jnp.broadcast_to(value, np.broadcast_shapes(value.shape, whole.shape()))
        except ValueError:
            raise InputError(misfit) from None
    fn, weight = unwrap(whole, message["scale"])
    inputs = tuple(map(keep, _traced_inside(fn)))
    batch_shape = value.shape[: value.ndim - fn.event_dim]
    joined = whole.event_dim - fn.event_dim
    plates: list[str | None] = [None] * len(batch_shape)
    for frame in message["cond_indep_stack"]:
        plates[frame.dim - joined] = frame.name

    if "scale_tril" not in vars(fn) and (
        unset := [part for part in fn.arg_constraints if vars(fn).get(part, 0) is None]
    ):
        raise InputError(f"The {unset[0]} of site {name!r} is None. Give the argument behind it a value.")
    parameters, validities = [], []
    for part, constraint in parameter_constraints(fn).items():
        given = jnp.asarray(getattr(fn, part), float)
        event_shape = given.shape[given.ndim - event_dim(constraint) :]
        parameters.append((part, keep(jnp.broadcast_to(given, batch_shape + event_shape))))
        validities.append(validity(part, constraint, given, batch_shape, keep))
    has_outcomes = message["is_observed"] and type(fn) is not dist.Unit
    if has_outcomes:
        validities += value_validities(fn, value.astype(float), batch_shape, keep)
    return Site(
        name=name,
        kind=type(fn),
        observed=message["is_observed"],
        batch_shape=batch_shape,
        event_shape=fn.event_shape,
        plates=tuple(plates),
        scaled=message["scale"] is not None,
        value=keep(value),
        weight=keep(jnp.broadcast_to(jnp.asarray(weight, float), batch_shape)),
        parameters=tuple(parameters),
        validities=tuple(validities),
        joined=joined,
        density=density and with_density(density, fn, value, batch_shape, keep),
        outcomes=Outcomes.of(fn) if has_outcomes else None,
        inputs=inputs,
        misfit=misfit,
    )


def unwrap(fn: dist.Distribution, scale: Any) -> tuple[dist.Distribution, Any]:
    """The distribution inside plates, `to_event` and masks, and the weight of each of its elements."""
    weight = 1.0 if scale is None else scale
    while type(fn) in (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution):
        if isinstance(fn, dist.MaskedDistribution):
            weight = jnp.where(fn._mask, weight, 0.0)
        elif isinstance(fn, dist.Independent):
            weight = jnp.reshape(weight, jnp.shape(weight) + (1,) * fn.reinterpreted_batch_ndims)
        fn = fn.base_dist
    return fn, weight
