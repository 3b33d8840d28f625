"""lnΓ and its relatives for positive arguments, in forms that stay accurate at large counts.

Everything rests on one expansion: lnΓ(x) = lnΓ(x+n) − log P(x), with P(x) = x(x+1)…(x+n−1), and
Stirling's series for lnΓ(x+n). The terms that grow with x are cancelled on paper, not in floats.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.numerics.series import divided_differences, horner, log_gap

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
STIRLING = (
    1 / 12,
    -1 / 360,
    1 / 1260,
    -1 / 1680,
    1 / 1188,
    -691 / 360360,
    1 / 156,
    -3617 / 122400,
    43867 / 244188,
    -174611 / 125400,
)


class _Expansion(NamedTuple):
    shift: int
    product: list[float]  # P, a polynomial in x
    tail: list[float]  # Stirling's correction, an odd polynomial in 1/(x+n)


def _expansion(shift: int, terms: int) -> _Expansion:
    tail = [value for coefficient in reversed(STIRLING[:terms]) for value in (coefficient, 0.0)]
    return _Expansion(shift, np.poly(-np.arange(shift)).tolist(), tail)


_EXPANSIONS = {8: _expansion(shift=6, terms=10), 4: _expansion(shift=4, terms=4)}


class Pair(NamedTuple):
    """A parameter of two densities, with a difference that was not found by subtracting them."""

    first: Array
    second: Array
    step: Array  # second − first


def _shifted(shape: Array) -> Array:
    """x+n, the argument at which Stirling's series is taken."""
    return shape + _EXPANSIONS[shape.dtype.itemsize].shift


def log_ratio(pair: Pair) -> Array:
    """log(second / first)."""
    return jnp.where(
        jnp.abs(pair.step) < 0.5 * pair.first,
        jnp.log1p(jnp.maximum(pair.step / pair.first, -0.5)),
        jnp.log(pair.second / pair.first),
    )


def _vanishing_remainder(x: Array) -> Array:
    """lnΓ(x) − x·log x + x + ½·log(x+n) − ½·log 2π, which falls off as 1/x."""
    shift, _, tail = _EXPANSIONS[x.dtype.itemsize]
    inverse = 1 / (x + shift)
    # P(x)/(x+n)ⁿ = ∏ (1 − j/(x+n)), as one factor that is exact near x = 0 and a polynomial.
    rest = np.poly(np.arange(1, shift))[::-1].tolist()
    log_product = jnp.log1p(inverse * horner(rest[:-1], inverse))
    log_growth = jnp.log1p(shift / x)
    gap = log_gap(shift / x, (x + shift) / x)
    return horner(tail, inverse) - x * gap + log_growth - log_product


def stirling_remainder(x: Array) -> Array:
    """lnΓ(x) − x·log x + x."""
    return _vanishing_remainder(x) - 0.5 * jnp.log(_shifted(x)) + HALF_LOG_TWO_PI


def stirling_remainder_change(pair: Pair) -> Array:
    """`stirling_remainder` of the second less that of the first."""
    widths = log_ratio(Pair(_shifted(pair.first), _shifted(pair.second), pair.step))
    return _vanishing_remainder(pair.second) - _vanishing_remainder(pair.first) - 0.5 * widths


def digamma_remainder(x: Array) -> Array:
    """ψ(x) − log x."""
    shift, product, tail = _EXPANSIONS[x.dtype.itemsize]
    inverse = 1 / (x + shift)
    _, tail_slope, _ = divided_differences(tail, inverse, inverse)
    value, slope, _ = divided_differences(product, x, x)
    return jnp.log1p(shift / x) - inverse * (0.5 + inverse * tail_slope) - slope / value


def gamma_entropy(shape: Array) -> Array:
    """The entropy of Gamma(shape, 1)."""
    return stirling_remainder(shape) + jnp.log(shape) + (1 - shape) * digamma_remainder(shape)
