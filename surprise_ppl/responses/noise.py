"""Student-t noise of unit scale. `degrees` of None makes it Gaussian."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, log_ndtr

from surprise_ppl.responses.base import Parameter, log_normal

_MOST_ATTEMPTS = 60
_FRACTION_TERMS = 14  # for 1e-7 up to 100 degrees of freedom


def default_degrees(given: Parameter) -> Parameter:
    return log_normal(4.0, 0.75) if given is None else given


def is_gaussian(degrees: Parameter) -> bool:
    return isinstance(degrees, float) and bool(np.isposinf(degrees))


def log_density(z: Array, degrees: Array | None) -> Array:
    if degrees is None:
        return -0.5 * (z**2 + math.log(2 * math.pi))
    # Held, or XLA would find each sequence's constant again on every trial.
    constant = jax.lax.optimization_barrier(_log_ratio(degrees) - 0.5 * jnp.log(degrees))
    return constant - (degrees + 1) / 2 * jnp.log(1 + z**2 / degrees)


def _log_ratio(degrees: Array) -> Array:
    """−log B(ν/2, ½)."""
    return gammaln((degrees + 1) / 2) - gammaln(degrees / 2) - 0.5 * math.log(math.pi)


def log_tail(z: Array, degrees: Array | None, log_peak: Array) -> Array:
    """log P(noise > z), given the log density at 0. JAX's incomplete beta has no gradient in ν."""
    if degrees is None:
        return log_ndtr(-z)
    half, ratio = degrees / 2, z**2 / degrees
    far = ratio * (half + 1) > 1.5
    a, b = jnp.where(far, half, 0.5), jnp.where(far, 0.5, half)
    fraction = _beta_fraction(a, b, jnp.where(far, 1, ratio) / (1 + ratio))
    log_height = log_peak - (half + 0.5) * jnp.log1p(ratio)
    log_beyond = log_height + jnp.log(jnp.where(far, jnp.abs(z), 1) * fraction / degrees)
    between = jnp.where(far, jnp.sign(z) * (0.5 - jnp.exp(log_beyond)), z * jnp.exp(log_height) * fraction)
    small = far & (z > 0)
    return jnp.where(small, log_beyond, jnp.log(0.5 - jnp.where(small, 0, between)))


def _beta_fraction(a: Array, b: Array, x: Array) -> Array:
    """The continued fraction of the incomplete beta function (DLMF 8.17.22), summed from its far end."""

    def deeper(rest: Array, n: Array) -> tuple[Array, None]:
        even = (n + 1) * (b - n - 1) * x / ((a + 2 * n + 1) * (a + 2 * n + 2))
        odd = -(a + n) * (a + b + n) * x / ((a + 2 * n) * (a + 2 * n + 1))
        return 1 + odd / (1 + even / rest), None

    return 1 / jax.lax.scan(deeper, jnp.ones_like(x), jnp.arange(_FRACTION_TERMS, dtype=x.dtype)[::-1])[0]


def draw(key: Array, degrees: Array | None, shape: tuple[int, ...]) -> Array:
    if degrees is None:
        return jax.random.normal(key, shape)
    # Bailey's polar method, which unlike a ratio of gammas needs no rejection.
    radial, angular = jax.random.uniform(key, (2, *shape))
    return jnp.sqrt(degrees * jnp.expm1(-2 / degrees * jnp.log1p(-radial))) * jnp.cos(2 * jnp.pi * angular)


def draw_within(key: Array, degrees: Array | None, shape: tuple[int, ...], limit: Array) -> Array:
    """By rejection: of the noise itself or, where it is wider than the limits, of uniform draws."""

    def again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        attempt, values, wanted = state
        for_noise, for_uniform = jax.random.split(jax.random.fold_in(key, attempt))
        place, chance = jax.random.uniform(for_uniform, (2, *shape))
        plain, even = draw(for_noise, degrees, shape), limit * (2 * place - 1)
        kept = jnp.log(chance) < log_density(even, degrees) - log_density(0 * limit, degrees)
        inside = (limit > 1) & (jnp.abs(plain) <= limit)
        values = jnp.where(wanted, jnp.where(inside, plain, even), values)
        return attempt + 1, values, wanted & ~jnp.where(limit > 1, inside, kept)

    start = jnp.asarray(0), jnp.zeros(shape), jnp.ones(shape, bool)
    return jax.lax.while_loop(lambda state: state[2].any() & (state[0] < _MOST_ATTEMPTS), again, start)[1]
