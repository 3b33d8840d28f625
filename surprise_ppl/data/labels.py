"""Labels as the class numbers that a model sees."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.errors import InputError, listed


def encode(variable: xr.DataArray) -> tuple[np.ndarray, list[Any] | None]:
    """Labels as float codes 0..K-1 (NaN where missing) and their categories; numbers unchanged, and None."""
    if doubt := variable.attrs.get("doubt"):
        raise InputError(doubt)
    values = variable.values
    categories = variable.attrs.get("categories")
    if categories is None and values.dtype.kind in "biuf":
        return values, None
    if values.dtype.kind == "S":
        values = values.astype(str)
    try:
        positions, distinct = pd.factorize(values.ravel())
    except TypeError:
        raise InputError(f"{_name(variable)} must hold one number or label in each cell.") from None
    labels = distinct.tolist()
    present = [label for label in labels if label != ""]

    def refuse(label: object, cause: str) -> InputError:
        place = _place(variable, int(np.argmax(positions == labels.index(label))))
        return InputError(f"{_name(variable)} holds {label!r}{place}, {cause}.")

    if categories is not None:
        categories = list(categories) if isinstance(categories, list) else np.ravel(categories).tolist()
    elif values.dtype.kind in "mM":
        raise InputError(f"{_name(variable)} holds dates or times. Convert them to numbers, such as seconds.")
    elif present and all(isinstance(label, str) for label in present):
        categories = sorted(present)

    if categories is None:
        code_of = {label: float(label) for label in present if isinstance(label, Real | np.bool_)}
        cause = "which is not a number. A column must hold only numbers or only text"
    else:
        code_of = {label: float(code) for code, label in enumerate(categories)}
        cause = f"which is not among its categories {listed(categories)}"
    for label in present:
        if label not in code_of:
            raise refuse(label, cause)
    # Missing values have position -1, so they take the last entry.
    codes = np.array([*(code_of.get(label, np.nan) for label in labels), np.nan])
    return codes[positions].reshape(values.shape), categories


def _name(variable: xr.DataArray) -> str:
    name = variable.attrs.get("column", variable.name)
    return "The data" if name is None else f"Column {name!r}"


def _place(variable: xr.DataArray, flat_index: int) -> str:
    index = np.unravel_index(flat_index, variable.shape)
    steps = [f"{dim} {variable[dim].values[at]}" for dim, at in zip(variable.dims, index, strict=True)]
    return f" at {', '.join(steps)}" if steps else ""
