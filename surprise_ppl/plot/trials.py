"""The figure of one sequence: outcomes, belief, surprise and γ, trial by trial."""

import re
import textwrap
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from surprise_ppl.data import encode
from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.labelling import CLASS
from surprise_ppl.plot.panels import (
    Panel,
    components,
    dots,
    draw_output,
    heat_map,
    name_rows,
    output_panels,
    summarised_site,
)
from surprise_ppl.plot.selection import Selection, select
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
        heading = f"{result.attrs['model']} observer, {rule}"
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
