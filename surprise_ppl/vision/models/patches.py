"""Four statistics of the grey patch under each cell. They know nothing of other frames or other cells."""

from abc import abstractmethod
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.fft import dct
from scipy.special import entr

from surprise_ppl.vision.features.filters import compiled
from surprise_ppl.vision.features.pictures import intensity, oriented_energy
from surprise_ppl.vision.features.stream import in_parallel
from surprise_ppl.vision.models.base import CELL, Layout, MapModel, Mapper

_GREY_LEVELS = 256
_VISIBLE_COEFFICIENT = 10  # of an orthonormal transform of grey levels


def _patches(image: Array) -> Array:
    """(rows, columns, CELL, CELL)."""
    return image.reshape(image.shape[0] // CELL, CELL, -1, CELL).swapaxes(1, 2)


class _Still(MapModel):
    @staticmethod
    @abstractmethod
    def statistic(frame: Array) -> Array | np.ndarray: ...

    def start(self, layout: Layout) -> Mapper:
        return lambda frames, times: in_parallel(self.statistic, frames)


@dataclass(frozen=True)
class Variance(_Still):
    """The variance of intensity, given as its square root, which predicts gaze better once blurred."""

    name = "variance"
    units = "grey levels"

    @staticmethod
    @compiled
    def statistic(frame: Array) -> Array:
        return _patches(intensity(frame)).std(axis=(2, 3))


@dataclass(frozen=True)
class Orientation(_Still):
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
class Entropy(_Still):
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
class Dct(_Still):
    """How many coefficients of the discrete cosine transform are large enough to see."""

    name = "dct"
    units = "coefficients"

    @staticmethod
    @compiled
    def statistic(frame: Array) -> Array:
        basis = dct(np.eye(CELL, dtype=np.float32), norm="ortho")
        waves = jnp.einsum("rcyx,yv,xu->rcvu", _patches(intensity(frame)), basis, basis, precision="highest")
        return (jnp.abs(waves) > _VISIBLE_COEFFICIENT).sum(axis=(2, 3))
