"""Labelled results as a long table, and that table as tab-separated text."""

import math
import re
from collections.abc import Callable, Hashable
from itertools import product
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from surprise_ppl.data.atomic import replacing
from surprise_ppl.data.names import PADDING, TRIAL, free_name

# A spreadsheet runs a cell that starts with one of these signs, unless an apostrophe comes first.
_FORMULA = "'*[=+@-]"
_ROWS_AT_ONCE = 100_000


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


def write_table(dataset: xr.Dataset, path: str | PathLike[str]) -> None:
    """Writes `to_frame(dataset)` as UTF-8 TSV, with `n/a` where missing and floats that read back exactly."""
    write_frame(to_frame(dataset), path, _text_cell)


def write_frame(frame: pd.DataFrame, path: str | PathLike[str], text_cell: Callable[[str], str]) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(("\t".join(map(text_cell, frame.columns)) + "\n").encode())
        for start in range(0, len(frame), _ROWS_AT_ONCE):
            # Arrow's own CSV writer quotes every label or none, and pandas' is ten times slower.
            cells = [
                _cells(column, text_cell) for _, column in frame.iloc[start : start + _ROWS_AT_ONCE].items()
            ]
            lines = pc.binary_join_element_wise(*cells, "\t", null_handling="replace", null_replacement="n/a")
            file.write(("\n".join(lines.to_pylist()) + "\n").encode())


def _cells(column: pd.Series, text_cell: Callable[[str], str]) -> pa.Array:
    if column.dtype.kind in "iuf":
        return pc.cast(pa.array(column, from_pandas=True), pa.string())
    positions, distinct = pd.factorize(
        column.map(str, na_action="ignore") if column.dtype == object else column
    )
    return pa.array(map(text_cell, map(str, distinct)), pa.string()).take(
        pa.array(positions, mask=positions < 0)
    )


def _text_cell(text: str) -> str:
    text = guard_formula(text)
    return '"' + text.replace('"', '""') + '"' if any(mark in text for mark in '\t\n\r"') else text


def guard_formula(text: str) -> str:
    return "'" + text if re.match(_FORMULA, text) else text


def guard_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """The table with all its text guarded, headings included."""
    cells = table.replace(f"^({_FORMULA})", r"'\1", regex=True)
    return cells.rename(columns=lambda name: guard_formula(str(name)))
