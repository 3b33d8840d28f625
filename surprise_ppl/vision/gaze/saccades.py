"""The saccades that are scored, and checks that they are timed from the start of their clip.

A table of fixations gives them directly. In raw samples they are found by REMoDNaV, which allows for smooth
pursuit.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.ndimage import maximum_filter1d

from surprise_ppl.errors import InputError
from surprise_ppl.vision import require
from surprise_ppl.vision.gaze.recordings import (
    MISSING,
    OTHER_EVENT,
    REPEATED,
    VALUES_AT_ONCE,
    GazeFormat,
    GazeTables,
    Recording,
    Screen,
    cells_at,
    frames_at,
    read_gaze,
    recordings_of,
    standardised,
)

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


_MOST_OUTSIDE = 0.5  # the share of a clip's gaze that may lie outside its time
_JITTER = 0.1  # seconds by which the clocks of a tracker and a display may differ
_SLACK = 0.5  # seconds by which a recording may begin or end late; also about the longest usual fixation
_MOST_OFFSETS = 200
_FEWEST_MOMENTS, _LEAST_T = 8, 6  # for maps to show an offset that the times do not suggest
_STATE_THE_ONSET = (
    "Give `clip_onset`, the time on the gaze's clock at which the clip began: a number, one for each clip, "
    "or the name of a column. If the times do count from the start of the clip, give clip_onset=0."
)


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


class Offsets(NamedTuple):
    """The times other than zero at which the clip may have begun on the gaze's clock, as ranges.

    A recording from 0 to 12 s of a 10 s clip either began early or ended late, so an offset is `suspected`.
    One from 3 to 8 s is more likely just short, but would also fit with any offset that is `possible`.
    """

    suspected: np.ndarray  # (recording, 2), with zeros where there is no suspicion
    possible: tuple[float, float] = (0, 0)


def check_clock(
    recordings: Sequence[Recording], clip: str, screen: Screen, gaze_format: GazeFormat
) -> Offsets:
    """Refuse recordings whose times show that their clock is not the clip's, and return what is unsure."""

    def refuse(suspects: Sequence[Recording], finding: str) -> InputError:
        first, last = min(own.time[0] for own in suspects), max(own.time[-1] for own in suspects)
        units = "" if gaze_format.time_unit else " Give time_unit='ms' for milliseconds."
        return InputError(
            f"{suspects[0].place}{' and others' * (len(suspects) > 1)}: gaze on {clip!r} ({screen}) runs "
            f"from {first:g} to {last:g} s, so {finding}. Time must count from the first frame, or from the "
            f"sound if that begins earlier. {_STATE_THE_ONSET}{units * bool(last > 10 * screen.duration)}"
        )

    outside = [(own.time < 0) | (own.time >= screen.duration) for own in recordings]
    stated = gaze_format.clip_onset is not None
    share = np.concatenate(outside).mean()
    if share == 1 or (share > _MOST_OUTSIDE and not (stated and gaze_format.time_unit)):
        both = " (if that is intended, state both `time_unit` and `clip_onset`)" * bool(share < 1)
        raise refuse(recordings, f"{share:.0%} of it is outside the clip{both}")
    for own, rows in zip(recordings, outside, strict=True):
        if len(rows) > 1 and rows.all():
            raise refuse([own], "all of it is outside the clip")
    suspected = np.zeros((len(recordings), 2))
    if stated:
        return Offsets(suspected)

    # One stray row beyond either end of the clip is no evidence, so the next row in is used there.
    first, second, last_but_one, last = np.array(
        [own.time.take([0, 1, len(own.time) - 2, len(own.time) - 1], mode="clip") for own in recordings]
    ).T
    late, overrun = first - screen.start, last_but_one - screen.duration
    if min(late.min(), overrun.max()) > _JITTER:
        raise refuse(recordings, "it begins after the clip does and ends after it too")
    pause = _JITTER if recordings[0].sampled else _SLACK
    early, shortfall = -second, screen.duration - last
    if early.max() > _JITTER and pause < shortfall.min() < early.max() + 2 * pause:
        raise refuse(recordings, "it begins before the clip does and ends before it too")

    # A viewing can also have a clock of its own, which shows against the study's usual margins.
    usual_overrun = np.median(overrun[late <= _SLACK]).clip(0) if (late <= _SLACK).any() else 0
    usual_lead = np.median(early[shortfall <= _SLACK]).clip(0) if (shortfall <= _SLACK).any() else 0
    shifts = np.maximum(np.minimum(late, overrun - usual_overrun), np.minimum(early - usual_lead, shortfall))
    if shifts.max() > _SLACK:
        raise refuse([recordings[shifts.argmax()]], "both its start and its end are displaced")

    # A tracker's own clock is never negative, so negative times were counted from some event.
    outlasts = (first >= 0) & (overrun > _SLACK)
    suspected[outlasts] = np.stack([np.full_like(last, _SLACK), last - screen.duration + pause], 1)[outlasts]
    if screen.start > _JITTER:  # The times may count from the first frame of a video that starts late.
        suspected[(late < -_JITTER) & (shortfall > screen.start - _JITTER)] = -screen.start
    return Offsets(suspected, (min(-shortfall.min(), 0), max(late.min(), 0)))


