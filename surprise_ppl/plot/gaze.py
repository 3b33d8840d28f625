"""Figures of what `sp.vision.score_gaze` returns."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from surprise_ppl.plot.style import COLOURS, GREY, Destination, new_figure, tick_label

# Each score's label, and its value by chance.
_AXES = {
    "shuffled_auc": ("shuffled AUC", 0.5),
    "nss": ("NSS (standard deviations)", 0),
    "kl": ("KL score (nats)", 0),
    "auc": ("AUC against random places", 0.5),
}
_PANELS_ACROSS = 5
_MOST_NUMBERED = 24  # clips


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
    across, down = min(len(models), _PANELS_ACROSS), -(-len(models) // _PANELS_ACROSS)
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
