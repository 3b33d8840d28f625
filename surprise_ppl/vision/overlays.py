"""Maps drawn over their video, as a film or as a contact sheet."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from surprise_ppl.data.atomic import replacing
from surprise_ppl.errors import InputError
from surprise_ppl.plot.style import COLOURS, GREY, Destination, escaped, new_figure, set_title
from surprise_ppl.vision import require
from surprise_ppl.vision.maps import check_maps, combined, frame_edges, time_course
from surprise_ppl.vision.video import Size, Video, open_video, require_other_file

_OVERLAY_SIDE, _SHEET_SIDE = 960, 400  # pixels, at most
_SHEET_FRAMES = 8
_SAMPLED_FRAMES = 400
_SETTLING = 0.5  # seconds in which everything is new
_RISE_TIME = 0.2
_CLOCK = Fraction(1, 90_000)
_BT601 = 6

_LEVELS = np.linspace(0, 1, 256)
# Lightness and opacity both rise with the value, so that low values leave the picture in view.
_HEAT = ListedColormap(mpl.colormaps["inferno"](0.05 + 0.9 * _LEVELS, alpha=0.55 + 0.35 * _LEVELS))
_LUMA = (0.299, 0.587, 0.114)
_WIDTH = 10  # inches


def write_overlay(video: Any, maps: xr.DataArray, path: str | PathLike[str]) -> None:
    """Writes an MP4 of the video in grey with its maps in colour, on one scale throughout, without sound."""
    av, source = require("av"), _source(video, maps)
    require_other_file(video, path)
    size, (low, high), edges = _scaled_size(source, _OVERLAY_SIDE), _colour_limits(maps), frame_edges(maps)
    ticks = np.round((edges - edges[0]) / float(_CLOCK)).astype(int)
    ticks = np.maximum.accumulate(ticks - np.arange(len(ticks))) + np.arange(len(ticks))  # none may repeat
    durations = dict(zip(ticks.tolist(), np.diff(ticks).tolist(), strict=False))
    palette, to_frame = _palette(), av.VideoFrame.from_ndarray
    with replacing(path) as temporary, av.open(str(temporary.absolute()), "w", format="mp4") as container:
        rate = Fraction(maps.attrs["frame_rate"]).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", "crf": "20", "bf": "0"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = *size, "yuv420p", _CLOCK
        encoder.colorspace = _BT601  # FFmpeg converts with this matrix, and players would guess by size.

        def write(frame: Any) -> None:
            for packet in stream.encode(frame):
                packet.duration = durations[packet.pts]
                container.mux(packet)

        for position, picture in enumerate(_pictures(source, maps["frame"].values, size)):
            levels = np.interp(combined(maps.isel(frame=position)).values, (low, high), (0, 255))
            cells = to_frame(levels.round().astype(np.uint8), format="gray")
            heat = cells.reformat(*size, interpolation="BICUBIC").to_ndarray()
            grey = to_frame(np.ascontiguousarray(picture), format="rgb24").to_ndarray(format="gray")
            frame = to_frame(palette.take(heat.astype(np.uint16) << 8 | grey, axis=0))
            frame.pts, frame.time_base = int(ticks[position]), _CLOCK
            write(frame)
        write(None)


def contact_sheet(video: Any, maps: xr.DataArray, path: Destination = None) -> Figure:
    """Plot the time course, and the frame and map of its steepest rise in each eighth of the video."""
    source, course = _source(video, maps), combined(time_course(maps))
    rise = course.values - np.interp(course["time"] - _RISE_TIME, course["time"], course)
    spans = np.array_split(_settled(maps), _SHEET_FRAMES)
    chosen = maps.isel(frame=[span[rise[span].argmax()] for span in spans if len(span)])
    pictures = list(_pictures(source, chosen["frame"].values, _scaled_size(source, _SHEET_SIDE)))
    title = Path(video).name if isinstance(video, str | PathLike) else ""
    return _draw_sheet(pictures, combined(chosen), course, _colour_limits(maps), title, path)


def _source(video: Any, maps: xr.DataArray) -> Video:
    check_maps(maps)
    if maps.dims not in (("frame", "y", "x"), ("channel", "frame", "y", "x")):
        raise InputError(f"Expected one map for each frame, not {maps.dims}. Choose one with .sel().")
    source = open_video(video, strict=False)
    if (source.width, source.height) != (size := (maps.attrs.get("width"), maps.attrs.get("height"))):
        raise InputError(
            f"The maps are {size[0]}×{size[1]} pixels, and {source.name} is {source.width}×{source.height}."
        )
    return source


def _pictures(source: Video, indices: np.ndarray, size: Size) -> Iterator[np.ndarray]:
    frames = enumerate(source.frames([size]))
    for wanted in indices:
        if (frame := next((frame for index, frame in frames if index == wanted), None)) is None:
            raise InputError(f"These maps are of a longer video: {source.name} has no frame {wanted}.")
        yield frame.pictures[size]


def _scaled_size(source: Video, longest: int) -> Size:
    """The video's size scaled down to `longest` pixels, with the even sides that H.264 needs."""
    scale = min(1, longest / max(source.width, source.height))
    return 2 * max(1, round(source.width * scale / 2)), 2 * max(1, round(source.height * scale / 2))


