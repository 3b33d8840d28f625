"""A mean over seeds, with its interval."""

from typing import Any

import xarray as xr
from matplotlib.axes import Axes


def band(
    axes: Axes, estimate: xr.DataArray, colour: str, label: str = "", linewidth: float = 1.2, **style: Any
) -> None:
    """`estimate` has a `mean` and a `margin` along `statistic`, and one other dimension."""
    mean, margin = (estimate.sel(statistic=name) for name in ("mean", "margin"))
    along = mean[mean.dims[0]]
    axes.plot(along, mean, color=colour, label=label, linewidth=linewidth, **style)
    axes.fill_between(along, mean - margin, mean + margin, color=colour, alpha=0.2, linewidth=0)
