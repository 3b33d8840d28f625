"""A result in a few numbers."""

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.plot.view import outer_dims
from surprise_ppl.tasks import truths


def squared_error(result: xr.Dataset) -> xr.DataArray | None:
    """Of the belief's mean after each trial, if the result holds that and the task's truth."""
    for site, truth in truths(result).items():
        if f"{site}_mean" in result and result[f"{site}_mean"].dims[-1] == truth.dims[-1]:
            return ((result[f"{site}_mean"] - truth) ** 2).reset_coords(drop=True)
    return None


def mean_by_sweep(values: xr.DataArray, swept: list[str]) -> xr.DataArray:
    """Pooled over the trials of all sequences, apart from those where the value is undefined."""
    return values.reset_coords(drop=True).mean([dim for dim in values.dims if dim not in swept])


def summarise(result: xr.Dataset) -> pd.DataFrame:
    """A row for each swept setting, with the mean of each output that is a single surprise or rate."""
    swept, sequences = outer_dims(result)
    means = {
        str(name): mean_by_sweep(output, swept)
        for name, output in result.data_vars.items()
        if output.ndim == len(swept) + len(sequences) + 1
        and not output.attrs["units"].startswith("as ")
        and not str(name).endswith("_se")
    }
    if (errors := squared_error(result)) is not None:
        means["rmse"] = mean_by_sweep(errors, swept) ** 0.5
    columns = {name: np.ravel(mean.transpose(*swept)) for name, mean in means.items()}
    if not swept:
        return pd.DataFrame(columns)
    grid = pd.MultiIndex.from_product([result[dim].values for dim in swept], names=swept)
    return pd.DataFrame(columns, grid).reset_index()
