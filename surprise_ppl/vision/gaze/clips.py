"""The clips to be scored: videos that are still to be mapped, or maps that exist."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl.data.cells import spell
from surprise_ppl.data.files import find_files
from surprise_ppl.data.names import as_list
from surprise_ppl.errors import InputError, listed
from surprise_ppl.vision.gaze.screen import Screen
from surprise_ppl.vision.storing import load_maps
from surprise_ppl.vision.video.opening import open_video

_MAPS = ".nc"
_VIDEOS = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".webm", ".wmv")
_RUN_MAPS, _RUN_OVERLAY = "results.nc", "overlay.mp4"  # from job=video, whose overlay nobody watched
_DIMS = ("frame", "y", "x")


@dataclass
class Clip:
    screen: Screen
    video: Any = None
    maps: dict[str, xr.DataArray] = field(default_factory=dict)  # by model


def screen_of(video: Any) -> Screen:
    opened = open_video(video)
    start = float(next(opened.frames([])).time)
    end = round(start + opened.expected_frames / opened.frame_rate, 6)
    return Screen(opened.width, opened.height, end, max(start, 0))


def find_clips(given: Any) -> dict[str, Clip]:
    clips: dict[str, Clip] = {}
    for label, name, source in _entries(given, None):
        if isinstance(source, str | PathLike) and Path(source).suffix == _MAPS:
            source = load_maps(source)
        if name in clips and (clips[name].video is not None or not isinstance(source, xr.DataArray)):
            raise InputError(f"Two clips are named {name!r}. Give a dict, with a name for each.")
        if not isinstance(source, xr.DataArray):
            clips[name] = Clip(screen_of(source), source)
            continue
        screen = Screen.of(source, f"The maps of {name!r}")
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
    """A model's label if there is one, a clip's name, and its video or maps."""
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
    """A folder's videos, or else its maps. Anything else stands for itself."""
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
