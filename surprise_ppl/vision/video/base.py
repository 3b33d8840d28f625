"""What a source of frames offers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

type Size = tuple[int, int]  # width, height


class Frame(NamedTuple):
    time: float  # seconds since playback began
    duration: float  # as the source states it; only the last frame's is not implied by the times
    pictures: dict[Size, np.ndarray]  # (height, width, 3) uint8 RGB, at each size that was asked for


class Video(Protocol):
    name: str
    width: int  # as displayed: after rotation, in square pixels
    height: int
    frame_rate: float  # on average
    expected_frames: int
    faults: list[str]  # damage that has been passed over so far, in words

    def frames(self, sizes: Sequence[Size]) -> Iterator[Frame]:
        """Every frame, in the order of display."""
