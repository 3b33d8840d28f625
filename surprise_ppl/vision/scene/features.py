"""Features, which describe each patch of a picture by a vector, and operations on pictures."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike

import numpy as np

from surprise_ppl.errors import InputError
from surprise_ppl.vision import require
from surprise_ppl.vision.models import Layout, blurred
from surprise_ppl.vision.scene.dinov2 import PATCH, Transformer, load_weights
from surprise_ppl.vision.scene.observers import check_ranges
from surprise_ppl.vision.video import CHUNK_FRAMES, Size

# From a (height, width, 3) uint8 RGB picture to (rows, columns, dimensions) vectors that tile it.
type Describer = Callable[[np.ndarray], np.ndarray]

_PATCHES = (16, 4096)
_FAINT = 1.0  # grey levels of contrast at which a patch's vector is shrunk halfway to the average
_FILTER_GAIN = 15.0  # lifts the filters' weakest directions to the size of the observer's ridge
_OCTAVES = 3


class Features(ABC):
    """A way to describe patches, holding settings only. Each dimension should have an sd near 1."""

    margin = 0  # rings of patches that the picture's edge disturbs

    @abstractmethod
    def start(self, layout: Layout) -> Describer:
        """Return the function that describes this video's pictures."""


@dataclass(frozen=True)
class Dinov2(Features):
    """The patch tokens of a pretrained DINOv2.

    Args:
        weights: a name on the Hugging Face hub, or a folder that holds model.safetensors.
        patches: about how many cover the picture. Time grows a little faster than their number.
    """

    weights: str | PathLike[str] = "facebook/dinov2-with-registers-small"
    patches: int = 450
    margin = 1

    def __post_init__(self) -> None:
        check_ranges(self, patches=_PATCHES)
        if not isinstance(self.weights, str | PathLike):
            raise InputError(f"weights must be a name on the model hub or a folder, not {self.weights!r}.")

    def start(self, layout: Layout) -> Describer:
        columns, rows = grid = _patch_grid(layout, self.patches)
        weights = load_weights(self.weights)
        network = Transformer(weights, columns, rows)
        scale = np.sqrt(np.mean(np.square(weights["layernorm.weight"], dtype=np.float32)))

        def describe(picture: np.ndarray) -> np.ndarray:
            picture = shrunk(picture, (PATCH * columns, PATCH * rows))
            return _without_blanks(network(picture) / scale, _contrast(picture, grid))

        return describe


@dataclass(frozen=True)
class Filters(Features):
    """Each patch's mean colour, and its oriented and chromatic contrast at three scales. No weights."""

    patches: int = 450
    margin = 1

    def __post_init__(self) -> None:
        check_ranges(self, patches=_PATCHES)

    def start(self, layout: Layout) -> Describer:
        cv2 = require("cv2")
        columns, rows = grid = _patch_grid(layout, self.patches)

        def describe(picture: np.ndarray) -> np.ndarray:
            lab = cv2.cvtColor(shrunk(picture, (16 * columns, 16 * rows)), cv2.COLOR_RGB2Lab).astype(
                np.float32
            )
            parts = [shrunk(lab, grid) / 32]
            for _ in range(_OCTAVES):
                parts += [np.log1p(shrunk(energy, grid)) for energy in _edge_energies(lab)]
                lab = shrunk(lab, (lab.shape[1] // 2, lab.shape[0] // 2))
            return _FILTER_GAIN * np.concatenate(parts, axis=-1)

        return describe


class Shared(Features):
    """Features that several models use in one call of `surprise_maps`, computed once for them all."""

    def __init__(self, features: Features) -> None:
        self._features, self.margin = features, features.margin
        self._describer = lru_cache(1)(self._remembering)

    def __repr__(self) -> str:
        return f"Shared({self._features!r})"

    def start(self, layout: Layout) -> Describer:
        return self._describer(layout)

    def _remembering(self, layout: Layout) -> Describer:
        describe = self._features.start(layout)

        @lru_cache(CHUNK_FRAMES)
        def remembered(pixels: bytes, shape: tuple[int, ...]) -> np.ndarray:
            return describe(np.frombuffer(pixels, np.uint8).reshape(shape))

        return lambda picture: remembered(picture.tobytes(), picture.shape)


def _patch_grid(layout: Layout, patches: int) -> Size:
    """The (columns, rows) of a grid of nearly square patches, with at least three on a side."""
    short, long = sorted((layout.width, layout.height))
    across = max(round(math.sqrt(patches * short / long)), 3)
    along = min(round(across * long / short), math.ceil(1.25 * patches / across))
    return (along, across) if layout.width >= layout.height else (across, along)


def _contrast(picture: np.ndarray, grid: Size) -> np.ndarray:
    pixels = picture.astype(np.float32)
    detail = pixels - require("cv2").blur(pixels, (PATCH + 1, PATCH + 1))
    return np.sqrt(shrunk(detail**2, grid).mean(axis=-1, keepdims=True))


def _without_blanks(vectors: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Shrink the vectors of blank patches to the average, since they encode little but position."""
    trust = contrast / (contrast + _FAINT)
    average = np.average(vectors, axis=(0, 1), weights=trust[..., 0] + 1e-6)
    return average + trust * (vectors - average)


def _edge_energies(lab: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The edge energy of lightness at four angles, and that of the two colour axes."""
    across, down = (require("cv2").Sobel(lab, -1, dx, 1 - dx, scale=1 / 8) for dx in (1, 0))
    x, y = across[..., 0], down[..., 0]
    oriented = np.stack([x, y, (x + y) / 2**0.5, (x - y) / 2**0.5], axis=-1)
    return np.abs(oriented), np.hypot(across[..., 1:], down[..., 1:])


def shrunk(picture: np.ndarray, size: Size) -> np.ndarray:
    """Resize a picture so that each new pixel is the mean of the area that it covers."""
    cv2 = require("cv2")
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)


def with_inner_edges(values: np.ndarray, margin: int) -> np.ndarray:
    """Replace the outer `margin` rings of values with the values just inside them."""
    inner = values[margin : values.shape[0] - margin, margin : values.shape[1] - margin]
    return np.pad(inner, margin, "edge")


def displaced(values: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Sample the values at each place plus its (x, y) shift, repeating the edge beyond the picture."""
    cv2 = require("cv2")
    mode = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    return cv2.remap(values, shift, None, mode, borderMode=cv2.BORDER_REPLICATE)


def pooled(maps: np.ndarray, field: float, aspect: float) -> np.ndarray:
    """Blur the last two axes by a round Gaussian whose σ is `field` times √(the picture's area)."""
    rows, columns = maps.shape[-2:]
    sigma = field * rows * aspect**0.5, field * columns / aspect**0.5
    return blurred(maps, sigma)
