"""A long table as padded sequences of trials."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data.arrays import to_array
from surprise_ppl.data.names import PADDING, TRIAL, find_column, free_name, natural_key
from surprise_ppl.errors import InputError, listed

MOST_PADDING_CELLS = 250_000_000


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
        values, attrs = to_array(column, gaps=gaps)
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
    ids, _ = to_array(pd.Series(distinct), gaps=False)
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
