"""`score_gaze`: how well maps predict where saccades land."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import count
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.errors import InputError, listed
from surprise_ppl.vision.gaze.clips import Clip, choose_models, find_clips, map_videos, saccade_maps
from surprise_ppl.vision.gaze.clock import check_clock_against_maps
from surprise_ppl.vision.gaze.metrics import label_scores, sum_by_clip
from surprise_ppl.vision.gaze.other_observers import OTHER_OBSERVERS, agreement_weights
from surprise_ppl.vision.gaze.recordings import GazeWarning
from surprise_ppl.vision.gaze.saccades import FATES, FAULTS, NO_MAPS, Criteria, Landings, find_landings
from surprise_ppl.vision.gaze.tables import GazeFormat, GazeTables, read_gaze, rows_by_clip
from surprise_ppl.vision.models import check_blur

FEWEST_TO_CHOOSE_BLUR = 3  # clips: one left out, and two for a shuffled AUC
_LARGEST_PANEL, _MOST_RESAMPLES = 200, 20_000


def score_gaze(
    clips: Any,
    gaze: GazeTables,
    model: Any = None,
    *,
    blur: float | Sequence[float] = 0,
    min_amplitude: float = 60,
    start: float = 0.3,
    lead: float = 0.03,
    panel: int = 4,
    resamples: int = 2000,
    seed: int = 0,
    store: str | PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
    **reading: Any,
) -> xr.Dataset:
    """Each model's scores against gaze, with 95% intervals over clips and paired differences.

    Args:
        clips: videos or maps, as a file, a folder, a glob, a DataArray, {clip: one} or {model: {clip: maps}}.
        gaze: fixations or raw samples, as a file, a glob, a DataFrame or {clip: one}.
        model: as in `surprise_maps`, and also "other_observers". With maps, it chooses among them.
        blur: a Gaussian's σ in cells. From a list, each clip takes the one that is best on the other clips.
        min_amplitude: the shortest saccade that is scored, in pixels.
        start: the time of the earliest landing that is scored, in seconds.
        lead: how long before a fixation its saccade began, in seconds. Raw samples need none.
        panel: agreement is counted among this many observers.
        resamples: of the clips, for the intervals.
        store: a folder in which to keep the maps that are made from videos.
        progress: called with the number of steps done and the number in all.
        reading: `columns`, `kind`, `time_unit`, `clip_onset`, `video_box` and `pixels_per_degree`, and
            `read_trials`'s `where`, `recode`, `sheet`, `header`, `footer`, `decimal` and `encoding`.
    """
    gaze_format, criteria, blurs = GazeFormat.of(reading), Criteria(min_amplitude, start, lead), _blurs(blur)
    ARGUMENT.nonnegative(**asdict(criteria))
    ARGUMENT.whole(1, _LARGEST_PANEL, panel=panel)
    ARGUMENT.whole(0, _MOST_RESAMPLES, resamples=resamples)
    ARGUMENT.whole(0, seed=seed)
    found = find_clips(clips)
    models = choose_models(model, found)
    rows = rows_by_clip(read_gaze(gaze, gaze_format, next(iter(found)) if len(found) == 1 else None), found)
    landings = {
        name: find_landings(rows[name], name, clip.screen, gaze_format, criteria)
        for name, clip in found.items()
    }
    fates = _count_rows(rows, landings)
    found = _with_landings(found, landings, fates, len(blurs))
    if OTHER_OBSERVERS in models.values() and all(np.isnan(own.others).all() for own in landings.values()):
        raise InputError(
            f"{OTHER_OBSERVERS!r} needs two observers of a clip. Name them with columns={{'observer': ...}}."
        )

    runs_models = any(not isinstance(one, str) for one in models.values())
    steps, done = len(models) + len(found) * runs_models, count(1)

    def advance() -> None:
        if progress:
            progress(next(done), steps)

    weights = [agreement_weights(landings[name], panel) for name in found]
    model_sums = {}
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        sources = map_videos(found, models, Path(store or scratch).expanduser(), advance)
        mapped = [one for one in sources.values() if one != OTHER_OBSERVERS]
        maps = {name: [clip.maps[one] for one in mapped] for name, clip in found.items()}
        check_clock_against_maps(maps, landings)
        for label, one in sources.items():
            clip_maps = [saccade_maps(one, name, clip, landings[name]) for name, clip in found.items()]
            model_sums[label] = sum_by_clip(clip_maps, weights, blurs)
            advance()
    scores = label_scores(model_sums, list(found), blurs, resamples, seed).assign(rows=fates)
    return scores.assign_attrs(**asdict(criteria), panel=panel, resamples=resamples, seed=seed)


def _blurs(blur: Any) -> np.ndarray:
    blurs = list(blur) if isinstance(blur, Sequence | np.ndarray) and len(blur) else [blur]
    for one in blurs:
        check_blur(one)
    return np.unique(np.array(blurs, float))


def _count_rows(rows: Mapping[str, pd.DataFrame], landings: Mapping[str, Landings]) -> xr.DataArray:
    """Count what became of each clip's rows, and warn of those that were dropped for a fault."""
    fates = [
        landings[name].fates if name in landings else Counter({NO_MAPS: len(rows[name])}) for name in rows
    ]
    counts = [[own[fate] for own in fates] for fate in FATES]
    account = xr.DataArray(counts, {"fate": list(FATES), "gaze_on": list(rows)})
    if lost := describe(account.sel(fate=list(FAULTS))):
        warnings.warn(f"Gaze was left out: {lost}. `rows` has the counts by clip.", GazeWarning, stacklevel=3)
    return account


def describe(rows: xr.DataArray) -> str:
    """The counts of each fate, in words."""
    totals = rows.sum("gaze_on").to_series()
    return "; ".join(f"{total:,} {fate}" for fate, total in totals[totals > 0].items())


def _with_landings(
    clips: Mapping[str, Clip], landings: Mapping[str, Landings], fates: xr.DataArray, blurs: int
) -> dict[str, Clip]:
    kept = {name: clip for name, clip in clips.items() if len(landings[name])}
    if not kept:
        raise InputError(
            f"No saccade is left to score: {describe(fates)}. Check the units, `start` and `min_amplitude`."
        )
    if blurs > 1 and len(kept) < FEWEST_TO_CHOOSE_BLUR:
        raise InputError(f"Choosing a blur needs three clips or more, not {len(kept)}. Give one number.")
    if empty := [name for name in clips if name not in kept]:
        warnings.warn(f"No saccade is left to score on {listed(empty)}.", GazeWarning, stacklevel=3)
    if len(kept) == 1:
        warnings.warn("With one clip, there is no shuffled AUC and no interval.", GazeWarning, stacklevel=3)
    return kept
