"""The 72 feature maps of Itti and Baldi's model.

Twelve features are measured at each level of a Gaussian pyramid, and each gives a centre–surround contrast
for six pairs of levels. Along one axis, a chain of blurs and decimations is one banded matrix, which includes
the handling of edges. A level of a pyramid is therefore computed only if it is used.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import binom

from surprise_ppl.drivers.devices import cores
from surprise_ppl.numerics.arrays import held

compiled: Callable = partial(jax.jit, compiler_options={"xla_cpu_prefer_vector_width": 512})

_product = partial(jnp.matmul, precision="highest")
_WIDEST_DENSE = 100  # on a wider image, shifted slices beat a matrix product

_DARKEST_COLOUR = 76.5  # r + g + b; hue is noise below a tenth of full brightness
_CARRIER = 2.6  # radians a pixel
_ORIENTATION_GAIN = 20
_WEAKEST_MOTION = 3

CHANNELS = {
    "intensity": slice(0, 1),
    "colour": slice(1, 3),
    "flicker": slice(3, 4),
    "motion": slice(4, 8),
    "orientation": slice(8, 12),
}
FEATURES = 12
PAIRS = ((2, 5), (2, 6), (3, 6), (3, 7), (4, 7), (4, 8))  # pyramid levels of the centre and the surround

_FINEST, _CELL_LEVEL, _COARSEST = 2, 4, 8
_BORDER_SHARE = 20

TICK = 1 / 30  # seconds: the frame interval for which the model's constants were set


def blur_matrix(size: int, taps: int) -> np.ndarray:
    """The matrix of a binomial blur. Taps outside the image are dropped, and the rest are renormalised."""
    offsets = np.subtract.outer(np.arange(size), np.arange(size))
    weights = np.where(np.abs(offsets) <= taps // 2, binom(taps - 1, np.abs(offsets) + taps // 2), 0)
    return weights / weights.sum(axis=1, keepdims=True)


def reduction_matrix(size: int, taps: int, octaves: int) -> np.ndarray:
    """The matrix that blurs and keeps every second sample, `octaves` times over."""
    matrix = np.eye(size)
    for _ in range(octaves):
        matrix = blur_matrix(len(matrix), taps)[:-1:2] @ matrix
    return matrix


def separable(images: Array, matrix_for: Callable[[int], np.ndarray], dense: bool = False) -> Array:
    """Filters each axis by the matrix for its length, which must be banded unless `dense`."""
    *stack, height, width = images.shape
    down, across = (matrix_for(size).astype(np.float32) for size in (height, width))
    if dense or width <= _WIDEST_DENSE:
        return _product(down, _product(images, across.T))
    tall = _filtered_down(held(images).reshape(-1, width), down)
    return _filtered_across(tall, across).reshape(*stack, len(down), len(across))


def blurred(images: Array, taps: int) -> Array:
    return separable(images, partial(blur_matrix, taps=taps))


def reduced(images: Array, taps: int, octaves: int = 1) -> Array:
    return separable(images, partial(reduction_matrix, taps=taps, octaves=octaves)) if octaves else images


def _bands(matrix: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Return a banded matrix's weights as (tap, output), the reach of its taps, and its stride."""
    rows, columns = np.nonzero(matrix)
    step = matrix.shape[1] // len(matrix)
    reach = int(np.abs(columns - step * rows).max())
    bands = np.zeros((2 * reach + 1, len(matrix)), np.float32)
    bands[columns - step * rows + reach, rows] = matrix[rows, columns]
    return bands, reach, step


def _filtered_down(rows: Array, matrix: np.ndarray) -> Array:
    """Filter vertically a stack of images laid one under another, and add a blank row at each end.

    Nothing is padded, since XLA does not vectorise padding. A tap that leaves its image has zero weight.
    """
    (bands, reach, step), (count, size) = _bands(matrix), matrix.shape
    centres = np.add.outer(np.arange(0, len(rows), size), step * np.arange(count)).ravel()
    terms = []
    for shift, band in enumerate(bands, -reach):
        # Blank rows may read any row. If two filters read the same ones, XLA stores them, which is slower.
        sources = np.pad(np.clip(centres + shift, 0, len(rows) - 1), 1, constant_values=reach)
        weights = np.pad(np.resize(band, len(centres)), 1)
        terms.append(
            weights[:, None] * rows.at[sources].get(mode="promise_in_bounds", wrap_negative_indices=False)
        )
    return held(reduce(jnp.add, terms))


def _filtered_across(rows: Array, matrix: np.ndarray) -> Array:
    """Filter horizontally. Taps that run into the next row or a blank one have zero weight."""
    (bands, reach, step), (count, width) = _bands(matrix), matrix.shape
    terms = [
        band
        * rows.ravel()[width + shift : rows.size - width + shift].reshape(-1, width)[:, : step * count : step]
        for shift, band in enumerate(bands, -reach)
    ]
    return held(reduce(jnp.add, terms))


def _planes(frame: Array) -> list[Array]:
    return [frame[..., plane].astype(jnp.float32) for plane in range(3)]


def intensity(frame: Array) -> Array:
    r, g, b = _planes(frame)
    return (r + g + b) / 3


def opponent_colours(frame: Array) -> tuple[Array, Array]:
    """The red–green and blue–yellow opponent signals, normalised for brightness."""
    r, g, b = _planes(frame)
    total = r + g + b
    scale = jnp.where(total < _DARKEST_COLOUR, 0, 255 / total)
    blueness = b - (r + g) / 2
    tuned = r - (g + b) / 2, g - (r + b) / 2, blueness, -2 * (blueness + jnp.abs(r - g))
    red, green, blue, yellow = (jnp.clip(scale * colour, 0, 255) for colour in tuned)
    return red - green, blue - yellow


