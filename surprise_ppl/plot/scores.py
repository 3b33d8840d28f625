"""Figures of scores: of rules on a task, and of map models against gaze."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from surprise_ppl.plot.style import COLOURS, GREY, Destination, escaped, new_figure, set_title, tick_label

_STYLES = [{"color": colour, "linestyle": dashes} for dashes, colour in product(["-", "--", ":"], COLOURS)]
_PANELS_ACROSS = 3
_MOST_MARKED = 25  # values
_LOGARITHMIC_SPAN = 30

# Each score's label, and its value by chance.
_AXES = {
    "shuffled_auc": ("shuffled AUC", 0.5),
    "nss": ("NSS (standard deviations)", 0),
    "kl": ("KL score (nats)", 0),
    "auc": ("AUC against random places", 0.5),
}
_CLIP_PANELS_ACROSS = 5
_MOST_NUMBERED = 24  # clips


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


def ranked(scores: xr.Dataset) -> list[str]:
    """The models, best first. One clip has no shuffled AUC, so NSS then decides."""
    table = scores[["shuffled_auc", "nss"]].to_dataframe()
    return table.sort_values(["shuffled_auc", "nss"], ascending=False).index.tolist()


def plot_gaze(scores: xr.Dataset, *, path: Destination = None) -> Figure:
    """Each model's scores, with their 95% intervals over clips."""
    scores = scores.sel(model=ranked(scores))
    shown = {name: axis for name, axis in _AXES.items() if scores[name].notnull().any()}
    rows = np.arange(scores.sizes["model"])
    with new_figure((10, 1.2 + 0.24 * len(rows)), path) as figure:
        panels = figure.subplots(1, len(shown), sharey=True)
        for axes, (name, (label, chance)) in zip(panels, shown.items(), strict=True):
            axes.axvline(chance, color=GREY, linewidth=0.8, linestyle=":")
            axes.hlines(rows, scores[f"{name}_low"], scores[f"{name}_high"], color=COLOURS[0], linewidth=1.3)
            axes.plot(scores[name], rows, "o", color=COLOURS[0], markersize=4)
            axes.set_xlabel(label)
            axes.grid(axis="y", color="0.92")
            axes.set_axisbelow(True)
        panels[0].set_yticks(rows, [*map(tick_label, scores["model"].values)])
        panels[0].set_ylim(len(rows) - 0.5, -0.5)
        clips = scores.sizes["clip"]
        bars = f" on {clips} clips" * (clips > 1) + ", with 95% intervals over clips" * _has_intervals(scores)
        figure.suptitle(
            f"{scores['landings'].values[0]:,.0f} landings{bars}. The dotted line is chance.", size=9
        )
    return figure


def plot_gaze_agreement(scores: xr.Dataset, *, path: Destination = None) -> Figure:
    """The share of landings above the map's average, as more observers agree on the place."""
    models, levels = ranked(scores), scores["agreement"].values
    label = "landings" + ", with a 95% interval" * _has_intervals(scores)
    across, down = min(len(models), _CLIP_PANELS_ACROSS), -(-len(models) // _CLIP_PANELS_ACROSS)
    with new_figure((max(2 * across, 5), 1 + 1.7 * down), path) as figure:
        panels = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False)
        for axes, model in zip(panels.flat, models, strict=False):
            own = 100 * scores["by_agreement"].sel(model=model)
            share, low, high = own.sel(score="above_average").values.T
            chance = own.sel(score="above_average_by_chance", statistic="estimate")
            axes.fill_between(levels, low, high, color=COLOURS[0], alpha=0.18, linewidth=0)
            axes.plot(levels, share, marker=".", color=COLOURS[0], label=label)
            axes.plot(levels, chance, linestyle=":", color=GREY, label="random places")
            axes.set_title(tick_label(model), size=9)
            axes.set_ylim(0, 102)
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.tick_params(labelbottom=True)
        for axes in panels.flat[len(models) :]:
            axes.remove()
        figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper left", ncols=2)
        figure.supxlabel(f"observers who agree on the place, at least, among {levels[-1]}", size=9)
        figure.supylabel("above the map's average (%)", size=9)
    return figure


def plot_gaze_clips(scores: xr.Dataset, *, path: Destination = None) -> Figure:
    """Each model's score on each clip."""
    name = "shuffled_auc" if scores["shuffled_auc"].notnull().any() else "auc"
    table = scores["by_clip"].sel(score=name, model=ranked(scores))
    table = table.sortby(table.mean("model"), ascending=False)
    models, clips = table.shape
    with new_figure((min(4 + 0.4 * clips, 12), 2 + 0.27 * models), path) as figure:
        axes = figure.subplots()
        image = axes.imshow(table, cmap="PuOr", vmin=0, vmax=1, aspect="auto")
        figure.colorbar(image, label=_AXES[name][0], pad=0.01)
        axes.set_yticks(range(models), [*map(tick_label, table["model"].values)])
        axes.set_xlabel("clip")
        if clips <= _MOST_NUMBERED:
            axes.set_xticks(range(clips), [*map(tick_label, table["clip"].values)], rotation=45, ha="right")
            for (row, column), value in np.ndenumerate(table.values):
                ink = "white" if abs(value - 0.5) > 0.27 else "black"
                axes.text(column, row, f"{value:.2f}", ha="center", va="center", size=7, color=ink)
    return figure


def _has_intervals(scores: xr.Dataset) -> bool:
    return bool(scores["nss_low"].notnull().any())
