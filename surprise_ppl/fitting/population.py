"""The prior over subjects' parameters as a linear mixed model, and its posterior's Laplace approximation.

A fit works with standardised values, on which each parameter's prior is close to a unit Gaussian. Then

    a subject's coefficients = loadings · shared values + spreads · the subject's deviations

where the deviations are unit Gaussians. The shared values and the spreads together are the `hyper` vector.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import Distribution, biject_to

from surprise_ppl.errors import InputError
from surprise_ppl.fitting.design_matrix import Design, Layout, Term, require_fitted
from surprise_ppl.responses.base import limits

_DRAWS = 4096


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prior:
    """A prior, whose standardised value v stands for centre + width·v on the unconstrained scale."""

    distribution: Distribution
    centre: Any
    width: Any

    @classmethod
    def of(cls, name: str, distribution: Distribution) -> Prior:
        if not isinstance(distribution, Distribution):
            raise InputError(f"The prior of {name} must be a NumPyro distribution, not {distribution!r}.")
        prior = f"The prior of {name}, a {type(distribution).__name__},"
        if distribution.shape() or distribution.support.is_discrete:
            raise InputError(f"{prior} must be over one continuous number.")
        try:
            draws = np.asarray(_unconstrained_draws(distribution, np.int64(0)))
        except NotImplementedError:
            raise InputError(f"{prior} can't be drawn from. Give a proper one.") from None
        lower, centre, upper = np.quantile(draws, [0.1587, 0.5, 0.8413])
        if not 0 < upper - lower < np.inf:
            raise InputError(f"{prior} has invalid parameters or no width.")
        return cls(distribution, centre, (upper - lower) / 2)

    @property
    def scale(self) -> str:
        """The name of the unconstrained scale."""
        return ("plain", "log", "logit")[int(np.isfinite(limits(self.distribution)).sum())]

    @property
    def variation(self) -> float:
        """How far subjects and conditions may differ. A narrow prior on the median says nothing of that."""
        return self.width if self.scale == "plain" else max(self.width, 1.0)

    def natural(self, standard: Any) -> Array:
        """Convert standardised values to the parameter's own scale."""
        return biject_to(self.distribution.support)(self.centre + self.width * standard)

    def standard(self, natural: Any) -> Array:
        return (biject_to(self.distribution.support).inv(natural) - self.centre) / self.width

    def log_density(self, standard: Array) -> Array:
        """Return the log density of standardised values, up to a constant."""
        transform, unconstrained = biject_to(self.distribution.support), self.centre + self.width * standard
        value = transform(unconstrained)
        return self.distribution.log_prob(value) + transform.log_abs_det_jacobian(unconstrained, value)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Draw standardised values. They come in batches of one size, so that nothing more is compiled."""
        seeds = rng.integers(2**62, size=math.ceil(math.prod(shape) / _DRAWS))
        draws = np.concatenate([_unconstrained_draws(self.distribution, seed) for seed in seeds])
        return (draws[: math.prod(shape)].reshape(shape) - self.centre) / self.width


@jax.jit
def _unconstrained_draws(distribution: Distribution, seed: Array) -> Array:
    return biject_to(distribution.support).inv(distribution.sample(jax.random.key(seed), (_DRAWS,)))


class Fitted(NamedTuple):
    """Some fitted parameters. Each has standardised values for every sequence, which are its slots.

    The first slot holds on all trials. Each of the others multiplies a regressor, (sequence, trial).
    """

    priors: tuple[Prior, ...]
    regressors: tuple[tuple[Any, ...], ...]

    @classmethod
    def of(cls, priors: Mapping[str, Prior], by_trial: Mapping[str, list[Term]]) -> Fitted:
        regressors = (tuple(term.cells for term in by_trial.get(name, ())) for name in priors)
        return cls(tuple(priors.values()), tuple(regressors))

    @property
    def slots(self) -> int:
        return len(self.priors) + sum(map(len, self.regressors))

    def natural(self, standard: Array) -> list[Array]:
        """Map (slot, sequence) to each parameter's values, (sequence, 1 or trial)."""
        values, slots = [], itertools.count()
        for prior, regressors in zip(self.priors, self.regressors, strict=True):
            steady = standard[next(slots), :, None]
            values.append(
                prior.natural(sum((standard[next(slots), :, None] * r for r in regressors), steady))
            )
        return values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Population:
    """The mixed model as arrays. A row is one of the coefficients that each subject has."""

    subject_of: Any  # (sequences,)
    weights: Any  # (slots, sequences, rows)
    loadings: Any  # (subjects, rows, shared values)
    widths: Any  # the width of each hierarchical row's prior
    shared: tuple[Prior, ...]
    spreads: tuple[Prior, ...]  # These are priors of sds on the unconstrained scale.
    unpooled: tuple[Prior, ...]
    hierarchical_rows: tuple[int, ...] = jax.tree.static()
    unpooled_rows: tuple[int, ...] = jax.tree.static()

    @classmethod
    def of(
        cls, design: Design, priors: Mapping[str, Prior], spreads: Mapping[str, Any], layout: Layout
    ) -> Population:
        rows, shared = design.rows, design.shared
        slots = [term for name in priors for term in (Term(name), *design.by_trial[name])]
        weights = np.zeros((len(slots), len(layout.subject_of), len(rows)))
        for row, term in enumerate(rows):
            slot, weight = (term, 1) if term.by_trial else (Term(term.parameter), term.cells[:, 0])
            weights[slots.index(slot), :, row] = weight
        loadings = np.zeros((len(layout.subjects), len(rows), len(shared)))
        for column, term in enumerate(shared):
            loadings[:, design.row_of(term), column] = term.of_subject

        def term_prior(term: Term) -> Prior:
            prior = priors[term.parameter]
            return Prior(dist.Normal(0.0, prior.variation), 0.0, prior.width) if term.parts else prior

        def spread_prior(name: str) -> Prior:
            prior = Prior.of(
                f"the spread of {name}", spreads.get(name) or dist.HalfNormal(priors[name].variation)
            )
            if limits(prior.distribution)[0] < 0:
                raise InputError(
                    f"The prior of the spread of {name} must be over positive numbers, as HalfNormal is."
                )
            return prior

        hierarchical, unpooled = design.rows_with("hierarchical"), design.rows_with("none")
        varying = [rows[row].parameter for row in hierarchical]
        require_fitted(spreads, varying, "spreads")
        return cls(
            layout.subject_of,
            weights,
            loadings,
            np.array([priors[name].width for name in varying]),
            tuple(map(term_prior, shared)),
            tuple(map(spread_prior, varying)),
            tuple(term_prior(rows[row]) for row in unpooled),
            tuple(hierarchical),
            tuple(unpooled),
        )

    @property
    def own_rows(self) -> np.ndarray:
        """The rows in which each subject has a deviation of their own."""
        return np.array([*self.hierarchical_rows, *self.unpooled_rows], int)

    @property
    def hyper_size(self) -> int:
        return len(self.shared) + len(self.spreads)

    def by_sequence(self, coefficients: Any) -> Any:
        """Map coefficients, (…, subjects, rows), to standardised values, (…, slots, sequences)."""
        return (self.weights * coefficients[..., None, self.subject_of, :]).sum(axis=-1)

    def moments(self, hyper: Array) -> tuple[Array, Array]:
        """Return the prior mean of each subject's coefficients, and the prior sd in each of `own_rows`."""
        spreads = [p.natural(value) for p, value in zip(self.spreads, hyper[len(self.shared) :], strict=True)]
        sds = jnp.concatenate([jnp.array(spreads) / self.widths, jnp.ones(len(self.unpooled))])
        return (self.loadings * hyper[: len(self.shared)]).sum(axis=-1), sds

    def coefficients(self, hyper: Array, deviations: Array) -> Array:
        means, sds = self.moments(hyper)
        return means.at[:, self.own_rows].add(sds * deviations)

    def log_hyperprior(self, hyper: Array) -> Any:
        return sum(p.log_density(v) for p, v in zip((*self.shared, *self.spreads), hyper, strict=True))

    def log_prior_ratio(self, coefficients: Array) -> Any:
        """For each subject, return the log ratio of the unpooled rows' true priors to unit Gaussians."""
        values = [coefficients[:, row] for row in self.unpooled_rows]
        return sum(p.log_density(v) + v**2 / 2 for p, v in zip(self.unpooled, values, strict=True))

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw hyper vectors and deviations from the prior."""
        shape = (count, len(self.loadings))
        hyper = [prior.draw(rng, (count,)) for prior in (*self.shared, *self.spreads)]
        deviations = [rng.standard_normal(shape) for _ in self.spreads]
        deviations += [prior.draw(rng, shape) for prior in self.unpooled]
        return np.reshape(hyper, (-1, count)).T, np.reshape(deviations, (-1, *shape)).transpose(1, 2, 0)


class Quadratic(NamedTuple):
    """A quadratic approximation to each subject's log-likelihood. Subjects are on the first axis."""

    point: Any
    slope: Any
    precision: Any

    def gain(self, coefficients: Any) -> Any:
        """Return the rise in log-likelihood from `point` to these coefficients."""
        step = coefficients - self.point
        return (step * (self.slope - 0.5 * (self.precision * step[:, None]).sum(axis=-1))).sum(axis=-1)


