"""The posterior's peak, and coordinates in which the posterior is close to a unit Gaussian.

Each subject's log-likelihood is stood in for by a quadratic. The deviations are then Gaussian given the hyper
vector, and integrate out. Measuring them from that Gaussian centres a subject whose data are strong and
non-centres one whose data are weak, for every value of the spreads, so that NUTS meets no funnel.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from surprise_ppl.fitting.likelihood import Likelihood
from surprise_ppl.fitting.population import Population


class Quadratic(NamedTuple):
    """Of each subject's log-likelihood in its coefficients. Subjects are on the first axis."""

    point: Any
    slope: Any
    precision: Any

    def gain(self, coefficients: Any) -> Any:
        step = coefficients - self.point
        return (step * (self.slope - 0.5 * (self.precision * step[:, None]).sum(axis=-1))).sum(axis=-1)


class _Conditional(NamedTuple):
    """The deviations' Gaussian has the precision factor·factorᵀ and the mean factor⁻ᵀ·pull."""

    factor: Array
    pull: Array

    @classmethod
    def of(cls, population: Population, quadratic: Quadratic, hyper: Array) -> _Conditional:
        (centres, sds), rows = population.expected(hyper), population.own_rows
        slope = quadratic.slope - (quadratic.precision * (centres - quadratic.point)[:, None]).sum(axis=-1)
        precision = sds[:, None] * quadratic.precision[:, rows[:, None], rows] * sds
        factor = jnp.linalg.cholesky(precision + jnp.eye(len(rows)))
        return cls(factor, solve_triangular(factor, (sds * slope[:, rows])[..., None], lower=True)[..., 0])

    def deviations(self, standard: Array) -> Array:
        return solve_triangular(self.factor, (self.pull + standard)[..., None], lower=True, trans=1)[..., 0]

    @property
    def log_volume(self) -> Array:
        return -jnp.log(jnp.diagonal(self.factor, axis1=1, axis2=2)).sum()


def negative_log_marginal(population: Population, quadratic: Quadratic, hyper: Array) -> tuple[Any, Array]:
    """Under the quadratic: ((the value, the likeliest coefficients), the value's gradient)."""

    def value(hyper: Array) -> tuple[Array, Array]:
        conditional = _Conditional.of(population, quadratic, hyper)
        fit = quadratic.gain(population.expected(hyper)[0]).sum() + 0.5 * (conditional.pull**2).sum()
        likeliest = population.coefficients(hyper, conditional.deviations(jnp.zeros(())))
        return -(fit + conditional.log_volume + population.log_hyperprior(hyper)), likeliest

    return jax.value_and_grad(value, has_aux=True)(hyper)


def by_subject(likelihood: Likelihood, population: Population, coefficients: Array) -> Array:
    """The log-likelihood, with the part of the prior that is not Gaussian."""
    sequences = likelihood.by_sequence(population.by_sequence(coefficients))
    subjects = jax.ops.segment_sum(sequences, population.subject_of, len(coefficients))
    return subjects + population.log_excess(coefficients)


class Laplace(NamedTuple):
    quadratic: Quadratic
    hyper: Any  # at the peak of its marginal
    hyper_factor: Any  # of its covariance

    def size(self, population: Population) -> int:
        return len(self.hyper) + len(population.loadings) * len(population.own_rows)

    def placed(self, population: Population, standard: Array) -> tuple[Array, Array, Array]:
        """The hyper vector, the coefficients, and the log prior density of these coordinates."""
        hyper = self.hyper + (self.hyper_factor * standard[: len(self.hyper)]).sum(axis=-1)
        conditional = _Conditional.of(population, self.quadratic, hyper)
        deviations = conditional.deviations(standard[len(self.hyper) :].reshape(conditional.pull.shape))
        log_prior = population.log_hyperprior(hyper) - 0.5 * (deviations**2).sum() + conditional.log_volume
        return hyper, population.coefficients(hyper, deviations), log_prior


def positive(matrices: np.ndarray, floor: Any) -> np.ndarray:
    """With each eigenvalue replaced by what `floor` makes of the eigenvalues and the eigenvectors."""
    values, vectors = np.linalg.eigh((matrices + matrices.mT) / 2)
    return (vectors * floor(values, vectors)[..., None, :]) @ vectors.mT
