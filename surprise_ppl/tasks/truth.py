"""Finding a task's true values, in its data or in a result."""

import xarray as xr

TRUTH_OF = "truth_of"


def truths(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    """The true value of each latent site that has one, by the site's name."""
    return {
        variable.attrs[TRUTH_OF]: dataset[name]
        for name, variable in dataset.variables.items()
        if TRUTH_OF in variable.attrs
    }
