"""A long table as padded arrays of trials, and labels as the class numbers that a model sees."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data.names import PADDING, TRIAL, find_column, free_name, natural_key
from surprise_ppl.errors import InputError, listed

MOST_PADDING_CELLS = 250_000_000
_LARGEST_EXACT_INTEGER = 2**53


def from_frame(frame: pd.DataFrame, groups: Sequence[str] = ()) -> xr.Dataset:
    """The rows as a Dataset with dims (groups..., trial). Within a sequence they keep their order."""
    columns = named_columns(frame)
    if not columns or len(frame) == 0:
        raise InputError("The table is empty: it has no trials.")
    own_names = {name: name for name in columns}
    wanted = [groups] if isinstance(groups, str) else groups
    groups = list(dict.fromkeys(find_column(group, "The table", own_names) for group in wanted))
    names = {name: free_name(name, columns) if name in (TRIAL, PADDING) else name for name in columns}

    factors = {group: _factorize(group, columns.pop(group)) for group in groups}
    shape, cells = _layout(factors, len(frame), len(columns))
    dims = (*(names[group] for group in groups), TRIAL)
    gaps = math.prod(shape) > len(frame)

    coords: dict[str, Any] = {
        names[group]: (names[group], ids, {"column": group}) for group, (_, ids) in factors.items()
    }
    coords[TRIAL] = np.arange(shape[-1])
    if gaps:
        coords[PADDING] = (dims, _scatter(np.zeros(len(frame), bool), cells, shape))
    variables = {}
    for name, column in columns.items():
        values, attrs = _to_array(column, gaps=gaps)
        variables[names[name]] = (dims, _scatter(values, cells, shape), attrs | {"column": name})
    return xr.Dataset(variables, coords)


def named_columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """The frame's columns by name, after the levels of its index that have a name of their own."""
    columns = {
        str(level): pd.Series(frame.index.get_level_values(level), index=frame.index)
        for level in frame.index.names
        if level is not None and level not in frame.columns
    }
    for name, column in frame.items():
        if str(name) in columns:
            raise InputError(f"The table has two columns named {str(name)!r}. Rename or drop one.")
        columns[str(name)] = column
    return columns


def _factorize(name: str, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each row's position among the column's ids, and the ids in order."""
    codes, distinct = pd.factorize(column, sort=True)
    ids, _ = _to_array(pd.Series(distinct), gaps=False)
    if (missing := np.append(pd.isna(ids), True)[codes]).any():
        row = column.index[missing.argmax()]
        raise InputError(f"Column {name!r} splits the sequences, but has no value at index {row}.")
    if ids.dtype != object or isinstance(column.dtype, pd.CategoricalDtype):
        return codes, ids
    order = sorted(range(len(ids)), key=lambda at: natural_key(ids[at]))
    return np.argsort(order)[codes], ids[order]


def _layout(
    factors: dict[str, tuple[np.ndarray, np.ndarray]], rows: int, variables: int
) -> tuple[tuple[int, ...], np.ndarray]:
    """The padded shape, and each row's flat position in it."""
    if not factors:
        return (rows,), np.arange(rows)
    sizes = tuple(len(ids) for _, ids in factors.values())

    def check_size(trials: int) -> None:
        if (math.prod(sizes) * trials - rows) * max(variables, 1) > MOST_PADDING_CELLS:
            raise InputError(
                f"Grouping {rows:,} rows by {listed(factors)} gives {' × '.join(map(str, sizes))} sequences, "
                f"whose padding passes the limit of {MOST_PADDING_CELLS:,} cells. Group by columns whose "
                "values recur (run 1, 2, ... within each subject), or read the longest sequences apart."
            )

    check_size(1)
    sequence = np.ravel_multi_index([codes for codes, _ in factors.values()], sizes)
    trial = pd.Series(sequence).groupby(sequence, sort=False).cumcount().to_numpy()
    longest = int(trial.max()) + 1
    check_size(longest)
    return (*sizes, longest), sequence * longest + trial


def _scatter(values: np.ndarray, cells: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    padded = np.empty(math.prod(shape), values.dtype)
    if padded.size > values.size:
        padded[:] = {"b": True, "m": "NaT", "M": "NaT"}.get(values.dtype.kind, np.nan)
    padded[cells] = values
    return padded.reshape(shape)


def _to_array(column: pd.Series, *, gaps: bool) -> tuple[np.ndarray, dict[str, Any]]:
    """With `gaps`, the array's dtype can hold a missing value even if the column has none."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype) and (dtype.kind in "fmM" or (dtype.kind in "biu" and not gaps)):
        return column.to_numpy(), {}
    if isinstance(dtype, pd.ArrowDtype) and str(dtype).startswith("dictionary"):
        return _to_array(column.array.__arrow_array__().to_pandas(), gaps=gaps)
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
        return _to_array(column.astype("string"), gaps=gaps)
    if gaps or column.hasnans:
        return column.to_numpy(dtype=float, na_value=np.nan), {holds: 1}
    return column.to_numpy(dtype=bool if holds == "boolean" else np.int64), {}


def _declared(column: pd.Series, gaps: bool) -> tuple[np.ndarray, dict[str, Any]]:
    declared, positions = column.cat.categories, column.cat.codes.to_numpy()
    if declared.dtype.kind in "biuf":
        values, attrs = _to_array(pd.Series(declared), gaps=gaps or column.hasnans)
        values = pd.api.extensions.take(values, positions, allow_fill=True)
        return values, attrs | {"categories": declared.tolist()}
    labels = [str(label) for label in declared]
    return _take_labels(labels, positions), {"categories": list(filter(None, labels))}


def _take_labels(labels: list[str], positions: np.ndarray) -> np.ndarray:
    """Position -1 and the empty label are missing."""
    return np.array([*(label or np.nan for label in labels), np.nan], dtype=object)[positions]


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
