"""The panel of one output against trials, and the dots, lines, bands and heat maps that it is drawn with."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.labelling import CLASS
from surprise_ppl.drivers.outputs import ERROR_SUFFIX
from surprise_ppl.plot.selection import Selection, unwrapped_copies
from surprise_ppl.plot.style import COLOURS, add_legend, escaped, short_text
from surprise_ppl.tasks import truths

_MOST_ROWS = 4  # of a matrix, each in its own panel
_NAMES = {
    "shannon": "Shannon\nsurprise",
    "bayesian": "Bayesian\nsurprise",
    "confidence_corrected": "confidence-\ncorrected",
    "bayesian_reverse": "Bayesian,\nreversed",
    "log_bayes_factor": "log Bayes\nfactor",
    "postdictive": "postdictive\nsurprise",
    "state_prediction_error": "state\nprediction\nerror",
    "gamma": "adaptation\nrate γ",
    "ess": "effective\nsample size",
}

_MOST_TICKS = 10
_DENSE = 1000  # trials, beyond which marks are drawn finer


class Panel(NamedTuple):
    draw: Callable[[Axes], None]
    height: float  # inches


def summarised_site(result: xr.Dataset, name: str) -> str | None:
    """The latent site of which this output is the posterior mean, if there is one."""
    return next((site for site in result.attrs["latent_sites"].split() if name == f"{site}_mean"), None)


def output_panels(selected: Selection, name: str) -> list[Panel]:
    values = selected.first[name]
    dims = [dim for dim in values.dims if dim != TRIAL]
    site = summarised_site(selected.first, name)
    label = site or _NAMES.get(name, name.replace("_", "\n", 1))
    if values.attrs.get("units") == selected.first.attrs["units"]:
        label += f"\n({values.attrs['units']})"

    by_class = CLASS in dims and name in (f"{site}_mean", "prediction")
    is_fraction = (
        by_class or name == "gamma" or "_probabilities" in name
    ) and 0 <= values.min() <= values.max() <= 1 + 1e-9

    def draw(part: Selection, label: str, axes: Axes, legend: bool = True) -> None:
        draw_output(axes, part, name, described=site is not None)
        axes.set_ylabel(escaped(label))
        if is_fraction:
            axes.set_ylim(-0.03, 1.03)
        if name == "ess":
            axes.set_ylim(bottom=0)
        if not legend:
            axes.legend().remove()

    if values.size <= len(COLOURS) * values.sizes[TRIAL] and len(dims) < 2:
        return [Panel(partial(draw, selected, label), 1.6 if site or dims else 1.05)]
    if len(dims) == 2 and values.sizes[dims[0]] <= _MOST_ROWS and values.sizes[dims[1]] <= len(COLOURS):
        labels = [f"{label}, {dims[0]}:\n{short_text(row)}" for row in values[dims[0]].values]
        return [
            Panel(partial(draw, _row(selected, {dims[0]: row}), label, legend=row == 0), 1.3)
            for row, label in enumerate(labels)
        ]
    title = ", ".join(filter(None, [name, selected.layers[0][0]]))
    return [Panel(lambda axes: heat_map(axes, values, title), 2)]


def _row(selected: Selection, position: dict) -> Selection:
    return replace(selected, layers=[(name, layer.isel(position)) for name, layer in selected.layers])


def draw_output(axes: Axes, selected: Selection, name: str, described: bool) -> None:
    """Draw an output with a colour for each swept value, or for each element if it is a vector."""
    site, trials = summarised_site(selected.first, name), selected.first[TRIAL].values
    is_vector = selected.first[name].ndim > 1
    banded = site is not None and f"{site}_sd" in selected.first
    description = f"belief about {site}" if site else "prediction"
    title = [description, "after the trial" if site else "before the trial", *["mean ± sd"] * banded]

    is_angle = name in ("prediction", *(f"mean_{s}{t}" for s in ("mean", "mode") for t in ("", "_before")))
    period = selected.period if is_angle else None
    has_errors = not banded and f"{name}{ERROR_SUFFIX}" in selected.first

    spans = []
    colours = iter(COLOURS)
    for layer_name, layer in selected.layers[:1] if is_vector else selected.layers:
        elements, rows = components(layer[name])
        spread = (
            layer[f"{site}_sd"] if banded else 2 * layer[name + ERROR_SUFFIX] if has_errors else layer[name]
        )
        for element, row, width, colour in zip(elements, rows, components(spread)[1], colours, strict=False):
            drawn = wrapping_line(axes, trials, row, period, element or layer_name, color=colour)
            spans += [(part, np.minimum(width, period / 2) if period else width, colour) for part in drawn]
    if (truth := truths(selected.first).get(site or "")) is not None and truth.dims == selected.first[
        name
    ].dims:
        elements, rows = components(truth)
        for element, row, colour in zip(elements, rows, COLOURS, strict=False):
            style: dict[str, Any] = {"color": colour, "linestyle": "--"} if element else {"color": "black"}
            style |= {"linewidth": 0.8, "drawstyle": "steps-mid", "zorder": 1.5}
            wrapping_line(axes, trials, row, period, f"true {element or site}", **style)
    if period:
        axes.set(ylim=(0, period), yticks=np.linspace(0, period, 5))
    if banded:
        bands(axes, trials, spans)
        if any(np.isinf(sd).any() for _, sd, _ in spans):
            title.append("(at times infinite)")
    elif has_errors:
        for row, width, colour in spans:
            with np.errstate(invalid="ignore"):
                axes.fill_between(trials, row - width, row + width, color=colour, alpha=0.3, linewidth=0)

    title = title if described else []
    if is_vector:
        add_legend(axes, "\n".join(filter(None, [*title, selected.layers[0][0]])))
        return
    if described:
        colour = COLOURS[0] if len(selected.layers) == 1 else "none"
        axes.plot([], [], color=colour, label=escaped("\n".join(title)))
    add_legend(axes)


def components(values: xr.DataArray) -> tuple[list[str], np.ndarray]:
    """The name of each element of one trial's value, and the values as (element, trial)."""
    dims = [dim for dim in values.dims if dim != TRIAL]
    names = [", ".join(map(short_text, labels)) for labels in product(*(values[dim].values for dim in dims))]
    return names, values.transpose(*dims, TRIAL).values.reshape(len(names), -1).astype(float)


