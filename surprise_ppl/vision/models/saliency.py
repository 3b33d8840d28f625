"""Itti and Koch's saliency: the same feature maps, in which places compete within each map."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from surprise_ppl.vision.features.contrasts import CHANNELS
from surprise_ppl.vision.features.filters import compiled, separable
from surprise_ppl.vision.features.stream import FeatureStream, in_parallel
from surprise_ppl.vision.models.base import Layout, MapModel, Mapper

_ROUNDS = 5
_EXCITATION, _INHIBITION = (0.5, 0.02), (1.5, 0.25)  # gain along each axis, and σ as a share of the long side
_LEAK = 0.02  # of the map's peak
_FAINTEST_RANGE = 1e-2  # anything flatter is rounding, and must not be stretched into a peak


@dataclass(frozen=True)
class Saliency(MapModel):
    """Competition leaves a lone peak standing and suppresses a map that has many."""

    name = "saliency"
    channels = tuple(CHANNELS)

    def start(self, layout: Layout) -> Mapper:
        features = FeatureStream()
        return lambda frames, times: in_parallel(conspicuity, features(frames, times))


@compiled
def conspicuity(pairs: list[Array]) -> Array:
    """(channel, rows, columns), after competition within each map, each feature and each channel."""
    maps = jnp.stack(pairs)
    maps -= maps.min(axis=(2, 3), keepdims=True)
    peaks = maps.max(axis=(2, 3), keepdims=True)
    features = compete(compete(jnp.where(peaks > _FAINTEST_RANGE, maps / peaks, 0)).sum(axis=0))
    return compete(jnp.stack([features[members].mean(axis=0) for members in CHANNELS.values()]))


def compete(maps: Array) -> Array:
    """Rounds of short-range excitation and long-range inhibition."""
    side = max(maps.shape[-2:])

    def spread(maps: Array, gain: float, share: float) -> Array:
        def matrix(size: int) -> np.ndarray:
            weights = np.exp(
                -0.5 * (np.subtract.outer(np.arange(size), np.arange(size)) / (share * side)) ** 2
            )
            weights[weights < 1e-12] = 0  # subnormal numbers are slow
            return gain * weights / weights.sum(axis=1, keepdims=True)

        return separable(maps, matrix, dense=True)

    def one_round(_: Array, maps: Array) -> Array:
        leak = _LEAK * maps.max(axis=(-2, -1), keepdims=True)
        return jnp.maximum(maps + spread(maps, *_EXCITATION) - spread(maps, *_INHIBITION) - leak, 0)

    return lax.fori_loop(0, _ROUNDS, one_round, maps)
