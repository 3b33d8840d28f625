"""Running a NumPyro function under tracing, and recording its sample sites."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints

from surprise_ppl.engines.model.graph import Slot, latent_marker
from surprise_ppl.errors import InputError


class SiteShapeError(InputError):
    """An observation's shape is not that of its site."""


class Validity(NamedTuple):
    """A condition on one of a site's parameters, or on its value."""

    part: str
    requirement: str
    holds: Slot


@dataclass(frozen=True)
class Site:
    """A sample site. Its parameters and weight are broadcast over its whole batch."""

    name: str
    kind: type
    observed: bool
    batch_shape: tuple[int, ...]
    event_shape: tuple[int, ...]
    plates: tuple[str | None, ...]  # one for each batch axis
    scaled: bool
    value: Slot
    weight: Slot  # scale × mask
    parameters: tuple[tuple[str, Slot], ...]
    validities: tuple[Validity, ...]
    joined: int  # how many of the last batch axes `to_event` made into one event

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch_shape + self.event_shape

    @property
    def label(self) -> str:
        return self.kind.__name__.removesuffix("Probs").removesuffix("Logits")

    def __getitem__(self, parameter: str) -> Slot:
        return dict(self.parameters)[parameter]


def record_sites(
    model: Callable[..., Any], arguments: Mapping[str, Any], keep: Callable[[Any], int]
) -> list[Site]:
    """The model's sites. `keep` is given each array that they refer to, and returns its number."""
    latents = set()

    def placeholder(message: dict[str, Any]) -> Array | None:
        if message["type"] != "sample" or message["value"] is not None:
            return None
        latents.add(message["name"])
        return latent_marker.bind(_valid_value(message), name=message["name"])

    # `block` hides the observer from a NumPyro model that may be calling us.
    with handlers.block(), numpyro.validation_enabled(False):
        trace = handlers.trace(handlers.substitute(model, substitute_fn=placeholder)).get_trace(**arguments)
        return [
            _record(message, keep)
            for name, message in trace.items()
            if message["type"] == "sample" and (message["is_observed"] or name in latents)
        ]


def _valid_value(message: dict[str, Any]) -> Array:
    fn = message["fn"]
    shape = fn.shape(message["kwargs"].get("sample_shape") or ())
    support = fn.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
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


def _record(message: dict[str, Any], keep: Callable[[Any], int]) -> Site:
    name, value, whole = message["name"], jnp.asarray(message["value"]), message["fn"]
    if message["is_observed"] and value.shape != whole.shape():
        raise SiteShapeError(
            f"Site {name!r} has shape {whole.shape()}, but one trial's observation has shape {value.shape}. "
            "Several sequences need a Dataset with named dimensions; several observations in one trial "
            "need a plate of that size."
        )
    fn, weight = _unwrap(whole, message["scale"])
    batch_shape = value.shape[: value.ndim - fn.event_dim]
    joined = whole.event_dim - fn.event_dim
    plates: list[str | None] = [None] * len(batch_shape)
    for frame in message["cond_indep_stack"]:
        plates[frame.dim - joined] = frame.name

    parameters, validities = [], []
    for part, constraint in _parameter_constraints(fn).items():
        given = jnp.asarray(getattr(fn, part), float)
        event_shape = given.shape[given.ndim - _event_dim(constraint) :]
        parameters.append((part, keep(jnp.broadcast_to(given, batch_shape + event_shape))))
        if not constraints.is_dependent(constraint):
            validities.append(_validity(part, constraint, given, batch_shape, keep))
    if message["is_observed"]:
        validities.append(_validity("value", _support(fn), value.astype(float), batch_shape, keep))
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
    )


def _unwrap(fn: dist.Distribution, scale: Any) -> tuple[dist.Distribution, Any]:
    """The distribution inside plates, `to_event` and masks, and the weight of each of its elements."""
    weight = 1.0 if scale is None else scale
    while type(fn) in (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution):
        if isinstance(fn, dist.MaskedDistribution):
            weight = jnp.where(fn._mask, weight, 0.0)
        elif isinstance(fn, dist.Independent):
            weight = jnp.reshape(weight, jnp.shape(weight) + (1,) * fn.reinterpreted_batch_ndims)
        fn = fn.base_dist
    return fn, weight


def _parameter_constraints(fn: dist.Distribution) -> dict[str, constraints.Constraint]:
    # A covariance or precision is judged by its Cholesky factor, which is what the density uses.
    derived = ("covariance_matrix", "precision_matrix") if "scale_tril" in vars(fn) else ()
    return {
        name: constraint
        for name, constraint in fn.arg_constraints.items()
        if vars(fn).get(name) is not None and name not in derived
    }


def _event_dim(constraint: constraints.Constraint) -> int:
    return 0 if constraints.is_dependent(constraint) else constraint.event_dim


def _support(fn: dist.Distribution) -> constraints.Constraint:
    if type(fn) is dist.Exponential:
        return constraints.nonnegative
    if type(fn) is dist.Poisson:  # a zero exposure allows no events
        return constraints.integer_interval(0, jnp.where(fn.rate == 0, 0, jnp.inf))
    return fn.support


_REQUIREMENTS = {
    "Real": "a finite number",
    "RealVector": "finite numbers",
    "Positive": "positive and finite",
    "Boolean": "0 or 1",
    "UnitInterval": "between 0 and 1",
    "Simplex": "probabilities that sum to 1",
    "LowerCholesky": "the factor of a positive definite matrix",
    "IntegerNonnegative": "a whole number, 0 or more",
    "IntegerInterval": "a whole number from 0 to the greatest that the site allows",
    "Multinomial": "whole numbers, 0 or more, that sum to total_count",
}


def _requirement(constraint: constraints.Constraint) -> str:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    name = type(constraint).__name__.lstrip("_")
    low, high = (getattr(constraint, bound, None) for bound in ("lower_bound", "upper_bound"))
    if name == "IntegerInterval" and isinstance(low, int) and isinstance(high, int):
        return f"a whole number from {low} to {high}"
    if name in ("GreaterThanEq", "Nonnegative") and isinstance(low, int | float):
        return f"finite and {low:g} or more"
    return _REQUIREMENTS.get(name, f"within its constraint ({name})")


def _validity(
    part: str,
    constraint: constraints.Constraint,
    value: Array,
    batch_shape: tuple[int, ...],
    keep: Callable[[Any], int],
) -> Validity:
    elements = jnp.isfinite(value) | (part in ("low", "high", "logits"))
    if constraint.is_discrete:
        elements &= value == jnp.floor(value)
    holds = constraint(value) & elements.all(axis=tuple(range(-constraint.event_dim, 0)))
    return Validity(part, _requirement(constraint), keep(jnp.broadcast_to(holds, batch_shape)))
