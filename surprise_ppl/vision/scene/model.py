"""The scene model, which maps surprise at appearance and at the change that optical flow leaves."""

# ruff: noqa: RUF009 - the defaults are frozen

import math
from dataclasses import dataclass, replace
from os import PathLike
from typing import NamedTuple

import numpy as np

from surprise_ppl.errors import InputError
from surprise_ppl.vision import require
from surprise_ppl.vision.models import Layout, MapModel, Mapper
from surprise_ppl.vision.scene.features import (
    Describer,
    Dinov2,
    Features,
    Filters,
    displaced,
    pooled,
    shrunk,
    with_inner_edges,
)
from surprise_ppl.vision.scene.observers import (
    ChangeBelief,
    NoBelief,
    Observer,
    SceneBelief,
    Scorer,
    check_ranges,
)
from surprise_ppl.vision.video import Size

_PIXELS = 640 * 360
_SHORTEST, _LONGEST = 128, 1792  # sides on which the search for flow works

_ROUNDING = 1e-6  # a frame that falls on a look's time belongs to that look

_PERSISTENCE = 0.05  # seconds over which change is averaged, so that frame rates and repeats matter little


@dataclass(frozen=True)
class Scene(MapModel):
    """How far each part of the picture would move two beliefs about the whole scene.

    Args:
        features: what describes each patch.
        observer: what scores the features, for the channel `appearance`.
        change_observer: what scores the change that optical flow leaves unexplained, for `change`.
        change_weight: of that channel, where appearance has 1.
        looks_per_second: how often the features are computed.
        field: the σ of the Gaussian over which a cell samples the picture, as a share of √(its area).
        weights: a folder, or a name on the model hub, in place of the network's own `weights`.
    """

    features: Features = Dinov2()
    observer: Observer = SceneBelief()
    change_observer: Observer = ChangeBelief()
    change_weight: float = 0.5
    looks_per_second: float = 5.0
    field: float = 0.04
    weights: str | PathLike[str] | None = None

    name = "scene"
    units = "nats"
    channels = ("appearance", "change")

    def __post_init__(self) -> None:
        check_ranges(self, change_weight=(0, 1e6), looks_per_second=(0.01, 1000), field=(0, 1))
        for name, kind in {"features": Features, "observer": Observer, "change_observer": Observer}.items():
            if not isinstance(given := getattr(self, name), kind):
                example = getattr(Scene, name)
                raise InputError(
                    f"{name} must be an object such as {type(example).__name__}(), not {given!r}."
                )
        if self.weights is not None:
            if not isinstance(self.features, Dinov2):
                raise InputError(
                    f"weights are for Dinov2, and these features are {type(self.features).__name__}."
                )
            object.__setattr__(self, "features", replace(self.features, weights=self.weights))

    def frame_size(self, layout: Layout) -> Size:
        scale = math.sqrt(_PIXELS / (layout.width * layout.height))
        width, height = (4 * round(side * scale / 4) for side in (layout.width, layout.height))
        return min(max(width, _SHORTEST), _LONGEST), min(max(height, _SHORTEST), _LONGEST)

    def start(self, layout: Layout) -> Mapper:
        track, change = Tracker((layout.columns, layout.rows)), self.change_observer.start()
        describe = self.features.start(layout)
        appearance = Appearance(describe, self.features.margin, self.observer.start(), self.looks_per_second)

        def channels(picture: np.ndarray, time: float) -> tuple[np.ndarray, np.ndarray]:
            movement = track(picture, time)
            changed = scored(change, movement.change[..., None], time)
            return appearance(picture, time, movement.flow), self.change_weight * changed

        def maps(frames: np.ndarray, times: np.ndarray) -> np.ndarray:
            sharp = np.array([channels(*frame) for frame in zip(frames, times.tolist(), strict=True)])
            return pooled(sharp, self.field, layout.width / layout.height)

        return maps


@dataclass(frozen=True)
class SceneShannon(Scene):
    """The same features and beliefs, with Shannon surprise in place of Bayesian surprise."""

    observer: Observer = SceneBelief(measure="shannon")
    change_observer: Observer = ChangeBelief(measure="shannon")
    change_weight: float = 8.0

    name = "scene_shannon"


@dataclass(frozen=True)
class SceneNoSurprise(Scene):
    """The same features with no surprise stage."""

    observer: Observer = NoBelief()
    change_observer: Observer = NoBelief()
    change_weight: float = 0.3

    name = "scene_no_surprise"
    units = "arbitrary units"


@dataclass(frozen=True)
class SceneFilters(Scene):
    """The scene model on features that need no weights."""

    features: Features = Filters()
    change_weight: float = 8.0

    name = "scene_filters"


def scored(scorer: Scorer, vectors: np.ndarray, time: float) -> np.ndarray:
    """Score vectors (rows, columns, dimensions), and check that there is a finite score for each."""
    rows, columns, dimensions = vectors.shape
    scores = np.asarray(scorer(vectors.reshape(-1, dimensions), time), np.float32)
    if scores.shape != (rows * columns,) or not np.isfinite(scores).all():
        raise InputError(
            f"At {time:g} s the observer did not give a finite score for each of {rows * columns} patches."
        )
    return scores.reshape(rows, columns)


class Appearance:
    """Scores the features a few times a second, and moves the scores with the optical flow in between."""

    def __init__(self, describe: Describer, margin: int, scorer: Scorer, looks_per_second: float) -> None:
        self._describe, self._margin, self._scorer, self._rate = describe, margin, scorer, looks_per_second
        self._origin: float | None = None
        self._look = -1

    def __call__(self, picture: np.ndarray, time: float, flow: np.ndarray) -> np.ndarray:
        self._origin = time if self._origin is None else self._origin
        look = math.floor((time - self._origin) * self._rate + _ROUNDING)
        if look > self._look:
            self._look, self._shift = look, np.zeros_like(flow)
            self._map = require("cv2").resize(self._scores(picture, time), flow.shape[1::-1])
        else:
            # Shifts are chained, since moving the map itself at every frame would blur it.
            self._shift = flow + displaced(self._shift, flow)
        return displaced(self._map, self._shift)

    def _scores(self, picture: np.ndarray, time: float) -> np.ndarray:
        vectors = np.asarray(self._describe(picture))
        if vectors.ndim != 3 or min(vectors.shape[:2]) <= 2 * self._margin or not np.isfinite(vectors).all():
            raise InputError(
                f"At {time:g} s the features are not finite (rows, columns, dimensions) vectors with patches "
                f"inside their margin. Their shape is {vectors.shape}."
            )
        return with_inner_edges(scored(self._scorer, vectors, time), self._margin)


class Movement(NamedTuple):
    """The optical flow and the change that it does not explain, on the map's cells."""

    flow: np.ndarray  # (rows, columns, 2): the offset in cells to where each thing was a frame ago
    change: np.ndarray  # (rows, columns): the difference in grey levels from the warped last frame


class Tracker:
    """Optical flow by dense inverse search (Kroeger et al. 2016), at half the frames' size."""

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
        """The error of the warped frame. Pixels that have just entered the picture get the mean error."""
        error = np.abs(grey - displaced(before.astype(np.float32), flow))
        height, width = grey.shape
        x = flow[..., 0] + np.arange(width, dtype=np.float32)
        y = flow[..., 1] + np.arange(height, dtype=np.float32)[:, None]
        error[(x < -0.5) | (x > width - 0.5) | (y < -0.5) | (y > height - 0.5)] = error.mean()
        return shrunk(error, self._grid)
