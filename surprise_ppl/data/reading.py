"""From files to labelled trials."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import xarray as xr

from surprise_ppl.data.cells import TEXT, near_duplicate
from surprise_ppl.data.entities import MAIN_ENTITIES, check_joinable, default_groups, entity_table, in_order
from surprise_ppl.data.files import Paths, find_files
from surprise_ppl.data.formats import numbered, read_file
from surprise_ppl.data.grid import Layout
from surprise_ppl.data.names import fold
from surprise_ppl.data.padding import from_frame
from surprise_ppl.data.preparing import prepare
from surprise_ppl.data.selection import Values, as_list, rows_where
from surprise_ppl.data.table import SOURCE_FILE, Table
from surprise_ppl.errors import InputError, listed

_SUBJECT_COLUMNS = ("subject", "subjectid", "subj", "sub", "participant", "participantid")


def read_trials(
    path: Paths | pd.DataFrame,
    columns: Mapping[str, str] | None = None,
    groups: Sequence[str] | None = None,
    where: Mapping[str, Any] | None = None,
    recode: Mapping[str, Mapping[Any, Any]] | None = None,
    categories: Mapping[str, Sequence[Any]] | None = None,
    *,
    sheet: str | None = None,
    header: int | None = None,
    footer: int | None = None,
    decimal: str | None = None,
    blank_rows: str | None = None,
) -> xr.Dataset:
    """A file, glob, list of files, BIDS folder or DataFrame as a Dataset with dims (groups..., trial).

    Args:
        columns: new name -> the file's column. The other columns are kept under their own names.
        groups: what splits the rows into sequences; by default the entities in the file names.
        where: column -> the value or values whose rows are kept.
        recode: column -> {old label: new label}. None is a missing value.
        categories: column -> its labels in order. Otherwise they are the sorted labels that occur.
        sheet: the sheet to read, where a workbook has several.
        header: the line of the column names, from 1; 0 if there is none.
        footer: how many rows at the end are not trials.
        decimal: "." or ","; the other one then separates thousands.
        blank_rows: "skip" them, or read them as "missing" trials.
    """
    columns, where = _mapping(columns, "columns"), _mapping(where, "where")
    recode, categories = _mapping(recode, "recode"), _mapping(categories, "categories")
    if isinstance(path, pd.DataFrame):
        entities = pd.DataFrame(index=[""])
        table = Table.join("DataFrame", {"": numbered(path)}, {}, entities)
    else:
        table, entities = _read(path, Layout(sheet, header, footer, decimal, blank_rows), where, categories)
    if table.frame.empty:
        raise InputError(f"{table.source} is empty: it has no trials.")

    table.rename(columns)
    splits = default_groups(entities) if groups is None else as_list(groups)
    splits = list(dict.fromkeys(map(table.find, splits)))
    where, recode, categories = (_by_column(table, option) for option in (where, recode, categories))
    doubts = prepare(table, list(columns), splits, where, recode, categories)
    _check_sequences(table, entities, splits, list(categories), warn=groups is None)

    trials = from_frame(table.frame, splits)
    for variable in trials.variables.values():
        if "column" in variable.attrs:
            name = variable.attrs["column"]
            variable.attrs["column"] = table.original[name]
            variable.attrs |= {"doubt": doubts[name]} if name in doubts else {}
    return trials.assign_attrs(source=table.source)


def _mapping(option: Mapping[str, Any] | None, name: str) -> dict[str, Any]:
    if option is not None and not isinstance(option, Mapping):
        raise InputError(f"`{name}` must be a mapping with column names as keys, not {option!r}.")
    return {str(key): value for key, value in (option or {}).items()}


def _by_column(table: Table, option: dict[str, Any]) -> dict[str, Any]:
    resolved = {table.find(name): value for name, value in option.items()}
    if len(resolved) < len(option):
        raise InputError(f"{table.source}: two of {listed(option)} name the same column.")
    return resolved


def _read(
    paths: Paths, layout: Layout, where: dict[str, Any], categories: dict[str, Any]
) -> tuple[Table, pd.DataFrame]:
    files = find_files(paths)
    source = ", ".join(map(str, as_list(paths)[:3])) + (", ..." if len(as_list(paths)) > 3 else "")
    entities = entity_table(files)
    for name, wanted in where.items():
        # Another task's tables may be of any shape, so they are not even opened.
        if (
            (entity := fold(name)) in entities
            and entity not in MAIN_ENTITIES
            and entities[entity].nunique() > 1
        ):
            chosen = rows_where(wanted, Values(entities[entity], f"{source}: {entity!r} in the file names"))
            files = {name: files[name] for name in entities.index[chosen]}
            entities = entity_table(files) if entity != "file" else entities[chosen]
    if not files:
        raise InputError(f"{source}: `where` leaves no file.")
    entities = in_order(entities, {fold(name): as_list(labels) for name, labels in categories.items()})
    frames = {name: read_file(files[name], layout) for name in entities.index}
    return Table.join(source, frames, files, entities), entities


def _check_sequences(
    table: Table, entities: pd.DataFrame, groups: list[str], ordered: list[str], *, warn: bool
) -> None:
    frame = table.frame
    for name in groups:
        if (missing := frame[name].isna().to_numpy()).any():
            place = table.place(name, int(missing.argmax()))
            raise InputError(f"{place}: the cell is empty, but the column splits the sequences.")
        if frame[name].dtype == TEXT and (twin := near_duplicate(frame[name])):
            raise InputError(f"{table.place(name, twin[0])}: {twin[1]}")
    if SOURCE_FILE in frame and not set(default_groups(entities)) <= set(groups):
        sequences = frame[list(dict.fromkeys([SOURCE_FILE, *groups]))].drop_duplicates()
        check_joinable(entities, sequences.set_index(SOURCE_FILE, drop=False)[groups], ordered)
    if warn and not groups:
        for name in frame:
            if fold(name) in _SUBJECT_COLUMNS and (count := frame[name].nunique()) > 1:
                warnings.warn(
                    f"{table.source} is read as one sequence, though column {name!r} has {count} values. "
                    f"Give groups=[{name!r}] to start each from the prior, or groups=[] to keep it so.",
                    stacklevel=3,
                )
