"""The Gamma family."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.conjugate.families.lines import LogGammaLine
from surprise_ppl.numerics import special
from surprise_ppl.numerics.special import Pair, gamma_curvature, gamma_divergence, log_gap


class Gamma(NamedTuple):
    """A density ∝ λ^(shape−1)·exp(−rate·λ)."""

    shape: Array
    rate: Array

    def is_proper(self) -> Array:
        return (self.shape > 0) & (self.rate > 0)

    def is_finite(self) -> Array:
        return jnp.isfinite(self.shape) & jnp.isfinite(self.rate)

    def divergence(self, second: Self, step: Self) -> Array:
        return gamma_divergence(*map(Pair, self, second, step, strict=True))

    def curvature(self, step: Self) -> Array:
        return gamma_curvature(self.shape, step.shape, step.rate / self.rate)

    def log_ratio(self, second: Self, step: Self) -> Array:
        scale = 1 / (self.shape * second.rate)
        mean_change = (step.shape * self.rate - self.shape * step.rate) * scale
        means = self.shape * log_gap(mean_change, second.shape * self.rate * scale)
        return special.stirling_remainder_change(Pair(self.shape, second.shape, step.shape)) - means

    def entropy(self) -> Array:
        return special.gamma_entropy(self.shape) - jnp.log(self.rate)

    def moments(self, origin: None = None) -> GammaMoments:
        return GammaMoments(self.mean(), self.mean() / self.rate)

    def lines(self, origin: None) -> LogGammaLine:
        return LogGammaLine(*self)

    def log_density(self, at: Array) -> Array:
        return jax.scipy.stats.gamma.logpdf(at, self.shape, scale=1 / self.rate)

    def mean(self) -> Array:
        return self.shape / self.rate

    def mean_log(self) -> Array:
        return special.digamma_remainder(self.shape) + jnp.log(self.mean())

    def mean_inverse(self) -> Array:
        return where_above(self.shape, 1, self.rate)

    def mean_change(self, moved: Self, added: Self) -> Array:
        """The mean of `moved`, which is a multiple of this density plus `added`, less this one's."""
        return (added.shape - self.mean() * added.rate) / moved.rate

    def mean_inverse_change(
        self, moved: Self, added: Self, dropped: Array | float, scale: Array | float = 1
    ) -> Array:
        """The same for scale/λ, where the multiple is 1 − `dropped`. Void if this one has no mean."""
        mean = jnp.where(self.shape > 1, self.mean_inverse(), 0)
        return where_above(moved.shape, 1, scale * (added.rate - mean * (added.shape - dropped)))


class GammaMoments(NamedTuple):
    mean: Array
    variance: Array

    def merged(self, other: Self, share: Array) -> GammaMoments:
        gap = other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        return GammaMoments((1 - share) * self.mean + share * other.mean, variance)

    def log_spread(self) -> Array:
        return 0.5 * jnp.log(self.variance)

    def matched(self) -> tuple[Gamma, None]:
        return Gamma(self.mean**2 / self.variance, self.mean / self.variance), None


def where_above(shape: Array, least: float, numerator: Array | float) -> Array:
    """numerator/(shape − least): a moment of 1/λ, which is infinite unless the shape exceeds `least`."""
    exists = shape > least
    return jnp.where(exists, numerator / jnp.where(exists, shape - least, 1), jnp.inf)
