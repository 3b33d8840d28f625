"""A Normal–Wishart belief about the mean μ and precision Λ of Gaussian vectors in D dimensions.

A belief that is worth n vectors, with moments m and C, is Λ ~ Wishart(n, (nC)⁻¹), μ | Λ ~ N(m, (nΛ)⁻¹).
By Bartlett's decomposition each divergence here is a sum of divergences between Gammas.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln

from surprise_ppl.engines.conjugate.families.gamma import Gamma
from surprise_ppl.engines.interface import Blend
from surprise_ppl.rules.bound import bounded_step


class Moments(NamedTuple):
    mean: Array
    covariance: Array

    @classmethod
    def of(cls, vectors: Array, ridge: float) -> Self:
        """`ridge` adds to each variance."""
        mean = vectors.mean(axis=0)
        centred = vectors - mean[None]
        return cls(mean, centred.T @ centred / len(vectors) + ridge * jnp.eye(len(mean)))

    def towards(self, other: Moments, gamma: Array) -> Moments:
        """Of the belief ∝ self^(1−γ)·other^γ, where the two are worth equally many vectors."""
        step = other.mean - self.mean
        within = (1 - gamma) * self.covariance + gamma * other.covariance
        return Moments(self.mean + gamma * step, within + gamma * (1 - gamma) * jnp.outer(step, step))


def _distances(belief: Moments, vectors: Array) -> tuple[Array, Array]:
    """Squared Mahalanobis distances, and log det C."""
    root = jnp.linalg.cholesky(belief.covariance)
    whitened = solve_triangular(root, (vectors - belief.mean[None]).T, lower=True)
    return (whitened**2).sum(axis=0), 2 * jnp.log(jnp.diag(root)).sum()


def _gained(before: Gamma, shape: Array | float, rate: Array | float) -> Array:
    """KL(after ‖ before), for a Gamma whose shape and rate grow by these amounts."""
    *start, shape, rate = jnp.broadcast_arrays(*before, shape, rate)
    return Gamma(start[0] + shape, start[1] + rate).divergence(Gamma(*start), Gamma(-shape, -rate))


def bayesian_surprise(belief: Moments, count: Array, vectors: Array) -> Array:
    """KL(posterior ‖ belief) for each vector alone. With d its distance, about (d⁴ − 2d² + D)/4n."""
    dimensions = len(belief.mean)
    stretch = _distances(belief, vectors)[0] / (count + 1)
    along = _gained(Gamma(count / 2, jnp.ones(())), 0.5, stretch)
    across = _gained(Gamma((count - jnp.arange(1.0, dimensions)) / 2, jnp.ones(())), 0.5, 0.0).sum()
    narrowing = dimensions * (jnp.log1p(1 / count) - 1 / (count + 1))
    return along + across + (narrowing + stretch / (1 + stretch)) / 2


def shannon_surprise(belief: Moments, count: Array, vectors: Array) -> Array:
    """−log of each vector's predictive density, a Student t. About d²/2 plus a constant."""
    dimensions = len(belief.mean)
    distances, log_determinant = _distances(belief, vectors)
    volume = (dimensions * jnp.log(jnp.pi * (count + 1)) + log_determinant) / 2
    tails = gammaln((count + 1 - dimensions) / 2) - gammaln((count + 1) / 2)
    return volume + tails + (count + 1) / 2 * jnp.log1p(distances / (count + 1))


class _Path(NamedTuple):
    """From a belief to a frame's scaled likelihood, as SMiLe's solver asks about it.

    On the axes that diagonalise the second moments of (1, x) under both, only Gammas' rates differ.
    """

    shape: Array
    ratios: Array  # (axes, 1): the frame's second moments over the belief's

    def _at(self, blend: Blend) -> Gamma:
        return Gamma(jnp.full_like(self.ratios, self.shape), blend.belief + blend.likelihood * self.ratios)

    def _step(self, length: Array | float) -> Gamma:
        return Gamma(jnp.zeros_like(self.ratios), length * (self.ratios - 1))

    def divergence(self, first: Blend, second: Blend) -> Array:
        step = self._step(second.likelihood - first.likelihood)
        return self._at(first).divergence(self._at(second), step).sum(axis=0)

    def curvature(self, point: Blend) -> Array:
        return self._at(point).curvature(self._step(1)).sum(axis=0)


@jax.jit
def smile_rate(belief: Moments, frame: Moments, count: Array, m: Array) -> Array:
    """SMiLe's γ, where the frame's scaled likelihood is worth as many vectors as the belief."""
    root = jnp.linalg.cholesky(belief.covariance)
    step = solve_triangular(root, frame.mean - belief.mean, lower=True)
    spread = solve_triangular(root, solve_triangular(root, frame.covariance, lower=True).T, lower=True)
    lifted = jnp.append(step, 1)
    ratios = jnp.linalg.eigvalsh(jnp.pad(spread, (0, 1)) + jnp.outer(lifted, lifted))
    path = _Path(count / 2, ratios[:, None])
    return jnp.asarray(bounded_step(path, jnp.reshape(m, 1)).likelihood)[0]  # type: ignore[arg-type]
