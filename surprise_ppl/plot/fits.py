"""Figures of fits, their comparison and recovery, simulated responses, sequence effects and MCMC draws."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.optimize import isotonic_regression

from surprise_ppl.data import encode
from surprise_ppl.data.names import TRIAL
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.plot.selection import WINDOW, first_sequence
from surprise_ppl.plot.style import (
    COLOURS,
    GREY,
    Destination,
    add_legend,
    escaped,
    new_figure,
    set_title,
    short_text,
    tick_label,
)

_MOST_LABELS = 50
_PANELS_ACROSS = 4
_INTERVAL = (0.05, 0.5, 0.95)

_MARKERS = "os^vDP"
_CURVES = {"by_error": "size of the error, in the outcome's unit", "by_change": "trials since a change"}

PLOTS = ("trace", "rank", "prior_posterior")
_MOST_ELEMENTS = 12  # of each site


def plot_fit(
    fit: xr.DataTree, parameters: Sequence[str] | None = None, *, path: Destination = None
) -> Figure:
    """Each subject's posterior median and 90% interval. A mark is hollow where the data don't identify it."""
    by, fitted = fit.attrs["by"], list(map(str, fit["estimates"].data_vars))
    names = [parameters] if isinstance(parameters, str) else list(parameters or fitted)
    for name in set(names) - set(fitted):
        raise InputError(f"{name!r} was not fitted. {suggest(name, fitted)}")
    identified, posterior = fit["diagnostics"].to_dataset()["identified"], fit["posterior"].to_dataset()
    first = posterior[names[0]].broadcast_like(identified[by])
    order = np.argsort(first.median([dim for dim in first.dims if dim != by]).values, kind="stable")
    with new_figure((8, 0.8 + 1.7 * len(names)), path) as figure:
        panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        for axes, name in zip(panels, names, strict=True):
            summary = posterior[name].quantile(_INTERVAL, ("chain", "draw")).broadcast_like(identified[by])
            _subjects(axes, summary.isel({by: order}), identified.sel(parameter=name).values[order], by)
            if f"{name}_median" in posterior:
                low, middle, high = posterior[f"{name}_median"].quantile(_INTERVAL).values
                axes.axhspan(low, high, color=GREY, alpha=0.15, linewidth=0)
                axes.axhline(middle, color=GREY, linewidth=1, label="population's median")
            axes.set_ylabel(escaped(name))
            if posterior[name].attrs["scale"] == "log" and 0 < 10 * summary.min() < summary.max():
                axes.set_yscale("log")
            add_legend(axes)
        shown = np.arange(0, len(order), math.ceil(len(order) / _MOST_LABELS))
        labels = [tick_label(label) for label in identified[by].values[order][shown]]
        panels[-1].set_xticks(shown, labels, rotation=90, fontsize=7)
        panels[-1].set_xlabel(escaped(f"{by}, in order of {names[0]}"))
        set_title(panels[0], "posterior medians and 90% intervals")
    return figure


def _subjects(axes: Axes, summary: xr.DataArray, identified: np.ndarray, by: str) -> None:
    levels = [str(dim) for dim in summary.dims if dim not in ("quantile", by)]
    cells = list(np.ndindex(*(summary.sizes[dim] for dim in levels)))
    for number, (cell, colour) in enumerate(zip(cells, cycle(COLOURS), strict=False)):
        own = summary.isel(dict(zip(levels, cell, strict=True)))
        low, middle, high = own.transpose("quantile", by).values
        place = np.arange(len(middle)) + 0.6 * ((number + 0.5) / len(cells) - 0.5)
        label = escaped(", ".join(f"{dim} {short_text(own[dim].item())}" for dim in levels))
        axes.vlines(place, low, high, color=colour, linewidth=1)
        axes.plot(place[identified], middle[identified], "o", color=colour, markersize=3.5, label=label)
        label = "not identified" if number == 0 and not identified.all() else ""
        axes.plot(
            place[~identified], middle[~identified], "o", color=colour, ms=4.5, mfc="white", label=label
        )


def plot_comparison(comparison: xr.Dataset, *, path: Destination = None) -> Figure:
    """How far each model is behind the best, in all and for each subject."""
    by, rows = comparison.attrs["by"], np.arange(comparison.sizes["model"])
    names = [tick_label(name) for name in comparison["model"].values]
    behind = (comparison["subject_elpd"] - comparison["subject_elpd"][0]).values
    with new_figure((8, 1.3 + 0.45 * len(rows)), path) as figure:
        whole, each = figure.subplots(1, 2, sharey=True)
        for error, width, label in (
            ("difference_se_subjects", 1, by),
            ("difference_se", 3.5, comparison.leave_out),
        ):
            bars = {"xerr": comparison[error], "elinewidth": width, "label": escaped(f"±1 SE over {label}s")}
            whole.errorbar(comparison["difference"], rows, fmt="none", color=COLOURS[0], **bars)
        whole.plot(comparison["difference"], rows, "o", color="black", markersize=4, zorder=3)
        whole.set_yticks(rows, names)
        whole.set(xlabel="elpd less the best model's (nats)", ylim=(len(rows) - 0.5, -0.5))
        whole.legend(loc="upper left")
        jitter = np.linspace(-0.25, 0.25, behind.shape[1])
        each.plot(behind[1:], rows[1:, None] + jitter, "o", color=COLOURS[0], markersize=3, alpha=0.6)
        each.set_xlabel(escaped(f"the same for each {by} (nats)"))
        for row, won in zip(rows, comparison["subjects_won"].values, strict=True):
            each.text(1.02, row, f"best for {won}", transform=each.get_yaxis_transform(), va="center")
        for axes in (whole, each):
            axes.locator_params(axis="x", nbins=4)
            axes.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    return figure


def plot_model_selection(selection: xr.Dataset, *, path: Destination = None) -> Figure:
    """Which model each subject uses, how frequent each is, and how surely it is the most frequent.

    `selection` is a result of `sp.compare` or `sp.select_models`.
    """
    if "subject_probability" not in selection:
        raise InputError("Give a result of sp.compare, or of sp.select_models(comparison['subject_elpd']).")
    shares = selection["subject_probability"]
    _require_only(shares, shares.dims[:2])
    (dim, by), rows = shares.dims, np.arange(len(shares))
    order = np.lexsort((-shares.values.max(axis=0), shares.values.argmax(axis=0)))
    with new_figure((9, 1.5 + 0.45 * len(rows)), path) as figure:
        each, frequent, exceeds = figure.subplots(1, 3, sharey=True, width_ratios=(2, 1, 1))
        image = each.imshow(shares[:, order], cmap="Blues", vmin=0, vmax=1, aspect="auto")
        figure.colorbar(image, ax=each, ticks=(0, 0.5, 1), pad=0.02)
        shown = np.arange(0, len(order), math.ceil(2 * len(order) / _MOST_LABELS))
        each.set_xticks(shown, map(tick_label, shares[by].values[order][shown]), rotation=90, fontsize=7)
        each.set_yticks(rows, map(tick_label, shares[dim].values))
        each.set_xlabel(escaped(str(by)))
        set_title(each, "probability of using each model")
        frequent.barh(rows, selection["frequency"], 0.6, xerr=selection["frequency_sd"], color=COLOURS[5])
        frequent.set_xlabel("expected frequency ±1 sd")
        exceeds.barh(rows, selection["protected_exceedance"], 0.6, color=COLOURS[5])
        exceeds.set_xlabel("protected exceedance")
        set_title(exceeds, f"omnibus risk {selection['omnibus_risk'].item():.2g}")
        for axes in (frequent, exceeds):
            axes.axvline(1 / len(rows), color=GREY, linewidth=0.8, linestyle="--")
            axes.set_xlim(0, 1)
    return figure


def plot_pattern_tree(averages: xr.Dataset, *, path: Destination = None) -> Figure:
    """Squires's tree of `sp.pattern_averages`, averaged over subjects. Each branch adds an earlier trial."""
    means = averages["mean"]
    means = means.mean(by) if (by := averages.attrs.get("by")) in means.dims else means
    _require_only(means, ["pattern"])
    heights = means.to_series().dropna().to_dict()
    longest = max(map(len, heights), default=1)
    # The longest patterns' labels are moved apart, so that none hides another.
    leaves = sorted((pattern for pattern in heights if len(pattern) == longest), key=heights.__getitem__)
    ends = np.array([heights[leaf] for leaf in leaves])
    room = np.arange(len(leaves)) * np.ptp([*heights.values()] or [0]) / max(40, len(leaves))
    places = dict(zip(leaves, isotonic_regression(ends - room).x + room if leaves else [], strict=True))
    with new_figure((1.5 + longest, max(4.5, 0.11 * len(leaves))), path) as figure:
        axes = figure.subplots()
        for pattern, height in heights.items():
            length, colour = len(pattern), COLOURS[pattern[0] == "B"]
            if pattern[1:] in heights:
                axes.plot([length - 1, length], [heights[pattern[1:]], height], color=colour, linewidth=0.9)
            axes.plot(length, height, "o", color=colour, markersize=3)
            if pattern in places:
                axes.text(length + 0.06, places[pattern], pattern, fontsize=6.5, va="center")
            else:
                axes.annotate(pattern, (length, height), (-10, 4), textcoords="offset points", fontsize=6.5)
        axes.set(xticks=range(1, longest + 1), xlim=(0.7, longest + 0.6), xlabel="trials in the pattern")
        axes.set_ylabel(escaped(averages.attrs.get("signal", "mean")))
        set_title(axes, "the last letter is the present trial; A is its outcome, and B another")
    return figure


