"""Saccades in raw gaze samples, found by REMoDNaV, which allows for smooth pursuit."""

import logging
import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy.ndimage import maximum_filter1d

from surprise_ppl.errors import InputError
from surprise_ppl.vision.extra import require
from surprise_ppl.vision.gaze.recordings import Recording, recordings_of
from surprise_ppl.vision.gaze.tables import Format, GazeTables, read_gaze

_COLUMNS = ["onset", "end", "x", "y", "amplitude"]
_SLOWEST, _FASTEST = 45, 5000  # samples a second
_MOST_SAMPLES = 20_000_000
_SMOOTHING = 0.019  # s; REMoDNaV's own
_LONGEST_BRIDGED = 0.02  # s; a longer gap is a blink
_EYELID = 0.05  # s; this close to a blink, the moving lid looks like a saccade
_MARGIN = 0.1  # s


def detect_saccades(samples: GazeTables, pixels_per_degree: Any, **reading: Any) -> pd.DataFrame:
    """A row for each saccade: clip, observer, onset and end (s), where it landed, and its amplitude.

    Positions stay in the table's units, as does `pixels_per_degree`. `reading` is as in `score_gaze`.
    """
    written = Format.of({**reading, "pixels_per_degree": pixels_per_degree, "kind": "samples"})
    if written.video_box is not None:
        raise InputError("`video_box` needs a video. Leave it out: saccades are given in the table's units.")
    found = [
        saccades_in(recording, written.degree(clip)).assign(clip=clip)
        for clip, rows in read_gaze(samples, written).groupby("clip")
        for recording in recordings_of(rows, clip, None, written)[0]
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
    """The first time, positions on a regular clock with NaN in blinks, and the clock's rate."""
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
