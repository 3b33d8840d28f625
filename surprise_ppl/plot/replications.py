"""The figures of `experiment=gaussian`, `experiment=maze` and `experiment=volatile`.

The maze's environments 0 and 1 are the poster's A and B.
"""

from itertools import cycle
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from scipy.stats import norm

from surprise_ppl.plot.style import COLOURS, GREY, Destination, add_legend, new_figure, set_title

_STEPS_SHOWN = 2000
_ERROR = "mean squared error\nof the probabilities"
_MEASURES = {
    "confidence_corrected": "surprise (nats)",
    "gamma": "γ",
    "entropy": "uncertainty:\nentropy (nats)",
}
_DASHES = ("-", "--", "-.", ":")
_SMOOTHING = 25  # steps

_LEVELS = {"gaussian": "noise sd", "categorical": "concentration"}
_LEAST, _MOST = 0.1, 1000  # per cent


def plot_one_trial(result: xr.Dataset, path: Destination = None) -> Figure:
    with new_figure((8, 6), path) as figure:
        (beliefs, widths), (after, shift) = figure.subplots(2, 2)
        means = result.noise * np.linspace(-3, 5, 400)
        beliefs.plot(
            means, norm.pdf(means, result.x, result.noise), ":", color=GREY, label="scaled likelihood"
        )
        beliefs.plot(result.x, 0, "o", color="black", clip_on=False, label="outcome")
        widths.plot(result.prior_sd, result.surprise_by_sd, color=GREY)
        widths.axvline(result.noise, color=GREY, linestyle=":", label="sd of the noise")
        for name, colour, dash, mark in zip(result.belief.values, COLOURS, ("-", "--"), "os", strict=False):
            own, label = result.sel(belief=name), f"{name} belief"
            beliefs.plot(means, norm.pdf(means, 0, float(own.sd)), dash, color=colour, label=label)
            widths.plot(own.sd, own.surprise, mark, color=colour, label=label)
            after.plot(own.rate, own.surprise_after, dash, color=colour, label=label)
            allowed = own.rate <= own.smile_gamma
            after.fill_between(
                own.rate, own.surprise_after, where=allowed, color=colour, alpha=0.15, linewidth=0
            )
            after.plot(own.smile_gamma, own.smile_surprise_after, "o", color=colour)
            shift.plot(
                own.rate, own["shift"], dash, color=colour, label=f"{label}: B = {float(own.bound):.3g}"
            )
            shift.plot([0, own.smile_gamma, own.smile_gamma], [own.bound, own.bound, 0], ":", color=colour)
            shift.plot(own.smile_gamma, own.smile_shift, "o", color=colour)
        beliefs.set(xlabel="mean", ylabel="probability density", ylim=(0, None))
        widths.set(xlabel="sd of the belief", ylabel="confidence-corrected surprise (nats)")
        widths.set(xscale="log", ylim=(0, 2 * float(result.surprise.max())))
        after.set(xlabel="γ", ylabel="surprise after the update (nats)", xlim=(0, 1), ylim=(0, None))
        shift.set(xlabel="γ", ylabel="KL(next belief ‖ belief) (nats)", xlim=(0, 1), yscale="log")
        shift.set_ylim(bottom=float(result.bound.min()) / 30)
        titles = (
            "A  Two beliefs meet one outcome",
            "B  Its surprise, by the belief's width",
            f"C  Shaded: what the bound allows at m = {result.m:g}",
            "D  The bound B sets SMiLe's γ (dots)",
        )
        for axes, title in zip(figure.axes, titles, strict=True):
            set_title(axes, title)
            axes.legend()
    return figure


def plot_tracking(example: xr.Dataset, path: Destination = None) -> Figure:
    with new_figure((8, 3.8), path) as figure:
        means, rates = figure.subplots(2, sharex=True, height_ratios=[2.4, 1])
        trial, delta = example.trial, f"delta rule, rate {example.rate:g}"
        means.plot(trial, example.x, ".", color=GREY, markersize=3, label="outcome")
        means.step(trial, example.true_mean, where="mid", color="black", linewidth=1, label="true mean")
        means.plot(trial, example.delta, "--", color=COLOURS[1], linewidth=1, label=delta)
        means.plot(trial, example.smile, color=COLOURS[0], linewidth=1.2, label=f"SMiLe, m = {example.m:g}")
        rates.axhline(example.rate, color=COLOURS[1], linestyle="--", linewidth=1)
        rates.plot(trial, example.gamma, color=COLOURS[0], linewidth=1)
        means.set(ylabel="mean after the trial")
        rates.set(xlabel="trial", ylabel="γ", ylim=(0, 1))
        add_legend(means)
    return figure


