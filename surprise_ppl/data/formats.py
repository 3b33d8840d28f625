"""One file as a DataFrame whose index is the line. Text files and sheets give columns of text."""

from collections import Counter
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from surprise_ppl.data.cells import TEXT, may_contain
from surprise_ppl.data.decimals import use_decimal_points
from surprise_ppl.data.delimited import read_delimited
from surprise_ppl.data.excel import read_excel
from surprise_ppl.data.grid import Grid, Layout
from surprise_ppl.data.padding import named_columns
from surprise_ppl.data.rows import keep_trials
from surprise_ppl.data.spelling import GUARDED_FORMULA
from surprise_ppl.errors import InputError, listed

LARGEST_FILE = 2**30
# Joins a repeated column name to its count.
REPEAT = " #"
_GRID_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".dat"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_excel),
}
_PARQUET = (".parquet", ".pq")
_INVISIBLE = " \t\n\u00a0\u202f\u200b\ufeff"


def read_file(path: Path, layout: Layout) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if suffix not in _GRID_READERS and suffix not in _PARQUET:
        raise InputError(f"{path} is not a known kind of table: {listed([*_GRID_READERS, *_PARQUET])}.")
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"{path} passes the limit of 1 GiB a file. Split it, for instance by subject.")
        if suffix in _PARQUET:
            return numbered(pd.read_parquet(path))
        grid = _GRID_READERS[suffix](path, layout)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    _tidy(grid)
    keep_trials(grid, layout)
    use_decimal_points(grid, layout.decimal)
    table = pa.table(grid.columns, _names(grid))
    return table.to_pandas(types_mapper=lambda _: TEXT, use_threads=False).set_axis(grid.lines)


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """A table that has no lines, with its rows counted from 1."""
    columns = {name: column.reset_index(drop=True) for name, column in named_columns(frame).items()}
    return pd.DataFrame(columns, pd.RangeIndex(len(frame))).set_axis(pd.RangeIndex(1, len(frame) + 1))


def _tidy(grid: Grid) -> None:
    """Trims the cells, and drops the columns that have neither a name nor a value."""
    columns = [_trimmed(column) for column in grid.columns]
    names = _trimmed(pa.array(grid.header or [""] * len(columns))).to_pylist()
    used = [at for at, name in enumerate(names) if name or pc.max(pc.binary_length(columns[at])).as_py()]
    grid.columns = [columns[at] for at in used]
    grid.header = grid.header and [names[at] for at in used]


def _trimmed(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim(cells, _INVISIBLE)
    return pc.replace_substring_regex(cells, GUARDED_FORMULA, r"\1") if may_contain(cells, "'") else cells


def _names(grid: Grid) -> list[str]:
    header = grid.header or (["x"] if len(grid.columns) == 1 else [""] * len(grid.columns))
    # numpy.savetxt writes its header as a comment.
    header = [header[0].lstrip("# ") or header[0], *header[1:]]
    seen: Counter[str] = Counter()
    names = []
    for position, name in enumerate(header, 1):
        name = name or f"column_{position}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}{REPEAT}{seen[name]}")
    return names
