"""Files that experiment programs write and that are not plain tables: MATLAB, JSON, Presentation, E-Prime."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd

from surprise_ppl.data.cells import NUMBER, TEXT, is_name, spell
from surprise_ppl.data.names import fold
from surprise_ppl.data.sequences import names_people
from surprise_ppl.errors import InputError, suggest

# A file's variables by their dotted paths. Each is one value, a list or an array.
type Columns = dict[str, Any]
# The cells of a header and of each row below it, by line.
type Rows = dict[int, list[str]]

NESTED = (".mat", ".json", ".jsonl")
_SHORTEST_SEQUENCE = 5  # Shorter vectors in a record are one trial's values, such as a position.
_EPRIME_HEADER = "*** Header Start ***"
_SPACE = re.compile(r"\s*")


def matlab_columns(path: Path) -> Columns:
    from pymatreader import read_mat

    try:
        variables = read_mat(path)
    except Exception as error:  # SciPy and HDF5 raise errors of many kinds for a damaged file.
        raise InputError(f"{path} is not a readable MATLAB file: {error}") from None
    # No MATLAB name starts with an underscore. Those that do are the file's header and objects' innards.
    columns = {
        name: value for name, value in _flattened(variables).items() if not re.search(r"(^|\.)_", name)
    }
    if not any(map(_length, columns.values())):
        raise InputError(
            f"{path} holds no vectors of trials. Only MATLAB can read its table and string objects: save "
            "table2struct(T) with char for text, or use writetable."
        )
    return columns


def json_columns(text: str, place: str) -> Columns:
    """JATOS and JSON Lines put several documents in a file. Their records are joined."""
    decoder, documents, at = json.JSONDecoder(), [], 0
    try:
        while (at := next(_SPACE.finditer(text, at)).end()) < len(text):
            document, at = decoder.raw_decode(text, at)
            documents.append(document)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}, line {error.lineno}: this is not valid JSON. {error.msg}.") from None
    if len(documents) != 1:
        documents = [[record for own in documents for record in (own if isinstance(own, list) else [own])]]
    return {name or "x": value for name, value in _flattened(documents[0]).items()}


def _flattened(value: Any, path: str = "") -> Columns:
    """Records become a list for each of their fields, with None where a record lacks it."""
    if isinstance(value, dict):
        parts = (_flattened(inner, f"{path}.{key}" if path else str(key)) for key, inner in value.items())
        return {name: leaf for part in parts for name, leaf in part.items()}
    if _has_header(value):
        return _flattened([dict(zip(value[0], row, strict=True)) for row in value[1:]], path)
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        records = [_flattened(item, path) for item in value]
        names = dict.fromkeys(name for record in records for name in record)
        return {name: [record.get(name) for record in records] for name in names}
    return {path: value}


def _has_header(value: Any) -> bool:
    """Whether it is a cell array with names in its first row and numbers below."""
    if not (isinstance(value, list) and len(value) > 1 and all(isinstance(row, list) for row in value)):
        return False
    named = all(isinstance(cell, str) and is_name(cell) for cell in value[0])
    numbers = any(isinstance(cell, int | float) for cell in value[1])
    return named and numbers and {len(set(value[0]))} == set(map(len, value))


def _length(value: Any) -> int:
    """0 for a single value."""
    return len(value) if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim) else 0


def cell_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return spell(value)
    return f"[{', '.join(map(cell_text, value))}]" if len(value) > 1 else "".join(map(cell_text, value))


def table_among(columns: Columns, place: str, variable: str | None, wanted: Collection[str]) -> pd.DataFrame:
    """The trials among a file's variables, as text. `wanted` are the columns that the user's options name."""
    if variable is not None:
        within = {name: own for name, own in columns.items() if f".{variable}." in f".{name}."}
        if not within:
            known = dict.fromkeys(name.rpartition(".")[0] or name for name in columns)
            raise InputError(f"{place} has no variable {variable!r}. {suggest(variable, known)}")
        columns = within
    asked = _asked(columns, wanted)
    table = _rows(columns, place, asked, keep={*asked, *filter(_is_id, columns)})
    # A struct's name is left off its fields, as long as that leaves them distinct.
    parents = Counter(name[: name.rfind(".") + 1] for name in table)
    prefix = next((own for own in sorted(parents, key=len) if _holds_most(own, table)), "")
    names = {name: name.rpartition(".")[2] if _is_id(name) else name.removeprefix(prefix) for name in table}
    names |= {name: spelt for name, spelt in asked.items() if name in table}
    uses = Counter(names.values())
    return pd.DataFrame(
        {names[name] if uses[names[name]] == 1 else name: own for name, own in table.items()}, dtype=TEXT
    )


def _holds_most(prefix: str, names: Collection[str]) -> bool:
    return bool(prefix) and 2 * sum(name.rpartition(".")[0] == prefix[:-1] for name in names) >= len(names)


def _is_id(path: str) -> bool:
    return names_people(path.rpartition(".")[2])


def _asked(columns: Columns, wanted: Collection[str]) -> dict[str, str]:
    """The user's name for each variable that one means. Of several, the least deeply nested is meant."""
    asked = {}
    for name in wanted:
        found = [path for path in columns if fold(f".{path}").endswith(fold(f".{name}"))]
        # The columns of a matrix M are M_1, M_2 and so on.
        matrices = [path for path in columns if f".{path}".endswith("." + re.sub(r"_\d+$", "", name))]
        found = [path for path in found if _length(columns[path])] or found
        nearest = [path for path in found if path.count(".") == min(own.count(".") for own in found)]
        if len(nearest) == 1:
            asked[nearest[0]] = name
        elif not nearest:
            asked |= {path: path for path in matrices}
    return asked


