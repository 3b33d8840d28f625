"""What a map model is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from surprise_ppl.vision.video.base import Size

CELL = 16  # pixels on a cell's side, at the size at which models see frames unless they ask for another


class Layout(NamedTuple):
    """A video, and the grid of cells that covers its whole picture."""

    columns: int
    rows: int
    width: int  # displayed pixels
    height: int
    frame_rate: float  # on average
    name: str = "the video"  # its path, for a file


# Called on consecutive chunks of a few frames: (frame, height, width, 3) uint8 RGB and times in seconds.
# It keeps what it needs of the past, and returns (frame, rows, columns) maps, or
# (frame, channel, rows, columns) if its model has channels.
type Mapper = Callable[[np.ndarray, np.ndarray], Any]


class MapModel(ABC):
    """A way to turn frames into maps. It holds settings only, so one object can serve many videos."""

    name: ClassVar[str]
    units: ClassVar[str] = "arbitrary units"
    channels: tuple[str, ...] = ()  # if there are any, the map is their mean

    def frame_size(self, layout: Layout) -> Size:
        """The width and height to which frames are scaled for this model."""
        return CELL * layout.columns, CELL * layout.rows

    @abstractmethod
    def start(self, layout: Layout) -> Mapper:
        """A mapper that has seen nothing yet."""