def _require_only(array: xr.DataArray, dims: Sequence[Hashable]) -> None:
    if others := [dim for dim in array.dims if dim not in dims]:
        raise InputError(f"One figure can't show {listed(others)}. Select or average along each first.")


def plot_recovery(recovery: xr.Dataset, *, path: Destination = None) -> Figure:
    """Estimates against the truth for each parameter that varies, and the confusion of the models."""
    cells = [
        recovery.isel(model=m, parameter=p) for m, p in np.argwhere(recovery["coverage"].notnull().values)
    ]
    cells = [cell for cell in cells if np.ptp(cell["truth"].values) > 0] or cells
    count = len(cells) + ("confusion" in recovery)
    across = min(count, _PANELS_ACROSS)
    with new_figure((2.7 * across, 2.8 * math.ceil(count / across)), path) as figure:
        panels = [figure.add_subplot(math.ceil(count / across), across, at + 1) for at in range(count)]
        for axes, cell in zip(panels, cells, strict=False):
            name, ends = escaped(cell["parameter"].item()), [cell["truth"].min(), cell["truth"].max()]
            axes.plot(ends, ends, color=GREY, linewidth=1)
            axes.vlines(
                cell["truth"], cell["lower"], cell["upper"], color=COLOURS[0], alpha=0.35, linewidth=1
            )
            axes.plot(cell["truth"], cell["estimate"], "o", color=COLOURS[0], markersize=2.5)
            if cell["scale"] == "log" and 0 < 10 * ends[0] < ends[1]:
                axes.set(xscale="log", yscale="log")
            covered = f"{recovery.interval:.0%} intervals cover {cell['coverage'].item():.0%}"
            title = f"{tick_label(cell['model'].item())}\nr = {cell['correlation'].item():.3f}; {covered}"
            axes.set(xlabel=f"true {name}", ylabel=f"estimated {name}")
            axes.set_title(title, loc="left", fontsize=8)
        if "confusion" in recovery:
            _confusion(panels[-1], recovery["confusion"])
    return figure


