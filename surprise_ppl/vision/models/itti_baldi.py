"""Itti and Baldi's surprise, and the Shannon surprise of the same beliefs."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from surprise_ppl.checks import Checks
from surprise_ppl.vision.features.contrasts import CHANNELS, PAIRS, channel_means
from surprise_ppl.vision.features.stream import TICK, FeatureStream, in_parallel
from surprise_ppl.vision.models import cascade
from surprise_ppl.vision.models.base import Layout, MapModel, Mapper
from surprise_ppl.vision.video.chunks import CHUNK_FRAMES


@dataclass(frozen=True)
class IttiBaldi(MapModel):
    """Bayesian surprise in 72 feature maps, over space and five time scales.

    Args:
        forgetting: the share of a belief that is kept after 1/30 s.
        spatial_weight: of spatial surprise, where temporal surprise has 1.
        per_frame: take every frame to last 1/30 s, whatever its time, as the authors' toolkit does.
    """

    forgetting: float = 0.7
    spatial_weight: float = 0.1
    per_frame: bool = False

    name = "itti_baldi"
    units = "wows^(1/3)"
    channels = tuple(CHANNELS)
    measure: ClassVar = staticmethod(cascade.bayesian)

    def __post_init__(self) -> None:
        Checks().within(0.01, 0.999, forgetting=self.forgetting)
        Checks().nonnegative(spatial_weight=self.spatial_weight)

    def start(self, layout: Layout) -> Mapper:
        return _Watcher(self, layout)


@dataclass(frozen=True)
class Outlier(IttiBaldi):
    """The same features and beliefs, with Shannon surprise in place of Bayesian surprise."""

    name = "outlier"
    units = "bits^(1/3)"
    measure: ClassVar = staticmethod(cascade.shannon)


class _Watcher:
    def __init__(self, model: IttiBaldi, layout: Layout) -> None:
        self._model, self._features = model, FeatureStream()
        self._memories = [cascade.blank_memory(layout.rows, layout.columns)] * len(PAIRS)
        self._seen, self._last_time = 0, 0.0

    def __call__(self, frames: np.ndarray, times: np.ndarray) -> np.ndarray:
        model = self._model
        if model.per_frame:
            times = (self._seen + np.arange(len(frames))) * TICK
        gaps = np.diff(times, prepend=self._last_time if self._seen else times[0])
        padding = [len(frames) - 1] * (CHUNK_FRAMES - len(frames))
        order = [*range(len(frames)), *padding]
        elapsed = cascade.passage(gaps[order] / TICK, model.forgetting)
        settings = np.array([model.forgetting, model.spatial_weight], np.float32)
        features = self._features(frames, times)

        def follow(pair: int) -> np.ndarray:
            self._memories[pair], maps = cascade.watch(
                self._memories[pair],
                [features[k][pair] for k in order],
                elapsed,
                len(frames),
                settings,
                model.measure,
            )
            return channel_means(np.asarray(maps)[: len(frames)])

        maps = np.mean(in_parallel(follow, range(len(PAIRS))), axis=0)
        if not self._seen:  # flicker needs two frames
            maps[0, model.channels.index("flicker")] = 0
        self._seen, self._last_time = self._seen + len(frames), times[-1]
        return maps
