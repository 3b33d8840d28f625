"""Five chained Gamma–Poisson observers at every cell of a feature map.

Each forgets a share of its belief at every tick and then sees one count, so its rate never changes and
its mean is all that has to be kept.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import factorial, poch

from surprise_ppl.engines.conjugate.families.gamma import Gamma
from surprise_ppl.numerics.counts import log_poisson
from surprise_ppl.numerics.lanes import held
from surprise_ppl.vision.features.contrasts import CHANNELS, FEATURES
from surprise_ppl.vision.features.filters import compiled
from surprise_ppl.vision.models.neighbourhood import neighbourhood_mean

LEVELS = 5
BACKGROUND = 5.0  # the count of a detector that sees nothing

type Measure = Callable[[Gamma, Array], Array]  # nats, from a prior and a count


def _posterior(prior: Gamma, count: Array) -> Gamma:
    return Gamma(prior.shape + count, prior.rate + 1)


def bayesian(prior: Gamma, count: Array) -> Array:
    return _posterior(prior, count).divergence(prior, Gamma(-count, -jnp.ones_like(prior.rate)))


def shannon(prior: Gamma, count: Array) -> Array:
    """−log p(count), by Bayes' rule at the posterior mean."""
    posterior, step = _posterior(prior, count), Gamma(count, jnp.ones_like(prior.rate))
    return -log_poisson(count, posterior.mean()) - prior.log_ratio(posterior, step)


class Memory(NamedTuple):
    """Of one track: the cells themselves, or their neighbourhoods. Arrays are (feature, cell)."""

    shown: Array  # the count from the frame on the screen
    means: tuple[Array, ...]  # of each level, when that frame appeared


def blank_memory(rows: int, columns: int) -> tuple[Memory, Memory]:
    background = jnp.asarray(np.full((FEATURES, rows * columns), BACKGROUND, np.float32))
    return (Memory(background, (background,) * LEVELS),) * 2


def _retention(ticks: np.ndarray, forgetting: float) -> np.ndarray:
    """(frame, level, level): how the means' distances from a constant count shrink over `ticks`.

    It is a power, whole or not, of the matrix for one tick, and holds negative binomial probabilities.
    """
    below = np.subtract.outer(np.arange(LEVELS), np.arange(LEVELS))
    ticks, steps = ticks[:, None, None], np.abs(below)
    return np.tril(poch(ticks, steps) / factorial(steps) * forgetting**ticks * (1 - forgetting) ** steps)


def passage(ticks: np.ndarray, forgetting: float) -> tuple[np.ndarray, np.ndarray]:
    """What watching each frame for its `ticks` does: the retention, and each (level, feature)'s gain.

    After its first tick a frame is a still picture, with no flicker or motion left to see.
    """
    whole, still = _retention(ticks, forgetting), _retention(np.maximum(ticks - 1, 0), forgetting)
    gain = np.repeat(1 - whole.sum(axis=-1, keepdims=True), FEATURES, axis=-1)
    for channel in ("flicker", "motion"):
        gain[..., CHANNELS[channel]] = (still - whole).sum(axis=-1, keepdims=True)
    return whole.astype(np.float32), gain.astype(np.float32)


def _watched(memory: Memory, retention: Array, gain: Array) -> tuple[Array, ...]:
    return tuple(
        BACKGROUND
        + gain[level, :, None] * (memory.shown - BACKGROUND)
        + sum(retention[level, k] * (memory.means[k] - BACKGROUND) for k in range(level + 1))
        for level in range(LEVELS)
    )


def _observe(
    memory: tuple[Memory, Memory],
    features: Array,
    elapsed: tuple[Array, Array],
    settings: Array,
    measure: Measure,
) -> tuple[tuple[Memory, Memory], Array]:
    """The memory and the surprise when a new frame appears. `settings` are forgetting and spatial weight."""
    forgetting, spatial_weight = settings
    rate = forgetting / (1 - forgetting)

    def prior(mean: Array) -> Gamma:
        return Gamma(rate * mean, rate)

    count, nearby = (
        maps.reshape(FEATURES, -1) + BACKGROUND for maps in (features, neighbourhood_mean(features))
    )
    own, around = held(
        (Memory(count, _watched(memory[0], *elapsed)), Memory(nearby, _watched(memory[1], *elapsed)))
    )
    count, nearby = own.shown, around.shown
    product = jnp.float32(1)
    for mean, mean_around in zip(own.means, around.means, strict=True):
        nats = measure(prior(mean), count) + spatial_weight * measure(prior(nearby), count)
        product = held(product * nats / math.log(2))
        count, nearby = _posterior(prior(mean), count).mean(), _posterior(prior(mean_around), nearby).mean()
    return (own, around), jnp.exp(jnp.log(product) / (3 * LEVELS)).reshape(features.shape)


@partial(compiled, static_argnames="measure")
def watch(
    memory: tuple[Memory, Memory],
    features: list[Array],
    elapsed: tuple[Array, Array],
    count: int,
    settings: Array,
    measure: Measure,
) -> tuple[tuple[Memory, Memory], Array]:
    """The memory after the first `count` frames, and their surprise. The rest only pad to a fixed length."""

    def step(frame: Array, carry: tuple) -> tuple:
        memory, maps = carry
        memory, surprise = _observe(
            memory, maps[frame], (elapsed[0][frame], elapsed[1][frame]), settings, measure
        )
        return memory, maps.at[frame].set(surprise)

    return lax.fori_loop(0, count, step, (memory, jnp.stack(features)))
