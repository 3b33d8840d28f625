"""The interface of a map model, the grid of cells, the names of the built-in models, and two baselines."""

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.vision.video import Size, Video

CELL = 16  # pixels on a cell's side, at the size at which models see frames unless they ask for another

# Called on consecutive chunks of a few frames: (frame, height, width, 3) uint8 RGB and times in seconds.
# It keeps what it needs of the past, and returns (frame, rows, columns) maps, or
# (frame, channel, rows, columns) if its model has channels.
type Mapper = Callable[[np.ndarray, np.ndarray], Any]

_CELLS = 40 * 30
_FEWEST, _MOST = 16, 128  # cells on a side; a pyramid's coarsest level spans 16
_WIDEST_BLUR = 100

# Where each class lives, under surprise_ppl.vision. A name stands for its class with default settings.
MODELS = {
    "itti_baldi": "itti_baldi:IttiBaldi",
    "variance": "comparators:Variance",
    "orientation": "comparators:Orientation",
    "entropy": "comparators:Entropy",
    "dct": "comparators:Dct",
    "colour": "comparators:Colour",
    "intensity": "comparators:Intensity",
    "flicker": "comparators:Flicker",
    "motion": "comparators:Motion",
    "saliency": "comparators:Saliency",
    "outlier": "itti_baldi:Outlier",
    "scene": "scene.model:Scene",
    "scene_filters": "scene.model:SceneFilters",
    "scene_shannon": "scene.model:SceneShannon",
    "scene_no_surprise": "scene.model:SceneNoSurprise",
    "frame_difference": "models:FrameDifference",
    "central_blob": "models:CentralBlob",
}


class Layout(NamedTuple):
    """A video's size and rate, and the grid of cells that covers its picture."""

    columns: int
    rows: int
    width: int  # displayed pixels
    height: int
    frame_rate: float  # on average
    name: str = "the video"  # its path, for a file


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
        """Return a new mapper for one pass over a video."""


def layout_of(video: Video, grid: Any = None) -> Layout:
    """Choose the grid. The default has about as many cells as the published 40×30, nearly square."""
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
    """Blur the last two axes by one σ or one for each. Edges reflect, so that no place is favoured."""
    return gaussian_filter(maps, blur, mode="reflect", axes=(-2, -1)) if np.any(blur) else maps


def model_class(name: str) -> type[MapModel]:
    if name not in MODELS:
        raise InputError(f"There is no map model {name!r}. {suggest(name, MODELS)}")
    module, attribute = MODELS[name].split(":")
    return getattr(importlib.import_module(f"surprise_ppl.vision.{module}"), attribute)


def resolve(model: str | MapModel) -> MapModel:
    if isinstance(model, MapModel):
        return model
    if not isinstance(model, str):
        raise InputError(f"A model is a name such as 'itti_baldi', or a MapModel object, not {model!r}.")
    return model_class(model)()


def by_label(given: Any) -> dict[str, Any]:
    """Turn one model, a list or a dict of them into a dict by label. Names are not resolved."""
    if isinstance(given, Mapping):
        models = {str(label): one for label, one in given.items()}
    else:
        several = given if isinstance(given, list | tuple) else [given]
        models = {getattr(one, "name", str(one)): one for one in several}
        if len(models) < len(several):
            raise InputError("Two of the models share a name. Give a dict, with a label for each.")
    if not models:
        raise InputError("No model was given.")
    return models


@dataclass(frozen=True)
class FrameDifference(MapModel):
    """The absolute change in intensity since the frame before, averaged over each cell."""

    name = "frame_difference"
    units = "grey levels"

    def start(self, layout: Layout) -> Mapper:
        previous = None

        def differences(frames: np.ndarray, times: np.ndarray) -> np.ndarray:
            nonlocal previous
            sums = frames[..., 0].astype(np.int16) + frames[..., 1] + frames[..., 2]
            change = np.abs(np.diff(sums, axis=0, prepend=sums[:1] if previous is None else previous))
            previous = sums[-1:]
            strips = change.reshape(len(frames), layout.rows, CELL, -1).sum(axis=2, dtype=np.int16)
            return strips.reshape(len(frames), layout.rows, layout.columns, CELL).mean(axis=3) / (3 * CELL)

        return differences


@dataclass(frozen=True)
class CentralBlob(MapModel):
    """A fixed Gaussian in the middle of the picture, whose σ is a quarter of each side."""

    name = "central_blob"

    def start(self, layout: Layout) -> Mapper:
        y, x = (cell_centres(count, 1) - 0.5 for count in (layout.rows, layout.columns))
        blob = np.exp(-(y[:, None] ** 2 + x**2) / (2 * 0.25**2))
        return lambda frames, times: np.broadcast_to(blob, (len(frames), *blob.shape))
