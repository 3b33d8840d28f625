"""Figures that set people's responses beside simulated ones."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from surprise_ppl.data import encode
from surprise_ppl.data.names import TRIAL
from surprise_ppl.errors import InputError
from surprise_ppl.plot.style import COLOURS, GREY, Destination, add_legend, drawing, literal, spelt
from surprise_ppl.plot.view import WINDOW, first_sequence

_MARKERS = "os^vDP"
_CURVES = {"by_error": "size of the error, in the outcome's unit", "by_change": "trials since a change"}


def plot_responses(
    sources: xr.Dataset | Mapping[str, xr.Dataset],
    *,
    outcome: str | None = "x",
    path: Destination = None,
    **sequence: Any,
) -> Figure:
    """Each data set's `response` in one sequence, by default the first, over the first set's outcomes.

    Give `outcome=None` if responses are not on the outcomes' scale.
    """
    named = {"response": sources} if isinstance(sources, xr.Dataset) else sources
    for name, data in named.items():
        if "response" not in data:
            raise InputError(f"The data set {name!r} has no variable 'response'.")
    with drawing((8, 3), path) as figure:
        axes = figure.subplots()
        for number, ((name, data), colour) in enumerate(zip(named.items(), cycle(COLOURS), strict=False)):
            position = first_sequence(data, [str(d) for d in data["response"].dims if d != TRIAL], sequence)
            shown = data.isel({**position, TRIAL: slice(WINDOW)})
            values, labels = encode(shown["response"])
            if number == 0:
                place = ", ".join(f"{dim} {spelt(shown[dim].item())}" for dim in position)
                axes.set_title(literal(place), loc="left", fontsize=9)
                if outcome in shown and shown[outcome].ndim == 1:
                    axes.plot(shown[TRIAL], encode(shown[outcome])[0], "x", color=GREY, ms=3, label="outcome")
                if labels:
                    axes.set_yticks(range(len(labels)), [literal(spelt(label)) for label in labels])
            axes.plot(shown[TRIAL], values, ".-", color=colour, linewidth=0.8, ms=3, label=literal(name))
        axes.set(xlabel="trial", ylabel="response")
        add_legend(axes)
    return figure


def plot_learning_rates(rates: xr.Dataset, *, path: Destination = None) -> Figure:
    """What `sp.learning_rates` found, with standard errors over subjects. The first source is in black."""
    curves = [name for name in _CURVES if name in rates]
    with drawing((1.5 + 3.4 * len(curves), 3), path) as figure:
        panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
        for axes, name in zip(panels, curves, strict=True):
            styles = zip(["black", *COLOURS * len(rates["source"])], cycle(_MARKERS), strict=False)
            for source, (colour, marker) in zip(rates["source"].values, styles, strict=False):
                own = rates.sel(source=source)
                line = {
                    "color": colour,
                    "marker": marker,
                    "ms": 3.5,
                    "linewidth": 1,
                    "label": literal(source),
                }
                axes.errorbar(own[own[name].dims[0]], own[name], own[f"{name}_se"], **line)
            axes.set_xlabel(_CURVES[name])
        panels[0].set_ylabel("learning rate: change in report / error")
        add_legend(panels[-1])
    return figure
