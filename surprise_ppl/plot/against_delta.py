"""The figure of a rule's error against that of fixed delta rules."""

from collections.abc import Mapping

import xarray as xr
from matplotlib.figure import Figure

from surprise_ppl.plot.style import COLOURS, GREY, Destination, drawing, literal


def plot_against_delta(
    delta_errors: xr.DataArray, errors: Mapping[str, float], *, title: str = "", path: Destination = None
) -> Figure:
    """The delta rule's RMSE along its one dimension, the rate, and a line for the six best other rules."""
    (rate,) = delta_errors.dims
    curve = delta_errors.sortby(rate)
    best = curve[curve.values.argmin()]
    with drawing((6.5, 4), path) as figure:
        axes = figure.subplots()
        axes.plot(curve[rate], curve, color=GREY, label="delta rule")
        label = f"best delta rule, rate {best[rate].item():g}: {best.item():.4g}"
        axes.plot(best[rate], best, "o", color="black", label=label)
        lowest_first = sorted(errors.items(), key=lambda item: item[1])
        for (name, error), colour in zip(lowest_first, COLOURS, strict=False):
            axes.axhline(error, color=colour, label=literal(f"{name}: {error:.4g}"))
        axes.set(xlabel="fixed rate of the delta rule", ylabel="RMSE of the belief's mean", xlim=(0, 1))
        axes.set_ylim(bottom=0)
        axes.set_title(literal(title), loc="left", fontsize=9)
        axes.legend(loc="upper right")
    return figure
