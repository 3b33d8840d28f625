"""Results as a tab-separated table."""

from os import PathLike

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from surprise_ppl.data.atomic import replacing
from surprise_ppl.data.flatten import to_frame
from surprise_ppl.data.spelling import guard_formula

_ROWS_AT_ONCE = 100_000


def write_table(dataset: xr.Dataset, path: str | PathLike[str]) -> None:
    """Writes `to_frame(dataset)` as UTF-8 TSV, with `n/a` where missing and floats that read back exactly."""
    write_frame(to_frame(dataset), path)


def write_frame(frame: pd.DataFrame, path: str | PathLike[str]) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(("\t".join(map(_text_cell, frame.columns)) + "\n").encode())
        for start in range(0, len(frame), _ROWS_AT_ONCE):
            # Arrow's own CSV writer quotes every label or none, and pandas' is ten times slower.
            cells = [_cells(column) for _, column in frame.iloc[start : start + _ROWS_AT_ONCE].items()]
            lines = pc.binary_join_element_wise(*cells, "\t", null_handling="replace", null_replacement="n/a")
            file.write(("\n".join(lines.to_pylist()) + "\n").encode())


def _cells(column: pd.Series) -> pa.Array:
    if column.dtype.kind in "iuf":
        return pc.cast(pa.array(column, from_pandas=True), pa.string())
    positions, distinct = pd.factorize(
        column.map(str, na_action="ignore") if column.dtype == object else column
    )
    return pa.array(map(_text_cell, distinct), pa.string()).take(pa.array(positions, mask=positions < 0))


def _text_cell(value: object) -> str:
    text = guard_formula(str(value))
    return '"' + text.replace('"', '""') + '"' if any(mark in text for mark in '\t\n\r"') else text
