"""Telling a file's trials from its other rows: titles, headers, blank rows, totals and notes."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from statistics import median_high

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from surprise_ppl.data import cells
from surprise_ppl.data.cells import ABSENT, is_name
from surprise_ppl.data.names import fold
from surprise_ppl.errors import InputError

ROWS_EXAMINED = 200


@dataclass
class Grid:
    """A header (None if there is none) and the text below it, column by column."""

    place: str
    header: list[str] | None
    columns: list[pa.Array]
    lines: np.ndarray
    delimiter: str | None
    # What is wrong with a line, by its number. It matters unless the line is dropped as a footer.
    faults: dict[int, str]

    def row(self, index: int | np.integer) -> list[str]:
        return [column[index].as_py() for column in self.columns]

    def line(self, index: int | np.integer) -> str:
        return f"{self.place}, line {self.lines[index]}"


def find_header(rows: dict[int, list[str]], place: str, header: int | None, wanted: Collection[str]) -> int:
    """The header's line among `rows`, which are keyed by line, or 0 if the table has no header.

    In a table of several columns a wrong choice is never silent, since the columns get other names.
    `wanted` are the names of columns that the user's options mention.
    """
    rows = {line: row for line, row in rows.items() if any(row)}
    if header and header not in rows:
        raise InputError(f"{place}: header={header}, but that line is blank or past the end.")
    if not rows:
        raise InputError(f"{place} is empty.")
    if header is not None:
        return header
    if any(cell in wanted and not is_name(cell) for cell in rows[min(rows)] if cell):
        return min(rows)

    filled = {line: sum(map(bool, row)) for line, row in rows.items()}
    usual = median_high(filled.values())
    scores, numbers_follow = {}, False
    for position, (line, row) in enumerate(rows.items()):
        unnamed_index = not row[0]
        if filled[line] >= usual and not _may_be_header(row, list(rows.values())[position + 1 :]):
            numbers_follow = any(not is_name(cell) and cell not in ABSENT for cell in row)
            break
        names = sum(map(is_name, row))
        if names or filled[line] >= usual or _is_from_pandas(row):
            scores[line] = (filled[line] + unnamed_index >= usual, names or usual)
    if scores and 2 * filled[best := max(scores, key=scores.__getitem__)] >= usual:
        tied = [line for line in scores if scores[line] == scores[best]]
        tied = [line for line in tied if not rows[line][0].startswith("#")] or tied[-1:]
        # A title is set apart by a blank row. Only above numbers is it certain that it is not a trial.
        return tied[-1] if numbers_follow and tied[-1] - 1 not in rows else tied[0]
    if usual > 1:
        raise InputError(
            f"{place}, line {min(rows)}: found values before any header. Add a row of column names, give its "
            "line with header=, or use header=0 if there is none. "
            "One column of numbers such as 1,5 needs decimal=','."
        )
    first, *rest = (next(filter(None, row)) for row in rows.values())
    stray_year = re.fullmatch(r"(19|20)\d\d", first) and not any(re.match(r"\d{4}", cell) for cell in rest)
    if rest and (first in ("0", *cells.MAYBE_MISSING) or stray_year):
        raise InputError(
            f"{place}, line {min(rows)}: {first!r} may be the first trial (use header=0), or the column's "
            f"name, as pandas writes '0' above a Series (use header={min(rows)})."
        )
    return 0


def _is_from_pandas(row: list[str]) -> bool:
    """Whether the row is the header of a frame with an unnamed index and numbered columns."""
    return len(row) > 1 and row == ["", *map(str, range(len(row) - 1))]


def _may_be_header(row: list[str], below: list[list[str]]) -> bool:
    """A header may have names such as 2020, NA or TRUE, if its other cells set it apart from the trials."""
    if all(map(is_name, filter(None, row))) or _is_from_pandas(row):
        return True
    recurs = []
    for at, cell in enumerate(row):
        column = [other[at] for other in below if at < len(other) and other[at] not in ABSENT]
        kinds = [_kind(other) for other in column]
        if is_name(cell):
            if 2 * kinds.count("name") < len(kinds):
                return True
            recurs.append(re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", other) for other in column})
        elif len(row) == 1 and cell not in ABSENT and len(kinds) > 1 and _kind(cell) not in kinds:
            return True
    return bool(recurs) and not any(recurs) and not any(re.fullmatch(r"-?\d*[.,]\d+", cell) for cell in row)


def _kind(cell: str) -> str:
    return "name" if is_name(cell) else "flag" if re.match(cells.BOOLEAN, cell) else "number"


def keep_trials(grid: Grid, header: int | None, footer: int | None, blank_rows: str | None) -> None:
    """Drops the footer, blank rows and repeated headers."""
    written = np.any([cells.is_filled(column) for column in grid.columns], axis=0)
    content = np.flatnonzero(written)[: -footer if footer else None]
    end = written.size if blank_rows == "missing" and not footer else content.max(initial=-1) + 1
    keep = np.arange(written.size) < end
    for line, fault in grid.faults.items():
        if line <= grid.lines[keep].max(initial=0) or not footer:
            raise InputError(f"{grid.place}, line {line}: {fault}")

    if len(grid.columns) > 1:
        keep &= ~_follow_repeated_headers(grid, keep, vouched=header is not None)
    elif (blank := keep & ~written).any() and blank_rows is None:
        raise InputError(
            f"{grid.line(blank.argmax())} is blank. In a table of one column that may be a missing trial "
            "(use blank_rows='missing') or just an empty row (use blank_rows='skip')."
        )
    elif grid.header and header is None and 0 <= (row := grid.columns[0].index(grid.header[0]).as_py()) < end:
        raise InputError(
            f"{grid.line(row)} repeats the first row, {grid.header[0]!r}. Use header=0 if the first row is a "
            "trial. If it is a header, delete the repeats, or give its line with header= to read them as "
            "labels."
        )
    keep &= written | (blank_rows == "missing")
    if not keep.all():
        grid.columns, grid.lines = [column.filter(keep) for column in grid.columns], grid.lines[keep]


def _follow_repeated_headers(grid: Grid, among: np.ndarray, *, vouched: bool) -> np.ndarray:
    """Finds the rows that repeat the header, and puts the columns below each in the first one's order."""
    names, repeats = [fold(name) for name in grid.header or []], np.zeros_like(among)
    known = pa.array([name.lower() for name in grid.header or [] if name], pa.string())
    hits = sum(pc.is_in(pc.utf8_lower(column), known).to_numpy(False).astype(int) for column in grid.columns)
    alike = 2 * hits >= max(len(known), 1)
    if np.any(hits):
        # A header that shares few names with the first still shows, by words in all the columns of numbers.
        counts = [column for column in grid.columns if cells.mostly_numbers(column)]
        words = [cells.is_filled(column) & ~cells.matches(column, cells.NUMBER_LIKE) for column in counts]
        alike |= (hits > 0) & np.all(words, axis=0) & (len(words) > 1)
    candidates = np.flatnonzero(among & alike)
    numeric = [at for at, column in enumerate(grid.columns) if candidates.size and _holds_numbers(column)]
    orders = {}
    for index in candidates:
        row = grid.row(index)
        own = [fold(cell) for cell in row]
        permuted = sorted(own) == sorted(names) and len(set(names)) == len(names)
        named = [is_name(row[at]) or own[at] in names for at in numeric if row[at]]
        is_header = any(is_name(row[at]) for at in numeric) and all(named) and sum(map(bool, row)) > 1
        if own == names or (permuted and is_header):
            repeats[index] = True
            orders[index] = [own.index(name) if own != names else at for at, name in enumerate(names)]
        elif is_header or (permuted and not vouched):
            raise InputError(
                f"{grid.line(index)}: {' | '.join(row)[:60]!r} looks like a second header, with other "
                "columns or another order than the first. Save the rows from there on as a file of their own."
                + (" If it is a trial, give the line of the header with header=." if not is_header else "")
            )
    if any(order != sorted(order) for order in orders.values()):
        source = np.array([range(len(names)), *orders.values()])[np.cumsum(repeats)]
        stacked, rows = pa.concat_arrays(grid.columns), np.arange(len(among))
        grid.columns = [stacked.take(columns * len(rows) + rows) for columns in source.T]
    return repeats


def _holds_numbers(column: pa.Array) -> bool:
    return bool(cells.matches(column, cells.NUMBER_LIKE).any())
