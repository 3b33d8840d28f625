"""Angles in any unit: a NumPyro support that wraps around, and a von Mises distribution on it."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import i0e, i1e
from numpyro.distributions import constraints, transforms


class Circle(constraints.interval):
    """An interval whose two ends are the same point."""


@transforms.biject_to.register(Circle)
def _onto_circle(circle: Circle) -> transforms.Transform:
    return transforms.biject_to(constraints.interval(circle.lower_bound, circle.upper_bound))


def is_circular(support: constraints.Constraint) -> bool:
    return isinstance(support, Circle | type(constraints.circular))


def wrapped(angle: Array, period: Array | float, low: Array | float) -> Array:
    """The same angle in [low, low + period)."""
    return angle - period * jnp.floor((angle - low) / period)


class PeriodicVonMises(dist.Distribution):
    """A von Mises distribution on [0, period), such as degrees. A concentration of 0 is uniform."""

    arg_constraints: ClassVar[dict[str, Any]] = {
        "loc": constraints.real,
        "concentration": constraints.nonnegative,
        "period": constraints.positive,
    }

    def __init__(self, loc: Any, concentration: Any, period: Any = 2 * math.pi) -> None:
        self.loc, self.concentration, self.period = loc, concentration, period
        super().__init__(jnp.broadcast_shapes(*map(jnp.shape, (loc, concentration, period))))

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Circle:
        return Circle(0.0, self.period)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        about_zero = dist.VonMises(jnp.zeros(self.batch_shape), jnp.maximum(self.concentration, 1e-6))
        return (self.loc + about_zero.sample(key, sample_shape) * self.period / (2 * math.pi)) % self.period

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        half_angle = math.pi * (value - self.loc) / self.period
        return -2 * self.concentration * jnp.sin(half_angle) ** 2 - jnp.log(
            self.period * i0e(self.concentration)
        )

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.loc, self.batch_shape)

    @property
    def variance(self) -> Array:
        """The circular variance, 1 less the mean resultant length."""
        return jnp.broadcast_to(1 - i1e(self.concentration) / i0e(self.concentration), self.batch_shape)
