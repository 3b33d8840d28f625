"""The KL divergence between Gamma densities, and its curvature. SMiLe spends most of its time here.

They use lnΓ(x) = lnΓ(x+n) − log P(x), with P(x) = x(x+1)…(x+n−1), and de Moivre's form of Stirling's
series, lnΓ(y+½) = y·log y − y + ½·log 2π + q(1/y²)/y, which needs one logarithm fewer. Every term is a
gap between a function and its tangent, found without subtracting the two.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.numerics.lanes import held
from surprise_ppl.numerics.log_gamma import STIRLING, Pair
from surprise_ppl.numerics.series import divided_differences, horner, is_near_one, log_gap, log_gap_series


class _Expansion(NamedTuple):
    shift: float  # y − x
    span: int  # n − 1
    product: list[float]  # P, as a polynomial in x·(x + span)
    tail: list[float]  # q


def _expansion(steps: int, terms: int) -> _Expansion:
    product = np.poly([-inner * (steps - 1 - inner) for inner in range(steps // 2)]).tolist()
    tail = [coefficient * (2.0 ** (-1 - 2 * order) - 1) for order, coefficient in enumerate(STIRLING[:terms])]
    return _Expansion(steps - 0.5, steps - 1, product, tail[::-1])


_EXPANSION = _expansion(steps=6, terms=6)


def shifted(shape: Array) -> Array:
    """y, the argument at which the series is taken."""
    return shape + _EXPANSION.shift


def _tail_bend(first: Array, second: Array) -> Array:
    """The tail's gap from its tangent, divided by the squared step. The arguments are 1/y."""
    square = first * first
    value, slope, bend = divided_differences(_EXPANSION.tail, square, second * second)
    both = first + second
    return square * second * (value + slope * (both * both + square) + bend * (second * both) ** 2)


def _product_terms(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """P′(a)/P(a), P[a, a, b]/P(a) and P(b)/P(a)."""
    span, product = _EXPANSION.span, _EXPANSION.product
    paired_first, paired_second = first * (first + span), second * (second + span)
    value, slope, bend = divided_differences(product, paired_first, paired_second)
    per_value = 1 / value
    return (
        slope * (2 * first + span) * per_value,
        (slope + bend * (first + second + span) ** 2) * per_value,
        horner(product, paired_second) * per_value,
    )


def gamma_divergence(shape: Pair, rate: Pair) -> Array:
    """KL(Gamma(first) ‖ Gamma(second))."""
    first, second, step = shape.first + _EXPANSION.shift, shape.second + _EXPANSION.shift, shape.step
    per_second, per_rate = 1 / second, 1 / rate.first
    rate_change, rate_ratio = rate.step * per_rate, rate.second * per_rate
    rate_gap = _EXPANSION.shift * log_gap(rate_change, rate_ratio)
    if rate_gap.size < step.size:
        rate_change, rate_ratio, rate_gap = held((rate_change, rate_ratio, rate_gap))

    # Both spellings are equal on paper. The one with the smaller shape cancels less.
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
    inverse = 1 / (shape + _EXPANSION.shift)
    slope, bend, _ = _product_terms(shape, shape)
    # It only steers Newton's steps, for which the first two terms of the tail are plenty.
    second, first = _EXPANSION.tail[-2:]
    trigamma_rest = slope**2 - 2 * bend + inverse**3 * (2 * first + 12 * second * inverse**2)
    drift = shape_step - (shape + _EXPANSION.shift) * rate_change
    return drift**2 * inverse - _EXPANSION.shift * rate_change**2 + shape_step**2 * trigamma_rest