def plot_errors(errors: xr.Dataset, ratio: xr.DataArray, path: Destination = None) -> Figure:
    """`errors` are those at one hazard, and `ratio` is SMiLe's to the best delta rule's at each."""
    with new_figure((9.5, 3.4), path) as figure:
        by_rate, by_m, by_hazard = figure.subplots(1, 3)
        by_m.sharey(by_rate)
        band(by_rate, errors.delta, COLOURS[1], "delta rule", linestyle="--")
        band(by_m, errors.smile, COLOURS[0], "SMiLe")
        best, tuned, bayes = (
            float(errors[name].sel(statistic="mean")) for name in ("best_delta", "tuned", "change_point")
        )
        by_rate.axhline(tuned, color=COLOURS[0], linewidth=1, label="SMiLe, tuned")
        by_m.axhline(best, color=COLOURS[1], linewidth=1, linestyle="--", label="the best delta rule")
        for axes in (by_rate, by_m):
            axes.axhline(bayes, color="black", linewidth=1, linestyle=":", label="ChangePoint")
        by_rate.set(xlabel="fixed rate", ylabel="RMSE of the mean", xlim=(0, 1), ylim=(0, 2.5 * best))
        by_m.set(xlabel="m", xscale="log")
        by_hazard.axhline(1, color="black", linewidth=0.8)
        for at, hazard in enumerate(ratio.hazard.values):
            style: dict[str, Any] = {"marker": "osD^vP*"[at % 7], "markersize": 3}
            band(by_hazard, ratio.sel(hazard=hazard), COLOURS[at % len(COLOURS)], f"{hazard:g}", **style)
        by_hazard.set(
            xlabel="m", xscale="log", ylabel="SMiLe's RMSE ÷ the best delta rule's", ylim=(0.5, 1.5)
        )
        here = f"hazard {float(errors.hazard):g}"
        titles = (f"A  Every fixed rate, {here}", f"B  Every m, {here}", "C  Every hazard")
        for axes, title in zip(figure.axes, titles, strict=True):
            set_title(axes, title)
        by_rate.legend(loc="lower left")
        by_m.legend(loc="lower left")
        add_legend(by_hazard, "hazard")
    return figure


def plot_course(course: xr.Dataset, path: Destination = None) -> Figure:
    """The first steps of one SMiLe learner on one seed."""
    course = course.isel(trial=slice(_STEPS_SHOWN))
    with new_figure((8, 5.6), path) as figure:
        *panels, errors = figure.subplots(4, sharex=True)
        for axes, (name, label) in zip(panels, _MEASURES.items(), strict=True):
            if name == "entropy":
                axes.plot(course.trial, course[name], color=COLOURS[0], linewidth=1)
            else:
                _noisy(axes, course[name])
            axes.set_ylabel(label)
        errors.plot(course.trial, course.error_to_first, color="black", linewidth=1, label="to A")
        errors.plot(course.trial, course.error_to_second, color=COLOURS[4], linewidth=1, label="to B")
        errors.set(xlabel="step", ylabel=_ERROR, ylim=(0, None))
        for axes in figure.axes:
            _shade(axes, course)
        add_legend(panels[0])
        add_legend(errors)
        set_title(panels[0], f"{course.learner.item()}, seed {int(course.seed)}")
        figure.align_ylabels()
    return figure


def plot_switches(near: xr.Dataset, path: Destination = None) -> Figure:
    """Plot the steps around a switch, with a column for each learner since their γ differ widely."""
    with new_figure((2.6 * near.sizes["learner"] + 2, 6.4), path) as figure:
        grid = figure.subplots(4, near.sizes["learner"], sharex=True, squeeze=False)
        for (*panels, errors), learner in zip(grid.T, near.learner.values, strict=True):
            own = near.sel(learner=learner)
            for axes, name in zip(panels, _MEASURES, strict=True):
                band(axes, own[name], COLOURS[0], linewidth=0.9)
            band(errors, own.error_to_new, "black", "to the new one")
            band(errors, own.error_to_old, COLOURS[1], "to the old one", linestyle="--")
            errors.set(xlabel="steps in the new environment", ylim=(0, None))
            set_title(panels[0], learner)
        for axes, label in zip(grid[:, 0], [*_MEASURES.values(), _ERROR], strict=True):
            axes.set_ylabel(label)
        for axes in grid.flat:
            axes.axvline(0.5, color=GREY, linewidth=0.6)
        add_legend(grid[-1, -1])
        figure.align_ylabels()
    return figure


def plot_matrices(matrices: xr.DataArray, lag: int, path: Destination = None) -> Figure:
    with new_figure((1.9 * matrices.sizes["learner"] + 1, 4.3), path) as figure:
        grid = figure.subplots(2, matrices.sizes["learner"], sharex=True, sharey=True)
        for row, name, own in zip(grid, "AB", matrices.transpose("layout", ...), strict=True):
            for axes, matrix in zip(row, own, strict=True):
                image = axes.imshow(matrix, vmin=0, vmax=0.5, cmap="viridis")
                axes.set(xticks=[0, 5, 10, 15], yticks=[0, 5, 10, 15])
                set_title(axes, f"In {name}: {matrix.learner.item()}")
            row[0].set_ylabel("from room")
        for axes in grid[-1]:
            axes.set_xlabel("to room")
        label = f"probability, {lag} steps after a switch"
        figure.colorbar(image, ax=grid, label=label, extend="max", shrink=0.8)
    return figure


