"""The models with which Itti and Baldi compared surprise: feature channels, patch statistics, saliency."""

from abc import abstractmethod
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.fft import dct
from scipy.special import entr

from surprise_ppl.vision.features import (
    CHANNELS,
    FeatureStream,
    compiled,
    in_parallel,
    intensity,
    oriented_energy,
    separable,
)
from surprise_ppl.vision.models import CELL, Layout, MapModel, Mapper

_GREY_LEVELS = 256
_VISIBLE_COEFFICIENT = 10  # of an orthonormal transform of grey levels

_ROUNDS = 5
_EXCITATION, _INHIBITION = (0.5, 0.02), (1.5, 0.25)  # gain along each axis, and σ as a share of the long side
_LEAK = 0.02  # of the map's peak
_FAINTEST_RANGE = 1e-2  # anything flatter is rounding, and must not be stretched into a peak


class _Channel(MapModel):
    """The mean of the channel's centre–surround maps."""

    def start(self, layout: Layout) -> Mapper:
        features = FeatureStream()
        return lambda frames, times: np.array(features(frames, times))[:, :, CHANNELS[self.name]].mean((1, 2))


@dataclass(frozen=True)
class Colour(_Channel):
    name = "colour"


@dataclass(frozen=True)
class Intensity(_Channel):
    name = "intensity"


@dataclass(frozen=True)
class Flicker(_Channel):
    name = "flicker"


@dataclass(frozen=True)
class Motion(_Channel):
    name = "motion"


def _patches(image: Array) -> Array:
    """Split an image into patches, with axes (rows, columns, CELL, CELL)."""
    return image.reshape(image.shape[0] // CELL, CELL, -1, CELL).swapaxes(1, 2)


class _PatchStatistic(MapModel):
    @staticmethod
    @abstractmethod
    def statistic(frame: Array) -> Array | np.ndarray: ...

    def start(self, layout: Layout) -> Mapper:
        return lambda frames, times: in_parallel(self.statistic, frames)


@dataclass(frozen=True)
class Variance(_PatchStatistic):
    """The variance of intensity, given as its square root, which predicts gaze better once blurred."""

    name = "variance"
    units = "grey levels"

    @staticmethod
    @compiled
    def statistic(frame: Array) -> Array:
        return _patches(intensity(frame)).std(axis=(2, 3))


@dataclass(frozen=True)
class Orientation(_PatchStatistic):
    """The density of fine edges: oriented energy, summed over four angles."""

    name = "orientation"

    @staticmethod
    @compiled
    def statistic(frame: Array) -> Array:
        return _patches(sum(oriented_energy(intensity(frame)), jnp.float32(0))).mean(axis=(2, 3))


@compiled
def _grey_levels(frame: Array) -> Array:
    return _patches(jnp.round(intensity(frame)).astype(jnp.uint8))


@dataclass(frozen=True)
class Entropy(_PatchStatistic):
    """The entropy of the histogram of grey levels."""

    name = "entropy"
    units = "bits"

    @staticmethod
    def statistic(frame: Array) -> np.ndarray:
        levels = np.asarray(_grey_levels(frame))
        cells = levels.reshape(-1, CELL**2)
        bins = cells + _GREY_LEVELS * np.arange(len(cells))[:, None]
        counts = np.bincount(bins.ravel(), minlength=_GREY_LEVELS * len(cells))
        bits_for_count = entr(np.arange(CELL**2 + 1) / CELL**2) / np.log(2)
        return bits_for_count[counts].reshape(*levels.shape[:2], -1).sum(axis=2)


@dataclass(frozen=True)
class Dct(_PatchStatistic):
    """How many coefficients of the discrete cosine transform are large enough to see."""

    name = "dct"
    units = "coefficients"

    @staticmethod
    @compiled
    def statistic(frame: Array) -> Array:
        basis = dct(np.eye(CELL, dtype=np.float32), norm="ortho")
        waves = jnp.einsum("rcyx,yv,xu->rcvu", _patches(intensity(frame)), basis, basis, precision="highest")
        return (jnp.abs(waves) > _VISIBLE_COEFFICIENT).sum(axis=(2, 3))


@dataclass(frozen=True)
class Saliency(MapModel):
    """Itti and Koch's saliency. Competition keeps a map's lone peak and suppresses a map that has many."""

    name = "saliency"
    channels = tuple(CHANNELS)

    def start(self, layout: Layout) -> Mapper:
        features = FeatureStream()
        return lambda frames, times: in_parallel(conspicuity, features(frames, times))


@compiled
def conspicuity(pairs: list[Array]) -> Array:
    """The maps (channel, rows, columns) after competition within each map, feature and channel."""
    maps = jnp.stack(pairs)
    maps -= maps.min(axis=(2, 3), keepdims=True)
    peaks = maps.max(axis=(2, 3), keepdims=True)
    features = compete(compete(jnp.where(peaks > _FAINTEST_RANGE, maps / peaks, 0)).sum(axis=0))
    return compete(jnp.stack([features[members].mean(axis=0) for members in CHANNELS.values()]))


def compete(maps: Array) -> Array:
    """Apply several rounds of short-range excitation and long-range inhibition."""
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
