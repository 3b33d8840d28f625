"""The figure of one sequence: data, belief, surprise and γ, trial by trial."""

import re
import textwrap
from typing import Any

import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from surprise_ppl.plot.panels.outcomes import outcome_panel
from surprise_ppl.plot.panels.outputs import Panel, output_panels, summarised_site
from surprise_ppl.plot.style import Destination, drawing, literal, spelt
from surprise_ppl.plot.view import View, view_of

_WIDTH, _MARGINS = 11, 0.9  # inches
_TITLE_WIDTH = 120  # characters


def plot_trials(result: xr.Dataset, /, *, path: Destination = None, **selection: Any) -> Figure:
    """The data with the belief and its band, and below them a panel for each other output.

    Args:
        result: From `sp.observe` or `sp.load`.
        path: Where to save the figure, in the format of its suffix. Without it the figure is pyplot's.
        selection: A label for any dimension, such as `subject="01"`; a list of swept values to overlay,
            such as `m=[0.1, 1]`; and `trial=slice(first, last)`. The default is the first 300 trials of
            the first sequence. The title says what is shown.
    """
    view = view_of(result, selection)
    panels = _panels(view)
    heights = [panel.height for panel in panels]
    with drawing((_WIDTH, sum(heights) + _MARGINS), path) as figure:
        column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, panel in zip(column, panels, strict=True):
            axes.margins(x=0.005)
            panel.draw(axes)
        column[-1].set_xlabel("trial")
        column[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        # The legend and the caption say which swept values are shown.
        rule = re.sub(r"=\[.*?\]", " swept", result.attrs["rule"])
        rule = re.sub(r"\d+\.\d{7,}(e-\d+)?", lambda number: spelt(float(number[0])), rule)
        heading = f"{result.attrs['model']} observer, {rule}"
        caption = view.caption
        if "ess" in result:
            caption = "; ".join(
                filter(None, [caption, "bands other than ± sd are ± 2 Monte Carlo standard errors"])
            )
        lines = [*textwrap.wrap(heading, _TITLE_WIDTH), *textwrap.wrap(caption, _TITLE_WIDTH)]
        column[0].set_title(literal("\n".join(lines)), loc="left", fontsize=10)
        figure.align_ylabels()
    return figure


def _panels(view: View) -> list[Panel]:
    result = view.first
    top, drawn = outcome_panel(view)
    sites = {str(name): summarised_site(result, str(name)) for name in result.data_vars}
    drawn += [f"{site}_sd" for site in sites.values() if site]
    drawn += [f"{name}_se" for name in sites]  # they are bands in their outputs' panels
    # The probabilities of a discrete site say all that its mean would.
    drawn += [name for name, site in sites.items() if f"{site}_probabilities" in result]
    names = sorted(set(sites) - set(drawn), key=lambda name: (_rank(result, name), list(sites).index(name)))
    return [top, *(panel for name in names for panel in output_panels(view, name))]


def _rank(result: xr.Dataset, name: str) -> int:
    """Predictions and beliefs come first, and γ and the sample size last."""
    if "_probabilities" in name or result[name].attrs.get("units", "").startswith("as "):
        return 0
    return {"gamma": 2, "ess": 3}.get(name, 1)
