"""Special functions in forms that stay accurate at large counts, where the usual ones cancel.

The gamma functions rest on one expansion: lnΓ(x) = lnΓ(x+n) − log P(x), with P(x) = x(x+1)…(x+n−1), and
Stirling's series for lnΓ(x+n). The terms that grow with x are cancelled algebraically, not in floating point.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.numerics.arrays import held, total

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
    """Raise the value just enough that its logarithm and its inverse have finite slopes."""
    return jnp.maximum(positive, float(jnp.finfo(positive.dtype).tiny) ** 0.45)


def log_weights(weights: Array) -> Array:
    """The logarithms, with a finite stand-in for log 0 so that gradients stay finite."""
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


HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# The coefficients of Stirling's series are B₂ₖ / (2k·(2k − 1)), with the Bernoulli numbers B.
_STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400]
_STIRLING += [43867 / 244188, -174611 / 125400]
_SHIFT = 6  # n
_PRODUCT = np.poly(-np.arange(_SHIFT)).tolist()  # P, as a polynomial in x
# Stirling's correction is an odd polynomial in 1/(x+n).
_TAIL = [value for coefficient in reversed(_STIRLING) for value in (coefficient, 0.0)]


class Pair(NamedTuple):
    """A parameter of two densities, with a difference that was not found by subtracting them."""

    first: Array
    second: Array
    step: Array  # second − first


def log_ratio(pair: Pair) -> Array:
    """log(second / first)."""
    return jnp.where(
        jnp.abs(pair.step) < 0.5 * pair.first,
        jnp.log1p(jnp.maximum(pair.step / pair.first, -0.5)),
        jnp.log(pair.second / pair.first),
    )


def _vanishing_remainder(x: Array) -> Array:
    """lnΓ(x) − x·log x + x + ½·log(x+n) − ½·log 2π, which falls off as 1/x."""
    inverse = 1 / (x + _SHIFT)
    # P(x)/(x+n)ⁿ = ∏ (1 − j/(x+n)), as one factor that is exact near x = 0 and a polynomial.
    rest = np.poly(np.arange(1, _SHIFT))[::-1].tolist()
    log_product = jnp.log1p(inverse * horner(rest[:-1], inverse))
    log_growth = jnp.log1p(_SHIFT / x)
    gap = log_gap(_SHIFT / x, (x + _SHIFT) / x)
    return horner(_TAIL, inverse) - x * gap + log_growth - log_product


def stirling_remainder(x: Array) -> Array:
    """lnΓ(x) − x·log x + x."""
    return _vanishing_remainder(x) - 0.5 * jnp.log(x + _SHIFT) + HALF_LOG_TWO_PI


def stirling_remainder_change(pair: Pair) -> Array:
    """`stirling_remainder` of the second less that of the first."""
    widths = log_ratio(Pair(pair.first + _SHIFT, pair.second + _SHIFT, pair.step))
    return _vanishing_remainder(pair.second) - _vanishing_remainder(pair.first) - 0.5 * widths


def digamma_remainder(x: Array) -> Array:
    """ψ(x) − log x."""
    inverse = 1 / (x + _SHIFT)
    _, tail_slope, _ = divided_differences(_TAIL, inverse, inverse)
    value, slope, _ = divided_differences(_PRODUCT, x, x)
    return jnp.log1p(_SHIFT / x) - inverse * (0.5 + inverse * tail_slope) - slope / value


def gamma_entropy(shape: Array) -> Array:
    """The entropy of Gamma(shape, 1)."""
    return stirling_remainder(shape) + jnp.log(shape) + (1 - shape) * digamma_remainder(shape)


def _deviance(count: Array, mean: Array) -> Array:
    """count·log(count/mean) + mean − count."""
    some = count > 0
    safe_count, safe_mean = jnp.where(some, count, 1), jnp.where(some, mean, 1)
    gap = log_gap((safe_mean - safe_count) / safe_count, safe_mean / safe_count)
    return jnp.where(some, safe_count * gap, mean)


def _log_factorial_rest(count: Array) -> Array:
    """log(count!) − count·log(count) + count."""
    safe = jnp.where(count > 0, count, 1)
    return jnp.where(count > 0, stirling_remainder(safe) + jnp.log(safe), 0)


def log_poisson(count: Array, mean: Array) -> Array:
    """The log probability in the saddle-point form of Loader (2000), which suits counts of any size."""
    return -_deviance(count, mean) - _log_factorial_rest(count)


def log_multinomial(counts: Array, probabilities: Array) -> Array:
    """The log probability, in the same form as `log_poisson`. Classes lie on the first axis."""
    draws = total(counts)
    # Where one class took every draw the coefficient is exactly 1, and rounding must not show.
    coefficient = _log_factorial_rest(draws) - total(_log_factorial_rest(counts))
    coefficient = jnp.where(counts.max(axis=0) == draws, 0, coefficient)
    return coefficient - total(_deviance(counts, draws * probabilities))


# SMiLe spends most of its time in the KL divergence between Gamma densities. That uses de Moivre's form of
# the series, lnΓ(y+½) = y·log y − y + ½·log 2π + q(1/y²)/y with y = x + n − ½, which needs one logarithm
# fewer. Every term is a gap between a function and its tangent, found without subtracting the two.
_HALF_SHIFT = _SHIFT - 0.5
_SPAN = _SHIFT - 1
_PAIRED_PRODUCT = np.poly([-j * (_SPAN - j) for j in range(_SHIFT // 2)]).tolist()  # P, in x·(x + n − 1)
_DE_MOIVRE = [value * (2.0 ** (-1 - 2 * order) - 1) for order, value in enumerate(_STIRLING[:6])][::-1]  # q


def shifted(shape: Array) -> Array:
    """y, the argument at which de Moivre's series is taken."""
    return shape + _HALF_SHIFT