def _rows(
    columns: Columns, place: str, asked: Collection[str], keep: Collection[str]
) -> dict[str, list[str]]:
    """The vectors of one length: that of those `asked` for, or else the commonest.

    Single values are repeated only if they are in `keep`, so that a saved workspace feeds no model by chance.
    """
    lengths = {name: length for name, own in columns.items() if (length := _length(own))}
    if not lengths:
        raise InputError(f"{place} holds no list of trials.")
    chosen = {name: lengths[name] for name in asked if name in lengths}
    if len(set(chosen.values())) > 1:
        sizes = ", ".join(f"{name} has {length}" for name, length in chosen.items())
        raise InputError(f"{place}: the columns must have a value for each trial, but {sizes}.")
    counts = Counter((chosen or lengths).values())
    count = max(counts, key=lambda length: (counts[length], length))
    vectors = {name: columns[name] for name, length in lengths.items() if length == count}
    singles = {name: own for name, own in columns.items() if name not in lengths and name in keep}

    nested = [name for name, own in vectors.items() if _holds_sequences(own)]
    measured = [name for name in chosen if not _is_id(name)]
    is_jspsych = any(name.rpartition(".")[2] == "trial_index" and name not in nested for name in vectors)
    if not is_jspsych and (set(measured) & set(nested) if measured else 2 * len(nested) >= len(vectors)):
        # Each record is a sequence of trials, such as a subject's or a block's.
        parts = []
        for at in range(count):
            record = singles | {name: own[at] for name, own in vectors.items()} | {"record": at + 1}
            parts.append(pd.DataFrame(_rows(record, f"{place}, record {at + 1}", asked, record)))
        return {str(name): own.tolist() for name, own in pd.concat(parts).fillna("").items()}

    table = {name: [cell_text(value)] * count for name, value in singles.items()}
    for name, own in columns.items():
        if isinstance(own, np.ndarray) and own.ndim == 2 and count in own.shape:
            for number, column in enumerate(own.T if len(own) == count else own, 1):
                table[f"{name}_{number}"] = list(map(cell_text, column.tolist()))
        elif name in vectors:
            table[name] = list(map(cell_text, own))
    return table


def _holds_sequences(value: Any) -> bool:
    return isinstance(value, list) and median(map(_length, value)) >= _SHORTEST_SEQUENCE


