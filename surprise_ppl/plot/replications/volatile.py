"""The figure of each learner's excess error over a grid of hazards and noise levels."""

import numpy as np
import xarray as xr
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from surprise_ppl.plot.style import Destination, drawing

_LEVELS = {"gaussian": "noise sd", "categorical": "concentration"}
_LEAST, _MOST = 0.1, 1000  # per cent


def plot_volatile(ratio: xr.DataArray, reference: str, *, path: Destination = None) -> Figure:
    """`ratio` has the dimensions `learner` and `cell`, and each cell a `task`, a `hazard` and a `level`."""
    table = ratio.drop_sel(learner=reference).to_dataframe("ratio").reset_index()
    tasks, learners = table["task"].unique(), table["learner"].unique()
    with drawing((1.2 + 1.55 * len(learners), 0.4 + 2.3 * len(tasks)), path) as figure:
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
