"""The maze's learners. Environments 0 and 1 are the poster's A and B."""

from itertools import cycle
from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from surprise_ppl.plot.replications.bands import band
from surprise_ppl.plot.style import COLOURS, GREY, Destination, add_legend, drawing

_STEPS_SHOWN = 2000
_ERROR = "mean squared error\nof the probabilities"
_MEASURES = {
    "confidence_corrected": "surprise (nats)",
    "gamma": "γ",
    "entropy": "uncertainty:\nentropy (nats)",
}
_DASHES = ("-", "--", "-.", ":")
_SMOOTHING = 25  # steps


def plot_course(course: xr.Dataset, path: Destination = None) -> Figure:
    """The first steps of one SMiLe learner on one seed."""
    course = course.isel(trial=slice(_STEPS_SHOWN))
    with drawing((8, 5.6), path) as figure:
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
        panels[0].set_title(f"{course.learner.item()}, seed {int(course.seed)}", loc="left", fontsize=9)
        figure.align_ylabels()
    return figure


def plot_switches(near: xr.Dataset, path: Destination = None) -> Figure:
    """A column for each learner, since their γ differ several times over."""
    with drawing((2.6 * near.sizes["learner"] + 2, 6.4), path) as figure:
        grid = figure.subplots(4, near.sizes["learner"], sharex=True, squeeze=False)
        for (*panels, errors), learner in zip(grid.T, near.learner.values, strict=True):
            own = near.sel(learner=learner)
            for axes, name in zip(panels, _MEASURES, strict=True):
                band(axes, own[name], COLOURS[0], linewidth=0.9)
            band(errors, own.error_to_new, "black", "to the new one")
            band(errors, own.error_to_old, COLOURS[1], "to the old one", linestyle="--")
            errors.set(xlabel="steps in the new environment", ylim=(0, None))
            panels[0].set_title(learner, loc="left", fontsize=9)
        for axes, label in zip(grid[:, 0], [*_MEASURES.values(), _ERROR], strict=True):
            axes.set_ylabel(label)
        for axes in grid.flat:
            axes.axvline(0.5, color=GREY, linewidth=0.6)
        add_legend(grid[-1, -1])
        figure.align_ylabels()
    return figure


def plot_matrices(matrices: xr.DataArray, lag: int, path: Destination = None) -> Figure:
    with drawing((1.9 * matrices.sizes["learner"] + 1, 4.3), path) as figure:
        grid = figure.subplots(2, matrices.sizes["learner"], sharex=True, sharey=True)
        for row, name, own in zip(grid, "AB", matrices.transpose("layout", ...), strict=True):
            for axes, matrix in zip(row, own, strict=True):
                image = axes.imshow(matrix, vmin=0, vmax=0.5, cmap="viridis")
                axes.set(xticks=[0, 5, 10, 15], yticks=[0, 5, 10, 15])
                axes.set_title(f"In {name}: {matrix.learner.item()}", loc="left", fontsize=9)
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
    with drawing((8, 6.4), path) as figure:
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
        curves.set_title("A  Error to the environment in force, over seeds", loc="left", fontsize=9)
        inferred.set_title(f"B  The last steps of seed {int(smile.seed)}", loc="left", fontsize=9)
        add_legend(curves)
        add_legend(surprise)
        figure.align_ylabels()
    return figure


def _noisy(axes: Axes, values: xr.DataArray) -> None:
    axes.plot(values.trial, values, color=COLOURS[5], linewidth=0.3, label="each step")
    smooth = values.rolling(trial=_SMOOTHING).mean()
    axes.plot(values.trial, smooth, color="black", linewidth=0.9, label=f"mean of the last {_SMOOTHING}")


def _shade(axes: Axes, course: xr.Dataset) -> None:
    style: dict[str, Any] = {
        "color": GREY,
        "alpha": 0.18,
        "linewidth": 0,
        "transform": axes.get_xaxis_transform(),
    }
    axes.fill_between(course.trial, 0, 1, where=course.environment == 1, label="in B", **style)
    axes.margins(x=0)
