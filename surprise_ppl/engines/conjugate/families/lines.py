"""Densities on the real line, of which some families are products. Mixtures are integrated on these.

Each has a `centre` and a `width`, and a log density up to a constant. Arrays end in (factors, lanes).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.numerics.special import bounded_exp


class NormalLine(NamedTuple):
    centre: Array
    width: Array

    def log_kernel(self, at: Array) -> Array:
        return -0.5 * ((at - self.centre) / self.width) ** 2


class LogGammaLine(NamedTuple):
    """The logarithm of a Gamma variable."""

    shape: Array
    rate: Array

    @property
    def centre(self) -> Array:
        return jnp.log(jnp.maximum(self.shape, 1) / self.rate)

    @property
    def width(self) -> Array:
        return jnp.maximum(self.shape, 1) ** -0.5

    def log_kernel(self, at: Array) -> Array:
        gap = at - jnp.log(self.shape / self.rate)
        return self.shape * (gap + 1 - bounded_exp(gap))


class LogitBetaLine(NamedTuple):
    """The log odds of a Beta variable."""

    first: Array
    second: Array

    @property
    def centre(self) -> Array:
        return jnp.log(jnp.maximum(self.first, 1) / jnp.maximum(self.second, 1))

    @property
    def width(self) -> Array:
        return jnp.minimum(1 / self.first + 1 / self.second, 1) ** 0.5

    def log_kernel(self, at: Array) -> Array:
        return self.first * jax.nn.log_sigmoid(at) + self.second * jax.nn.log_sigmoid(-at)


type Line = NormalLine | LogGammaLine | LogitBetaLine
