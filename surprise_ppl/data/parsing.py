"""One file as a DataFrame whose index is the line. Text files and sheets give columns of text."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched, islice
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from surprise_ppl.data import cells
from surprise_ppl.data.arrays import named_columns
from surprise_ppl.data.rows import ROWS_EXAMINED, Grid, find_header, keep_trials
from surprise_ppl.data.sequences import refuse_summaries
from surprise_ppl.errors import InputError, listed, suggest

LARGEST_FILE = 2**30
# Joins a repeated column name to its count.
REPEAT = " #"
_TEXT_FILES = (".csv", ".tsv", ".txt", ".dat")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_PARQUET = (".parquet", ".pq")
_INVISIBLE = " \t\n\r\u00a0\u202f\u200b\ufeff"
_ONE_COLUMN = "\x1f"
_COMMA_NUMBER = re.compile(r"[+-]?[\d.]+(,\d+)*([eE][+-]?\d+)?")
_LIKE_THOUSANDS = r"-?[1-9]\d{0,2}\.\d{3}"
_ROWS = pa.list_(pa.string())
_UNCOMPUTED = "#UNCOMPUTED!"
_RECALCULATE = "Open the workbook in a spreadsheet program, recalculate it and save it."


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
    if suffix not in (known := (*_TEXT_FILES, *_WORKBOOKS, *_PARQUET)):
        raise InputError(f"{path} is not a known kind of table: {listed(known)}.")
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"{path} passes the limit of 1 GiB a file. Split it, for instance by subject.")
        if suffix in _PARQUET:
            return read_frame(pd.read_parquet(path), str(path), layout), {}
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
    if layout.footer != 0:
        refuse_summaries(frame, f"{grid.place}, line")
    return frame, {names[at]: doubt for at, doubt in doubts.items()}


def read_frame(frame: pd.DataFrame, place: str, layout: Layout) -> pd.DataFrame:
    """The trials of a table that is already parsed."""
    frame = numbered(frame).iloc[: -layout.footer if layout.footer else None]
    if layout.footer != 0:
        refuse_summaries(frame, f"{place}, row")
    return frame


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """A table that has no lines, with its rows counted from 1."""
    columns = {name: column.reset_index(drop=True) for name, column in named_columns(frame).items()}
    return pd.DataFrame(columns, pd.RangeIndex(len(frame))).set_axis(pd.RangeIndex(1, len(frame) + 1))


def _read_text(path: Path, layout: Layout) -> Grid:
    encoding = str(layout.encoding or "UTF-8")
    cure = "Give the file's encoding, such as encoding='cp1252' or encoding='utf-16'."
    try:
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"{encoding!r} is not a known encoding. {cure}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not {encoding}. {cure}") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not {encoding} text. {cure}")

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
    rows = pa.ListArray.from_arrays(rows.offsets, pc.utf8_trim(rows.values, _INVISIBLE))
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
