"""Which models are scored, and each one's maps at the moments when saccades began."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.vision.gaze.clips import Clip, by_model
from surprise_ppl.vision.gaze.landings import Landings
from surprise_ppl.vision.gaze.others import OTHER_OBSERVERS, gaze_density
from surprise_ppl.vision.gaze.screen import STANDARD_GRID
from surprise_ppl.vision.gaze.tallies import Showing
from surprise_ppl.vision.grid import cell_centres
from surprise_ppl.vision.maps import surprise_maps
from surprise_ppl.vision.models.registry import MODELS, by_label, resolve

_ROUNDING = 1e-7  # s; an onset that falls on a frame's own time belongs to that frame


def choose_models(model: Any, clips: Mapping[str, Clip]) -> dict[str, Any]:
    """By label: a MapModel to run, the name of maps that exist, or OTHER_OBSERVERS."""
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
    """Gives each clip its maps, decoding it once. Returns the name of each model's maps."""
    running = {label: one for label, one in models.items() if not isinstance(one, str)}
    files = {name: folder / f"{name.replace('/', '_')}.nc" for name in clips if running}
    if taken := [file for file in files.values() if file.exists()]:
        raise InputError(f"{taken[0]} exists. Score the maps in {folder}, or store new ones elsewhere.")
    for name, file in files.items():
        folder.mkdir(parents=True, exist_ok=True)
        clips[name].maps = by_model(surprise_maps(clips[name].video, running, store=file), None, name)
        done()
    return {label: label if label in running else one for label, one in models.items()}


def showing(model: str, name: str, clip: Clip, landings: Landings) -> Showing:
    if model == OTHER_OBSERVERS:
        return Showing(landings, STANDARD_GRID, lambda at: gaze_density(landings.others[at], clip.screen))
    maps = clip.maps[model]
    frames = np.searchsorted(maps["time"].values, landings.onset + _ROUNDING, side="right") - 1
    place = f"The maps of {name!r} by {model!r}"
    _require_whole(maps, clip, place)
    return Showing(landings, maps.shape[1:], lambda at: _read(maps, np.maximum(frames[at], 0), place))


def _require_whole(maps: xr.DataArray, clip: Clip, place: str) -> None:
    """Selecting from a DataArray keeps its attributes, which then describe a clip that is not there."""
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
