"""Telling a file's trials from its other rows: titles, headers, blank rows, totals and notes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from statistics import median_high

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from surprise_ppl.data import cells
from surprise_ppl.data.names import fold
from surprise_ppl.errors import InputError

ROWS_EXAMINED = 200
_ABSENT = (*cells.MISSING, *cells.MAYBE_MISSING)
_VALUE = re.compile(f"{cells.NUMBER_LIKE}|{cells.BOOLEAN}")
_SUMMARY = r"(?i)^((grand |sub-?)?totals?|sum|summe|gesamt|mean|mittelwert|average|avg|median|sd|std)\b"
_MOST_RARE_LABELS = 20
# How likely a trial may be to equal a statistic by chance, for its row to count as a summary.
_CHANCE_IF_MARKED, _CHANCE_IF_UNUSUAL, _CHANCE_IF_PLAIN = 0.2, 0.01, 1e-4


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

    def filled(self) -> np.ndarray:
        """Which cells are not empty, as (column, row)."""
        return np.array([pc.binary_length(column).to_numpy() > 0 for column in self.columns])


def find_header(rows: dict[int, list[str]], place: str, header: int | None) -> int:
    """The header's line among `rows`, which are keyed by line, or 0 if the table has no header.

    In a table of several columns a wrong choice is never silent, since the columns get other names.
    """
    rows = {line: row for line, row in rows.items() if any(row)}
    if header and header not in rows:
        raise InputError(f"{place}: header={header}, but that line is blank or past the end.")
    if not rows:
        raise InputError(f"{place} is empty.")
    if header is not None:
        return header

    filled = {line: sum(map(bool, row)) for line, row in rows.items()}
    usual = median_high(filled.values())
    scores, numbers_follow = {}, False
    for position, (line, row) in enumerate(rows.items()):
        unnamed_index = not row[0]
        if filled[line] >= usual and not _may_be_header(row, list(rows.values())[position + 1 :]):
            numbers_follow = any(map(_VALUE.match, row))
            break
        names = sum(map(_is_name, row))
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
    if rest and (first == "0" or stray_year):
        raise InputError(
            f"{place}, line {min(rows)}: {first!r} may be the first trial (use header=0), or the column's "
            f"name, as pandas writes '0' above a Series (use header={min(rows)})."
        )
    return 0


def _is_name(cell: str) -> bool:
    return cell not in _ABSENT and not _VALUE.match(cell)


def _is_from_pandas(row: list[str]) -> bool:
    """Whether the row is the header of a frame with an unnamed index and numbered columns."""
    return len(row) > 1 and row == ["", *map(str, range(len(row) - 1))]


def _may_be_header(row: list[str], below: list[list[str]]) -> bool:
    """A header may have names such as 2020, NA or TRUE, if its other cells set it apart from the trials."""
    if all(map(_is_name, filter(None, row))) or _is_from_pandas(row):
        return True
    recurs = []
    for at, cell in enumerate(row):
        column = [other[at] for other in below if at < len(other) and other[at] not in _ABSENT]
        kinds = [_kind(other) for other in column]
        if _is_name(cell):
            if 2 * kinds.count("name") < len(kinds):
                return True
            recurs.append(re.sub(r"\d+", "", cell) in {re.sub(r"\d+", "", other) for other in column})
        elif len(row) == 1 and cell not in _ABSENT and len(kinds) > 1 and _kind(cell) not in kinds:
            return True
    return bool(recurs) and not any(recurs) and not any(re.fullmatch(r"-?\d*[.,]\d+", cell) for cell in row)


def _kind(cell: str) -> str:
    return "name" if _is_name(cell) else "flag" if re.match(cells.BOOLEAN, cell) else "number"


def keep_trials(grid: Grid, header: int | None, footer: int | None, blank_rows: str | None) -> None:
    """Drops the footer, blank rows and repeated headers."""
    written = grid.filled().any(axis=0)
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
    candidates = np.flatnonzero(among & (2 * hits >= max(len(known), 1)))
    numeric = [at for at, column in enumerate(grid.columns) if candidates.size and _holds_numbers(column)]
    orders = {}
    for index in candidates:
        row = grid.row(index)
        own = [fold(cell) for cell in row]
        permuted = sorted(own) == sorted(names) and len(set(names)) == len(names)
        named = [_is_name(row[at]) or own[at] in names for at in numeric if row[at]]
        is_header = any(_is_name(row[at]) for at in numeric) and all(named) and sum(map(bool, row)) > 1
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


def refuse_summaries(grid: Grid) -> None:
    """Raises an error at the first row that is probably a total, a mean or a note."""
    if len(grid.lines) > 2 and (index := min(_Summaries(grid).rows(), default=None)) is not None:
        text = " | ".join(filter(None, grid.row(index)))
        raise InputError(
            f"{grid.line(index)}: {text[:60]!r} looks like a total, a mean or a note, not a trial. Delete "
            "it, or say how many rows to drop from the end with footer= (0 keeps every row as a trial)."
        )


class _Summaries:
    """Finds summary rows by their shape and their numbers, so that a label's language does not matter."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.last = grid, len(grid.lines) - 1
        self.filled = grid.filled()
        self.numbers = np.array([cells.as_floats(column) for column in grid.columns])
        self.is_number = ~np.isnan(self.numbers)
        # Rows with a gap in a column that hardly ever has one.
        self.gappy = (~self.filled[(~self.filled).sum(axis=1) <= max(1, self.last // 5)]).any(axis=0)
        steps = np.diff(self.numbers, prepend=np.nan)
        counters = np.flatnonzero(2 * (steps == 1).sum(axis=1) >= self.last)
        self.counter = int(counters[0]) if counters.size else None
        # A row that carries the count of trials on is a trial.
        self.counted = steps[counters[0]] == 1 if counters.size else np.zeros(self.last + 1, bool)

    def rows(self) -> Iterator[int]:
        yield from self._named()
        for rows, chance in self._marked():
            above = np.split(np.arange(self.last + 1), rows)
            sections = [section[bool(at) :] for at, section in enumerate(above[:-1])]
            if rows[0] == 0:
                sections[0] = above[1][1:]
            if all(self._summarises(row, own, chance) for row, own in zip(rows, sections, strict=True)):
                yield int(rows[0])
        chance = _CHANCE_IF_UNUSUAL if self.gappy[-1] else _CHANCE_IF_PLAIN
        if self._ends_oddly() or self._summarises(self.last, np.arange(self.last), chance):
            yield self.last

    def _named(self) -> Iterator[int]:
        """Rows that start with a word such as Total, and have a gap or text where others have numbers."""
        for at, column in enumerate(self.grid.columns):
            odd = self.gappy | (2 * self.is_number[at].sum() > self.last)
            leads = np.flatnonzero(
                odd & self.filled[at] & ~self.is_number[at] & ~self.filled[:at].any(axis=0)
            )
            yield from leads[cells.matches(column.take(leads), _SUMMARY)].tolist()

    def _marked(self) -> Iterator[tuple[np.ndarray, float]]:
        """Sets of rows that share a rare label, or a gap in the first column or in the count of trials."""
        for at, column in enumerate(self.grid.columns):
            counts = column.filter(~self.is_number[at]).value_counts()
            labels, times = counts.field("values"), counts.field("counts").to_numpy()
            rare = labels.filter(times <= max(1, (self.last + 1) // 3))[-_MOST_RARE_LABELS:].to_pylist()
            lengths = pc.utf8_length(labels).to_numpy()
            for label in rare:
                # Where every trial has its own label, only one of another length stands out.
                if 2 * (times == 1).sum() > self.last + 1 and (lengths >= len(label)).sum() > 1:
                    continue
                if label not in _ABSENT or at in (0, self.counter):
                    rows = np.flatnonzero(pc.equal(column, label).to_numpy(False))
                    clear = len(rows) > 1 or rows[0] > self.last - 3 or at == self.counter
                    yield rows, _CHANCE_IF_MARKED if clear else _CHANCE_IF_UNUSUAL

    def _summarises(self, row: int, others: np.ndarray, chance: float) -> bool:
        """Whether each of the row's numbers is, to its last digit, a statistic of the other rows."""
        if self.counted[row]:
            return False
        by_chance = np.inf
        for at in np.flatnonzero(self.is_number[:, row]):
            value, values = self.numbers[at, row], self.numbers[at, others[self.is_number[at, others]]]
            if len(values) < 2 or not np.ptp(values):
                continue
            with np.errstate(over="ignore", invalid="ignore"):
                mean, sd = values.mean(), values.std(ddof=1)
                errors = np.abs(value - np.array([mean, values.sum() if len(values) > 2 else np.inf]))
                exact = errors.min() <= 1e-9 * abs(value)
                error = min(errors.min(), abs(value - np.median(values)), abs(value - sd))
            digit = 10.0 ** min(int(Decimal(self.grid.columns[at][row].as_py()).as_tuple().exponent), 0)
            if not exact and not error <= digit / 2:
                return False
            if (values == value).sum() < 2:
                decisive = exact and chance == _CHANCE_IF_MARKED
                by_chance = min(by_chance, 1) * (0 if decisive else digit / max(sd, abs(value - mean)))
        return by_chance < chance

    def _ends_oddly(self) -> bool:
        """Whether the last row is a lone note, stands apart, or has no number in the count of trials."""
        if not self.filled[:, -1].any():
            return False
        at = int(self.filled[:, -1].argmax())
        label = self.grid.row(self.last)[at]
        if _is_name(label) and self.grid.columns[at].index(label).as_py() == self.last:
            alone = self.gappy[-1] and self.filled[:, -1].sum() == 1
            if alone or re.match(_SUMMARY, label) or self.is_number[at, :-1].all():
                return True
        if self.counter is not None and not self.is_number[self.counter, -1]:
            # A log's closing row fills only constants and clocks. A summary fills what the trials measure.
            measured = self.numbers[self.is_number[:, -1] & self.is_number[:, -2]]
            if self.is_number[self.counter, :-1].all() and (np.diff(measured) < 0).any():
                return True
        spans = np.diff(self.grid.lines[-3:])
        breaks = sum(cell.count("\n") for cell in self.grid.row(self.last - 1))
        return bool(self.gappy[-1] and not self.counted[-1] and spans[1] - breaks > spans[0])