def dots(axes: Axes, trials: np.ndarray, values: np.ndarray, label: str = "", **style: Any) -> None:
    size = 3.5 if len(trials) <= _DENSE else 1.5
    axes.plot(trials, values, "o", markersize=size, markeredgewidth=0, label=escaped(label), **style)


def line(axes: Axes, trials: np.ndarray, values: np.ndarray, label: str = "", **style: Any) -> None:
    finite = np.isfinite(values)
    around = np.pad(finite, 1)
    alone = finite & ~around[:-2] & ~around[2:]  # a line would not show these
    style = {"linewidth": 1.1 if len(trials) <= _DENSE else 0.6} | style
    if alone.any():
        style |= {"marker": ".", "markersize": 3, "markevery": alone.tolist()}
    axes.plot(trials, np.where(finite, values, np.nan), label=escaped(label), **style)


def wrapping_line(
    axes: Axes, trials: np.ndarray, values: np.ndarray, period: float | None, label: str, **style: Any
) -> list[np.ndarray]:
    """Draw a line, wrapped round the panel's edges for angles, and return its parts."""
    parts = unwrapped_copies(values, period) if period else [values]
    for number, part in enumerate(parts):
        line(axes, trials, part, "" if number else label, **style)
    return parts


def bands(axes: Axes, trials: np.ndarray, spans: list[tuple[np.ndarray, np.ndarray, str]]) -> None:
    """Shade mean ± sd in each colour. The widest tenth, such as a vague prior's, may run off the panel."""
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
    axes.figure.colorbar(mesh, cax=axes.inset_axes((1.015, 0, 0.015, 1)), label=escaped(label))
    name_rows(axes, names)
    axes.set_ylabel(escaped(", ".join(str(dim) for dim in values.dims if dim != TRIAL)))


def name_rows(axes: Axes, names: list[str]) -> None:
    rows = range(0, len(names), -(-len(names) // _MOST_TICKS))
    axes.set_yticks(rows, [escaped(names[row]) for row in rows])
