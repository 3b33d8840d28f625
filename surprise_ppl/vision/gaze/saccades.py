"""The saccades that are scored: when each began and where it landed.

A table of fixations gives them directly. In raw samples they are found by REMoDNaV, which allows for smooth
pursuit.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.ndimage import maximum_filter1d

from surprise_ppl.errors import InputError
from surprise_ppl.vision import require
from surprise_ppl.vision.gaze.clock import Offsets, check_clock
from surprise_ppl.vision.gaze.recordings import (
    MISSING,
    OTHER_EVENT,
    REPEATED,
    Recording,
    Screen,
    recordings_of,
)
from surprise_ppl.vision.gaze.tables import GazeFormat, GazeTables, read_gaze

NO_MAPS, OFF_CLOCK, OFF_FRAME = "on a clip that has no maps", "outside the clip's time", "outside the frame"
FIRST, EARLY, SHORT, SCORED = "the first fixation", "before `start`", "under `min_amplitude`", "scored"
SAMPLES = "samples searched for saccades"
FAULTS = (NO_MAPS, MISSING, REPEATED, OTHER_EVENT, OFF_CLOCK, OFF_FRAME)
FATES = (*FAULTS, FIRST, EARLY, SHORT, SCORED, SAMPLES)

_DISC_DEGREES = 5.6
_DISC_CELLS = 8  # across, where degrees are unknown: a fifth of the width of a 4:3 frame

_COLUMNS = ["onset", "end", "x", "y", "amplitude"]
_SLOWEST, _FASTEST = 45, 5000  # samples a second
_MOST_SAMPLES = 20_000_000
_SMOOTHING = 0.019  # s; REMoDNaV's own
_LONGEST_BRIDGED = 0.02  # s; a longer gap is a blink
_EYELID = 0.05  # s; this close to a blink, the moving lid looks like a saccade
_MARGIN = 0.1  # s


@dataclass(frozen=True)
class Criteria:
    min_amplitude: float  # pixels
    start: float  # seconds
    lead: float  # how long before a fixation its saccade began, where only fixations are known


@dataclass(frozen=True)
class Landings:
    """The scored saccades of one clip. Every array has a row for each saccade."""

    screen: Screen
    radius: float  # of the paper's disc, in pixels
    onset: np.ndarray
    position: np.ndarray  # (landing, 2): x and y
    others: np.ndarray  # (landing, recording, 2): gaze at that moment; NaN if unknown, or the observer's own
    fates: Counter[str]  # how many rows or saccades were scored, or dropped for each reason
    offsets: Offsets  # with a row of `suspected` for each landing

    def __len__(self) -> int:
        return len(self.onset)

    @property
    def relative(self) -> np.ndarray:
        return self.screen.relative(*self.position.T)


def find_landings(
    rows: pd.DataFrame, clip: str, screen: Screen, gaze_format: GazeFormat, criteria: Criteria
) -> Landings:
    recordings, fates = recordings_of(rows, clip, screen, gaze_format)
    offsets = check_clock(recordings, clip, screen, gaze_format)
    degree = gaze_format.degree(clip)
    if degree and not 1 <= screen.width / degree <= 360:
        raise InputError(
            f"With pixels_per_degree={degree:g}, {clip!r} would be {screen.width / degree:.3g}° wide. "
            "Give the number of the video's pixels in one degree, which is often 20 to 60."
        )
    fates[SAMPLES] = sum(len(recording.time) for recording in recordings if recording.sampled)
    moves = pd.concat(
        (saccades_in(own, degree) if own.sampled else _saccades_between(own, criteria.lead)).assign(
            recording=at
        )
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
    """Each recording's gaze position at each time, with axes (time, recording, 2)."""
    return np.stack([recording.at(times) for recording in recordings], axis=1)


def _saccades_between(fixations: Recording, lead: float) -> pd.DataFrame:
    x, y = fixations.position.T
    amplitude = np.hypot(np.diff(x, prepend=np.nan), np.diff(y, prepend=np.nan))
    times = {"onset": fixations.time - lead, "end": fixations.time}
    return pd.DataFrame({"observer": fixations.observer, **times, "x": x, "y": y, "amplitude": amplitude})


