"""The saccades that are scored: when each began, where it landed, and where the others were looking."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from surprise_ppl.errors import InputError
from surprise_ppl.vision.gaze.clock import Offsets, check_clock
from surprise_ppl.vision.gaze.recordings import MISSING, OTHER_EVENT, REPEATED, Recording, recordings_of
from surprise_ppl.vision.gaze.saccades import saccades_in
from surprise_ppl.vision.gaze.screen import Screen
from surprise_ppl.vision.gaze.tables import Format

NO_MAPS, OFF_CLOCK, OFF_FRAME = "on a clip that has no maps", "outside the clip's time", "outside the frame"
FIRST, EARLY, SHORT, SCORED = "the first fixation", "before `start`", "under `min_amplitude`", "scored"
SAMPLES = "samples searched for saccades"
FAULTS = (NO_MAPS, MISSING, REPEATED, OTHER_EVENT, OFF_CLOCK, OFF_FRAME)
FATES = (*FAULTS, FIRST, EARLY, SHORT, SCORED, SAMPLES)

_DISC_DEGREES = 5.6
_DISC_CELLS = 8  # across, where degrees are unknown: a fifth of the width of a 4:3 frame


@dataclass(frozen=True)
class Criteria:
    min_amplitude: float  # pixels
    start: float  # seconds
    lead: float  # how long before a fixation its saccade began, where only fixations are known


@dataclass(frozen=True)
class Landings:
    """Those of one clip. Every array has a row for each."""

    screen: Screen
    radius: float  # of the paper's disc, in pixels
    onset: np.ndarray
    position: np.ndarray  # (landing, 2): x and y
    others: np.ndarray  # (landing, recording, 2): gaze at that moment; NaN if unknown, or the observer's own
    fates: Counter[str]
    offsets: Offsets  # with a row of `suspected` for each landing

    def __len__(self) -> int:
        return len(self.onset)

    @property
    def relative(self) -> np.ndarray:
        return self.screen.relative(*self.position.T)


def find_landings(
    rows: pd.DataFrame, clip: str, screen: Screen, written: Format, criteria: Criteria
) -> Landings:
    recordings, fates = recordings_of(rows, clip, screen, written)
    offsets = check_clock(recordings, clip, screen, written)
    degree = written.degree(clip)
    if degree and not 1 <= screen.width / degree <= 360:
        raise InputError(
            f"With pixels_per_degree={degree:g}, {clip!r} would be {screen.width / degree:.3g}° wide. "
            "Give the number of the video's pixels in one degree, which is often 20 to 60."
        )
    fates[SAMPLES] = sum(len(recording.time) for recording in recordings if recording.sampled)
    moves = pd.concat(
        (saccades_in(own, degree) if own.sampled else _arrivals(own, criteria.lead)).assign(recording=at)
        for at, own in enumerate(recordings)
    )
    end, amplitude = moves["end"].to_numpy(), moves["amplitude"].to_numpy()
    kept = np.ones(len(moves), bool)
    for fate, unwanted in {
        OFF_CLOCK: (end < screen.start) | (end >= screen.duration),
        OFF_FRAME: ~screen.contains(moves["x"].to_numpy(), moves["y"].to_numpy()),
        FIRST: np.isnan(amplitude),
        EARLY: (end < screen.start + criteria.start) | (moves["onset"].to_numpy() < screen.start),
        SHORT: amplitude < criteria.min_amplitude,
    }.items():
        fates[fate] = int((kept & unwanted).sum())
        kept &= ~unwanted
    moves = moves[kept].sort_values("onset", kind="stable")  # so that maps are read in order
    fates[SCORED] = len(moves)
    others = gaze_at(recordings, moves["end"].to_numpy())
    others[moves["observer"].to_numpy()[:, None] == [own.observer for own in recordings]] = np.nan
    across = _DISC_DEGREES * degree if degree else _DISC_CELLS * screen.cell
    onset, position = moves["onset"].to_numpy(), moves[["x", "y"]].to_numpy()
    offsets = offsets._replace(suspected=offsets.suspected[moves["recording"].to_numpy()])
    return Landings(screen, across / 2, onset, position, others, fates, offsets)


def gaze_at(recordings: Sequence[Recording], times: np.ndarray) -> np.ndarray:
    """(time, recording, 2)"""
    return np.stack([recording.at(times) for recording in recordings], axis=1)


def _arrivals(fixations: Recording, lead: float) -> pd.DataFrame:
    x, y = fixations.position.T
    amplitude = np.hypot(np.diff(x, prepend=np.nan), np.diff(y, prepend=np.nan))
    times = {"onset": fixations.time - lead, "end": fixations.time}
    return pd.DataFrame({"observer": fixations.observer, **times, "x": x, "y": y, "amplitude": amplitude})
