"""The panel of the data, with the prediction or the belief that is on their scale."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from surprise_ppl.data import encode
from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.labelling import CLASS
from surprise_ppl.plot.panels import marks
from surprise_ppl.plot.panels.outputs import Panel, draw_output
from surprise_ppl.plot.style import COLOURS, GREY, add_legend, literal, spelt
from surprise_ppl.plot.view import View

# The site of each built-in observer that is the expected outcome.
_EXPECTED_OUTCOME = {
    "gaussian": "mean",
    "gaussian_unknown_variance": "mean",
    "student_t": "mean",
    "von_mises": "mean",
    "bernoulli": "p",
}


def outcome_panel(view: View) -> tuple[Panel, list[str]]:
    """The panel, and the outputs that need no other."""
    result = view.first
    observation = result[result.attrs["observation"]]
    codes, categories = encode(observation)
    outcomes = observation.copy(data=codes.astype(float))
    if view.period:
        outcomes %= view.period
    label = spelt(observation.attrs.get("column", observation.name))
    by_class = [name for name, output in result.data_vars.items() if CLASS in output.dims]

    if outcomes.ndim == 1 and (by_class or (categories and len(categories) != 2)):
        classes = [spelt(name) for name in categories or range(result.sizes[CLASS])]
        # The belief about each class says what the prediction would.
        repeated = ["prediction"] if any(str(name).endswith("_mean") for name in by_class) else []
        height = min(0.55 + 0.17 * len(classes), 2)
        return Panel(lambda axes: _draw_classes(axes, outcomes, classes, label), height), repeated

    if outcomes.size > len(COLOURS) * outcomes.sizes[TRIAL]:
        return Panel(lambda axes: marks.heat_map(axes, outcomes, label), 2), []

    site = _expected_outcome(result) if outcomes.ndim == 1 else None
    predicts = "prediction" in result and result["prediction"].shape == outcomes.shape
    overlay = f"{site}_mean" if site else "prediction" if predicts else None

    def draw(axes: Axes) -> None:
        names, rows = marks.components(outcomes)
        for row, colour in zip(rows, [GREY] if len(names) == 1 else COLOURS, strict=False):
            name = "outcome" if len(names) == 1 else ""
            marks.dots(axes, outcomes[TRIAL].values, row, name, color=colour, alpha=0.65)
        _mark_missing(axes, outcomes)
        if overlay:
            draw_output(axes, view, overlay, described=True)
        else:
            add_legend(axes)
        axes.set_ylabel(literal(label))
        if categories:
            ticks = [literal(spelt(categories[0])), "0.5", literal(spelt(categories[1]))]
            axes.set_yticks([0, 0.5, 1], ticks)

    return Panel(draw, 2.4), ["prediction", f"{site}_mean", f"{site}_sd"] if site else [
        "prediction"
    ] * predicts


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
    marks.name_rows(axes, classes)
    axes.set(ylim=(-0.8, len(classes) - 0.4), ylabel=literal(label))
    add_legend(axes)


def _mark_missing(axes: Axes, outcomes: xr.DataArray) -> None:
    trials = outcomes[TRIAL].values[np.isnan(marks.components(outcomes)[1]).all(axis=0)]
    if len(trials):
        floor = axes.get_xaxis_transform()
        heights = np.zeros(len(trials))
        axes.plot(trials, heights, "kx", markersize=4, transform=floor, clip_on=False, label="missing")
