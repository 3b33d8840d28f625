"""The grid of cells that covers a picture, and blurring on it."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter

from surprise_ppl.errors import InputError
from surprise_ppl.vision.models.base import Layout
from surprise_ppl.vision.video.base import Video

_CELLS = 40 * 30
_FEWEST, _MOST = 16, 128  # cells on a side; a pyramid's coarsest level spans 16
_WIDEST_BLUR = 100


def layout_of(video: Video, grid: Any = None) -> Layout:
    """By default, about as many cells as the published 40×30, as nearly square as they can be."""
    if grid is None:
        side = min(math.sqrt(video.width * video.height / _CELLS), min(video.width, video.height) / _FEWEST)
        grid = [min(round(length / side), _MOST) for length in (video.width, video.height)]
    elif np.shape(grid) != (2,) or not all(
        isinstance(n, Integral) and _FEWEST <= int(n) <= _MOST for n in grid
    ):
        raise InputError(f"grid must be (columns, rows), each from {_FEWEST} to {_MOST}, not {grid!r}.")
    return Layout(int(grid[0]), int(grid[1]), video.width, video.height, video.frame_rate, video.name)


def cell_centres(cells: int, length: float) -> np.ndarray:
    return (np.arange(cells) + 0.5) * length / cells


def check_blur(blur: Any) -> None:
    if not (isinstance(blur, Real) and 0 <= float(blur) <= _WIDEST_BLUR):
        raise InputError(f"blur must be a Gaussian's σ in cells, from 0 to {_WIDEST_BLUR}, not {blur!r}.")


def blurred(maps: np.ndarray, blur: float | Sequence[float]) -> np.ndarray:
    """A Gaussian blur of the last two axes, by a σ for both or each. Edges reflect, to favour no place."""
    return gaussian_filter(maps, blur, mode="reflect", axes=(-2, -1)) if np.any(blur) else maps