def _settled(maps: xr.DataArray) -> np.ndarray:
    """The positions of the frames after the maps' initial transient, or of all if few remain."""
    later = np.flatnonzero(maps["time"].values >= maps["time"].values[0] + _SETTLING)
    return later if len(later) >= _SHEET_FRAMES else np.arange(maps.sizes["frame"])


def _colour_limits(maps: xr.DataArray) -> tuple[float, float]:
    """The colour scale's ends: the median cell, and the upper quartile of the frames' maxima."""
    settled = _settled(maps)
    sample = combined(maps.isel(frame=settled[:: math.ceil(len(settled) / _SAMPLED_FRAMES)])).values
    low, high = float(np.median(sample)), float(np.quantile(sample.max(axis=(1, 2)), 0.75))
    return low, next(top for top in (high, float(sample.max()), low + 1) if top > low)


def _palette() -> np.ndarray:
    """A table of RGB colours, indexed by 256·(map level) + (grey level of the picture)."""
    heat = _HEAT(np.linspace(0, 1, 256))[:, None]
    colour, opacity = 255 * heat[..., :3], heat[..., 3:]
    blended = opacity * colour + (1 - opacity) * np.arange(256)[:, None]
    return blended.round().astype(np.uint8).reshape(-1, 3)


def _draw_sheet(
    pictures: Sequence[np.ndarray],
    maps: xr.DataArray,
    course: xr.DataArray,
    limits: tuple[float, float],
    title: str,
    path: Destination,
) -> Figure:
    """The time course, and below it each picture above the same picture under its map."""
    width, height = maps.attrs["width"], maps.attrs["height"]
    columns = min(len(pictures), 4 if width >= height else 8)
    bands = math.ceil(len(pictures) / columns)
    tall = bands * (2 * min(0.9 * _WIDTH / columns * height / width, 3) + 0.35)
    quantity = escaped(
        str(maps.name or "map") + (f", {maps.attrs['units']}" if "units" in maps.attrs else "")
    )
    with new_figure((_WIDTH, 2.2 + tall), path) as figure:
        top, bottom = figure.subfigures(2, squeeze=False, height_ratios=(2.2, tall)).flat
        axes = top.subplots()
        axes.plot(course["time"], course, color=COLOURS[0], linewidth=1)
        axes.set(xlabel="time (s)", ylabel=f"{quantity}\nmean of the map", xmargin=0.01, ymargin=0.15)
        set_title(axes, escaped(title))
        panels = bottom.subplots(2 * bands, columns, squeeze=False)
        for panel in panels.flat:
            panel.set_axis_off()
        for index, (picture, one) in enumerate(zip(pictures, maps, strict=True)):
            time, peak = one["time"].item(), course.sel(frame=one["frame"]).item()
            axes.plot(time, peak, "o", color=GREY, markersize=3)
            axes.annotate(
                str(index + 1), (time, peak), xytext=(0, 4), textcoords="offset points", ha="center"
            )
            band, column = divmod(index, columns)
            plain, heated = panels[2 * band : 2 * band + 2, column]
            extent = (0, width, height, 0)
            plain.imshow(picture, extent=extent)
            plain.set_title(f"{index + 1}: {time:.2f} s", loc="left", fontsize=8)
            heated.imshow(picture @ _LUMA, "gray", vmin=0, vmax=255, extent=extent)
            heat = heated.imshow(
                one, _HEAT, vmin=limits[0], vmax=limits[1], extent=extent, interpolation="bicubic"
            )
        bottom.colorbar(heat, ax=panels, label=quantity, extend="both", shrink=0.6, pad=0.01, aspect=30)
    return figure
