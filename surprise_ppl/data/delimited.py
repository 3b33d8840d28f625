"""A CSV, TSV or text file as a grid of cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from surprise_ppl.data.grid import Grid, Layout
from surprise_ppl.data.header import ROWS_EXAMINED, find_header
from surprise_ppl.data.spelling import NUMBER
from surprise_ppl.errors import InputError

_ONE_COLUMN = "\x1f"
_COMMA_NUMBER = re.compile(r"\s*[+-]?[\d.]+(,\d+)*([eE][+-]?\d+)?\s*")


def read_delimited(path: Path, layout: Layout) -> Grid:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    try:
        return _parse(text, str(path), layout, spaces=path.suffix.lower() in (".txt", ".dat"))
    except (csv.Error, pa.ArrowInvalid) as error:
        raise InputError(
            f"{path} does not read as a table: {error}. Is a quotation mark left open?"
        ) from None


def _parse(text: str, place: str, layout: Layout, *, spaces: bool) -> Grid:
    skipped = max((layout.header or 0) - 1, 0)
    head = text.split("\n", skipped + ROWS_EXAMINED)[skipped : skipped + ROWS_EXAMINED]
    content = [line for line in head if line.strip() and not line.startswith("#")]
    delimiter = _find_delimiter(content, layout.decimal)
    if delimiter == _ONE_COLUMN and spaces and _aligned_by_spaces(content):
        tabbed = "\n".join("\t".join(line.split()) for line in text.split("\n"))
        return _parse(tabbed.replace("#\t", "#"), place, layout, spaces=False)

    rows, ends = {}, {0: 0}
    reader = csv.reader((line + "\n" for line in head), delimiter=delimiter, skipinitialspace=True)
    start = skipped + 1
    for row in reader:
        rows[start], ends[start] = row, skipped + reader.line_num
        start = ends[start] + 1
    line = find_header(rows, place, layout.header)
    header = rows[line] if line else None
    first = header or next(row for row in rows.values() if any(row))

    body = "".join(text.split("\n", ends[line])[ends[line] :])
    if delimiter == _ONE_COLUMN:
        # pandas writes a lone missing value as "", which unlike a blank line is unambiguous.
        body = re.sub(r'(?m)^""$', "n/a", body) if '""' in body else body
    grid = Grid(place, header, [], np.empty(0, int), delimiter)
    _fill(grid, body, first, delimiter, first_line=ends[line] + 1)
    return grid


def _find_delimiter(lines: list[str], decimal: str | None) -> str:
    """The mark that splits the most lines into the same number of cells."""

    def agreement(delimiter: str) -> int:
        widths = Counter(len(row) for row in _split(lines, delimiter) if len(row) > 1)
        return max(widths.values()) if 2 * widths.total() >= len(lines) > 0 else 0

    best = max("\t;,|", key=agreement)
    if not agreement(best):
        return _ONE_COLUMN
    only_in_numbers = all(_COMMA_NUMBER.fullmatch(line) for line in lines if best in line)
    return _ONE_COLUMN if only_in_numbers and (decimal == "," or best not in lines[0]) else best


def _aligned_by_spaces(lines: list[str]) -> bool:
    rows = [line.split() for line in lines[1:]]
    return (
        len({len(row) for row in rows}) == 1
        and len(rows[0]) == len(lines[0].split()) > 1
        and any(re.match(NUMBER, cell) for cell in rows[0])
    )


def _split(lines: Iterable[str], delimiter: str) -> list[list[str]]:
    return [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines]


def _fill(grid: Grid, body: str, first: list[str], delimiter: str, first_line: int) -> None:
    """Parses the body into as many columns as `first` has, and notes the rows that do not fit."""
    width = len(first)
    uneven: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven[row.number - 1] = row.text
        return "skip"

    names = [str(position) for position in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(body.encode() or b"\n"),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 24),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    rows = dict(zip(uneven, _split(uneven.values(), delimiter), strict=True))
    if rows:
        fitted = zip(*((row + [""] * width)[:width] for row in rows.values()), strict=True)
        table = pa.concat_tables([table, pa.table(list(map(list, fitted)), names)])
        even = np.delete(np.arange(len(table)), list(rows))
        table = table.take(np.argsort(np.append(even, list(rows))))
    grid.columns = [column.combine_chunks() for column in table.columns]
    grid.lines = first_line + np.arange(len(table))
    if '"' in body:
        _follow_quotes(grid, delimiter)

    needed = (
        max(position + 1 for position, name in enumerate(first) if name.strip()) if grid.header else width
    )
    for index, row in rows.items():
        if "".join(row[width:]).strip() or (len(row) < needed and "".join(row).strip()):
            grid.faults[int(grid.lines[index])] = (
                f"{uneven[index][:60]!r} has {len(row)} cell(s), but the table has {needed} columns. "
                "Complete or correct the row; if it is a note at the end, drop it with footer="
            )


def _follow_quotes(grid: Grid, delimiter: str) -> None:
    """Counts the lines within quoted cells, and refuses a quotation mark that has swallowed rows."""
    breaks = sum(pc.count_substring(column, "\n").to_numpy() for column in grid.columns)
    grid.lines = grid.lines + np.cumsum(breaks) - breaks
    for index in np.flatnonzero(breaks):
        later_lines = [line for cell in grid.row(index) for line in cell.split("\n")[1:]]
        if any(line.count(delimiter) >= len(grid.columns) - 1 for line in later_lines):
            raise InputError(
                f"{grid.place}, line {grid.lines[index]}: a quotation mark is left open, "
                "so the rows after it read as one cell."
            )
    grid.columns = [
        pc.replace_substring_regex(column, r'^ +"(.*)" *$', r"\1")
        if pc.any(pc.starts_with(column, " ")).as_py()
        else column
        for column in grid.columns
    ]