class _Conditional(NamedTuple):
    """Given the hyper vector, the deviations are Gaussian with precision LLᵀ and mean L⁻ᵀ·whitened_mean."""

    cholesky: Array
    whitened_mean: Array

    @classmethod
    def of(cls, population: Population, quadratic: Quadratic, hyper: Array) -> _Conditional:
        (means, sds), rows = population.moments(hyper), population.own_rows
        slope = quadratic.slope - (quadratic.precision * (means - quadratic.point)[:, None]).sum(axis=-1)
        precision = sds[:, None] * quadratic.precision[:, rows[:, None], rows] * sds
        factor = jnp.linalg.cholesky(precision + jnp.eye(len(rows)))
        return cls(factor, solve_triangular(factor, (sds * slope[:, rows])[..., None], lower=True)[..., 0])

    def deviations(self, noise: Array) -> Array:
        return solve_triangular(self.cholesky, (self.whitened_mean + noise)[..., None], lower=True, trans=1)[
            ..., 0
        ]

    @property
    def log_jacobian(self) -> Array:
        return -jnp.log(jnp.diagonal(self.cholesky, axis1=1, axis2=2)).sum()


def negative_log_marginal(population: Population, quadratic: Quadratic, hyper: Array) -> tuple[Any, Array]:
    """Integrate the deviations out. Return ((the value, the likeliest coefficients), the gradient)."""

    def value(hyper: Array) -> tuple[Array, Array]:
        given = _Conditional.of(population, quadratic, hyper)
        fit = quadratic.gain(population.moments(hyper)[0]).sum() + 0.5 * (given.whitened_mean**2).sum()
        likeliest = population.coefficients(hyper, given.deviations(jnp.zeros(())))
        return -(fit + given.log_jacobian + population.log_hyperprior(hyper)), likeliest

    return jax.value_and_grad(value, has_aux=True)(hyper)


