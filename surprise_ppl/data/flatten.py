"""Labelled results as a long table."""

import math
from collections.abc import Hashable
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data.names import PADDING, TRIAL, free_name


def to_frame(dataset: xr.Dataset) -> pd.DataFrame:
    """One row for each real trial. Dims up to `trial` are row keys; later ones are spread over columns."""
    sizes = {dim: dataset.sizes[dim] for dim in _row_dims(dataset)}
    rows = math.prod(sizes.values())
    real: Any = slice(None)
    if PADDING in dataset.coords:
        real = ~dataset[PADDING].variable.set_dims(sizes).values.astype(bool).ravel()

    notes = [
        name
        for name, coord in dataset.coords.items()
        if name != PADDING and name not in sizes and set(coord.dims) <= set(sizes)
    ]
    columns: dict[str, Any] = {}
    for name in [*sizes, *notes, *dataset.data_vars]:
        variable = dataset[name].variable
        events = {dim: size for dim, size in variable.sizes.items() if dim not in sizes}
        table = variable.set_dims(sizes | events).values.reshape(rows, math.prod(events.values()))[real]
        for position, labels in enumerate(product(*(dataset[dim].values for dim in events))):
            header = f"{name}[{','.join(map(str, labels))}]" if labels else str(name)
            header = free_name(header, columns) if header in columns else header
            columns[header] = _before_padding(table[:, position], variable.attrs)
    return pd.DataFrame(columns)


def _row_dims(dataset: xr.Dataset) -> list[Hashable]:
    if TRIAL not in dataset.dims:
        return list(dataset.dims)
    leading = [
        variable.dims[: variable.dims.index(TRIAL)]
        for variable in dataset.variables.values()
        if TRIAL in variable.dims
    ]
    return [*dict.fromkeys(dim for dims in sorted(leading, key=len, reverse=True) for dim in dims), TRIAL]


def _before_padding(values: np.ndarray, attrs: dict[Hashable, Any]) -> Any:
    """Integers and booleans that were held as floats get their dtype back, unless arithmetic changed them."""
    if values.dtype.kind != "f" or not (attrs.get("integer") or attrs.get("boolean")):
        return values
    try:
        restored = pd.array(values, dtype="boolean" if attrs.get("boolean") else "Int64")
    except TypeError, OverflowError:
        return values
    return restored if restored.isna().any() else restored.to_numpy()
