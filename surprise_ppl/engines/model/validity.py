"""The conditions that a site's parameters and value must meet, and how to say them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from surprise_ppl.engines.model.densities import Keep, elementwise
from surprise_ppl.engines.model.graph import Slot
from surprise_ppl.numerics.circle import is_circular

VALUE = "value"


class Validity(NamedTuple):
    """A condition on one of a site's parameters, or on its value."""

    part: str
    requirement: str
    holds: Slot


def parameter_constraints(fn: dist.Distribution) -> dict[str, constraints.Constraint]:
    # A covariance or precision is judged by its Cholesky factor, which is what the density uses.
    if type(fn) is dist.Unit:
        return {"log_factor": constraints.dependent}
    derived = ("covariance_matrix", "precision_matrix") if "scale_tril" in vars(fn) else ()
    return {
        name: constraint
        for name, constraint in fn.arg_constraints.items()
        if vars(fn).get(name) is not None and name not in derived
    }


def event_dim(constraint: constraints.Constraint) -> int:
    return 0 if constraints.is_dependent(constraint) else constraint.event_dim


def value_validities(
    fn: dist.Distribution, value: Array, batch_shape: tuple[int, ...], keep: Keep
) -> list[Validity]:
    support = fn.support
    if type(fn) is dist.Exponential:
        support = constraints.nonnegative
    elif is_circular(support):
        support = constraints.real
    found = [validity(VALUE, support, value, batch_shape, keep)]
    if type(fn) is dist.Poisson:
        possible = jnp.broadcast_to((fn.rate > 0) | (value == 0), batch_shape)
        found.append(Validity(VALUE, "0 when the rate is 0", keep(possible)))
    return found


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
    constraint = elementwise(constraint)
    name = type(constraint).__name__.lstrip("_")
    low, high = (getattr(constraint, bound, None) for bound in ("lower_bound", "upper_bound"))
    if name == "IntegerInterval" and isinstance(low, int) and isinstance(high, int):
        return f"a whole number from {low} to {high}"
    if name in ("GreaterThanEq", "Nonnegative") and isinstance(low, int | float):
        return f"finite and {low:g} or more"
    return _REQUIREMENTS.get(name, f"within its constraint ({name})")


def validity(
    part: str,
    constraint: constraints.Constraint,
    value: Array,
    batch_shape: tuple[int, ...],
    keep: Keep,
) -> Validity:
    if constraints.is_dependent(constraint):  # NumPyro states no condition, as for a Uniform's bounds
        return Validity(part, "a number", keep(jnp.broadcast_to(~jnp.isnan(value), batch_shape)))
    holds = checked(constraint, value, batch_shape, part in ("low", "high", "logits"))
    return Validity(part, _requirement(constraint), keep(holds))


@jax.jit(static_argnums=(2, 3))
def checked(
    constraint: constraints.Constraint, value: Array, batch_shape: tuple[int, ...], may_be_infinite: bool
) -> Array:
    """Compiled, so that a model's checks are traced once and not at every call."""
    elements = jnp.isfinite(value) | may_be_infinite
    if constraint.is_discrete:
        elements &= value == jnp.floor(value)
    holds = constraint(value) & elements.all(axis=tuple(range(-constraint.event_dim, 0)))
    return jnp.broadcast_to(holds, batch_shape)
