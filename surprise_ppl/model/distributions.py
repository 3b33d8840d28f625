"""What is recorded of a site's distribution: its density, the kind of its values, and its constraints."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import biject_to, constraints

from surprise_ppl.errors import InputError
from surprise_ppl.model.graph import Slot, latent_marker
from surprise_ppl.numerics.circle import is_circular

SEED = "<seed>"  # The random seed for draws of the prior enters the graph as a latent of this name.
type Extent = Literal["real", "half", "bounded", "discrete"]
type Keep = Callable[[Any], int]


@dataclass(frozen=True)
class Density:
    """The slots of a site's log density and related values, which the grid and the particles need.

    In a program with densities, a latent's marker stands for its unconstrained coordinate, not its value.
    """

    slots: tuple[tuple[str, Slot], ...]
    extent: Extent | None = None  # of a latent's support
    coordinate_shape: tuple[int, ...] = ()
    choices: int = 0  # how many values a discrete latent's elements can take

    def get(self, name: str) -> Slot | None:
        return dict(self.slots).get(name)

    def __getitem__(self, name: str) -> Slot:
        return dict(self.slots)[name]

    def renumbered(self, slots: list[Slot]) -> Density:
        return replace(self, slots=tuple((name, slots[number]) for name, number in self.slots))


def elementwise(support: constraints.Constraint) -> constraints.Constraint:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def from_coordinate(
    name: str, whole: dist.Distribution, fn: dist.Distribution, shape: tuple[int, ...], keep: Keep
) -> tuple[Array, Density]:
    """A latent's value as a function of its coordinate. It is drawn from `whole`, and has `fn`'s support.

    `fn` is the site's distribution without its plates. For a state it is the initial one, so that the last
    value and the present one have the same coordinates.
    """
    if fn.support.is_discrete:
        if not fn.has_enumerate_support:
            raise InputError(f"The latent site {name!r} has infinitely many values. Give it a finite range.")
        values = fn.enumerate_support(expand=False).ravel()
        index = latent_marker.bind(jnp.zeros(shape), name=name)
        return values[index.astype(int)], Density((("values", keep(values)),), "discrete", shape, len(values))

    transform = biject_to(fn.support)
    coordinate_shape = transform.inverse_shape(shape)
    uneven = 0.3 * np.sin(np.arange(math.prod(coordinate_shape)) ** 2 + 1.0).reshape(coordinate_shape)
    coordinate = latent_marker.bind(jnp.asarray(uneven), name=name)
    value = transform(coordinate)
    key = jax.random.key(latent_marker.bind(jnp.zeros((), jnp.uint32), name=SEED))
    try:
        draw = whole.sample(key, shape[: len(shape) - len(whole.shape())])
    except NotImplementedError:
        raise InputError(
            f"The prior of site {name!r} must be a proper distribution that can be sampled."
        ) from None
    log_jacobian = jnp.sum(transform.log_abs_det_jacobian(coordinate, value))
    slots = (("log_jacobian", keep(log_jacobian)), ("draw", keep(transform.inv(draw))))
    return value, Density(slots, _extent(elementwise(fn.support)), coordinate_shape)


def _extent(support: constraints.Constraint) -> Extent:
    if isinstance(support, type(constraints.real)):
        return "real"
    return "bounded" if isinstance(support, constraints.interval | type(constraints.simplex)) else "half"


def with_density(
    density: Density, fn: dist.Distribution, value: Array, batch_shape: tuple[int, ...], keep: Keep
) -> Density:
    """Add each element's log density, its mean where it has one, and its circle if it is an angle."""
    observed = density.extent is None
    counted = value.astype(int) if fn.support.is_discrete else value
    found = {"log_density": jnp.broadcast_to(fn.log_prob(counted), batch_shape)}
    if is_circular(fn.support):
        low, high = fn.support.lower_bound, fn.support.upper_bound
        found |= {
            "low": jnp.broadcast_to(low, batch_shape),
            "period": jnp.broadcast_to(high - low, batch_shape),
        }
        if observed:
            found["resultant"] = jnp.broadcast_to(1 - fn.variance, batch_shape)
    if observed and (mean := _mean(fn)) is not None:
        found["mean"] = jnp.broadcast_to(mean, batch_shape + jnp.shape(mean)[len(fn.batch_shape) :])
    slots = tuple((name, keep(jnp.asarray(array, float))) for name, array in found.items())
    return replace(density, slots=density.slots + slots)