def check_clock_against_maps(
    maps: Mapping[str, list[xr.DataArray]], landings: Mapping[str, Landings]
) -> None:
    """Settle what `check_clock` left unsure by each model's NSS with the gaze moved in time.

    Suspected offsets must all fit worse than none, by the model that depends most on them. A possible offset
    is taken as real only if it doubles the best NSS, and does so consistently through the clip.
    """
    if suspects := [clip for clip in maps if landings[clip].offsets.suspected.any()]:
        gains = []
        for clip in suspects:
            first, last = landings[clip].offsets.suspected.T
            nss = _nss_by_offset(maps[clip], landings[clip], np.linspace(first, last, _MOST_OFFSETS))
            gains.append(np.nansum(nss[:, 1:] - nss[:, :1], axis=2))
        if max(np.sum(gains, axis=0).max(axis=1), key=abs, default=1) > 0:
            raise uncertain_clock(suspects[0], landings[suspects[0]].screen)
    for clip, models in maps.items():
        own = landings[clip]
        offsets = np.linspace(*own.offsets.possible, _MOST_OFFSETS)
        offsets, moments = offsets[np.abs(offsets) >= _SLACK], own.onset // _SLACK
        if not (models and len(offsets) and len(set(moments)) >= _FEWEST_MOMENTS):
            continue
        nss = np.nan_to_num(_nss_by_offset(models, own, offsets[:, None]))
        means = nss.mean(axis=2)
        model, best = np.unravel_index(means.argmax(), means.shape)
        # Observers look at the same things at the same times, so each moment counts once.
        gain = pd.Series(nss[model, best] - nss[model, 0]).groupby(moments).mean()
        if means[model, best] > 2 * means[:, 0].max() and gain.mean() > _LEAST_T * gain.sem() + 1e-9:
            raise InputError(
                f"The gaze on {clip!r} fits far better if the clip began at {offsets[best - 1]:.1f} s "
                f"on its clock: the maps' NSS is then {means[model, best]:.2f}, not {means[model, 0]:.2f}. "
                f"{_STATE_THE_ONSET}"
            )


def _nss_by_offset(models: list[xr.DataArray], landings: Landings, offsets: np.ndarray) -> np.ndarray:
    """(model, 1 + offset, landing): NSS with no offset and then with each, or NaN before the first frame."""
    times = np.vstack([landings.onset, landings.onset - offsets])
    nss = np.full((len(models), *times.shape), np.nan)
    for maps, scores in zip(models, nss, strict=True):
        frames = frames_at(maps, times)
        cells = np.broadcast_to(cells_at(landings.relative, maps.shape), frames.shape)
        step = max(1, VALUES_AT_ONCE * len(maps) // maps.size)
        for first in range(0, len(maps), step):
            standard = standardised(maps[first : first + step].values.astype(float))
            inside = (frames >= first) & (frames < first + step)
            scores[inside] = standard[frames[inside] - first, cells[inside]]
    return nss


def uncertain_clock(clip: str, screen: Screen) -> InputError:
    """The error for recordings that `check_clock` suspected, if nothing else confirms their clock."""
    late = f", whose first frame comes {screen.start:g} s after its sound" * (screen.start > _JITTER)
    return InputError(
        f"The gaze on {clip!r} ({screen}{late}) and the clip differ in length, and no maps confirm that "
        f"the two began together. It may be on the recording's clock. {_STATE_THE_ONSET}"
    )
