"""Checks that gaze is timed from the start of its clip, and not by the eye tracker's own clock."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.errors import InputError
from surprise_ppl.vision.gaze.recordings import (
    VALUES_AT_ONCE,
    Recording,
    Screen,
    cells_at,
    frames_at,
    standardised,
)
from surprise_ppl.vision.gaze.tables import GazeFormat

if TYPE_CHECKING:
    from surprise_ppl.vision.gaze.saccades import Landings

_MOST_OUTSIDE = 0.5  # the share of a clip's gaze that may lie outside its time
_JITTER = 0.1  # seconds by which the clocks of a tracker and a display may differ
_SLACK = 0.5  # seconds by which a recording may begin or end late; also about the longest usual fixation
_MOST_OFFSETS = 200
_FEWEST_MOMENTS, _LEAST_T = 8, 6  # for maps to show an offset that the times do not suggest
_STATE_THE_ONSET = (
    "Give `clip_onset`, the time on the gaze's clock at which the clip began: a number, one for each clip, "
    "or the name of a column. If the times do count from the start of the clip, give clip_onset=0."
)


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
            ranges = landings[clip].offsets.suspected.T
            nss = _nss_by_offset(maps[clip], landings[clip], np.linspace(*ranges, _MOST_OFFSETS))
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