def _mean(fn: dist.Distribution) -> Any:
    """Class probabilities for categories, and the centre where symmetric tails may have no mean."""
    if isinstance(fn, dist.CategoricalProbs | dist.CategoricalLogits):
        return fn.probs
    if isinstance(fn, dist.StudentT | dist.Cauchy):
        return jnp.broadcast_to(fn.loc, fn.batch_shape)
    try:
        return jnp.broadcast_to(fn.mean, fn.shape())
    except NotImplementedError:
        return None


type OutcomeKind = Literal["classes", "counts", "circle", "positive", "fraction", "real"]


class Outcomes(NamedTuple):
    """The kind of value that an observed site takes."""

    kind: OutcomeKind
    classes: int = 0

    @classmethod
    def of(cls, fn: dist.Distribution) -> Outcomes:
        if isinstance(fn, dist.CategoricalProbs | dist.CategoricalLogits):
            return cls("classes", fn.probs.shape[-1])
        support = elementwise(fn.support)
        if isinstance(support, type(constraints.boolean)):
            return cls("classes", 2)
        if support.is_discrete:
            return cls("counts")
        if is_circular(support):
            return cls("circle")
        if isinstance(support, type(constraints.unit_interval)):
            return cls("fraction")
        return cls(
            "positive"
            if isinstance(support, type(constraints.positive) | type(constraints.nonnegative))
            else "real"
        )

    @property
    def are_discrete(self) -> bool:
        return self.kind in ("classes", "counts")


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


class _Semidefinite(constraints.Constraint):
    """A covariance matrix that may be singular."""

    event_dim = 2

    def __call__(self, matrix: Any) -> Array:
        scale = jnp.sqrt(jnp.diagonal(matrix, axis1=-2, axis2=-1))
        unit = jnp.where(scale == 0, 1, scale)
        scaled = matrix / (unit[..., None] * unit[..., None, :])
        rounding = float(jnp.finfo(scaled.dtype).eps) ** 0.75
        factor = jnp.linalg.cholesky(scaled + rounding * jnp.eye(scaled.shape[-1]))
        return (jnp.isfinite(factor) & (jnp.abs(scaled - scaled.mT) <= rounding)).all(axis=(-2, -1))

    def tree_flatten(self) -> Any:
        return (), ((), {})


class _Triangular(_Semidefinite):
    """The factor of such a matrix."""

    def __call__(self, matrix: Any) -> Array:
        signs = jnp.diagonal(matrix, axis1=-2, axis2=-1) >= 0
        return (jnp.tril(matrix) == matrix).all(axis=(-2, -1)) & signs.all(axis=-1)


def step_constraints(fn: dist.Distribution) -> dict[str, constraints.Constraint]:
    """A step may have no spread, as when no time has elapsed. Its covariance then has no Cholesky factor."""
    found = parameter_constraints(fn)
    if isinstance(fn, dist.Delta):
        return {"v": constraints.independent(constraints.real, fn.event_dim)}
    if isinstance(fn, dist.MultivariateNormal):
        if vars(fn).get("covariance_matrix") is None:
            return found | {"scale_tril": _Triangular()}
        return {"loc": found["loc"], "covariance_matrix": _Semidefinite()}
    return found | ({"scale": constraints.nonnegative} if "scale" in found else {})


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
    "Semidefinite": "symmetric, with no negative variance in any direction",
    "Triangular": "lower triangular, with no negative number on its diagonal",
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
