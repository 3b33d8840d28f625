"""One number for each frame, or for each stretch of time: the regressor of a film-watching study."""

import math
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.vision.storing import frame_blocks

_STATISTICS = ("mean", "max")
_SHORTEST_INTERVAL = 0.001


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
    blocks = (maps.isel(frame=frames).astype(float) for frames in frame_blocks(maps.sizes["frame"]))
    course = xr.concat([getattr(block, statistic)(("y", "x")) for block in blocks], "frame")
    course = course.assign_attrs(maps.attrs)
    return course if interval is None else resampled(course, interval)


def combined(values: xr.DataArray) -> xr.DataArray:
    """The mean of the channels, if they are apart."""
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
    """When each frame appears, and when the last one goes."""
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