def plot_against_em(
    errors: xr.DataArray, target: float, smile: xr.Dataset, em: xr.Dataset, path: Destination = None
) -> Figure:
    """Every learner's error over seeds, and the last steps of one seed under SMiLe and under EM."""
    smile, em = (course.isel(trial=slice(-_STEPS_SHOWN, None)) for course in (smile, em))
    with new_figure((8, 6.4), path) as figure:
        curves, inferred, surprise = figure.subplots(3, height_ratios=[2.8, 1, 1])
        inferred.sharex(surprise)
        for name, colour, dash in zip(errors.learner.values, cycle(COLOURS), cycle(_DASHES)):
            band(curves, errors.sel(learner=name), colour, name, linestyle=dash)
        curves.axhline(target, color="black", linewidth=0.8, label=f"the poster's {target:g}")
        curves.set(
            xlabel="step", ylabel=_ERROR, xscale="log", yscale="log", xlim=(10, float(errors.step[-1]))
        )
        curves.set_ylim(target / 25, target * 25)
        inferred.plot(em.trial, em.in_first, color="black", linewidth=0.8)
        inferred.set(ylabel="EM's inferred\nprobability of A")
        inferred.tick_params(labelbottom=False)
        _noisy(surprise, smile.confidence_corrected)
        surprise.set(xlabel="step", ylabel=f"{smile.learner.item()}:\nsurprise (nats)")
        for axes in (inferred, surprise):
            _shade(axes, smile)
        set_title(curves, "A  Error to the environment in force, over seeds")
        set_title(inferred, f"B  The last steps of seed {int(smile.seed)}")
        add_legend(curves)
        add_legend(surprise)
        figure.align_ylabels()
    return figure


def _noisy(axes: Axes, values: xr.DataArray) -> None:
    axes.plot(values.trial, values, color=COLOURS[5], linewidth=0.3, label="each step")
    smooth = values.rolling(trial=_SMOOTHING).mean()
    axes.plot(values.trial, smooth, color="black", linewidth=0.9, label=f"mean of the last {_SMOOTHING}")


def _shade(axes: Axes, course: xr.Dataset) -> None:
    style: dict[str, Any] = {"color": GREY, "alpha": 0.18, "lw": 0, "transform": axes.get_xaxis_transform()}
    axes.fill_between(course.trial, 0, 1, where=course.environment == 1, label="in B", **style)
    axes.margins(x=0)


def plot_volatile(ratio: xr.DataArray, reference: str, *, path: Destination = None) -> Figure:
    """`ratio` has the dimensions `learner` and `cell`, and each cell a `task`, a `hazard` and a `level`."""
    table = ratio.drop_sel(learner=reference).to_dataframe("ratio").reset_index()
    tasks, learners = table["task"].unique(), table["learner"].unique()
    with new_figure((1.2 + 1.55 * len(learners), 0.4 + 2.3 * len(tasks)), path) as figure:
        grid = figure.subplots(len(tasks), len(learners), squeeze=False, sharey=True)
        for (task, learner), cells in table.groupby(["task", "learner"]):
            axes = grid[list(tasks).index(task), list(learners).index(learner)]
            ratios = cells.pivot(index="hazard", columns="level", values="ratio")
            excess = np.maximum(100 * (ratios.to_numpy() - 1), _LEAST)
            image = axes.imshow(
                excess, norm=LogNorm(_LEAST, _MOST), cmap="viridis", origin="lower", aspect="auto"
            )
            axes.set_xticks(range(ratios.shape[1]), [f"{level:g}" for level in ratios.columns], rotation=90)
            axes.set_yticks(range(len(ratios)), [f"{hazard:g}" for hazard in ratios.index])
            axes.set_xlabel(_LEVELS[task])
            axes.set_title(f"{learner}\nworst {ratios.to_numpy().max():.4g}×", fontsize=9)
        for axes, task in zip(grid[:, 0], tasks, strict=True):
            axes.set_ylabel(f"{task} task\nhazard per trial")
        figure.colorbar(
            image, ax=grid, label=f"squared error above {reference}'s, %", extend="both", pad=0.01
        )
    return figure


def band(
    axes: Axes, estimate: xr.DataArray, colour: str, label: str = "", linewidth: float = 1.2, **style: Any
) -> None:
    """Draw a mean over seeds and its interval, from the `mean` and `margin` along `statistic`."""
    mean, margin = (estimate.sel(statistic=name) for name in ("mean", "margin"))
    along = mean[mean.dims[0]]
    axes.plot(along, mean, color=colour, label=label, linewidth=linewidth, **style)
    axes.fill_between(along, mean - margin, mean + margin, color=colour, alpha=0.2, linewidth=0)
