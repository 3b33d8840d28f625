"""The table files that a path, a glob, a list or a BIDS folder stands for."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from surprise_ppl.data.entities import entities_in
from surprise_ppl.data.names import natural_key
from surprise_ppl.errors import InputError, suggest

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_BIDS_TABLES = ("_events.tsv", "_beh.tsv", "_behav.tsv")
_NOT_RAW_DATA = ("derivatives", "sourcedata", "code", "stimuli")
_NOT_DATA_PREFIXES = (".", "~$")


def find_files(paths: Paths) -> dict[str, Path]:
    """The files, each under its path from the folder that they share."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(given, Sequence) or not all(isinstance(path, str | os.PathLike) for path in given):
        raise InputError(f"Expected a path, a list of paths or a DataFrame, not {type(paths).__name__}.")
    if not given or "" in given:
        raise InputError("No file was given to read.")
    files = [file for path in given for file in _expand(Path(path).expanduser())]
    absolute = [os.path.normpath(file.absolute()) for file in files]
    root = os.path.commonpath([Path(file).parent for file in absolute])
    named: dict[str, Path] = {}
    for file, full in zip(files, absolute, strict=True):
        name = Path(full).relative_to(root).as_posix()
        if name in named:
            raise InputError(f"{file} is given twice.")
        named[name] = file
    return named


def _expand(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        found = _bids_tables(path)
    elif glob.has_magic(str(path)):
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (the pattern may be absolute)
        found = [
            file
            for match in matches
            for file in (_bids_tables(match) if match.is_dir() else [match])
            if not file.name.startswith(_NOT_DATA_PREFIXES)
        ]
        if not found:
            raise InputError(f"No file matches {path}.")
    else:
        beside = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
        raise InputError(
            f"There is no file or folder {path}. {suggest(path.name, beside) if beside else ''}".strip()
        )
    if not found:
        raise InputError(
            f"The folder {path} holds no BIDS tables (sub-*_events.tsv or sub-*_beh.tsv). "
            f"For other tables give a file, or a pattern such as {path / '*.csv'}."
        )
    return sorted(set(found), key=natural_key)


def _bids_tables(root: Path) -> list[Path]:
    tables = []
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [
            name for name in subfolders if name not in _NOT_RAW_DATA and not name.startswith(".")
        ]
        tables += [
            Path(folder, name)
            for name in names
            if name.endswith(_BIDS_TABLES) and not name.startswith(_NOT_DATA_PREFIXES)
        ]
    return [table for table in tables if "subject" in entities_in(table)]
