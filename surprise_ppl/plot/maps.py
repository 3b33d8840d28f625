"""Maps of a video, drawn over its frames."""

import math
from collections.abc import Sequence

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from surprise_ppl.plot.style import COLOURS, GREY, Destination, drawing, literal

_LEVELS = np.linspace(0, 1, 256)
# Lightness and opacity both rise with the value, so that low values leave the picture in view.
HEAT = ListedColormap(mpl.colormaps["inferno"](0.05 + 0.9 * _LEVELS, alpha=0.55 + 0.35 * _LEVELS))
_LUMA = (0.299, 0.587, 0.114)
_WIDTH = 10  # inches


def plot_contact_sheet(
    pictures: Sequence[np.ndarray],
    maps: xr.DataArray,
    course: xr.DataArray,
    limits: tuple[float, float],
    *,
    title: str = "",
    path: Destination = None,
) -> Figure:
    """The time course, and below it each picture above the same picture under its map."""
    width, height = maps.attrs["width"], maps.attrs["height"]
    columns = min(len(pictures), 4 if width >= height else 8)
    bands = math.ceil(len(pictures) / columns)
    tall = bands * (2 * min(0.9 * _WIDTH / columns * height / width, 3) + 0.35)
    quantity = literal(
        str(maps.name or "map") + (f", {maps.attrs['units']}" if "units" in maps.attrs else "")
    )
    with drawing((_WIDTH, 2.2 + tall), path) as figure:
        top, bottom = figure.subfigures(2, squeeze=False, height_ratios=(2.2, tall)).flat
        axes = top.subplots()
        axes.plot(course["time"], course, color=COLOURS[0], linewidth=1)
        axes.set(xlabel="time (s)", ylabel=f"{quantity}\nmean of the map", xmargin=0.01, ymargin=0.15)
        axes.set_title(literal(title), loc="left", fontsize=9)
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
                one, HEAT, vmin=limits[0], vmax=limits[1], extent=extent, interpolation="bicubic"
            )
        bottom.colorbar(heat, ax=panels, label=quantity, extend="both", shrink=0.6, pad=0.01, aspect=30)
    return figure
