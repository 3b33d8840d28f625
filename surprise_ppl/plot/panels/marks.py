"""Drawing values against trials: dots, lines, bands and heat maps."""

from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from surprise_ppl.data.names import TRIAL
from surprise_ppl.plot.angles import unbroken
from surprise_ppl.plot.style import literal, spelt

_MOST_TICKS = 10
_DENSE = 1000  # trials, beyond which marks are drawn finer


def components(values: xr.DataArray) -> tuple[list[str], np.ndarray]:
    """The name of each element of one trial's value, and the values as (element, trial)."""
    dims = [dim for dim in values.dims if dim != TRIAL]
    names = [", ".join(map(spelt, labels)) for labels in product(*(values[dim].values for dim in dims))]
    return names, values.transpose(*dims, TRIAL).values.reshape(len(names), -1).astype(float)


def dots(axes: Axes, trials: np.ndarray, values: np.ndarray, label: str = "", **style: Any) -> None:
    size = 3.5 if len(trials) <= _DENSE else 1.5
    axes.plot(trials, values, "o", markersize=size, markeredgewidth=0, label=literal(label), **style)


def line(axes: Axes, trials: np.ndarray, values: np.ndarray, label: str = "", **style: Any) -> None:
    finite = np.isfinite(values)
    around = np.pad(finite, 1)
    alone = finite & ~around[:-2] & ~around[2:]  # a line would not show these
    style = {"linewidth": 1.1 if len(trials) <= _DENSE else 0.6} | style
    if alone.any():
        style |= {"marker": ".", "markersize": 3, "markevery": alone.tolist()}
    axes.plot(trials, np.where(finite, values, np.nan), label=literal(label), **style)


def wrapping_line(
    axes: Axes, trials: np.ndarray, values: np.ndarray, period: float | None, label: str, **style: Any
) -> list[np.ndarray]:
    """A line, which for angles wraps round the panel's edges. Returns what it drew."""
    parts = unbroken(values, period) if period else [values]
    for number, part in enumerate(parts):
        line(axes, trials, part, "" if number else label, **style)
    return parts


def bands(axes: Axes, trials: np.ndarray, spans: list[tuple[np.ndarray, np.ndarray, str]]) -> None:
    """Mean ± sd in each colour. The few widest stretches, such as a vague prior's, run off the panel."""
    for mean, sd, _ in spans:
        if (finite := np.isfinite(mean) & np.isfinite(sd)).any():
            width = np.minimum(sd[finite], np.quantile(sd[finite], 0.9))
            axes.update_datalim([(0, (mean[finite] - width).min()), (0, (mean[finite] + width).max())], False)
    axes.autoscale_view()
    low, high = axes.set_ylim(axes.get_ylim())
    colours = len({colour for *_, colour in spans})
    for mean, sd, colour in spans:
        centre = np.where(np.isfinite(mean), mean, np.nan)
        edges = np.clip([centre - sd, centre + sd], low, high)
        axes.fill_between(trials, *edges, color=colour, alpha=0.22 / colours**0.6, linewidth=0)


def heat_map(axes: Axes, values: xr.DataArray, label: str) -> None:
    names, rows = components(values)
    trials = values[TRIAL].values
    mesh = axes.pcolormesh(
        trials, np.arange(len(names)), np.ma.masked_invalid(rows), cmap="viridis", rasterized=True
    )
    axes.figure.colorbar(mesh, cax=axes.inset_axes((1.015, 0, 0.015, 1)), label=literal(label))
    name_rows(axes, names)
    axes.set_ylabel(literal(", ".join(str(dim) for dim in values.dims if dim != TRIAL)))


def name_rows(axes: Axes, names: list[str]) -> None:
    rows = range(0, len(names), -(-len(names) // _MOST_TICKS))
    axes.set_yticks(rows, [literal(names[row]) for row in rows])