def _confusion(axes: Axes, shares: xr.DataArray) -> None:
    names = [tick_label(name) for name in shares["model"].values]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(shares.values):
        axes.text(
            column, row, f"{share:.0%}", ha="center", va="center", color="white" if share > 0.6 else "black"
        )
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="predicted best by", ylabel="simulated from")
    axes.set_title("share of subjects", loc="left", fontsize=8)


def plot_responses(
    sources: xr.Dataset | Mapping[str, xr.Dataset],
    *,
    outcome: str | None = "x",
    response: str = "response",
    path: Destination = None,
    **sequence: Any,
) -> Figure:
    """Each data set's `response` in one sequence, by default the first, over the first set's outcomes.

    Give `outcome=None` if responses are not on the outcomes' scale.
    """
    named = {"response": sources} if isinstance(sources, xr.Dataset) else sources
    for name, data in named.items():
        if response not in data:
            raise InputError(f"The data set {name!r} has no variable {response!r}.")
    with new_figure((8, 3), path) as figure:
        axes = figure.subplots()
        for number, ((name, data), colour) in enumerate(zip(named.items(), cycle(COLOURS), strict=False)):
            position = first_sequence(data, [str(d) for d in data[response].dims if d != TRIAL], sequence)
            shown = data.isel({**position, TRIAL: slice(WINDOW)})
            values, labels = encode(shown[response])
            if number == 0:
                place = ", ".join(f"{dim} {short_text(shown[dim].item())}" for dim in position)
                set_title(axes, escaped(place))
                if outcome in shown and shown[outcome].ndim == 1:
                    axes.plot(shown[TRIAL], encode(shown[outcome])[0], "x", color=GREY, ms=3, label="outcome")
                if labels:
                    axes.set_yticks(range(len(labels)), [tick_label(label) for label in labels])
            axes.plot(shown[TRIAL], values, ".-", color=colour, linewidth=0.8, ms=3, label=escaped(name))
        axes.set(xlabel="trial", ylabel=escaped(response))
        add_legend(axes)
    return figure


