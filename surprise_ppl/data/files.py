"""The tables that a path, a glob, a list or a BIDS folder stands for, and what their names say."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from surprise_ppl.data.cells import meaning
from surprise_ppl.data.names import natural_key
from surprise_ppl.errors import InputError, listed, suggest

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

MAIN_ENTITIES = ("subject", "session", "run")
FILE = "file"
EVENTS = "_events.tsv"

BIDS_TABLES = (EVENTS, "_beh.tsv", "_behav.tsv")
_RECORDING = re.compile(r"sub-.*_task-.*_(bold|cbv|asl|pet|eeg|meg|ieeg|emg|nirs|motion)\..*")
_NOT_OF_EVENTS = re.compile(r"_(?!(sub|ses|task|acq|ce|rec|dir|run)-)[^_]*")
_NOT_RAW_DATA = ("derivatives", "sourcedata", "code", "stimuli")
_NOT_DATA_PREFIXES = (".", "~$")
_LONG_NAMES = {"sub": "subject", "ses": "session"}
# `sub_01` is a common spelling too; it needs a digit, or `run_data.csv` would name a run.
_MAIN = re.compile(r"(?:^|(?<=_))(sub|ses|run)(?:-|_(?=[A-Za-z]*\d))([^_./]+)_?")
_ANY = re.compile(r"(?:^|(?<=_))([a-z]+)-([^_./]+)_?")
_FOLDER_DEPTH = 3


def find_files(paths: Paths) -> dict[str, Path]:
    """The files, each under its path from the folder that they share."""
    return {name: file for name, (_, file) in find_tables(paths).items()}


def find_tables(paths: Paths) -> dict[str, tuple[Path, Path]]:
    """For each table, the path that says whose it is and the file that holds it.

    The two differ where a BIDS recording inherits its events from a file that others may share.
    """
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(given, Sequence) or not all(isinstance(path, str | os.PathLike) for path in given):
        raise InputError(f"Expected a path, a list of paths or a DataFrame, not {type(paths).__name__}.")
    if not given or "" in given:
        raise InputError("No file was given to read.")
    starts = [Path(path).expanduser() for path in given]
    tables = [table for start in starts for table in _expand(start)]
    absolute = [Path(os.path.normpath(path.absolute())) for path, _ in tables]
    folders = [os.path.normpath(start.absolute()) for start in starts if start.is_dir()]
    root = os.path.commonpath([*folders, *(path.parent for path in absolute)])
    named: dict[str, tuple[Path, Path]] = {}
    for table, path in zip(tables, absolute, strict=True):
        if (name := path.relative_to(root).as_posix()) in named:
            raise InputError(f"{table[0]} is given twice.")
        named[name] = table
    return named


def _expand(path: Path) -> list[tuple[Path, Path]]:
    if path.is_file():
        return [(path, path)]
    if path.is_dir():
        if not (found := _bids_tables(path)):
            raise InputError(
                f"The folder {path} holds no BIDS tables (sub-*_events.tsv or sub-*_beh.tsv). "
                f"For other tables give a file, or a pattern such as {path / '*.csv'}."
            )
    elif glob.has_magic(str(path)):
        found = {}
        for match in map(Path, glob.glob(str(path), recursive=True)):  # noqa: PTH207 (it may be absolute)
            if not match.name.startswith(_NOT_DATA_PREFIXES):
                found |= _bids_tables(match) if match.is_dir() else {match: match}
        if not found:
            raise InputError(f"No file matches {path}.")
    else:
        beside = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
        raise InputError(
            f"There is no file or folder {path}. {suggest(path.name, beside) if beside else ''}".strip()
        )
    return sorted(found.items(), key=lambda table: natural_key(table[0]))


def _bids_tables(root: Path) -> dict[Path, Path]:
    tables, recordings = [], set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [name for name in subfolders if name not in _NOT_RAW_DATA and name[0] != "."]
        for name in (*names, *subfolders):  # Some MEG recordings are folders.
            if name.endswith(BIDS_TABLES) and not name.startswith(_NOT_DATA_PREFIXES):
                tables.append(Path(folder, name))
            elif _RECORDING.fullmatch(name):
                recordings.add(Path(folder, _NOT_OF_EVENTS.sub("", name) + EVENTS))
    inherited = {path: file for path in recordings - set(tables) if (file := next(inherited_by(path), None))}
    shared = {file.absolute() for file in inherited.values()}
    unshared = [table for table in tables if table.absolute() not in shared]
    found = inherited | {table: table for table in unshared if "subject" in entities_in(table)}
    unclaimed = [table for table in unshared if table not in found and table.parent == root]
    subjects = {f"sub-{entities_in(path)['subject']}" for path in (*found, *recordings)}
    absent = sorted({folder.name for folder in root.glob("sub-*/")} - subjects)
    if unclaimed and absent:
        raise InputError(
            f"{unclaimed[0]} may hold the events of {listed(absent)}, but they have no recording that shows "
            "it. Copy it into their folders, or give the tables as a pattern such as sub-*/**/*_events.tsv."
        )
    return found


def inherited_by(path: Path) -> Iterator[Path]:
    """By BIDS's rule of inheritance, the files whose entities are all among the path's, nearest first."""
    *entities, ending = path.name.split("_")
    for folder in path.absolute().parents:
        applying = [
            file for file in folder.glob(f"*{ending}") if set(file.name.split("_")) <= {*entities, ending}
        ]
        yield from sorted(applying, key=lambda file: -file.name.count("_"))
        if not any(part.startswith("sub-") for part in folder.parts[-_FOLDER_DEPTH:]):
            break


def entities_in(path: Path) -> dict[str, str]:
    folders = [_MAIN.fullmatch(folder) for folder in path.absolute().parent.parts[-_FOLDER_DEPTH:]]
    pairs = [match.groups() for match in folders if match] + _MAIN.findall(path.name)
    if pairs:
        pairs += _ANY.findall(path.name)
    return {_LONG_NAMES.get(key, key): label for key, label in pairs}


def entity_table(files: dict[str, Path]) -> pd.DataFrame:
    """A row for each file and a column for each entity, with `file` if entities do not tell them apart."""
    found = [entities_in(path) for path in files.values()]
    names = dict.fromkeys(name for entities in found for name in entities)
    order = {"subject": 0, "session": 1, "run": 3}
    columns: dict[str, list[Any]] = {}
    for name in sorted(names, key=lambda name: order.get(name, 2)):
        # BIDS leaves the run out when there is only one.
        labels = [entities.get(name, "1" if name == "run" else "none") for entities in found]
        columns[name] = list(map(int, labels)) if name == "run" and "".join(labels).isdecimal() else labels
    table = pd.DataFrame(columns, index=list(files))
    if len(files) > 1 and (not columns or table.duplicated().any()):
        table[FILE] = [_without_entities(name) if columns else name for name in files]
        if table.duplicated().any():
            table[FILE] = list(files)
    return table


def default_groups(entities: pd.DataFrame) -> list[str]:
    return [name for name in entities if name in MAIN_ENTITIES or entities[name].nunique() > 1]


def in_order(entities: pd.DataFrame, orders: dict[str, list[Any]]) -> pd.DataFrame:
    """The files in natural order, or in that of `orders`. Those whose names say nothing stay as given."""
    if list(entities) in ([], [FILE]):
        return entities
    rows = entities.to_dict("index")

    def key(file: str, name: str) -> tuple[int, object]:
        label, order = rows[file].get(name), list(map(meaning, orders.get(name, [])))
        return order.index(meaning(label)) if meaning(label) in order else 0, natural_key(label)

    return entities.loc[sorted(rows, key=lambda file: [key(file, name) for name in (*MAIN_ENTITIES, FILE)])]


def check_joinable(entities: pd.DataFrame, sequences: pd.DataFrame, ordered: Sequence[str]) -> None:
    """Files may share a sequence only if they are parts of one recording, in a known order.

    `sequences` holds each file's values of the groups; `ordered` names the entities whose order was given.
    """
    if list(entities) == [FILE]:
        return
    keys = [sequences[group].to_numpy() for group in sequences] or [[0] * len(sequences)]
    for name in entities:
        labels = entities.loc[sequences.index, name].astype(str)
        if name in ("session", "run", FILE):
            if name in ordered:
                continue
            kinds = labels.str.replace(r"\d+", "", regex=True)
            fix = f"Their order is unknown: give it with categories={{{name!r}: [...]}}, or add"
        else:
            kinds, fix = labels, "Choose one with `where`, or add"
        clash = kinds.groupby(keys, observed=True).transform("nunique") > 1
        if clash.any():
            raise InputError(
                f"Files that differ in {name} ({listed(labels[clash].unique())}) would be joined into one "
                f"sequence. {fix} {name!r} to `groups`."
            )


def _without_entities(name: str) -> str:
    return "/".join(filter(None, (_ANY.sub("", _MAIN.sub("", part)) for part in name.split("/"))))
