"""A pandas column of any dtype as a NumPy array and the attributes that say what it holds."""

from typing import Any

import numpy as np
import pandas as pd

_LARGEST_EXACT_INTEGER = 2**53


def to_array(column: pd.Series, *, gaps: bool) -> tuple[np.ndarray, dict[str, Any]]:
    """With `gaps`, the array's dtype can hold a missing value even if the column has none."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype) and (dtype.kind in "fmM" or (dtype.kind in "biu" and not gaps)):
        return column.to_numpy(), {}
    if isinstance(dtype, pd.ArrowDtype) and str(dtype).startswith("dictionary"):
        return to_array(column.array.__arrow_array__().to_pandas(), gaps=gaps)
    if isinstance(dtype, pd.CategoricalDtype):
        return _declared(column, gaps)

    holds = pd.api.types.infer_dtype(column, skipna=True)
    if holds in ("boolean", "integer"):
        return _whole(column, holds, gaps)
    if holds in ("floating", "mixed-integer-float", "decimal", "empty"):
        return column.to_numpy(dtype=float, na_value=np.nan), {}
    if holds in ("datetime64", "datetime", "date"):
        return pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy(), {}
    if holds in ("timedelta64", "timedelta"):
        return pd.to_timedelta(column.astype(object)).to_numpy(), {}
    if holds == "string":
        positions, distinct = pd.factorize(column.array)
        labels = distinct.tolist()
        return _take_labels(labels, positions), {"categories": sorted(filter(None, labels))}
    # Mixed or nested cells are carried along, and refused only if a model asks for them.
    return column.to_numpy(dtype=object, na_value=np.nan), {}


def _whole(column: pd.Series, holds: str, gaps: bool) -> tuple[np.ndarray, dict[str, Any]]:
    if holds == "integer" and (column.dropna().abs() > _LARGEST_EXACT_INTEGER).any():
        # Floats would round such identifiers.
        return to_array(column.astype("string"), gaps=gaps)
    if gaps or column.hasnans:
        return column.to_numpy(dtype=float, na_value=np.nan), {holds: 1}
    return column.to_numpy(dtype=bool if holds == "boolean" else np.int64), {}


def _declared(column: pd.Series, gaps: bool) -> tuple[np.ndarray, dict[str, Any]]:
    declared, positions = column.cat.categories, column.cat.codes.to_numpy()
    if declared.dtype.kind in "biuf":
        values, attrs = to_array(pd.Series(declared), gaps=gaps or column.hasnans)
        values = pd.api.extensions.take(values, positions, allow_fill=True)
        return values, attrs | {"categories": declared.tolist()}
    labels = [str(label) for label in declared]
    return _take_labels(labels, positions), {"categories": list(filter(None, labels))}


def _take_labels(labels: list[str], positions: np.ndarray) -> np.ndarray:
    """Position -1 and the empty label are missing."""
    return np.array([*(label or np.nan for label in labels), np.nan], dtype=object)[positions]
