"""The scene model, and its variants that have names."""

# ruff: noqa: RUF009 - the defaults are frozen

import math
from dataclasses import dataclass, replace
from os import PathLike

import numpy as np

from surprise_ppl.errors import InputError
from surprise_ppl.vision.models.base import Layout, MapModel, Mapper
from surprise_ppl.vision.scene.appearance import Appearance, scored
from surprise_ppl.vision.scene.features import Dinov2, Features, Filters
from surprise_ppl.vision.scene.observers import ChangeBelief, NoBelief, Observer, SceneBelief
from surprise_ppl.vision.scene.pictures import pooled
from surprise_ppl.vision.scene.settings import check_ranges
from surprise_ppl.vision.scene.tracking import Tracker
from surprise_ppl.vision.video.base import Size

_PIXELS = 640 * 360
_SHORTEST, _LONGEST = 128, 1792  # sides on which the search for flow works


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
