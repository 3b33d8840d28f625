"""Log probabilities of counts, in the saddle-point form of Loader (2000), which suits counts of any size."""

import jax.numpy as jnp
from jax import Array

from surprise_ppl.numerics.lanes import total
from surprise_ppl.numerics.log_gamma import stirling_remainder
from surprise_ppl.numerics.series import log_gap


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
    return -_deviance(count, mean) - _log_factorial_rest(count)


def log_multinomial(counts: Array, probabilities: Array) -> Array:
    """Classes lie on the first axis."""
    draws = total(counts)
    # Where one class took every draw the coefficient is exactly 1, and rounding must not show.
    coefficient = _log_factorial_rest(draws) - total(_log_factorial_rest(counts))
    coefficient = jnp.where(counts.max(axis=0) == draws, 0, coefficient)
    return coefficient - total(_deviance(counts, draws * probabilities))
