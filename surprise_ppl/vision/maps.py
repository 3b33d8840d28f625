"""Making the maps of a video, storing them, and reducing them to a time course."""

import math
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, is_dataclass
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl.data.netcdf import filling_netcdf, read_netcdf
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.vision.models import (
    Layout,
    MapModel,
    blurred,
    by_label,
    cell_centres,
    check_blur,
    layout_of,
    resolve,
)
from surprise_ppl.vision.video import Video, chunks, open_video, require_other_file

type Model = str | MapModel
type Progress = Callable[[int, int], None]

type Label = Callable[[np.ndarray], xr.DataArray]  # labels values whose first axis is the frame

_BLOCK_FRAMES = 256

_STATISTICS = ("mean", "max")
_SHORTEST_INTERVAL = 0.001


def surprise_maps(
    video: Any,
    model: Model | Sequence[Model] | Mapping[str, Model] = "itti_baldi",
    *,
    blur: float = 0,
    channels: bool = False,
    grid: tuple[int, int] | None = None,
    frame_rate: float | None = None,
    times: Any = None,
    store: str | PathLike[str] | None = None,
    strict: bool = True,
    progress: Progress | None = None,
) -> xr.DataArray:
    """One map for each frame of a video, as a DataArray (frame, y, x).

    Args:
        video: a path, or a (frame, height, width, 3) array of uint8 RGB values.
        model: a name, or an object that carries settings. A list of them, or a dict with your own
            labels, decodes the video once and adds a `model` dimension.
        blur: the σ of a Gaussian blur, in cells.
        channels: whether to keep the model's channels apart, on a `channel` dimension.
        grid: (columns, rows). By default about 1,200 square cells, which is 40×30 for a 4:3 picture.
        frame_rate: of an array, in frames a second (30 by default).
        times: of an array's frames in seconds, if they are not evenly spaced.
        store: a netCDF file to stream the maps into, so that memory does not grow with the video.
        strict: whether to refuse a truncated or damaged file. If not, what can be decoded is mapped.
        progress: called with the number of frames done and the number expected.

    `time` gives each frame's onset in seconds, and `x` and `y` the cells' centres in displayed pixels.
    """
    models = {label: resolve(one) for label, one in by_label(model).items()}
    several = isinstance(model, Mapping | list | tuple)
    check_blur(blur)
    if channels:
        _check_channels(models)
    source = open_video(video, frame_rate, times, strict)
    run = _MappingRun(source, layout_of(source, grid), models, several, channels, blur)
    if store is None:
        return run.label(np.concatenate(list(run.map_chunks(progress))))
    require_other_file(video, store)
    return _stored(run.map_chunks(progress), run.label, store)


def _check_channels(models: Mapping[str, MapModel]) -> None:
    for label, model in models.items():
        if not model.channels:
            raise InputError(f"The model {label!r} has no channels. Leave out `channels`.")
    if len({model.channels for model in models.values()}) > 1:
        raise InputError("These models have different channels. Ask for the channels of one at a time.")


def _settings(model: MapModel) -> dict[str, str]:
    return {"settings": repr(model)} if is_dataclass(model) and fields(model) else {}


class _MappingRun:
    """One pass of the models over a video, which records the times that label their maps."""

    def __init__(
        self,
        video: Video,
        layout: Layout,
        models: dict[str, MapModel],
        several: bool,
        channels: bool,
        blur: float,
    ) -> None:
        self._video, self._layout, self._models = video, layout, models
        self._several, self._channels, self._blur = several, channels, blur
        self._times: list[float] = []
        self._end = 0.0

    def map_chunks(self, progress: Progress | None) -> Iterator[np.ndarray]:
        """Yield the maps of each chunk of frames, with axes (frame, [model], [channel], y, x)."""
        running = [(m, m.frame_size(self._layout), m.start(self._layout)) for m in self._models.values()]
        with closing(chunks(self._video, list({size for _, size, _ in running}))) as stream:
            for times, self._end, pictures in stream:
                maps = [self._checked(m, mapper(pictures[size], times), times) for m, size, mapper in running]
                self._times += times.tolist()
                yield blurred(np.stack(maps, axis=1) if self._several else maps[0], self._blur)
                if progress:
                    progress(len(self._times), self._video.expected_frames)
        if self._video.faults:
            warnings.warn(f"{self._video.faults[0]} {len(self._times)} frames were mapped.", stacklevel=4)

    def _checked(self, model: MapModel, output: Any, times: np.ndarray) -> np.ndarray:
        maps = np.asarray(output, np.float32)
        channels = [len(model.channels)] if model.channels else []
        if maps.shape != (shape := (len(times), *channels, self._layout.rows, self._layout.columns)):
            raise InputError(f"The model {model.name!r} gave maps of shape {maps.shape}, not {shape}.")
        return maps.mean(axis=1) if channels and not self._channels else maps

    def _mean_rate(self) -> float:
        span = self._times[-1] - self._times[0]
        return (len(self._times) - 1) / span if span else self._layout.frame_rate

    def label(self, values: np.ndarray) -> xr.DataArray:
        layout, first = self._layout, next(iter(self._models.values()))
        leading: dict[str, Any] = {"model": list(self._models)} if self._several else {}
        leading |= {"channel": list(first.channels)} if self._channels else {}
        coords = {
            **leading,
            "frame": np.arange(len(values)),
            "time": ("frame", np.array(self._times), {"units": "s"}),
            "y": ("y", cell_centres(layout.rows, layout.height), {"units": "px"}),
            "x": ("x", cell_centres(layout.columns, layout.width), {"units": "px"}),
        }
        attrs = {
            "width": layout.width,
            "height": layout.height,
            "frames": len(values),
            "start": self._times[0],
            "duration": round(float(self._end), 9),
            "frame_rate": round(self._mean_rate(), 6),
            "blur": float(self._blur),
            **({} if self._several else {"model": first.name, "units": first.units, **_settings(first)}),
        }
        dims = (*leading, "frame", "y", "x")
        name = "maps" if self._several else first.name
        return xr.DataArray(np.moveaxis(values, 0, len(leading)), coords, dims, name, attrs)


