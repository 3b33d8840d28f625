"""`score_gaze`: how well maps predict where saccades land, over a set of clips and models."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import count
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data.cells import spell
from surprise_ppl.data.files import find_files
from surprise_ppl.data.names import as_list
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.vision.gaze.metrics import (
    OTHER_OBSERVERS,
    SaccadeMaps,
    agreement_weights,
    gaze_density,
    label_scores,
    sum_by_clip,
)
from surprise_ppl.vision.gaze.recordings import (
    STANDARD_GRID,
    GazeFormat,
    GazeTables,
    GazeWarning,
    Screen,
    frames_at,
    read_gaze,
    rows_by_clip,
)
from surprise_ppl.vision.gaze.saccades import (
    FATES,
    FAULTS,
    NO_MAPS,
    Criteria,
    Landings,
    check_clock_against_maps,
    find_landings,
)
from surprise_ppl.vision.maps import load_maps, surprise_maps
from surprise_ppl.vision.models import MODELS, by_label, cell_centres, check_blur, resolve

FEWEST_TO_CHOOSE_BLUR = 3  # clips: one left out, and two for a shuffled AUC
_LARGEST_PANEL, _MOST_RESAMPLES = 200, 20_000

_MAPS = ".nc"
_VIDEOS = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".webm", ".wmv")
_RUN_MAPS, _RUN_OVERLAY = "results.nc", "overlay.mp4"  # from job=video, whose overlay nobody watched
_DIMS = ("frame", "y", "x")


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


@dataclass
class Clip:
    screen: Screen
    video: Any = None
    maps: dict[str, xr.DataArray] = field(default_factory=dict)  # by model


def find_clips(given: Any) -> dict[str, Clip]:
    clips: dict[str, Clip] = {}
    for label, name, source in _entries(given, None):
        if isinstance(source, str | PathLike) and Path(source).suffix == _MAPS:
            source = load_maps(source)
        if name in clips and (clips[name].video is not None or not isinstance(source, xr.DataArray)):
            raise InputError(f"Two clips are named {name!r}. Give a dict, with a name for each.")
        if not isinstance(source, xr.DataArray):
            clips[name] = Clip(Screen.of_video(source), source)
            continue
        screen = Screen.of_maps(source, f"The maps of {name!r}")
        clip = clips.setdefault(name, Clip(screen))
        if not clip.screen.matches(screen):
            raise InputError(f"Some maps of {name!r} are for {clip.screen}, and others for {screen}.")
        for model, maps in by_model(source, label, name).items():
            if clip.maps.setdefault(model, maps) is not maps:
                raise InputError(f"The maps of {name!r} by {model!r} are given twice.")
    if not clips:
        raise InputError("No clip was given.")
    if len({clip.video is None for clip in clips.values()}) > 1:
        raise InputError("Some of the clips are videos and others are maps. Give one kind.")
    return clips


def by_model(maps: xr.DataArray, label: str | None, clip: str) -> dict[str, xr.DataArray]:
    if set(maps.dims) - {"model"} != set(_DIMS) or "time" not in maps.coords or not maps.size:
        raise InputError(
            f"The maps of {clip!r} have the dimensions {dict(maps.sizes)}. They need frame, y and x, and a "
            "`time` coordinate in seconds. Select or average any other dimension, such as `channel`."
        )
    if not (np.diff(maps["time"].values) > 0).all():
        raise InputError(f"The times of the maps of {clip!r} do not increase from frame to frame.")
    maps = maps.transpose(..., *_DIMS)
    if "model" in maps.dims:
        return {str(model): maps.sel(model=model) for model in maps["model"].values}
    own = maps["model"].item() if "model" in maps.coords else maps.attrs.get("model", maps.name)
    return {label or str(own or "maps"): maps}


def _entries(given: Any, label: str | None) -> Iterator[tuple[str | None, str, Any]]:
    """Yield the model's label if there is one, the clip's name, and its video or maps."""
    if isinstance(given, Mapping):
        for key, value in given.items():
            if isinstance(value, Mapping):
                yield from _entries(value, spell(key))
            else:
                yield label, spell(key), value
    elif isinstance(given, xr.DataArray | np.ndarray):
        yield label, "clip", given
    elif isinstance(given, list | tuple) and not all(isinstance(path, str | PathLike) for path in given):
        raise InputError(
            "Clips that are not files need names. Give a dict from each clip's name to its maps."
        )
    else:
        paths = [file for path in as_list(given) for file in _inside(path)]
        for name, path in find_files(paths).items():
            yield "/".join(name.split("/")[:-1]) or label, path.stem, path


def _inside(path: Any) -> list[Any]:
    """List a folder's videos, or else its maps. Anything but a folder is returned as it is."""
    if not isinstance(path, str | PathLike) or not (folder := Path(path).expanduser()).is_dir():
        return [path]
    if (folder / _RUN_MAPS).is_file() and (folder / _RUN_OVERLAY).is_file():
        return [folder / _RUN_MAPS]
    videos = [file for file in folder.glob("[!.]*") if file.suffix.lower() in _VIDEOS]
    files = videos or list(folder.glob(f"[!.]*{_MAPS}")) or list(folder.glob(f"*/[!.]*{_MAPS}"))
    if not files:
        raise InputError(
            f"{folder} holds no videos ({listed(_VIDEOS)}) and no maps (CLIP.nc or MODEL/CLIP.nc)."
        )
    return sorted(files)


