"""`plot_trials`: a result trial by trial, with a panel for the outcomes and one for each output."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from surprise_ppl.data import encode
from surprise_ppl.data.names import TRIAL
from surprise_ppl.plan import CLASS, ERROR_SUFFIX, LEARNER
from surprise_ppl.plot.selection import Selection, select, unwrapped_copies
from surprise_ppl.plot.style import (
    COLOURS,
    GREY,
    Destination,
    add_legend,
    escaped,
    new_figure,
    short_text,
    tick_label,
)
from surprise_ppl.tasks import truths

_WIDTH, _MARGINS = 11, 0.9  # inches
_TITLE_WIDTH = 120  # characters

# The site of each built-in observer that is the expected outcome.
_EXPECTED_OUTCOME = {
    "gaussian": "mean",
    "gaussian_unknown_variance": "mean",
    "student_t": "mean",
    "von_mises": "mean",
    "bernoulli": "p",
}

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


def plot_trials(result: xr.Dataset, /, *, path: Destination = None, **selection: Any) -> Figure:
    """The data with the belief and its band, and below them a panel for each other output.

    Args:
        result: From `sp.observe` or `sp.load`.
        path: Where to save the figure, in the format of its suffix. Without it the figure is pyplot's.
        selection: A label for any dimension, such as `subject="01"`; a list of swept values to overlay,
            such as `m=[0.1, 1]`; and `trial=slice(first, last)`. The default is the first 300 trials of
            the first sequence. The title says what is shown.
    """
    selected = select(result, selection)
    panels = _panels(selected)
    heights = [panel.height for panel in panels]
    with new_figure((_WIDTH, sum(heights) + _MARGINS), path) as figure:
        column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, panel in zip(column, panels, strict=True):
            axes.margins(x=0.005)
            panel.draw(axes)
        column[-1].set_xlabel("trial")
        column[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        # The legend and the caption say which swept values are shown.
        rule = re.sub(r"=\[.*?\]", " swept", result.attrs["rule"])
        rule = re.sub(r"\d+\.\d{7,}(e-\d+)?", lambda number: short_text(float(number[0])), rule)
        heading = (
            rule if result.attrs.get("engine") == LEARNER else f"{result.attrs['model']} observer, {rule}"
        )
        caption = selected.caption
        if "ess" in result:
            caption += "; " * bool(caption) + "bands other than ± sd are ± 2 Monte Carlo standard errors"
        lines = [*textwrap.wrap(heading, _TITLE_WIDTH), *textwrap.wrap(caption, _TITLE_WIDTH)]
        column[0].set_title(escaped("\n".join(lines)), loc="left", fontsize=10)
        figure.align_ylabels()
    return figure


def _panels(selected: Selection) -> list[Panel]:
    result = selected.first
    top, drawn = outcome_panel(selected)
    sites = {str(name): summarised_site(result, str(name)) for name in result.data_vars}
    drawn += [f"{site}_sd" for site in sites.values() if site]
    drawn += [f"{name}_se" for name in sites]  # they are bands in their outputs' panels
    # The probabilities of a discrete site say all that its mean would.
    drawn += [name for name, site in sites.items() if f"{site}_probabilities" in result]
    names = sorted(set(sites) - set(drawn), key=lambda name: (_rank(result, name), list(sites).index(name)))
    return [top, *(panel for name in names for panel in output_panels(selected, name))]


def _rank(result: xr.Dataset, name: str) -> int:
    """The order of the panels: predictions and beliefs come first, and γ and the sample size last."""
    if "_probabilities" in name or result[name].attrs.get("units", "").startswith("as "):
        return 0
    return {"gamma": 2, "ess": 3}.get(name, 1)


def outcome_panel(selected: Selection) -> tuple[Panel, list[str]]:
    """The panel of the outcomes, and the outputs that it shows and that need no panel of their own."""
    result = selected.first
    observation = result[result.attrs["observation"]]
    codes, categories = encode(observation)
    outcomes = observation.copy(data=codes.astype(float))
    if selected.period:
        outcomes %= selected.period
    label = short_text(observation.attrs.get("column", observation.name))
    by_class = [name for name, output in result.data_vars.items() if CLASS in output.dims]

    if outcomes.ndim == 1 and (by_class or (categories and len(categories) != 2)):
        classes = [short_text(name) for name in categories or range(result.sizes[CLASS])]
        # The belief about each class says what the prediction would.
        repeated = ["prediction"] if any(str(name).endswith("_mean") for name in by_class) else []
        height = min(0.55 + 0.17 * len(classes), 2)
        return Panel(lambda axes: _draw_classes(axes, outcomes, classes, label), height), repeated

    if outcomes.size > len(COLOURS) * outcomes.sizes[TRIAL]:
        return Panel(lambda axes: heat_map(axes, outcomes, label), 2), []

    site = _expected_outcome(result) if outcomes.ndim == 1 else None
    predicts = "prediction" in result and result["prediction"].shape == outcomes.shape
    overlay = f"{site}_mean" if site else "prediction" if predicts else None

    def draw(axes: Axes) -> None:
        names, rows = components(outcomes)
        for row, colour in zip(rows, [GREY] if len(names) == 1 else COLOURS, strict=False):
            name = "outcome" if len(names) == 1 else ""
            dots(axes, outcomes[TRIAL].values, row, name, color=colour, alpha=0.65)
        _mark_missing(axes, outcomes)
        if overlay:
            draw_output(axes, selected, overlay, described=True)
        else:
            add_legend(axes)
        axes.set_ylabel(escaped(label))
        if categories:
            ticks = [tick_label(categories[0]), "0.5", tick_label(categories[1])]
            axes.set_yticks([0, 0.5, 1], ticks)

    covered = ["prediction", f"{site}_mean", f"{site}_sd"] if site else ["prediction"] * predicts
    return Panel(draw, 2.4), covered


def _expected_outcome(result: xr.Dataset) -> str | None:
    """The site whose mean is the next prediction, if there is one."""
    for site in result.attrs["latent_sites"].split():
        if (mean := result.data_vars.get(f"{site}_mean")) is None or mean.ndim > 1:
            continue
        if _EXPECTED_OUTCOME.get(result.attrs["model"]) == site:
            return site
        if "prediction" not in result or result["prediction"].ndim > 1 or mean.size == 1:
            continue
        if np.allclose(mean.values[:-1], result["prediction"].values[1:], rtol=1e-9, atol=0):
            return site
    return None


def _draw_classes(axes: Axes, outcomes: xr.DataArray, classes: list[str], label: str) -> None:
    for code in range(len(classes)):
        trials = outcomes[TRIAL].values[outcomes.values == code]
        colour = COLOURS[code] if len(classes) <= len(COLOURS) else GREY
        axes.vlines(trials, code - 0.35, code + 0.35, color=colour, linewidth=1)
    _mark_missing(axes, outcomes)
    name_rows(axes, classes)
    axes.set(ylim=(-0.8, len(classes) - 0.4), ylabel=escaped(label))
    add_legend(axes)


def _mark_missing(axes: Axes, outcomes: xr.DataArray) -> None:
    trials = outcomes[TRIAL].values[np.isnan(components(outcomes)[1]).all(axis=0)]
    if len(trials):
        floor = axes.get_xaxis_transform()
        heights = np.zeros(len(trials))
        axes.plot(trials, heights, "kx", markersize=4, transform=floor, clip_on=False, label="missing")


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
