"""Figures of scores against swept parameters, and against fixed delta rules."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from surprise_ppl.plot.style import COLOURS, GREY, Destination, escaped, new_figure, set_title

_STYLES = [{"color": colour, "linestyle": dashes} for dashes, colour in product(["-", "--", ":"], COLOURS)]
_PANELS_ACROSS = 3
_MOST_MARKED = 25  # values
_LOGARITHMIC_SPAN = 30


class Curve(NamedTuple):
    name: str
    swept: Mapping[str, np.ndarray]  # the values along each axis of the scores
    scores: np.ndarray
    margins: np.ndarray
    best: tuple[int, ...]


def plot_scores(
    curves: Sequence[Curve], label: str, names: Sequence[str], *, path: Destination = None
) -> Figure:
    """Plot a panel for each swept parameter, with the others at their best.

    A curve that sweeps nothing is a horizontal line. A curve's place in `names` sets its colour, so that it
    is the same in a series of figures.
    """
    shown = curves[: len(_STYLES)]
    order = names if len(names) <= len(_STYLES) else [curve.name for curve in shown]
    styles: list[Any] = [_STYLES[order.index(curve.name)] for curve in shown]
    dims = list(dict.fromkeys(dim for curve in curves for dim in curve.swept))
    across, down = min(len(dims), _PANELS_ACROSS), -(-len(dims) // _PANELS_ACROSS)
    with new_figure((min(4 + 3 * across, 10), 3 * down + 0.2 * -(-len(shown) // 2)), path) as figure:
        panels = figure.subplots(down, across, sharey=True, squeeze=False)
        for axes, dim in zip(panels.flat, dims, strict=False):
            for curve, style in zip(shown, styles, strict=True):
                if dim in curve.swept:
                    _draw(axes, curve, dim, style)
            _scale(axes, dim, np.concatenate([curve.swept[dim] for curve in curves if dim in curve.swept]))
        for axes in panels.flat[len(dims) :]:
            axes.remove()
        for axes in panels[:, 0]:
            axes.set_ylabel(label)

        # A horizontal line far from the curves would flatten them, so it goes in the legend alone.
        low, high = panels[0, 0].get_ylim()
        handles = []
        for curve, style in zip(shown, styles, strict=True):
            score = float(curve.scores[curve.best])
            is_near = 2 * low - high <= score <= 2 * high - low
            for axes in figure.axes if is_near and not curve.swept else ():
                axes.axhline(score, linewidth=1, **style)
            name = curve.name if is_near else f"{curve.name}: {score:.4g}, off the scale"
            handles.append(Line2D([], [], label=escaped(name), **style))
        title = f"the first {len(shown)} of {len(curves)}" if len(shown) < len(curves) else None
        figure.legend(handles=handles, loc="outside lower left", ncols=2, title=title)
    return figure


def _scale(axes: Axes, dim: str, tried: np.ndarray) -> None:
    axes.set_xlabel(escaped(dim))
    if 0 < _LOGARITHMIC_SPAN * tried.min() <= tried.max():
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(NullLocator())


def _draw(axes: Axes, curve: Curve, dim: str, style: dict[str, Any]) -> None:
    tried = curve.swept[dim]
    order = tried.argsort()
    along: Any = tuple(order if own == dim else at for own, at in zip(curve.swept, curve.best, strict=True))
    scores = np.where(np.isfinite(curve.scores[along]), curve.scores[along], np.nan)
    margins = curve.margins[along]
    axes.plot(tried[order], scores, marker="." * (len(tried) <= _MOST_MARKED), linewidth=1.3, **style)
    axes.fill_between(
        tried[order], scores - margins, scores + margins, color=style["color"], alpha=0.18, linewidth=0
    )
    best = tried[curve.best[list(curve.swept).index(dim)]]
    axes.plot(best, curve.scores[curve.best], "o", color=style["color"], markerfacecolor="white")


def plot_against_delta(
    delta_errors: xr.DataArray, errors: Mapping[str, float], *, title: str = "", path: Destination = None
) -> Figure:
    """The delta rule's RMSE along its one dimension, the rate, and a line for the six best other rules."""
    (rate,) = delta_errors.dims
    curve = delta_errors.sortby(rate)
    best = curve[curve.values.argmin()]
    with new_figure((6.5, 4), path) as figure:
        axes = figure.subplots()
        axes.plot(curve[rate], curve, color=GREY, label="delta rule")
        label = f"best delta rule, rate {best[rate].item():g}: {best.item():.4g}"
        axes.plot(best[rate], best, "o", color="black", label=label)
        lowest_first = sorted(errors.items(), key=lambda item: item[1])
        for (name, error), colour in zip(lowest_first, COLOURS, strict=False):
            axes.axhline(error, color=colour, label=escaped(f"{name}: {error:.4g}"))
        axes.set(xlabel="fixed rate of the delta rule", ylabel="RMSE of the belief's mean", xlim=(0, 1))
        axes.set_ylim(bottom=0)
        set_title(axes, escaped(title))
        axes.legend(loc="upper right")
    return figure