def log_rows(text: str, place: str, header: int | None) -> Rows | None:
    """The table in a Presentation log or an E-Prime text file, or None if the text is neither."""
    start = text[:100_000].lstrip()
    if start.startswith(_EPRIME_HEADER):
        read, mark = _eprime_frames, _EPRIME_HEADER
    elif re.match(r"Scenario\s-.*\nLogfile\swritten", start):
        read, mark = _presentation, "Scenario"
    elif header is None and re.match(r"(.*\n){1,4}ExperimentName\t", start):
        read, mark = _eprime_export, None
    else:
        return None
    lines = dict(enumerate(text.split("\n"), 1))
    if mark and (later := [number for number, line in lines.items() if line.startswith(mark)][1:]):
        raise InputError(f"{place}, line {later[0]}: a second log starts. Save each as a file of its own.")
    rows = read(lines, header)
    if len(rows) < 2:
        raise InputError(f"{place} is empty: it has no trials.")
    # These programs leave off the empty cells at the end of a row.
    width = len(rows[min(rows)])
    return {number: row + [""] * (width - len(row)) for number, row in rows.items()}


def _presentation(lines: dict[int, str], header: int | None) -> Rows:
    """The table of events, or the one at the line `header`. A table ends at a heading after a blank line."""
    rows: Rows = {}
    for number, line in lines.items():
        row = line.rstrip().split("\t")
        if not rows:
            if number == header or (not header and "Event Type" in row):
                rows[number] = row
        elif line.strip():
            if number - 1 not in rows and not any(re.match(NUMBER, cell.strip()) for cell in row):
                break
            rows[number] = row
    return rows


def _eprime_export(lines: dict[int, str], header: int | None) -> Rows:
    """E-DataAid puts the file's name, or the columns' types and levels, above the header."""
    first = next(number for number, line in lines.items() if line.startswith("ExperimentName\t"))
    return {number: line.split("\t") for number, line in lines.items() if number >= first and line.strip()}


@dataclass
class _Frame:
    """One pass through an E-Prime procedure. The session has level 1, and each list within it adds one."""

    level: int
    line: int
    values: dict[str, str] = field(default_factory=dict)
    children: list[_Frame] = field(default_factory=list)

    def paths(self) -> Iterator[list[_Frame]]:
        """For each frame with none inside it, the frames from this one down to it."""
        for path in (path for child in self.children for path in child.paths()) if self.children else [[]]:
            yield [self, *path]


def _eprime_frames(lines: dict[int, str], header: int | None) -> Rows:
    """A row for each innermost frame, with the attributes of those around it, as E-DataAid shows them.

    A frame is logged when it ends, so after those inside it. A crash leaves the outer ones unwritten.
    """
    session, level_names, done = _Frame(1, 0), [], list[_Frame]()
    frame = session

    def close(frame: _Frame) -> None:
        if done and done[-1].level > frame.level + 1:
            close(_Frame(frame.level + 1, 0))
        while done and done[-1].level > frame.level:
            frame.children.append(done.pop())
        frame.children.reverse()
        done.append(frame)

    for number, line in lines.items():
        key, colon, value = map(str.strip, line.partition(":"))
        if key == "Level" and value.isdecimal() and "LogFrame Start" in lines.get(number + 1, ""):
            frame = session if value == "1" else _Frame(int(value), number)
        elif key == "LevelName":
            level_names.append(value)
        elif colon:
            frame.values[key] = value
        elif "LogFrame End" in key and frame is not session:
            close(frame)
    close(session)
    if not session.children:
        return {}

    def level_name(level: int) -> str:
        return level_names[level - 1] if level <= len(level_names) else f"Level{level}"

    paths = list(session.paths())
    for outer in {id(frame): frame for path in paths for frame in path}.values():
        for count, child in enumerate(outer.children, 1):
            child.values.setdefault(level_name(child.level), str(count))
    keys = dict.fromkeys((key, frame.level) for path in paths for frame in path for key in frame.values)
    uses = Counter(key for key, _ in keys)
    rows = {1: [key if uses[key] == 1 else f"{key}[{level_name(level)}]" for key, level in keys]}
    for path in paths:
        values = {(key, frame.level): value for frame in path for key, value in frame.values.items()}
        rows[path[-1].line] = [values.get(key, "") for key in keys]
    return rows
