"""One file as a DataFrame whose index is the line, without its titles, headers and blank rows."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import batched, islice
from pathlib import Path
from statistics import median_high
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from surprise_ppl.data import cells, exports
from surprise_ppl.data.arrays import named_columns
from surprise_ppl.data.cells import ABSENT, is_name
from surprise_ppl.data.names import fold
from surprise_ppl.data.sequences import refuse_summaries
from surprise_ppl.errors import InputError, listed, suggest

LARGEST_FILE = 2**30
# Joins a repeated column name to its count.
REPEAT = " #"
_TEXT_FILES = (".csv", ".tsv", ".txt", ".dat", ".log")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_PARQUET = (".parquet", ".pq")
_INVISIBLE = " \t\n\r\u00a0\u202f\u200b\ufeff"
_ONE_COLUMN = "\x1f"
_COMMA_NUMBER = re.compile(r"[+-]?[\d.]+(,\d+)*([eE][+-]?\d+)?")
_LIKE_THOUSANDS = r"-?[1-9]\d{0,2}\.\d{3}"
_ROWS = pa.list_(pa.string())
_UNCOMPUTED = "#UNCOMPUTED!"
_RECALCULATE = "Open the workbook in a spreadsheet program, recalculate it and save it."

ROWS_EXAMINED = 200


@dataclass(frozen=True)
class Layout:
    """The options that settle what is ambiguous in a file."""

    sheet: str | None = None
    header: int | None = None
    footer: int | None = None
    decimal: str | None = None
    blank_rows: str | None = None
    encoding: str | None = None
    # The columns that other options name. A first row that holds one is the header.
    wanted: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, choices in (("decimal", (".", ",")), ("blank_rows", ("skip", "missing"))):
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(f"`{name}` must be one of {listed(choices)}, not {value!r}.")
        for name in ("header", "footer"):
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < 0):
                raise InputError(f"`{name}` must be a whole number, 0 or more, not {value!r}.")


def read_file(path: Path, layout: Layout) -> tuple[pd.DataFrame, dict[str, str]]:
    """The file's trials, and for some columns the reason why their values cannot be trusted."""
    suffix = path.suffix.lower()
    if suffix not in (known := (*_TEXT_FILES, *_WORKBOOKS, *_PARQUET, *exports.NESTED)):
        raise InputError(f"{path} is not a known kind of table: {listed(known)}.")
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"{path} passes the limit of 1 GiB a file. Split it, for instance by subject.")
        if suffix in _PARQUET:
            return read_frame(pd.read_parquet(path), str(path), layout), {}
        if suffix in exports.NESTED:
            columns = exports.matlab_columns(path) if suffix == ".mat" else _json_columns(path, layout)
            frame = exports.table_among(columns, str(path), layout.sheet, layout.wanted)
            return _parsed_rows(frame, layout), {}
        grid = _read_text(path, layout) if suffix in _TEXT_FILES else _read_sheet(path, layout)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    keep_trials(grid, layout.header, layout.footer, layout.blank_rows)
    doubts = _use_decimal_points(grid, layout.decimal)
    for at, column in enumerate(grid.columns if suffix in _WORKBOOKS else []):
        grid.columns[at] = pc.replace_substring_regex(column, f"^({_LIKE_THOUSANDS})e0$", r"\1")
        if (row := pc.index(column, _UNCOMPUTED).as_py()) >= 0:
            doubts[at] = f"{grid.line(row)}: a formula has no stored value. {_RECALCULATE}"
    names = _names(grid)
    frame = pa.table(grid.columns, names).to_pandas(types_mapper=lambda _: cells.TEXT, use_threads=False)
    frame = frame.set_axis(grid.lines)
    if layout.footer != 0 and not grid.is_log:
        refuse_summaries(frame, f"{grid.place}, line")
    return frame, {names[at]: doubt for at, doubt in doubts.items()}


def read_frame(frame: pd.DataFrame, place: str, layout: Layout) -> pd.DataFrame:
    """The trials of a table that is already parsed."""
    frame = _parsed_rows(frame, layout)
    if layout.footer != 0:
        refuse_summaries(frame, f"{place}, row")
    return frame


