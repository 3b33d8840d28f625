"""ArviZ's diagnostic figures of a belief's draws."""

import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import xarray as xr

PLOTS = ("trace", "rank", "prior_posterior")
_MOST_ELEMENTS = 12  # of each site


def plot_draws(tree: xr.DataTree, kind: str, path: Path) -> None:
    """Saves `arviz.plot_<kind>`. Of a large site it shows the first elements."""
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