def _frame_blocks(count: int) -> Iterator[slice]:
    """Split the frames into slices that are short enough to hold in memory."""
    return (slice(start, min(start + _BLOCK_FRAMES, count)) for start in range(0, count, _BLOCK_FRAMES))


def _stored(map_chunks: Iterable[np.ndarray], label: Label, store: str | PathLike[str]) -> xr.DataArray:
    """Stream maps into netCDF. They wait in a temporary file until their number is known."""
    path = Path(store).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: store must name a file in a folder that exists.")
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        count = 0
        for chunk in map_chunks:
            spool.write(chunk.tobytes())
            count += len(chunk)
        spool.seek(0)
        blank = label(np.broadcast_to(np.float32(np.nan), (count, *chunk.shape[1:])))
        axis = blank.dims.index("frame")
        with filling_netcdf(blank.to_dataset(), path, np.float32) as variables:
            for frames in _frame_blocks(count):
                data = spool.read((frames.stop - frames.start) * chunk[0].nbytes)
                block = np.frombuffer(data, np.float32).reshape(-1, *chunk.shape[1:])
                variables[str(blank.name)][*[slice(None)] * axis, frames] = np.moveaxis(block, 0, axis)
    return load_maps(path)


def load_maps(path: str | PathLike[str]) -> xr.DataArray:
    """The maps that `surprise_maps(..., store=path)` wrote. Values are read only when they are used."""
    dataset = read_netcdf(path, lazy=True)
    found = [array for array in dataset.data_vars.values() if {"frame", "y", "x"} <= set(array.dims)]
    if len(found) != 1:
        dataset.close()
        raise InputError(f"{path} does not hold one array of maps, with dimensions frame, y and x.")
    found[0].set_close(dataset.close)
    return found[0]


def time_course(maps: xr.DataArray, statistic: str = "mean", interval: float | None = None) -> xr.DataArray:
    """The mean or the maximum of each map. Maps on disk are read a few at a time.

    With an `interval` in seconds, such as a scanner's repetition time, the result is the average over
    each interval from time zero, in which a frame counts for as long as it is on the screen.
    """
    check_maps(maps)
    if statistic not in _STATISTICS:
        raise InputError(f"There is no statistic {statistic!r}. {suggest(statistic, _STATISTICS)}")
    if interval is not None:
        check_interval(interval)
    blocks = (maps.isel(frame=frames).astype(float) for frames in _frame_blocks(maps.sizes["frame"]))
    course = xr.concat([getattr(block, statistic)(("y", "x")) for block in blocks], "frame")
    course = course.assign_attrs(maps.attrs)
    return course if interval is None else resampled(course, interval)


def combined(values: xr.DataArray) -> xr.DataArray:
    """Average over the `channel` dimension, if there is one."""
    return values.mean("channel", keep_attrs=True) if "channel" in values.dims else values


def check_maps(maps: Any) -> None:
    if not (
        isinstance(maps, xr.DataArray) and {"frame", "y", "x"} <= set(maps.dims) and "time" in maps.coords
    ):
        raise InputError(
            "Expected maps from surprise_maps: a DataArray (frame, y, x) with a time coordinate."
        )
    if not maps.sizes["frame"]:
        raise InputError("These maps have no frames.")


def check_interval(interval: Any) -> None:
    if not (isinstance(interval, Real) and _SHORTEST_INTERVAL <= float(interval) < math.inf):
        raise InputError(f"interval must be in seconds, and at least {_SHORTEST_INTERVAL}, not {interval!r}.")


def frame_edges(course: xr.DataArray) -> np.ndarray:
    """The onset of each frame, followed by the end of the last."""
    onsets = course["time"].values
    whole = course["frame"].values[-1] == course.attrs.get("frames", 0) - 1
    return np.append(
        onsets, course.attrs["duration"] if whole else onsets[-1] + 1 / course.attrs["frame_rate"]
    )


def resampled(course: xr.DataArray, interval: float) -> xr.DataArray:
    shown = frame_edges(course)
    first, last = math.floor(shown[0] / interval + 1e-6), math.ceil(shown[-1] / interval - 1e-6)
    starts = interval * np.arange(first, max(last, first + 1))
    edges = np.clip([*starts, math.inf], shown[0], shown[-1])

    def averages(values: np.ndarray) -> np.ndarray:
        area = np.append(0, np.cumsum(values * np.diff(shown)))
        return np.diff(np.interp(edges, shown, area)) / np.diff(edges)

    means = xr.apply_ufunc(
        averages,
        course.drop_vars("time"),
        input_core_dims=[["frame"]],
        output_core_dims=[["time"]],
        vectorize=True,
    )
    return means.assign_coords(time=("time", starts.round(9), {"units": "s"})).assign_attrs(course.attrs)
