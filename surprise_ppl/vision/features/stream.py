"""Feature maps for consecutive chunks of a video."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from surprise_ppl.drivers.batching.devices import cores
from surprise_ppl.vision.features.contrasts import contrasts, finest_level

TICK = 1 / 30  # seconds: the frame interval for which the model's constants were set


def in_parallel(function: Callable, items: Iterable) -> list:
    """A frame's programs are too small for XLA to spread well, so each core takes whole ones."""
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(lambda item: jax.block_until_ready(function(item)), items))


class FeatureStream:
    """Flicker and motion compare a frame with the earlier one that is nearest to a tick before it."""

    def __init__(self) -> None:
        self._recent: deque[dict[str, Any]] = deque()

    def __call__(self, frames: np.ndarray, times: np.ndarray) -> list[list[Array]]:
        """For each frame and each pair of scales, (feature, rows, columns)."""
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
