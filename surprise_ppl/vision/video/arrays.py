"""Frames that are already in memory."""

import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np

from surprise_ppl.errors import InputError
from surprise_ppl.vision.extra import require
from surprise_ppl.vision.video.base import Frame, Size

_USUAL_RATE = 30.0


class ArrayVideo:
    name = "the array of frames"

    def __init__(self, frames: Any, frame_rate: float | None, times: Any) -> None:
        self._frames = _checked_frames(frames)
        self.faults: list[str] = []
        self.expected_frames, self.height, self.width = self._frames.shape[:3]
        self._times, self.frame_rate = _timing(self.expected_frames, frame_rate, times)

    def frames(self, sizes: Sequence[Size]) -> Iterator[Frame]:
        for time, picture in zip(self._times, self._frames, strict=True):
            yield Frame(time, 1 / self.frame_rate, {size: _resized(picture, size) for size in sizes})


def _checked_frames(given: Any) -> np.ndarray:
    expected = "Expected the path of a video, or a (frame, height, width, 3) array of uint8 RGB values"
    try:
        frames = np.asarray(given)
    except ValueError as error:
        raise InputError(f"{expected}, but the frames differ in shape.") from error
    if frames.ndim == 0:
        raise InputError(f"{expected}, not {type(given).__name__}.")
    if frames.ndim != 4 or frames.shape[-1] != 3:
        grey = frames.ndim == 3 and frames.shape[-1] > 4
        cure = " For grey frames use np.stack([frames] * 3, axis=-1)." if grey else ""
        raise InputError(f"{expected}, not an array of shape {frames.shape}.{cure}")
    if frames.dtype != np.uint8:
        raise InputError(f"{expected}, not {frames.dtype}. Scale them to 0–255 and use .astype('uint8').")
    if not len(frames):
        raise InputError("The array of frames is empty.")
    return frames


def _timing(count: int, frame_rate: float | None, times: Any) -> tuple[np.ndarray, float]:
    if times is None:
        rate = _USUAL_RATE if frame_rate is None else frame_rate
        if not (isinstance(rate, Real) and 0 < rate < math.inf):
            raise InputError(f"frame_rate must be a positive number of frames a second, not {rate!r}.")
        return np.arange(count) / rate, float(rate)
    if frame_rate is not None:
        raise InputError("Give frame_rate or times, not both.")
    seconds = np.asarray(times)
    if seconds.shape != (count,) or seconds.dtype.kind not in "fiu":
        raise InputError(f"times must hold one number of seconds for each of the {count} frames.")
    seconds = seconds.astype(float)
    if (wrong := ~(np.isfinite(seconds) & (np.diff(seconds, prepend=-np.inf) > 0))).any():
        raise InputError(f"times must increase, but frame {wrong.argmax()} has {seconds[wrong.argmax()]:g}.")
    return seconds, float((count - 1) / np.ptp(seconds)) if count > 1 else _USUAL_RATE


def _resized(picture: np.ndarray, size: Size) -> np.ndarray:
    if picture.shape[1::-1] == size:
        return picture
    frame = require("av").VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
    return frame.reformat(*size, threads=1).to_ndarray()