def oriented_energy(image: Array) -> Array:
    """The magnitude of the Laplacian demodulated along each of four angles, as (4, height, width)."""
    angles = np.arange(4)[:, None, None] * np.pi / 4
    down = _CARRIER * np.sin(angles) * np.arange(image.shape[0])[:, None]
    across = _CARRIER * np.cos(angles) * np.arange(image.shape[1])
    down = np.array([down, down - np.pi / 2])  # the carrier's real and imaginary parts
    waves = [wave(phase).astype(np.float32) for wave in (np.cos, np.sin) for phase in (down, across)]
    cos_down, cos_across, sin_down, sin_across = waves
    detail = _ORIENTATION_GAIN * (image - blurred(image, 9))
    real, imaginary = blurred(detail * cos_down * cos_across - detail * sin_down * sin_across, 9)
    return jnp.sqrt(real * real + imaginary * imaginary)


def motion_energy(now: Array, before: Array) -> Array:
    """The responses of Reichardt detectors to a step of one pixel, as (4 directions, height, width)."""
    height, width = now.shape
    now_around, before_around = jnp.pad(now, 1), jnp.pad(before, 1)
    shifts = [np.s_[y : y + height, x : x + width] for y, x in ((1, 0), (1, 2), (0, 1), (2, 1))]
    products = jnp.stack([now * before_around[shift] - before * now_around[shift] for shift in shifts])
    return jnp.sqrt(jnp.where(products < _WEAKEST_MOTION, 0, products))


@compiled
def finest_level(frame: Array, earlier: Array) -> tuple[Array, ...]:
    """Intensity, two colours and flicker at pyramid level 2, and a smoother intensity for orientation."""
    grey = intensity(frame)
    planes = grey, *opponent_colours(frame), jnp.abs(grey - intensity(earlier))
    return *(reduced(plane, 5, _FINEST) for plane in planes), reduced(grey, 9, _FINEST)


@compiled
def contrasts(finest: tuple[Array, ...], earlier_grey: Array) -> list[Array]:
    """The centre–surround maps (feature, rows, columns) of each pair of levels."""
    plain, soft = jnp.stack([earlier_grey, *finest[:-1]]), finest[-1]
    levels = {}
    for level in range(_FINEST, _COARSEST + 1):
        if level > _FINEST:
            plain, soft = reduced(plain, 5), reduced(soft, 9)
        levels[level] = jnp.concatenate([plain[1:], motion_energy(plain[1], plain[0]), oriented_energy(soft)])
    return [_contrast(levels[centre], levels[surround], _CELL_LEVEL - centre) for centre, surround in PAIRS]


def _contrast(centre: Array, surround: Array, octaves: int) -> Array:
    (height, width), (rows, columns) = centre.shape[1:], surround.shape[1:]
    wide = _product(surround, np.eye(columns, dtype=np.float32)[:, _repeats(width, columns)])
    difference = centre - wide[:, _repeats(height, rows)]
    # An edge counts only where the centre has more of it. The other features count both ways.
    mirror = np.where(np.arange(FEATURES) < CHANNELS["orientation"].start, -1, 0).astype(np.float32)
    rectified = jnp.maximum(difference, mirror[:, None, None] * difference)
    border = max(height, width) // _BORDER_SHARE
    return separable(rectified, lambda size: reduction_matrix(size, 9, octaves) * _fading(size, border))


def _repeats(fine: int, coarse: int) -> np.ndarray:
    """The index of the coarse sample that covers each fine one."""
    return np.minimum(np.arange(fine) // (fine // coarse), coarse - 1)


def _fading(size: int, border: int) -> np.ndarray:
    ramp = np.minimum(np.arange(1, size + 1) / (border + 1), 1)
    return ramp * ramp[::-1]


def channel_means(maps: np.ndarray) -> np.ndarray:
    """Average each channel's features: (frame, feature, y, x) becomes (frame, channel, y, x)."""
    return np.stack([maps[:, features].mean(axis=1) for features in CHANNELS.values()], axis=1)


def in_parallel(function: Callable, items: Iterable) -> list:
    """Map over threads. One frame's computation is too small for XLA to spread over the cores."""
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(lambda item: jax.block_until_ready(function(item)), items))


class FeatureStream:
    """The feature maps of consecutive chunks of a video.

    Flicker and motion compare each frame with the earlier one that is nearest to a tick before it.
    """

    def __init__(self) -> None:
        self._recent: deque[dict[str, Any]] = deque()

    def __call__(self, frames: np.ndarray, times: np.ndarray) -> list[list[Array]]:
        """Return an array (feature, rows, columns) for each frame and each pair of levels."""
        pairs = [
            self._paired({"time": time, "frame": frame}) for frame, time in zip(frames, times, strict=True)
        ]
        levels = in_parallel(lambda pair: finest_level(pair[0]["frame"], pair[1]["frame"]), pairs)
        for (now, _), level in zip(pairs, levels, strict=True):
            now["finest"] = level
        return in_parallel(lambda pair: contrasts(pair[0]["finest"], pair[1]["finest"][0]), pairs)

    def _paired(self, now: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        recent, wanted = self._recent, now["time"] - TICK
        while len(recent) > 1 and recent[1]["time"] - wanted <= wanted - recent[0]["time"]:
            recent.popleft()
        recent.append(now)
        return now, recent[0]