def plot_learning_rates(rates: xr.Dataset, *, path: Destination = None) -> Figure:
    """What `sp.learning_rates` found, with standard errors over subjects. The first source is in black."""
    curves = [name for name in _CURVES if name in rates]
    lines = {str(source): rates.sel(source=source) for source in rates["source"].values}
    for group in rates[curves[0]].dims[1:-1]:
        lines = {
            f"{n}, {level}": own.sel({group: level})
            for n, own in lines.items()
            for level in rates[group].values
        }
    with new_figure((1.5 + 3.4 * len(curves), 3), path) as figure:
        panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
        for axes, name in zip(panels, curves, strict=True):
            styles = zip(["black", *COLOURS * len(lines)], cycle(_MARKERS), strict=False)
            for (source, own), (colour, marker) in zip(lines.items(), styles, strict=False):
                style = {"color": colour, "marker": marker, "ms": 3.5, "lw": 1, "label": escaped(source)}
                axes.errorbar(own[own[name].dims[0]], own[name], own[f"{name}_se"], **style)
            axes.set_xlabel(_CURVES[name])
        panels[0].set_ylabel("learning rate: change in report / error")
        add_legend(panels[-1])
    return figure


def plot_draws(tree: xr.DataTree, kind: str, path: Path) -> None:
    """Save ArviZ's `plot_<kind>` of a belief's draws. Only the first elements of a large site are shown."""
    import arviz
    from matplotlib import pyplot

    posterior = tree["posterior"].to_dataset()
    coords: dict[Hashable, Any] = {}
    for site in posterior.values():
        dims = site.dims[2:]
        if math.prod(site.shape[2:]) > _MOST_ELEMENTS:
            coords |= {
                dim: site[dim].values[: max(int(_MOST_ELEMENTS ** (1 / len(dims))), 1)] for dim in dims
            }
    collection = getattr(arviz, f"plot_{kind}")(tree, coords=coords, backend="matplotlib")
    figure = collection.viz["figure"].item()
    try:
        figure.savefig(path, dpi=120, bbox_inches="tight")
    finally:
        pyplot.close(figure)
