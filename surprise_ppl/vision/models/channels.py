"""One channel of the feature maps, with no surprise stage."""

from dataclasses import dataclass

import numpy as np

from surprise_ppl.vision.features.contrasts import CHANNELS
from surprise_ppl.vision.features.stream import FeatureStream
from surprise_ppl.vision.models.base import Layout, MapModel, Mapper


class _Channel(MapModel):
    """The mean of the channel's centre–surround maps."""

    def start(self, layout: Layout) -> Mapper:
        features = FeatureStream()
        return lambda frames, times: np.array(features(frames, times))[:, :, CHANNELS[self.name]].mean((1, 2))


@dataclass(frozen=True)
class Colour(_Channel):
    name = "colour"


@dataclass(frozen=True)
class Intensity(_Channel):
    name = "intensity"


@dataclass(frozen=True)
class Flicker(_Channel):
    name = "flicker"


@dataclass(frozen=True)
class Motion(_Channel):
    name = "motion"
