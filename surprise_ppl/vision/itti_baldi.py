"""Itti and Baldi's Bayesian surprise, and the Shannon surprise of the same beliefs.

Every cell of every feature map has a chain of five Gamma–Poisson observers. At each tick of 1/30 s, an
observer decays its belief to the prior Gamma(ζα, ζβ), sees a count x, and reaches the posterior
Gamma(ζα + x, ζβ + 1). Its rate stays at β = 1/(1 − ζ), so only its mean has to be kept. That mean is the next
observer's count. Spatial surprise takes its prior from the mean of the surrounding cells instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import factorial, poch

from surprise_ppl.checks import Checks
from surprise_ppl.engines.conjugate.families.gamma import Gamma
from surprise_ppl.numerics.counts import log_poisson
from surprise_ppl.numerics.lanes import held
from surprise_ppl.vision.features import (
    CHANNELS,
    FEATURES,
    PAIRS,
    TICK,
    FeatureStream,
    channel_means,
    compiled,
    in_parallel,
)
from surprise_ppl.vision.models import Layout, MapModel, Mapper
from surprise_ppl.vision.video import CHUNK_FRAMES

_REACH, _HOLE = 20, 3  # σ in cells of the surround, and of the centre that is cut out of it
_HOLE_DEPTH = 1.5
_LEAST_WEIGHT = 0.01  # of the greatest

LEVELS = 5
BACKGROUND = 5.0  # the count of a detector that sees nothing

type Measure = Callable[[Gamma, Array], Array]  # nats, from a prior and a count


@cache
def _factors(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights as a short sum of separable filters, and one over their total at each cell."""
    squared = np.add.outer(np.arange(rows) ** 2, np.arange(columns) ** 2)
    weights = np.exp(-squared / (2 * _REACH**2)) - _HOLE_DEPTH * np.exp(-squared / (2 * _HOLE**2))
    weights[weights <= _LEAST_WEIGHT * weights.max()] = 0
    left, sizes, right = np.linalg.svd(weights, full_matrices=False)
    kept = sizes > 1e-7 * sizes[0]
    down, across = (
        profiles[kept][:, np.abs(np.subtract.outer(np.arange(size), np.arange(size)))]
        for profiles, size in (((left * sizes).T, rows), (right, columns))
    )
    total = down.sum(axis=2).T @ across.sum(axis=2)
    return down.astype(np.float32), across.astype(np.float32), (1 / total).astype(np.float32)


def neighbourhood_mean(maps: Array) -> Array:
    """Of (map, rows, columns)."""
    down, across, per_total = _factors(*maps.shape[1:])
    return (
        jnp.einsum(
            "ryv,mvrx->myx",
            down,
            jnp.einsum("mvu,rux->mvrx", maps, across, precision="highest"),
            precision="highest",
        )
        * per_total
    )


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


@dataclass(frozen=True)
class IttiBaldi(MapModel):
    """Bayesian surprise in 72 feature maps, over space and five time scales.

    Args:
        forgetting: the share of a belief that is kept after 1/30 s.
        spatial_weight: of spatial surprise, where temporal surprise has 1.
        per_frame: take every frame to last 1/30 s, whatever its time, as the authors' toolkit does.
    """

    forgetting: float = 0.7
    spatial_weight: float = 0.1
    per_frame: bool = False

    name = "itti_baldi"
    units = "wows^(1/3)"
    channels = tuple(CHANNELS)
    measure: ClassVar = staticmethod(bayesian)

    def __post_init__(self) -> None:
        Checks().within(0.01, 0.999, forgetting=self.forgetting)
        Checks().nonnegative(spatial_weight=self.spatial_weight)

    def start(self, layout: Layout) -> Mapper:
        return _Watcher(self, layout)


@dataclass(frozen=True)
class Outlier(IttiBaldi):
    """The same features and beliefs, with Shannon surprise in place of Bayesian surprise."""

    name = "outlier"
    units = "bits^(1/3)"
    measure: ClassVar = staticmethod(shannon)


class _Watcher:
    def __init__(self, model: IttiBaldi, layout: Layout) -> None:
        self._model, self._features = model, FeatureStream()
        self._memories = [blank_memory(layout.rows, layout.columns)] * len(PAIRS)
        self._seen, self._last_time = 0, 0.0

    def __call__(self, frames: np.ndarray, times: np.ndarray) -> np.ndarray:
        model = self._model
        if model.per_frame:
            times = (self._seen + np.arange(len(frames))) * TICK
        gaps = np.diff(times, prepend=self._last_time if self._seen else times[0])
        padding = [len(frames) - 1] * (CHUNK_FRAMES - len(frames))
        order = [*range(len(frames)), *padding]
        elapsed = passage(gaps[order] / TICK, model.forgetting)
        settings = np.array([model.forgetting, model.spatial_weight], np.float32)
        features = self._features(frames, times)

        def follow(pair: int) -> np.ndarray:
            self._memories[pair], maps = watch(
                self._memories[pair],
                [features[k][pair] for k in order],
                elapsed,
                len(frames),
                settings,
                model.measure,
            )
            return channel_means(np.asarray(maps)[: len(frames)])

        maps = np.mean(in_parallel(follow, range(len(PAIRS))), axis=0)
        if not self._seen:  # flicker needs two frames
            maps[0, model.channels.index("flicker")] = 0
        self._seen, self._last_time = self._seen + len(frames), times[-1]
        return maps
