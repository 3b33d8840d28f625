"""Algebra on precision matrices, whose two axes come first. A 1×1 matrix costs only scalar arithmetic."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from surprise_ppl.numerics.arrays import sum_of_products
from surprise_ppl.numerics.special import Pair, log_gap, log_ratio


def _stacked(matrix: Array) -> Array:
    return jnp.moveaxis(matrix, (0, 1), (-2, -1))


def _unstacked(matrix: Array) -> Array:
    return jnp.moveaxis(matrix, (-2, -1), (0, 1))


def _diagonal(stacked: Array) -> Array:
    return jnp.diagonal(stacked, axis1=-2, axis2=-1)


def _factor(matrix: Array) -> Array:
    return jnp.linalg.cholesky(_stacked(matrix))


def _whitened(factor: Array, matrix: Array) -> Array:
    half = solve_triangular(factor, _stacked(matrix), lower=True)
    return solve_triangular(factor, half.mT, lower=True)


def dot(first: Array, second: Array) -> Array:
    """The sum of products over the first axis."""
    return (first * second).sum(axis=0)


def product(first: Array, second: Array) -> Array:
    return sum_of_products(first.swapaxes(0, 1)[:, :, None], second[:, None])


def times(symmetric: Array, vector: Array) -> Array:
    return dot(symmetric, vector[:, None])


def quadratic(symmetric: Array, vector: Array) -> Array:
    return dot(vector, times(symmetric, vector))


def diagonal(matrix: Array) -> Array:
    return lax.slice_in_dim(matrix.reshape(-1, *matrix.shape[2:]), 0, None, len(matrix) + 1)


def cholesky(matrix: Array) -> Array:
    return jnp.sqrt(matrix) if len(matrix) == 1 else _unstacked(_factor(matrix))


def solve(matrix: Array, vector: Array) -> Array:
    if len(matrix) == 1:
        return vector / matrix[0]
    return _unstacked(cho_solve((_factor(matrix), True), _stacked(vector[:, None])))[:, 0]


def solve_lower(lower: Array, columns: Array) -> Array:
    if len(lower) == 1:
        return columns / lower
    return _unstacked(solve_triangular(_stacked(lower), _stacked(columns), lower=True))


def inverse(matrix: Array) -> Array:
    if len(matrix) == 1:
        return 1 / matrix
    factor = _factor(matrix)
    half = solve_triangular(factor, jnp.broadcast_to(jnp.eye(len(matrix)), factor.shape), lower=True)
    return _unstacked(half.mT @ half)


def variances(matrix: Array) -> Array:
    """The diagonal of the inverse."""
    return jnp.moveaxis(_diagonal(_stacked(inverse(matrix))), -1, 0)


def log_determinant(matrix: Array) -> Array:
    if len(matrix) == 1:
        return jnp.log(matrix[0, 0])
    return 2 * jnp.log(_diagonal(_factor(matrix))).sum(axis=-1)


def log_determinant_ratio(precision: Pair) -> Array:
    """log det second − log det first."""
    if len(precision.first) == 1:
        return log_ratio(precision)[0, 0]
    # Dividing first keeps the logarithms of large precisions, and their rounding, out of it.
    return 2 * jnp.log(_diagonal(_factor(precision.second)) / _diagonal(_factor(precision.first))).sum(
        axis=-1
    )


def is_positive_definite(matrix: Array) -> Array:
    """A matrix that is singular but for rounding does not count, whatever the units of its axes."""
    if len(matrix) == 1:
        return matrix[0, 0] > 0
    entries = _diagonal(_stacked(matrix))
    scale = jnp.where(entries > 0, entries, 1) ** -0.5
    least = jnp.linalg.eigvalsh(_stacked(matrix) * scale[..., None] * scale[..., None, :])[..., 0]
    return least > 64 * len(matrix) * jnp.finfo(matrix.dtype).eps


def least_pivot(matrix: Array) -> Array:
    """The smallest share of a diagonal entry that is left after eliminating the others before it."""
    if len(matrix) == 1:
        return jnp.ones(matrix.shape[2:])
    return (_diagonal(_factor(matrix)) ** 2 / _diagonal(_stacked(matrix))).min(axis=-1)


def width_divergence(precision: Pair) -> Array:
    """KL(first ‖ second) between Gaussians with the same mean."""
    if len(precision.first) == 1:
        first, second, step = (part[0, 0] for part in precision)
        return 0.5 * log_gap(step / first, second / first)
    # With C = L₁⁻¹L₂ = I + E, the divergence is a sum of squares of E. L₁⁻¹(L₂ − L₁) gives E to one
    # rounding of 1, which one pass through E + Eᵀ + EEᵀ = L₁⁻¹·step·L₁⁻ᵀ removes. Equal matrices give
    # exactly 0, by which SMiLe knows that there is no γ to solve for.
    factor, second = _factor(precision.first), _factor(precision.second)
    identity = jnp.eye(len(precision.first))
    rough = solve_triangular(factor, second - factor, lower=True)
    ratio = _diagonal(second) / _diagonal(factor)
    refined = jnp.tril(_whitened(factor, precision.step) - rough @ rough.mT) * (1 - identity / 2)
    change = jnp.where(jnp.abs(rough).max(axis=(-2, -1), keepdims=True) < 0.25, refined, rough)
    along = _diagonal(change)
    across = (jnp.tril(change, -1) ** 2).sum(axis=(-2, -1))
    return 0.5 * (across + log_gap(along * (2 + along), ratio**2).sum(axis=-1))


def width_curvature(precision: Array, step: Array) -> Array:
    """The Fisher information of a Gaussian with a fixed mean, along a step in its precision."""
    if len(precision) == 1:
        return 0.5 * (step[0, 0] / precision[0, 0]) ** 2
    return 0.5 * (_whitened(_factor(precision), step) ** 2).sum(axis=(-2, -1))
