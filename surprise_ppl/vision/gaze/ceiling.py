"""The other observers' gaze as a map model, to look at or to save. `score_gaze` needs only its name."""

from pathlib import Path
from typing import Any

import numpy as np

from surprise_ppl.data.cells import spell
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.vision.gaze.clips import screen_of
from surprise_ppl.vision.gaze.clock import check_clock, uncertain_clock
from surprise_ppl.vision.gaze.landings import gaze_at
from surprise_ppl.vision.gaze.others import OTHER_OBSERVERS, gaze_density
from surprise_ppl.vision.gaze.recordings import recordings_of
from surprise_ppl.vision.gaze.screen import Screen
from surprise_ppl.vision.gaze.tables import Format, GazeTables, read_gaze, rows_by_clip
from surprise_ppl.vision.models.base import Layout, MapModel, Mapper


class OtherObservers(MapModel):
    """A Gaussian wherever an observer is looking, except the one to `leave_out`.

    The video's file names its clip, unless `clip` does. `reading` is as in `score_gaze`.
    """

    name = OTHER_OBSERVERS
    units = "observers"

    def __init__(self, gaze: GazeTables, leave_out: Any = None, clip: Any = None, **reading: Any) -> None:
        self._gaze, self._leave_out, self._clip, self._written = gaze, leave_out, clip, Format.of(reading)

    def frame_size(self, layout: Layout) -> tuple[int, int]:
        return layout.columns, layout.rows  # the pictures are not used

    def start(self, layout: Layout) -> Mapper:
        screen, clip = Screen(layout.width, layout.height, np.inf), "clip"
        if Path(layout.name).is_file():
            screen, clip = screen_of(layout.name), Path(layout.name).stem
        clip = clip if self._clip is None else spell(self._clip)
        rows = rows_by_clip(read_gaze(self._gaze, self._written, clip), [clip])[clip]
        recordings, _ = recordings_of(rows, clip, screen, self._written)
        if check_clock(recordings, clip, screen, self._written).suspected.any():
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