class Laplace(NamedTuple):
    """Coordinates in which the whole posterior is close to a unit Gaussian.

    Deviations are measured from their conditional Gaussian. That centres a subject whose data are strong and
    non-centres one whose data are weak, at every value of the spreads, so that NUTS meets no funnel.
    """

    quadratic: Quadratic
    hyper: Any  # the peak of the hyper vector's marginal
    hyper_factor: Any  # the Cholesky factor of its covariance

    def size(self, population: Population) -> int:
        return len(self.hyper) + len(population.loadings) * len(population.own_rows)

    def transform(self, population: Population, point: Array) -> tuple[Array, Array, Array]:
        """Return the hyper vector, the coefficients, and the log prior density at a point."""
        hyper, _, deviations, shared = self._parts(population, point)
        return hyper, population.coefficients(hyper, deviations), shared - 0.5 * (deviations**2).sum()

    def log_prior_ratios(self, population: Population, point: Array) -> tuple[Array, Array]:
        """Return log(prior / unit Gaussian) at a point, as a shared term and a term for each subject."""
        hyper, noise, deviations, shared = self._parts(population, point)
        own = population.log_prior_ratio(population.coefficients(hyper, deviations))
        return (
            shared + 0.5 * (point[: len(hyper)] ** 2).sum(),
            own + 0.5 * (noise**2 - deviations**2).sum(axis=1),
        )

    def _parts(self, population: Population, point: Array) -> tuple[Array, Array, Array, Array]:
        hyper = self.hyper + (self.hyper_factor * point[: len(self.hyper)]).sum(axis=-1)
        given = _Conditional.of(population, self.quadratic, hyper)
        noise = point[len(self.hyper) :].reshape(given.whitened_mean.shape)
        return hyper, noise, given.deviations(noise), population.log_hyperprior(hyper) + given.log_jacobian


def positive(matrices: np.ndarray, floor: Any) -> np.ndarray:
    """Make symmetric matrices positive definite. `floor` maps eigenvalues and vectors to new eigenvalues."""
    values, vectors = np.linalg.eigh((matrices + matrices.mT) / 2)
    return (vectors * floor(values, vectors)[..., None, :]) @ vectors.mT
