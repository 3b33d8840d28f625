"""Proposal components for targets that their peaks don't describe: tempered SMC, then a mixture fit.

The population only shapes the proposal. The estimates still come from exact importance weights, so
they stay unbiased by any error here.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from surprise_ppl.engines.nodes.replay import with_slope
from surprise_ppl.engines.nodes.targets import Targets
from surprise_ppl.engines.particles.proposal import KNOTS, Components

POPULATION = 512
_KEPT_SHARE = 0.5  # of the effective sample size, at each stage
_MOST_STAGES = 60
_MOVES, _LEAPS = 3, 5
_FITTING_ROUNDS = 12
_TAIL_DEGREES = 6


class _Population(NamedTuple):
    position: Array  # (d, targets, points)
    temperature: Array  # (targets, 1), from 0 at the prior to 1 at the target
    step_size: Array
    stage: Array


def temper(targets: Targets, prior_draws: Array, key: Array) -> Array:
    """Equally weighted points from each target, led there from the prior."""
    count = len(targets.belief)

    def advance(population: _Population) -> _Population:
        position, temperature, step_size, stage = population
        resampling, moving = jax.random.split(jax.random.fold_in(key, stage))
        log_ratio = targets.log_density(position) - targets.log_prior(position)
        rise = _largest_rise(log_ratio, 1 - temperature)
        index = jax.vmap(resample, (0, 0, None))(
            jax.random.split(resampling, count), rise * log_ratio, POPULATION
        )
        position, temperature = jnp.take_along_axis(position, index[None], -1), temperature + rise
        position, step_size = _hamiltonian_moves(targets, temperature, position, step_size, moving)
        return _Population(position, temperature, step_size, stage + 1)

    position = jnp.broadcast_to(prior_draws[:, None], (len(prior_draws), count, POPULATION))
    start = _Population(position, jnp.zeros((count, 1)), jnp.full((count, 1), 0.3), jnp.asarray(0))
    return lax.while_loop(
        lambda p: (p.temperature < 1 - 1e-6).any() & (p.stage < _MOST_STAGES), advance, start
    ).position


def resample(key: Array, log_weights: Array, count: int) -> Array:
    """Systematic resampling."""
    marks = (jnp.arange(count) + jax.random.uniform(key)) / count
    return jnp.minimum(jnp.searchsorted(jnp.cumsum(jax.nn.softmax(log_weights)), marks), len(log_weights) - 1)


def _largest_rise(log_ratio: Array, remaining: Array) -> Array:
    rises = remaining * 0.7 ** np.arange(80)
    weights = jax.nn.softmax(rises[..., None] * log_ratio[:, None], axis=-1)
    enough = 1 / (weights**2).sum(axis=-1) >= _KEPT_SHARE * POPULATION
    return jnp.where(enough, rises, rises[:, -1:]).max(axis=-1, keepdims=True)


def _covariance(points: Array, weights: Array) -> tuple[Array, Array]:
    """Points are (…, count, d), and weights (…, count) sum to one."""
    mean = (weights[..., None] * points).sum(axis=-2)
    deviation = points - mean[..., None, :]
    return mean, (weights[..., None] * deviation).mT @ deviation


def _spread(points: Array) -> Array:
    covariance = _covariance(points, jnp.full(points.shape[:-1], 1 / POPULATION))[1]
    return covariance * (1 + 1e-5 * jnp.eye(points.shape[-1])) + 1e-30 * jnp.eye(points.shape[-1])


def _hamiltonian_moves(
    targets: Targets, temperature: Array, position: Array, step_size: Array, key: Array
) -> tuple[Array, Array]:
    """The belief's replay can't be differentiated in reverse, as NumPyro's kernels would need."""
    factor = jnp.linalg.cholesky(_spread(jnp.moveaxis(position, 0, -1)))

    def tempered(at: Array) -> tuple[Array, Array]:
        ends = zip(targets.log_density_and_slope(at), with_slope(targets.log_prior, at), strict=True)
        height, slope = (temperature * target + (1 - temperature) * prior for target, prior in ends)
        return height, jnp.einsum("tij,itp->jtp", factor, slope)

    def move(state: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
        start, step_size = state
        keys = jax.random.split(key, 3)
        momentum = jax.random.normal(keys[0], start.shape)
        # Widely varied steps let some points move in a narrow neck and others in a wide mouth.
        size = step_size * jnp.exp(jax.random.uniform(keys[1], start.shape[1:], minval=-2, maxval=1))

        def leap(
            state: tuple[Array, Array, Array], length: Array
        ) -> tuple[tuple[Array, Array, Array], Array]:
            at, momentum, force = state
            momentum += 0.5 * length * size * force
            at += length * size * jnp.einsum("tij,jtp->itp", factor, momentum)
            height, force = tempered(at)
            momentum += 0.5 * length * size * force
            return (at, momentum, force), height - 0.5 * (momentum**2).sum(axis=0)

        # The first leap has no length, and only finds the starting force and energy.
        lengths = jnp.asarray([0.0] + [1.0] * _LEAPS)
        (end, _, _), log_joint = lax.scan(leap, (start, momentum, jnp.zeros_like(start)), lengths)
        accepted = jnp.log(jax.random.uniform(keys[2], size.shape)) < log_joint[-1] - log_joint[0]
        step_size *= jnp.exp(accepted.mean(axis=-1, keepdims=True, dtype=float) - 0.7)
        return (jnp.where(accepted, end, start), step_size), None

    return lax.scan(move, (position, step_size), jax.random.split(key, _MOVES))[0]


def fit_mixture(position: Array, count: int) -> Components:
    """`count` components for each target, by EM for Gaussians, and then given Student-t tails."""
    points = jnp.moveaxis(position, 0, -1)[:, None]
    dimensions, whole = len(position), _spread(points)

    def refit(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        mean, covariance = state
        log_density = jax.scipy.stats.multivariate_normal.logpdf(
            points, mean[:, :, None], covariance[:, :, None]
        )
        share = jax.nn.softmax(log_density, axis=1) + 1e-9
        size = share.sum(axis=-1, keepdims=True)
        mean, own = _covariance(points, share / size)
        trust = (size / (size + dimensions))[..., None]
        return (mean, trust * own + (1 - trust) * (own * jnp.eye(dimensions) + 0.01 * whole)), None

    start = (
        points[:, 0, :: POPULATION // count],
        jnp.broadcast_to(whole, (len(points), count, *whole.shape[-2:])),
    )
    (mean, covariance), _ = lax.scan(refit, start, length=_FITTING_ROUNDS)
    profile = -(_TAIL_DEGREES + 1) / 2 * jnp.log1p(KNOTS**2 / _TAIL_DEGREES)
    factor = jnp.linalg.cholesky(jnp.linalg.inv(covariance))
    return Components(mean, factor, jnp.broadcast_to(profile, (*mean.shape, len(KNOTS))), mean[..., :0])
