"""Telling trials from the other rows of a table: blank rows, repeated headers, totals and notes."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from surprise_ppl.data.cells import matches
from surprise_ppl.data.grid import Grid, Layout
from surprise_ppl.data.spelling import MAYBE_MISSING, MISSING, NUMBER, NUMBER_LIKE
from surprise_ppl.errors import InputError

_SUMMARY = r"(?i)^((grand |sub-?)?totals?|sum|summe|gesamt|mean|average|avg|median|sd|std)\b"


def keep_trials(grid: Grid, layout: Layout) -> None:
    """Drops the rows that are certainly not trials, and refuses those that may not be."""
    filled = np.array([pc.binary_length(column).to_numpy() > 0 for column in grid.columns])
    written = filled.any(axis=0)
    content = np.flatnonzero(written)[: -layout.footer if layout.footer else None]
    end = content[-1] + 1 if content.size else 0
    keep = np.arange(written.size) < (
        written.size if layout.blank_rows == "missing" and not layout.footer else end
    )
    last_line = grid.lines[keep].max(initial=0)
    for line, fault in grid.faults.items():
        if line <= last_line or not layout.footer:
            raise InputError(f"{grid.place}, line {line}: {fault}.")

    blank, repeated = keep & ~written, keep & _repeats_header(grid)
    if len(grid.columns) == 1:
        _check_single_column(grid, blank, repeated, layout)
    else:
        keep &= ~repeated
    keep &= written | (layout.blank_rows == "missing")
    grid.keep(keep)
    if layout.footer is None and len(grid.lines) > 2:
        index = _summary_row(grid, filled[:, keep])
        if index is not None:
            cells = " | ".join(filter(None, grid.row(index)))
            raise InputError(
                f"{grid.place}, line {grid.lines[index]}: {cells[:60]!r} looks like a total or a note, not a "
                "trial. Delete it, or say how many rows to drop from the end with footer= (0 keeps them all)."
            )


def _repeats_header(grid: Grid) -> np.ndarray:
    same = np.full(len(grid.lines), grid.header is not None)
    for name, column in zip(grid.header or [], grid.columns, strict=False):
        if same.any():
            same &= pc.equal(column, name).to_numpy(zero_copy_only=False)
    return same


def _check_single_column(grid: Grid, blank: np.ndarray, repeated: np.ndarray, layout: Layout) -> None:
    if blank.any() and layout.blank_rows is None:
        raise InputError(
            f"{grid.place}, line {grid.lines[blank.argmax()]} is blank. In a table of one column that may "
            "be a missing trial (use blank_rows='missing') or just an empty row (use blank_rows='skip')."
        )
    if repeated.any() and layout.header is None:
        raise InputError(
            f"{grid.place}, line {grid.lines[repeated.argmax()]} repeats the first row, "
            f"{grid.row(repeated.argmax())[0]!r}. Use header=0 if the first row is a trial. "
            "If it is a header, delete the repeats, or give its line with header= to read them as labels."
        )


def _summary_row(grid: Grid, filled: np.ndarray) -> int | None:
    """A row that is probably a total or a note. `filled` is (column, row)."""
    last = len(grid.lines) - 1
    # Rows with a gap in a column that hardly ever has one.
    gappy = (~filled[(~filled).sum(axis=1) <= max(1, last // 5)]).any(axis=0)
    for position, column in enumerate(grid.columns):
        leads = np.flatnonzero(gappy & filled[position] & ~filled[:position].any(axis=0))
        if leads.size and (named := matches(column.take(leads), _SUMMARY)).any():
            return int(leads[named.argmax()])

    if not filled[:, last].any():
        return None
    column = grid.columns[filled[:, last].argmax()]
    label = column[last].as_py()
    is_text = label not in (*MISSING, *MAYBE_MISSING) and not re.match(NUMBER_LIKE, label)
    if is_text and pc.index(column, label).as_py() == last:
        alone = gappy[last] and filled[:, last].sum() == 1
        if alone or re.match(_SUMMARY, label) or matches(column[:last], NUMBER_LIKE).all():
            return last
    set_apart = grid.lines[last] - grid.lines[last - 1] > grid.lines[last - 1] - grid.lines[last - 2]
    return last if gappy[last] and (set_apart or any(map(_ends_in_its_sum, grid.columns))) else None


def _ends_in_its_sum(column: pa.Array) -> bool:
    if not re.match(NUMBER, column[-1].as_py()):
        return False
    numbers = pc.cast(column.filter(matches(column, NUMBER)), pa.float64()).to_numpy()
    return bool(np.count_nonzero(numbers[:-1]) > 2 and np.isclose(numbers[:-1].sum(), numbers[-1], rtol=1e-4))
