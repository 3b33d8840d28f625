"""Two maps that any model of gaze should beat."""

from dataclasses import dataclass

import numpy as np

from surprise_ppl.vision.grid import cell_centres
from surprise_ppl.vision.models.base import CELL, Layout, MapModel, Mapper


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