def _parsed_rows(frame: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    frame = numbered(frame).iloc[: -layout.footer if layout.footer else None]
    return frame.assign(**{str(name): _without_lists(column) for name, column in frame.items()})


def _without_lists(column: pd.Series) -> pd.Series:
    """Takes values out of lists of one, whether those are text or objects. Columns of vectors are kept."""
    if column.dtype == object or (isinstance(column.dtype, pd.ArrowDtype) and column.dtype.type is list):
        sizes = {
            len(cell) for cell in column if isinstance(cell, list | tuple | np.ndarray) and np.iterable(cell)
        }
        if sizes and max(sizes) <= 1:
            return pd.Series(map(exports.cell_text, column), column.index, cells.TEXT)
    if cells.is_text(column) and cells.may_contain(text := cells.as_text(column), "["):
        return pd.Series(cells.TEXT.__from_arrow__(cells.without_brackets(text)), column.index)
    return column


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """A table that has no lines, with its rows counted from 1."""
    columns = {name: column.reset_index(drop=True) for name, column in named_columns(frame).items()}
    return pd.DataFrame(columns, pd.RangeIndex(len(frame))).set_axis(pd.RangeIndex(1, len(frame) + 1))


def _json_columns(path: Path, layout: Layout) -> exports.Columns:
    return exports.json_columns(_decoded(path, layout), str(path))


def _decoded(path: Path, layout: Layout) -> str:
    encoding = str(layout.encoding or "UTF-8")
    cure = "Give the file's encoding, such as encoding='cp1252', or encoding='utf-16' for E-Prime."
    try:
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"{encoding!r} is not a known encoding. {cure}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not {encoding}. {cure}") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not {encoding} text. {cure}")
    return text


def _read_text(path: Path, layout: Layout) -> Grid:
    text = _decoded(path, layout)
    if log := exports.log_rows(text, str(path), layout.header):
        layout = replace(layout, header=min(log))
        grid = _grid(pa.array(log.values(), _ROWS), np.array(list(log)), str(path), layout, "\t")
        return replace(grid, is_log=True)

    skipped = max((layout.header or 0) - 1, 0)
    lines = io.StringIO(text).readlines()[skipped:]
    delimiter = _find_delimiter(lines, layout.decimal, spaces=path.suffix.lower() in (".txt", ".dat"))
    if delimiter == " ":
        lines = [re.sub(r"^#\s+", "#", line).replace("\t", " ") for line in lines]
    elif delimiter == _ONE_COLUMN:
        # pandas writes a lone missing value as "", which unlike a blank line is unambiguous.
        lines = ["n/a\n" if line == '""\n' else line for line in lines]
    batches = [pa.array(batch, _ROWS) for batch in batched(_split(lines, delimiter), 500, strict=False)]
    rows = pa.chunked_array(batches, _ROWS).combine_chunks()

    breaks = np.append(0, np.cumsum(pc.count_substring(rows.values, "\n").to_numpy()))
    starts = np.arange(len(rows) + 1) + breaks[rows.offsets.to_numpy()]
    for row in np.flatnonzero(np.diff(starts) > 1):
        # A stray quotation mark matters only here, where it would swallow the rows after it.
        try:
            next(_split(lines[starts[row] : starts[row + 1]], delimiter, strict=True))
        except csv.Error:
            raise InputError(
                f"{path}, line {skipped + starts[row] + 1}: a quotation mark is left open, so the rows after "
                "it read as one cell. Close or delete it."
            ) from None
    return _grid(rows, skipped + starts[:-1] + 1, str(path), layout, delimiter)


def _split(lines: list[str], delimiter: str, *, strict: bool = False) -> Iterator[list[str]]:
    csv.field_size_limit(LARGEST_FILE)  # jsPsych stores whole recordings in one cell.
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_delimiter(lines: list[str], decimal: str | None, *, spaces: bool) -> str:
    """The mark that splits the largest share of the first rows into the same number of cells."""

    def head(delimiter: str) -> list[list[str]]:
        rows = islice(_split(lines, delimiter), ROWS_EXAMINED)
        return [row for row in rows if "".join(row).strip() and not re.match(r"#\s", row[0] + delimiter)]

    def agreement(delimiter: str) -> float:
        rows = head(delimiter)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values()) / len(rows) if 2 * widths.total() >= len(rows) > 0 else 0

    if agreement(best := max("\t;,|", key=agreement)):
        rows = head(best)
        numbers = all(_COMMA_NUMBER.fullmatch(best.join(row).strip()) for row in rows if len(row) > 1)
        return _ONE_COLUMN if numbers and (decimal == "," or len(rows[0]) == 1) else best
    if spaces and agreement(" "):
        rows = [list(filter(None, row)) for row in head(" ")]
        if len(set(map(len, rows))) == 1 and any(re.match(cells.NUMBER, cell) for cell in rows[-1]):
            return " "
    return _ONE_COLUMN


