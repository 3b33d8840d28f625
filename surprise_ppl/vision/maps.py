"""From a video to labelled maps."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, is_dataclass
from os import PathLike
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl.errors import InputError
from surprise_ppl.vision.grid import blurred, cell_centres, check_blur, layout_of
from surprise_ppl.vision.models.base import Layout, MapModel
from surprise_ppl.vision.models.registry import by_label, resolve
from surprise_ppl.vision.storing import in_memory, on_disk
from surprise_ppl.vision.video.base import Video
from surprise_ppl.vision.video.chunks import chunks
from surprise_ppl.vision.video.opening import open_video, require_other_file

type Model = str | MapModel
type Progress = Callable[[int, int], None]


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
    run = _Run(source, layout_of(source, grid), models, several, channels, blur)
    if store is None:
        return in_memory(run.pieces(progress), run.label)
    require_other_file(video, store)
    return on_disk(run.pieces(progress), run.label, store)


def _check_channels(models: Mapping[str, MapModel]) -> None:
    for label, model in models.items():
        if not model.channels:
            raise InputError(f"The model {label!r} has no channels. Leave out `channels`.")
    if len({model.channels for model in models.values()}) > 1:
        raise InputError("These models have different channels. Ask for the channels of one at a time.")


def _settings(model: MapModel) -> dict[str, str]:
    return {"settings": repr(model)} if is_dataclass(model) and fields(model) else {}


class _Run:
    """One pass over a video."""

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

    def pieces(self, progress: Progress | None) -> Iterator[np.ndarray]:
        """(frame, [model], [channel], y, x)."""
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