def detect_saccades(samples: GazeTables, pixels_per_degree: Any, **reading: Any) -> pd.DataFrame:
    """A row for each saccade: clip, observer, onset and end (s), where it landed, and its amplitude.

    Positions stay in the table's units, as does `pixels_per_degree`. `reading` is as in `score_gaze`.
    """
    gaze_format = GazeFormat.of({**reading, "pixels_per_degree": pixels_per_degree, "kind": "samples"})
    if gaze_format.video_box is not None:
        raise InputError("`video_box` needs a video. Leave it out: saccades are given in the table's units.")
    found = [
        saccades_in(recording, gaze_format.degree(clip)).assign(clip=clip)
        for clip, rows in read_gaze(samples, gaze_format).groupby("clip")
        for recording in recordings_of(rows, clip, None, gaze_format)[0]
    ]
    return pd.concat(found, ignore_index=True)[["clip", "observer", "viewing", *_COLUMNS]]


def saccades_in(samples: Recording, degree: float | None) -> pd.DataFrame:
    if degree is None:
        raise InputError(
            f"{samples.place} holds raw samples, and finding their saccades needs `pixels_per_degree`. "
            "If the rows are fixations, give kind='fixations'."
        )
    found = _detected(samples, degree) if np.ptp(samples.time) > _MARGIN else []
    return pd.DataFrame(found, columns=_COLUMNS, dtype=float).assign(
        observer=samples.observer, viewing=samples.viewing
    )


def _detected(samples: Recording, degree: float) -> list[tuple[float, ...]]:
    time, position, rate = _evenly_spaced(samples)
    # The smoother needs an odd number of samples. Three, with its parabola, would change nothing.
    window = int(_SMOOTHING * rate) | 1
    # REMoDNaV logs every blink's jump in position, and takes medians of stretches that hold no data.
    logging.getLogger("remodnav").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        classifier = require("remodnav").EyegazeClassifier(1 / degree, rate)
        prepared = classifier.preproc(
            np.rec.fromarrays(position.T, names="x,y"), savgol_length=(window + 0.5) / rate * (window > 3)
        )
        events = classifier(prepared)
    blinking = maximum_filter1d(np.isnan(position[:, 0]), 2 * round(_EYELID * rate) + 1)
    return [
        (time + e["start_time"], time + e["end_time"], e["end_x"], e["end_y"], e["amp"] * degree)
        for e in events
        if e["label"] in ("SACC", "ISAC")
        and not blinking[round(e["start_time"] * rate) : round(e["end_time"] * rate)].any()
    ]


def _evenly_spaced(samples: Recording) -> tuple[float, np.ndarray, float]:
    """Resample to a regular clock. Return its first time, the positions with NaN in blinks, and its rate."""
    gaps = np.diff(samples.time)
    # A mean, since times rounded to the millisecond make a 300 Hz tracker's median gap 3 ms.
    step = gaps[gaps < 1.6 * np.median(gaps)].mean()
    if not _SLOWEST <= 1 / step <= _FASTEST or np.ptp(samples.time) / step > _MOST_SAMPLES:
        raise InputError(
            f"{samples.place} has {1 / step:.3g} samples a second for {np.ptp(samples.time):g} s. Finding "
            f"saccades needs {_SLOWEST} to {_FASTEST:,} a second, and at most {_MOST_SAMPLES:,} in all. "
            "Check `time_unit`, or give kind='fixations' if the rows are fixations."
        )
    # The margins repeat the end samples, because the smoother fails on a blink near either end.
    margin = round(_MARGIN / step)
    time = samples.time[0] + step * np.arange(-margin, round(np.ptp(samples.time) / step) + margin + 1)
    position = np.stack([np.interp(time, samples.time, axis) for axis in samples.position.T], axis=1)
    around = np.r_[0, gaps, 0][np.searchsorted(samples.time, time)]
    position[around > max(_LONGEST_BRIDGED, 1.6 * step)] = np.nan
    return time[0], position, 1 / step
