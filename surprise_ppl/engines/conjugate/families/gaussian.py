"""The Gaussian family in any number of dimensions, with a known or a Gamma-distributed noise precision."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from surprise_ppl.engines.conjugate.families.gamma import Gamma, GammaMoments
from surprise_ppl.engines.conjugate.families.lines import NormalLine
from surprise_ppl.numerics import matrices
from surprise_ppl.numerics.matrices import dot, quadratic, times
from surprise_ppl.numerics.special import HALF_LOG_TWO_PI, Pair


class Gaussian(NamedTuple):
    """A density ∝ exp(pull·u − ½·u·precision·u), with u = θ − origin.

    `sharpness` multiplies the precision in the terms that concern the mean.
    """

    precision: Array
    pull: Array

    def offset(self) -> Array:
        return matrices.solve(self.precision, self.pull)

    def recentred(self, shift: Array) -> Gaussian:
        return Gaussian(self.precision, self.pull - times(self.precision, shift))

    def is_proper(self) -> Array:
        return matrices.is_positive_definite(self.precision)

    def is_finite(self) -> Array:
        return jnp.isfinite(self.precision) & jnp.isfinite(self.pull)

    def retained(self) -> Array:
        return matrices.least_pivot(self.precision)

    def divergence(self, second: Self, step: Self, sharpness: Array | float = 1) -> Array:
        widths = matrices.width_divergence(Pair(self.precision, second.precision, step.precision))
        return widths + 0.5 * sharpness * quadratic(second.precision, second.offset() - self.offset())

    def curvature(self, step: Self, sharpness: Array | float = 1) -> Array:
        force = step.recentred(self.offset()).pull
        means = dot(force, matrices.solve(self.precision, force))
        return matrices.width_curvature(self.precision, step.precision) + sharpness * means

    def log_ratio(self, second: Self, step: Self, sharpness: Array | float = 1) -> Array:
        widths = matrices.log_determinant_ratio(Pair(self.precision, second.precision, step.precision))
        return -0.5 * (widths + sharpness * quadratic(self.precision, second.offset() - self.offset()))

    def entropy(self) -> Array:
        return len(self.pull) * (HALF_LOG_TWO_PI + 0.5) - 0.5 * matrices.log_determinant(self.precision)

    def moments(self, origin: Array) -> GaussianMoments:
        return GaussianMoments(origin + self.offset(), matrices.inverse(self.precision))

    def lines(self, origin: Array) -> NormalLine:
        """In one dimension."""
        return NormalLine((origin + self.offset())[0], self.precision[0, 0] ** -0.5)

    def log_density(self, at: Array) -> Array:
        """`at` is taken about the origin."""
        return 0.5 * (len(at) - quadratic(self.precision, at - self.offset())) - self.entropy()


class GaussianGamma(NamedTuple):
    """τ ~ Gamma(shape, rate), and θ given τ is the Gaussian `location` with its precision times τ.

    `spread` is the rate plus ½·offset·precision·offset, which unlike the rate adds up over data.
    """

    location: Gaussian
    shape: Array
    spread: Array

    def _explained(self) -> Array:
        return 0.5 * dot(self.location.pull, self.offset())

    def noise(self) -> Gamma:
        """The marginal density of τ."""
        return Gamma(self.shape, self.spread - self._explained())

    def _noise_step(self, second: Self, step: Self) -> Gamma:
        return Gamma(step.shape, step.spread - (second._explained() - self._explained()))

    def offset(self) -> Array:
        return self.location.offset()

    def recentred(self, shift: Array) -> GaussianGamma:
        change = 0.5 * quadratic(self.location.precision, shift) - dot(self.location.pull, shift)
        return GaussianGamma(self.location.recentred(shift), self.shape, self.spread + change)

    def retained(self) -> Array:
        return jnp.minimum(self.location.retained(), self.noise().rate / self.spread)

    def is_finite(self) -> Array:
        return self.location.is_finite() & jnp.isfinite(self.shape) & jnp.isfinite(self.spread)

    def is_proper(self) -> Array:
        scattered = self.noise().rate > 64 * jnp.finfo(self.spread.dtype).eps * self.spread
        return self.location.is_proper() & (self.shape > 0) & scattered

    def divergence(self, second: Self, step: Self) -> Array:
        noise = self.noise().divergence(second.noise(), self._noise_step(second, step))
        return noise + self.location.divergence(second.location, step.location, self.noise().mean())

    def curvature(self, step: Self) -> Array:
        noise = self.noise().curvature(Gamma(step.shape, step.recentred(self.offset()).spread))
        return noise + self.location.curvature(step.location, self.noise().mean())

    def log_ratio(self, second: Self, step: Self) -> Array:
        noise = self.noise().log_ratio(second.noise(), self._noise_step(second, step))
        return noise + self.location.log_ratio(second.location, step.location, second.noise().mean())

    def entropy(self) -> Array:
        noise = self.noise()
        return noise.entropy() + self.location.entropy() - 0.5 * len(self.location.pull) * noise.mean_log()

    def moments(self, origin: Array) -> GaussianGammaMoments:
        return GaussianGammaMoments(self.location.moments(origin), self.noise().moments())


class GaussianMoments(NamedTuple):
    mean: Array
    covariance: Array

    def merged(self, other: Self, share: Array) -> GaussianMoments:
        return self.pooled(other, share, share, share * (1 - share))

    def pooled(self, other: Self, of_mean: Array, of_covariance: Array, of_gap: Array) -> GaussianMoments:
        gap = other.mean - self.mean
        within = (1 - of_covariance) * self.covariance + of_covariance * other.covariance
        return GaussianMoments(self.mean + of_mean * gap, within + of_gap * gap * gap[:, None])

    def log_spread(self) -> Array:
        return 0.5 * matrices.log_determinant(self.covariance)

    def matched(self) -> tuple[Gaussian, Array]:
        precision, origin = matrices.inverse(self.covariance), lax.stop_gradient(self.mean)
        return Gaussian(precision, times(precision, self.mean - origin)), origin


class GaussianGammaMoments(NamedTuple):
    """A merger keeps the mean and the variance of τ, and the means of τ·θ and τ·θ·θᵀ."""

    location: GaussianMoments  # at τ = 1
    noise: GammaMoments

    def merged(self, other: Self, share: Array) -> GaussianGammaMoments:
        noise = self.noise.merged(other.noise, share)
        of_mean = share * other.noise.mean / noise.mean
        of_gap = (1 - share) * self.noise.mean * of_mean
        return GaussianGammaMoments(self.location.pooled(other.location, of_mean, share, of_gap), noise)

    def log_spread(self) -> Array:
        sharpening = 0.5 * len(self.location.mean) * jnp.log(self.noise.mean)
        return self.noise.log_spread() + self.location.log_spread() - sharpening

    def matched(self) -> tuple[GaussianGamma, Array]:
        location, origin = self.location.matched()
        return GaussianGamma(location, *self.noise.matched()[0]), origin
