"""A clip's size and length, and the cells that a map divides it into."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr

from surprise_ppl.errors import InputError, listed

STANDARD_GRID = (30, 40)
_SAME_LENGTH = 0.1  # s


@dataclass(frozen=True)
class Screen:
    width: float  # pixels
    height: float
    duration: float  # seconds from the start of playback to the end of the last frame
    start: float = 0  # when the first frame appears, which is later than 0 if the sound begins first

    @classmethod
    def of(cls, maps: xr.DataArray, place: str) -> Self:
        if missing := [name for name in ("width", "height", "duration") if name not in maps.attrs]:
            raise InputError(
                f"{place} lack the attributes {listed(missing)}. Maps need the video's width and height "
                "in pixels, and its duration in seconds."
            )
        width, height, duration = (float(maps.attrs[name]) for name in ("width", "height", "duration"))
        return cls(width, height, duration, max(float(maps.attrs.get("start", 0)), 0))

    def __str__(self) -> str:
        return f"{self.width:g}×{self.height:g} pixels and {self.duration:g} s"

    def matches(self, other: Self) -> bool:
        same_size = (self.width, self.height) == (other.width, other.height)
        return same_size and abs(self.duration - other.duration) < _SAME_LENGTH

    @property
    def cell(self) -> float:
        """The side, in pixels, of a square 1/1200 of the frame: lengths in it suit any grid or video."""
        return float(np.sqrt(self.width * self.height / np.prod(STANDARD_GRID)))

    def spacing(self, shape: tuple[int, ...]) -> np.ndarray:
        """The height and width, in pixels, of a cell of maps whose last axes have this shape."""
        return np.array([self.height, self.width]) / shape[-2:]

    def contains(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (x >= 0) & (x <= self.width) & (y >= 0) & (y <= self.height)

    def relative(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """(point, 2): how far down and across the frame."""
        return np.stack([y / self.height, x / self.width], axis=-1)


def cells_at(relative: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The flat index of the cell under each point. The far edges belong to the last cells."""
    # Rounding first keeps a point on a boundary, such as 24/240 of 30 rows, in the cell that it starts.
    rows, columns = np.round(relative * shape[-2:], 9).astype(int).T
    return np.ravel_multi_index((rows, columns), shape[-2:], mode="clip")