def choose_models(model: Any, clips: Mapping[str, Clip]) -> dict[str, Any]:
    """Give, for each label, a MapModel to run, the name of saved maps, or OTHER_OBSERVERS."""
    saved = list(dict.fromkeys(name for clip in clips.values() for name in clip.maps))
    models = by_label((saved or "itti_baldi") if model is None else model)
    for label, one in models.items():
        known = [*(saved or MODELS), OTHER_OBSERVERS]
        if (saved or isinstance(one, str)) and one not in known:
            raise InputError(
                f"There {'are no maps by' if saved else 'is no model'} {one!r}. {suggest(one, known)}"
            )
        if one == OTHER_OBSERVERS:
            continue
        if not saved:
            models[label] = resolve(one)
        elif lacking := [name for name, clip in clips.items() if one not in clip.maps]:
            raise InputError(f"{one!r} has no maps of {listed(lacking)}. Every model needs every clip.")
    return models


def map_videos(
    clips: Mapping[str, Clip], models: Mapping[str, Any], folder: Path, done: Callable[[], None]
) -> dict[str, str]:
    """Make each clip's maps, decoding its video once. Return the name of each model's maps."""
    running = {label: one for label, one in models.items() if not isinstance(one, str)}
    files = {name: folder / f"{name.replace('/', '_')}.nc" for name in clips if running}
    if taken := [file for file in files.values() if file.exists()]:
        raise InputError(f"{taken[0]} exists. Score the maps in {folder}, or store new ones elsewhere.")
    for name, file in files.items():
        folder.mkdir(parents=True, exist_ok=True)
        clips[name].maps = by_model(surprise_maps(clips[name].video, running, store=file), None, name)
        done()
    return {label: label if label in running else one for label, one in models.items()}


def saccade_maps(model: str, name: str, clip: Clip, landings: Landings) -> SaccadeMaps:
    if model == OTHER_OBSERVERS:
        return SaccadeMaps(landings, STANDARD_GRID, lambda at: gaze_density(landings.others[at], clip.screen))
    maps = clip.maps[model]
    frames = frames_at(maps, landings.onset)
    place = f"The maps of {name!r} by {model!r}"
    _require_whole(maps, clip, place)
    return SaccadeMaps(landings, maps.shape[1:], lambda at: _read(maps, np.maximum(frames[at], 0), place))


def _require_whole(maps: xr.DataArray, clip: Clip, place: str) -> None:
    """Refuse maps that were cropped in time or space, whose attributes still describe the whole clip."""
    time, screen = maps["time"].values, clip.screen
    slack = 2 * np.diff(time).max(initial=0) + 0.1 * screen.duration
    if time[0] > screen.start + slack or (len(time) > 1 and time[-1] < screen.duration - slack):
        raise InputError(
            f"{place} run from {time[0]:g} to {time[-1]:g} s, but their `duration` is {screen.duration:g} s. "
            "To score a part of a clip, keep its first frames, set that attribute and give clip_onset=0."
        )
    for dim, length in (("y", screen.height), ("x", screen.width)):
        centres, step = cell_centres(maps.sizes[dim], length), length / maps.sizes[dim]
        if dim in maps.coords and not np.allclose(maps[dim].values, centres, rtol=0, atol=0.51 * step):
            raise InputError(f"{place} do not cover the frame evenly in {dim}, in pixels from its top left.")


def _read(maps: xr.DataArray, frames: np.ndarray, place: str) -> np.ndarray:
    distinct, positions = np.unique(frames, return_inverse=True)
    values = maps.isel(frame=distinct).values
    if (faulty := ~np.isfinite(values).all(axis=(1, 2))).any():
        raise InputError(f"{place} hold NaN or infinity in frame {distinct[faulty.argmax()]}.")
    return values[positions]