def _tail_bend(first: Array, second: Array) -> Array:
    """The tail's gap from its tangent, divided by the squared step. The arguments are 1/y."""
    square = first * first
    value, slope, bend = divided_differences(_DE_MOIVRE, square, second * second)
    both = first + second
    return square * second * (value + slope * (both * both + square) + bend * (second * both) ** 2)


def _product_terms(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """P′(a)/P(a), P[a, a, b]/P(a) and P(b)/P(a)."""
    paired_first, paired_second = first * (first + _SPAN), second * (second + _SPAN)
    value, slope, bend = divided_differences(_PAIRED_PRODUCT, paired_first, paired_second)
    per_value = 1 / value
    return (
        slope * (2 * first + _SPAN) * per_value,
        (slope + bend * (first + second + _SPAN) ** 2) * per_value,
        horner(_PAIRED_PRODUCT, paired_second) * per_value,
    )


def gamma_divergence(shape: Pair, rate: Pair) -> Array:
    """KL(Gamma(first) ‖ Gamma(second))."""
    first, second, step = shape.first + _HALF_SHIFT, shape.second + _HALF_SHIFT, shape.step
    per_second, per_rate = 1 / second, 1 / rate.first
    rate_change, rate_ratio = rate.step * per_rate, rate.second * per_rate
    rate_gap = _HALF_SHIFT * log_gap(rate_change, rate_ratio)
    if rate_gap.size < step.size:
        rate_change, rate_ratio, rate_gap = held((rate_change, rate_ratio, rate_gap))

    # The two expressions are algebraically equal. The one with the smaller shape cancels less.
    drift = jnp.where(step > 0, rate_change * first - step, rate_change * second - rate_ratio * step)
    means = second * log_gap(drift * per_second, rate_ratio * first * per_second) - rate_gap

    slope, bend, ratio = _product_terms(shape.first, shape.second)
    linear, quadratic, near = step * slope, step * step * bend, is_near_one(ratio)
    series = log_gap_series(jnp.where(near, linear + quadratic, 0)) - quadratic
    # The ratio's rounding would show where a Dirichlet's dominant class cancels against its total.
    rounding = jnp.where(jnp.abs(ratio - 1) < 0.5, (linear + quadratic - (ratio - 1)) * (2 - ratio), 0)
    product = jnp.where(near, series, linear - jnp.log(ratio) - rounding)
    return means + product + step * step * _tail_bend(1 / first, per_second)


def gamma_curvature(shape: Array, shape_step: Array, rate_change: Array) -> Array:
    """The Fisher information of a Gamma along a step in its shape and a relative step in its rate."""
    inverse = 1 / (shape + _HALF_SHIFT)
    slope, bend, _ = _product_terms(shape, shape)
    # It only steers Newton's steps, for which the first two terms of the tail are plenty.
    second, first = _DE_MOIVRE[-2:]
    trigamma_rest = slope**2 - 2 * bend + inverse**3 * (2 * first + 12 * second * inverse**2)
    drift = shape_step - (shape + _HALF_SHIFT) * rate_change
    return drift**2 * inverse - _HALF_SHIFT * rate_change**2 + shape_step**2 * trigamma_rest
