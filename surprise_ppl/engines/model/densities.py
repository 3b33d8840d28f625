"""What the grid and the particles need from a site: its density, and coordinates without constraints."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import biject_to, constraints

from surprise_ppl.engines.model.graph import Slot, latent_marker
from surprise_ppl.errors import InputError
from surprise_ppl.numerics.circle import is_circular

SEED = "<seed>"  # a latent that is no site's, through which the prior is sampled
type Extent = Literal["real", "half", "bounded", "discrete"]
type Keep = Callable[[Any], int]


@dataclass(frozen=True)
class Density:
    """A site's further values. The latent's marker stands for its coordinate, not its value."""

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
    """A latent's value as a function of its coordinate. `fn` is `whole` without its plates."""
    if fn.support.is_discrete:
        if not fn.has_enumerate_support:
            raise InputError(f"The latent site {name!r} has infinitely many values. Give it a finite range.")
        values = fn.enumerate_support(expand=False).ravel()
        index = latent_marker.bind(jnp.zeros(shape), name=name)
        return values[index.astype(int)], Density((("values", keep(values)),), "discrete", shape, len(values))

    transform = biject_to(whole.support)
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
