"""The other observers' gaze, as a measure of agreement and as the map that sets a ceiling on scores."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import hypergeom

from surprise_ppl.data.cells import spell
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.vision.gaze.clock import check_clock, uncertain_clock
from surprise_ppl.vision.gaze.recordings import STANDARD_GRID, Screen, recordings_of
from surprise_ppl.vision.gaze.saccades import Landings, gaze_at
from surprise_ppl.vision.gaze.tables import GazeFormat, GazeTables, read_gaze, rows_by_clip
from surprise_ppl.vision.models import Layout, MapModel, Mapper, cell_centres

OTHER_OBSERVERS = "other_observers"


def agreement_weights(landings: Landings, panel: int) -> np.ndarray:
    """The probability (level, landing) that at least 1, 2, … of a panel look within the landing's disc.

    The panel is the saccade's own observer and others drawn at random, so a level means the same however
    many people watched. A panel that holds everybody gives weights of 0 and 1.
    """
    distance = np.linalg.norm(landings.others - landings.position[:, None], axis=-1)
    counts = np.stack([np.isfinite(distance).sum(axis=1), (distance <= landings.radius).sum(axis=1)])
    (watching, near), kind = np.unique(counts, axis=1, return_inverse=True)
    chance = hypergeom(np.maximum(watching, 1), near, np.minimum(panel - 1, watching))
    return chance.sf(np.arange(panel)[:, None] - 1)[:, kind]


def gaze_density(gaze: np.ndarray, screen: Screen, shape: tuple[int, int] = STANDARD_GRID) -> np.ndarray:
    """Maps (time, y, x) with a Gaussian one cell wide at each known position of gaze (time, recording, 2)."""

    def bumps(centres: np.ndarray, length: float, cells: int) -> np.ndarray:
        offsets = cell_centres(cells, length) - centres[..., None]
        return np.nan_to_num(np.exp(-0.5 * (offsets / screen.cell) ** 2))

    down, across = bumps(gaze[..., 1], screen.height, shape[0]), bumps(gaze[..., 0], screen.width, shape[1])
    return down.swapaxes(1, 2) @ across


class OtherObservers(MapModel):
    """Maps with a Gaussian wherever an observer is looking, except the one to `leave_out`.

    The video's file names its clip, unless `clip` does. `reading` is as in `score_gaze`.
    """

    name = OTHER_OBSERVERS
    units = "observers"

    def __init__(self, gaze: GazeTables, leave_out: Any = None, clip: Any = None, **reading: Any) -> None:
        self._gaze, self._leave_out, self._clip, self._format = gaze, leave_out, clip, GazeFormat.of(reading)

    def frame_size(self, layout: Layout) -> tuple[int, int]:
        return layout.columns, layout.rows  # the pictures are not used

    def start(self, layout: Layout) -> Mapper:
        screen, clip = Screen(layout.width, layout.height, np.inf), "clip"
        if Path(layout.name).is_file():
            screen, clip = Screen.of_video(layout.name), Path(layout.name).stem
        clip = clip if self._clip is None else spell(self._clip)
        rows = rows_by_clip(read_gaze(self._gaze, self._format, clip), [clip])[clip]
        recordings, _ = recordings_of(rows, clip, screen, self._format)
        if check_clock(recordings, clip, screen, self._format).suspected.any():
            raise uncertain_clock(clip, screen)
        observers = {recording.observer for recording in recordings}
        if self._leave_out is not None:
            if (left_out := spell(self._leave_out)) not in observers:
                raise InputError(
                    f"{clip!r} has no observer {left_out!r}. {suggest(left_out, sorted(observers))}"
                )
            recordings = [recording for recording in recordings if recording.observer != left_out]
        if not recordings:
            raise InputError(f"{clip!r} has no other observer.")
        return lambda frames, times: gaze_density(
            gaze_at(recordings, times), screen, (layout.rows, layout.columns)
        )
