"""Polynomials, and the gap between a logarithm and its tangent, without cancellation."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

# u − log(1+u) = u²·(1/2 − u/3 + u²/4 − …), highest power first.
_LOG_GAP_SERIES = [(-1) ** power / power for power in range(11, 1, -1)]
# eᶻ − 1 − z = z²·(1/2 + z/6 + …)
_EXP_GAP_SERIES = [1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2]


def horner(coefficients: Sequence[float], x: Array) -> Array:
    """The polynomial at x. Coefficients run from the highest power down."""
    value: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        value = value * x + coefficient if coefficient else value * x
    return value


def divided_differences(coefficients: Sequence[float], a: Array, b: Array) -> tuple[Array, Array, Array]:
    """P(a), P′(a) and P[a, a, b], such that P(b) = P(a) + (b − a)·P′(a) + (b − a)²·P[a, a, b]."""
    lead = coefficients[0]
    slope: Any = 2 * lead * a + coefficients[1]
    value = horner(coefficients[:3], a)
    bend: Any = lead
    for coefficient in coefficients[3:]:
        bend = bend * b + slope
        slope = slope * a + value
        value = value * a + coefficient if coefficient else value * a
    return value, slope, bend


def is_near_one(ratio: Array) -> Array:
    """Whether `log_gap_series` is more accurate than a subtraction."""
    return jnp.abs(ratio - 1) < float(jnp.finfo(ratio.dtype).eps) ** (1 / 13)


def log_gap_series(change: Array) -> Array:
    """u − log(1+u) for small u."""
    return change * change * horner(_LOG_GAP_SERIES, change)


def log_gap(change: Array, ratio: Array) -> Array:
    """u − log(1+u) ≥ 0, to full relative accuracy.

    It takes both u (`change`) and 1+u (`ratio`), since neither can be had accurately from the other.
    """
    near = is_near_one(ratio)
    return jnp.where(near, log_gap_series(jnp.where(near, change, 0)), change - jnp.log(ratio))


def bounded_exp(exponent: Array) -> Array:
    """exp, kept finite so that a weight of zero still cancels it."""
    return jnp.exp(jnp.minimum(exponent, 0.9 * math.log(jnp.finfo(exponent.dtype).max)))


def off_zero(positive: Array) -> Array:
    """Just large enough that its logarithm and its inverse have finite slopes."""
    return jnp.maximum(positive, float(jnp.finfo(positive.dtype).tiny) ** 0.45)


def log_weights(weights: Array) -> Array:
    """With a finite stand-in for log 0, so that gradients stay finite."""
    some = weights > off_zero(jnp.zeros((), weights.dtype)) ** 2
    return jnp.where(some, jnp.log(jnp.where(some, weights, 1)), -1e30)


def divergence_terms(first: Array, second: Array, log_ratio: Array) -> Array:
    """p·(q/p − 1 − log(q/p)), given p, q and log(q/p), whose sum is KL(p ‖ q).

    No term is negative, and errors in the two normalisers cancel.
    """
    near = jnp.abs(log_ratio) < 0.05
    small = jnp.where(near, log_ratio, 0)
    return jnp.where(
        near, first * small**2 * horner(_EXP_GAP_SERIES, small), second - first * (1 + log_ratio)
    )