def _read_sheet(path: Path, layout: Layout) -> Grid:
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            every = workbook.sheet_names
            names = [one.name for one in workbook.sheets_metadata if one.visible == SheetVisibleEnum.Visible]
            if layout.sheet is not None:
                names = [str(layout.sheet)]
                if names[0] not in every:
                    raise InputError(f"{path} has no sheet {layout.sheet!r}. {suggest(layout.sheet, every)}")
            sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            used = {sheet.name: sheet for sheet in sheets if sheet.start is not None}
    except CalamineError as error:
        raise InputError(f"{path} is not a readable workbook: {error}") from None
    if not used:
        others = [name for name in every if name not in names]
        hint = f" Choose another, hidden or not, with sheet=: {listed(others)}." if others else ""
        raise InputError(f"{path}: sheet {listed(names)} is empty.{hint}")
    if len(used) > 1:
        raise InputError(f"{path} has several sheets: {listed(used)}. Choose one with sheet=.")

    [(name, sheet)] = used.items()
    values = pd.DataFrame(sheet.to_python(skip_empty_area=False), dtype=object)
    if uncomputed := _uncomputed_formulas(path, name):
        rows, columns = zip(*uncomputed, strict=True)
        height, width = np.maximum(values.shape, (max(rows) + 1, max(columns) + 1))
        array = values.reindex(index=range(height), columns=range(width), fill_value="").to_numpy(copy=True)
        array[rows, columns] = _UNCOMPUTED
        values = pd.DataFrame(array, dtype=object)
    assert sheet.start is not None
    table = values.to_numpy()[:, sheet.start[1] :].tolist()
    text = pa.array([[_spelt_exactly(cell) for cell in row] for row in table], _ROWS)
    return _grid(text, np.arange(len(text)) + 1, f"{path}, sheet {name!r}", layout, None)


def _spelt_exactly(cell: object) -> str:
    """A stored 1.234 has an exponent while decimal marks are read, so that it cannot become 1234."""
    text = cells.spell(cell)
    return f"{text}e0" if isinstance(cell, float) and re.fullmatch(_LIKE_THOUSANDS, text) else text


