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
from surprise_ppl.engines.conjugate.gamma import Gamma
from surprise_ppl.numerics.arrays import held
from surprise_ppl.numerics.special import log_poisson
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

type Measure = Callable[[Gamma, Array], Array]  # surprise in nats, from a prior and a count


@cache
def _factors(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Factor the neighbourhood's weights into separable filters, and give 1/(their total) at each cell."""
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
    """The weighted mean of the cells around each cell, for maps of shape (map, rows, columns)."""
    down, across, per_total = _factors(*maps.shape[1:])
    filtered = jnp.einsum("mvu,rux->mvrx", maps, across, precision="highest")
    return jnp.einsum("ryv,mvrx->myx", down, filtered, precision="highest") * per_total


def _posterior(prior: Gamma, count: Array) -> Gamma:
    return Gamma(prior.shape + count, prior.rate + 1)


def bayesian(prior: Gamma, count: Array) -> Array:
    """KL(posterior ‖ prior)."""
    return _posterior(prior, count).divergence(prior, Gamma(-count, -jnp.ones_like(prior.rate)))


def shannon(prior: Gamma, count: Array) -> Array:
    """−log p(count), by Bayes' rule at the posterior mean."""
    posterior, step = _posterior(prior, count), Gamma(count, jnp.ones_like(prior.rate))
    return -log_poisson(count, posterior.mean()) - prior.log_ratio(posterior, step)


class ChainState(NamedTuple):
    """The state of the chain for the cells, or for their neighbourhoods. Arrays are (feature, cell)."""

    shown: Array  # the count from the frame on the screen
    means: tuple[Array, ...]  # each observer's mean when that frame appeared


def initial_state(rows: int, columns: int) -> tuple[ChainState, ChainState]:
    background = jnp.asarray(np.full((FEATURES, rows * columns), BACKGROUND, np.float32))
    return (ChainState(background, (background,) * LEVELS),) * 2


def _retention(ticks: np.ndarray, forgetting: float) -> np.ndarray:
    """The matrices (frame, level, level) by which the means approach a constant count over `ticks`.

    Each is a real power of the matrix for one tick, and its entries are negative binomial probabilities.
    """
    below = np.subtract.outer(np.arange(LEVELS), np.arange(LEVELS))
    ticks, steps = ticks[:, None, None], np.abs(below)
    return np.tril(poch(ticks, steps) / factorial(steps) * forgetting**ticks * (1 - forgetting) ** steps)


def transition(ticks: np.ndarray, forgetting: float) -> tuple[np.ndarray, np.ndarray]:
    """The retention of the means, and the gain of each (level, feature), over each frame's `ticks`.

    After its first tick a frame is a still picture, so its flicker and motion count for that tick alone.
    """
    whole, still = _retention(ticks, forgetting), _retention(np.maximum(ticks - 1, 0), forgetting)
    gain = np.repeat(1 - whole.sum(axis=-1, keepdims=True), FEATURES, axis=-1)
    for channel in ("flicker", "motion"):
        gain[..., CHANNELS[channel]] = (still - whole).sum(axis=-1, keepdims=True)
    return whole.astype(np.float32), gain.astype(np.float32)


def _advanced_means(state: ChainState, retention: Array, gain: Array) -> tuple[Array, ...]:
    return tuple(
        BACKGROUND
        + gain[level, :, None] * (state.shown - BACKGROUND)
        + sum(retention[level, k] * (state.means[k] - BACKGROUND) for k in range(level + 1))
        for level in range(LEVELS)
    )


def _observe(
    state: tuple[ChainState, ChainState],
    features: Array,
    elapsed: tuple[Array, Array],
    settings: Array,
    measure: Measure,
) -> tuple[tuple[ChainState, ChainState], Array]:
    """Update the state with a new frame, and score it. `settings` holds ζ and the spatial weight."""
    forgetting, spatial_weight = settings
    rate = forgetting / (1 - forgetting)

    def prior(mean: Array) -> Gamma:
        return Gamma(rate * mean, rate)

    count, nearby = (
        maps.reshape(FEATURES, -1) + BACKGROUND for maps in (features, neighbourhood_mean(features))
    )
    own, around = held(
        (
            ChainState(count, _advanced_means(state[0], *elapsed)),
            ChainState(nearby, _advanced_means(state[1], *elapsed)),
        )
    )
    count, nearby = own.shown, around.shown
    # Surprise is (∏ over the observers of temporal + weight·spatial)^(1/15), with each term in bits.
    product = jnp.float32(1)
    for mean, mean_around in zip(own.means, around.means, strict=True):
        nats = measure(prior(mean), count) + spatial_weight * measure(prior(nearby), count)
        product = held(product * nats / math.log(2))
        count, nearby = _posterior(prior(mean), count).mean(), _posterior(prior(mean_around), nearby).mean()
    return (own, around), jnp.exp(jnp.log(product) / (3 * LEVELS)).reshape(features.shape)


@partial(compiled, static_argnames="measure")
def run_chain(
    state: tuple[ChainState, ChainState],
    features: list[Array],
    elapsed: tuple[Array, Array],
    count: int,
    settings: Array,
    measure: Measure,
) -> tuple[tuple[ChainState, ChainState], Array]:
    """Return the state after the first `count` frames, and their surprise. Later frames are padding."""

    def step(frame: Array, carry: tuple) -> tuple:
        state, maps = carry
        state, surprise = _observe(
            state, maps[frame], (elapsed[0][frame], elapsed[1][frame]), settings, measure
        )
        return state, maps.at[frame].set(surprise)

    return lax.fori_loop(0, count, step, (state, jnp.stack(features)))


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
        return _SurpriseMapper(self, layout)


@dataclass(frozen=True)
class Outlier(IttiBaldi):
    """The same features and beliefs, with Shannon surprise in place of Bayesian surprise."""

    name = "outlier"
    units = "bits^(1/3)"
    measure: ClassVar = staticmethod(shannon)


class _SurpriseMapper:
    def __init__(self, model: IttiBaldi, layout: Layout) -> None:
        self._model, self._features = model, FeatureStream()
        self._states = [initial_state(layout.rows, layout.columns)] * len(PAIRS)
        self._seen, self._last_time = 0, 0.0

    def __call__(self, frames: np.ndarray, times: np.ndarray) -> np.ndarray:
        model = self._model
        if model.per_frame:
            times = (self._seen + np.arange(len(frames))) * TICK
        gaps = np.diff(times, prepend=self._last_time if self._seen else times[0])
        padding = [len(frames) - 1] * (CHUNK_FRAMES - len(frames))
        order = [*range(len(frames)), *padding]
        elapsed = transition(gaps[order] / TICK, model.forgetting)
        settings = np.array([model.forgetting, model.spatial_weight], np.float32)
        features = self._features(frames, times)

        def run_pair(pair: int) -> np.ndarray:
            own = [features[k][pair] for k in order]
            self._states[pair], maps = run_chain(
                self._states[pair], own, elapsed, len(frames), settings, model.measure
            )
            return channel_means(np.asarray(maps)[: len(frames)])

        maps = np.mean(in_parallel(run_pair, range(len(PAIRS))), axis=0)
        if not self._seen:  # flicker needs two frames
            maps[0, model.channels.index("flicker")] = 0
        self._seen, self._last_time = self._seen + len(frames), times[-1]
        return maps
