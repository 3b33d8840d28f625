"""Optical flow from frame to frame, and the change that it does not explain."""

import math
from typing import NamedTuple

import numpy as np

from surprise_ppl.vision.extra import require
from surprise_ppl.vision.scene.pictures import displaced, shrunk
from surprise_ppl.vision.video.base import Size

_PERSISTENCE = 0.05  # seconds over which change is averaged, so that frame rates and repeats matter little


class Movement(NamedTuple):
    """On the map's cells."""

    flow: np.ndarray  # (rows, columns, 2): the way, in cells, to where each thing was a frame ago
    change: np.ndarray  # (rows, columns): grey levels by which the frame differs from the last, moved along


class Tracker:
    """Dense inverse search (Kroeger et al. 2016), at half the frames' size."""

    def __init__(self, grid: Size) -> None:
        cv2 = require("cv2")
        self._search = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._search.setFinestScale(1)
        self._grid = grid
        self._last: tuple[np.ndarray, float] | None = None
        self._change = np.zeros(grid[::-1], np.float32)

    def __call__(self, picture: np.ndarray, time: float) -> Movement:
        cv2 = require("cv2")
        size = picture.shape[1] // 2, picture.shape[0] // 2
        grey = shrunk(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), size)
        before, then = self._last or (grey, time)
        self._last = grey, time
        flow = self._search.calc(grey, before, None)
        kept = math.exp((then - time) / _PERSISTENCE)
        self._change = kept * self._change + (1 - kept) * self._unexplained(grey, before, flow)
        cells_per_pixel = np.divide(self._grid, size, dtype=np.float32)
        return Movement(shrunk(flow, self._grid) * cells_per_pixel, self._change)

    def _unexplained(self, grey: np.ndarray, before: np.ndarray, flow: np.ndarray) -> np.ndarray:
        """What has just entered the picture has no past to differ from, and counts as average."""
        error = np.abs(grey - displaced(before.astype(np.float32), flow))
        height, width = grey.shape
        x = flow[..., 0] + np.arange(width, dtype=np.float32)
        y = flow[..., 1] + np.arange(height, dtype=np.float32)[:, None]
        error[(x < -0.5) | (x > width - 0.5) | (y < -0.5) | (y > height - 0.5)] = error.mean()
        return shrunk(error, self._grid)