def _uncomputed_formulas(path: Path, sheet: str) -> list[tuple[int, int]]:
    """The row and column of each formula that a script wrote and no spreadsheet has computed since."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        if "content.xml" in archive.namelist():
            tags = re.findall(rb"<table:table-cell [^>]*table:formula=[^>]*/>", archive.read("content.xml"))
            if any(b"value-type" not in tag for tag in tags):
                raise InputError(f"{path} has formulas with no stored value. {_RECALCULATE}")
        if "xl/workbook.xml" not in archive.namelist():
            return []
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        entry = next(entry for entry in book.iterfind(".//{*}sheet") if entry.get("name") == sheet)
        link = next(value for key, value in entry.items() if key.endswith("}id"))
        target = next(one.attrib["Target"] for one in links if one.get("Id") == link)
        content = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    if not re.search(rb"<(\w+:)?f[ >/]", content):
        return []
    formulas = ElementTree.fromstring(content).findall(".//{*}c[@r]/{*}f/..")
    stored = [cell.findtext("{*}v") for cell in formulas]
    # XlsxWriter stores 0 for every formula, and asks for them all to be computed on opening.
    zeros = set(stored) == {"0"} and book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    return [
        _position(cell.attrib["r"])
        for cell, value in zip(formulas, stored, strict=True)
        if zeros or value is None or not (value or cell.get("t") == "str")
    ]


def _position(address: str) -> tuple[int, int]:
    letters = address.rstrip("0123456789")
    column = sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1]))
    return int(address.removeprefix(letters)) - 1, column - 1


def _grid(rows: pa.Array, lines: np.ndarray, place: str, layout: Layout, delimiter: str | None) -> Grid:
    """The rows below the header as trimmed columns, without those that have neither a name nor a value."""
    rows = pa.ListArray.from_arrays(
        rows.offsets, cells.without_brackets(pc.utf8_trim(rows.values, _INVISIBLE))
    )
    first = int(np.searchsorted(lines, layout.header or 0))
    head = dict(zip(lines[first:].tolist(), rows[first : first + ROWS_EXAMINED].to_pylist(), strict=False))
    line = find_header(head, place, layout.header, layout.wanted)
    names = head[line] if line else [""] * len(next(row for row in head.values() if any(row)))
    rows, lines = rows[np.searchsorted(lines, line, "right") :], lines[lines > line]

    starts, widths = rows.offsets.to_numpy()[:-1], np.diff(rows.offsets.to_numpy())
    columns = [
        rows.values.take(pa.array(starts + at, mask=widths <= at)).fill_null("") for at in range(len(names))
    ]
    needed = max(at + 1 for at, name in enumerate(names) if name or not line)
    filled = np.append(0, np.cumsum(pc.binary_length(rows.values).to_numpy() > 0))
    too_few = (widths < needed) & (filled[starts + widths] > filled[starts])
    too_many = filled[starts + widths] > filled[starts + np.minimum(widths, len(names))]
    faults = {
        int(lines[row]): f"the row has {widths[row]} cell(s), but the table has {needed} columns. "
        "Complete or correct the row; if it is a note at the end, drop it with footer=."
        for row in np.flatnonzero(too_few | too_many)[:1]
    }
    used = [at for at, name in enumerate(names) if name or pc.max(pc.binary_length(columns[at])).as_py()]
    kept = [names[at] for at in used] if line else None
    return Grid(place, kept, [columns[at] for at in used], lines, delimiter, faults)


def _use_decimal_points(grid: Grid, decimal: str | None) -> dict[int, str]:
    """Respells numbers with a point. Without `decimal`, only a column's own cells can show its mark."""
    marked = [at for at, column in enumerate(grid.columns) if decimal or cells.may_contain(column, ",")]
    numeric = [at for at in marked if cells.mostly_numbers(grid.columns[at])]
    if decimal is not None:
        for at in numeric:
            grid.columns[at] = cells.with_decimal_points(grid.columns[at], decimal)
        return {}

    commas = [at for at in numeric if cells.proves_decimal_mark(grid.columns[at], ",")]
    # Where there are semicolons or decimal commas, a point may separate thousands.
    continental = grid.delimiter == ";" or (commas and grid.delimiter != ",")
    doubts = {}
    for at, column in enumerate(grid.columns):
        if at not in commas and not continental:
            continue
        unsure = cells.may_be_thousands(column, ",." if at in commas else ".")
        points = cells.proves_decimal_mark(column, ".")
        if at in commas and not (unsure.any() and cells.matches(column, r"\.").any()):
            grid.columns[at] = cells.with_decimal_points(column, ",")
        elif unsure.any() and (at in commas or not points):
            doubts[at] = (
                f"{grid.line(unsure.argmax())}: the mark in {column[unsure.argmax()].as_py()!r} may separate "
                "decimals or thousands. Give the file's decimal mark as decimal='.' or decimal=','."
            )
    return doubts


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
    is_log: bool = False  # An experiment's own log has no totals or notes among its rows.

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
        keep &= ~_follow_repeated_headers(grid, keep, header_given=header is not None)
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


def _follow_repeated_headers(grid: Grid, among: np.ndarray, *, header_given: bool) -> np.ndarray:
    """Finds the rows that repeat the header, and puts the columns below each in the first one's order."""
    names, repeats = [fold(name) for name in grid.header or []], np.zeros_like(among)
    known = pa.array([name.lower() for name in grid.header or [] if name], pa.string())
    hits = sum(pc.is_in(pc.utf8_lower(column), known).to_numpy(False).astype(int) for column in grid.columns)
    alike: np.ndarray = np.asarray(2 * hits >= max(len(known), 1))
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
        elif is_header or (permuted and not header_given):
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
