"""`read_trials`: from files to one long table, and from that to labelled trials."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data import cells
from surprise_ppl.data.arrays import from_frame
from surprise_ppl.data.cells import (
    Values,
    categorised,
    meaning,
    recoded,
    recoded_categories,
    rows_where,
    spell,
)
from surprise_ppl.data.files import (
    MAIN_ENTITIES,
    Paths,
    check_joinable,
    default_groups,
    entity_table,
    find_tables,
    in_order,
)
from surprise_ppl.data.names import SOURCE_FILE, TRIAL, as_list, fold
from surprise_ppl.data.parsing import REPEAT, Layout, read_file, read_frame
from surprise_ppl.data.sequences import require_one_person
from surprise_ppl.data.table import (
    FIELD,
    Table,
    add_lookup,
    add_runs,
    count_runs,
    events_of,
    join_events,
    join_subjects,
    sort_events,
)
from surprise_ppl.errors import InputError, listed


def read_trials(
    path: Paths | pd.DataFrame,
    columns: Mapping[str, str] | None = None,
    groups: Sequence[str] | None = None,
    where: Mapping[str, Any] | None = None,
    recode: Mapping[str, Mapping[Any, Any]] | None = None,
    categories: Mapping[str, Sequence[Any]] | None = None,
    *,
    events: Mapping[str, Any] | Sequence[str] | None = None,
    repeated: Literal["first", "last"] | None = None,
    subjects: str | PathLike[str] | pd.DataFrame | Mapping[str, Any] | None = None,
    new_run: str | Mapping[str, Any] | None = None,
    sheet: str | None = None,
    header: int | None = None,
    footer: int | None = None,
    decimal: str | None = None,
    blank_rows: str | None = None,
    encoding: str | None = None,
) -> xr.Dataset:
    """A file, glob, list of files, BIDS folder or DataFrame as a Dataset with dims (groups..., trial).

    Args:
        columns: new name -> the file's column. The other columns are kept under their own names.
            "{side}_image" takes each trial's value from the column that its `side` names.
        groups: what splits the rows into sequences; by default the entities in the file names.
            `[]` says that all the rows are one sequence.
        where: column -> the value or values whose rows are kept.
        recode: column -> {old label: new label}. None is a missing value.
        categories: column -> its labels in order. Otherwise they are the sorted labels that occur.
        events: where a trial is several rows, each event's name -> the pattern of its `trial_type`, or
            {column: pattern}. The first event starts a trial. In a pattern, * is any text and {name} is
            text that becomes a column.
        repeated: whether to keep the "first" or the "last" of an event that recurs within a trial.
        subjects: a table with a row for each subject, such as "participants.tsv", whose columns are added.
        new_run: a column whose true values start a new run, or {column: the values that do}.
        sheet: the sheet to read, where a workbook has several, or the variable of a MATLAB or JSON file.
        header: the line of the column names, from 1; 0 if there is none.
        footer: how many rows at the end are not trials.
        decimal: "." or ","; the other one then separates thousands.
        blank_rows: "skip" them, or read them as "missing" trials. "missing" also treats every row without
            an outcome as a trial.
        encoding: of text files, such as "cp1252" or "utf-16". The default is UTF-8.
    """
    columns, where = _mapping(columns, "columns"), _mapping(where, "where")
    recode, categories = _mapping(recode, "recode"), _mapping(categories, "categories")
    if repeated not in (None, "first", "last"):
        raise InputError(f"`repeated` must be 'first' or 'last', not {repeated!r}.")
    parts = {} if events is None else events_of(events)
    named = [*columns.values(), *as_list(() if groups is None else groups), *where, *as_list(new_run or ())]
    wanted = tuple(map(str, [*named, *(column for conditions in parts.values() for column in conditions)]))
    if parts and footer is None:
        footer = 0  # Totals and notes match no event, so they need not be sought.
    layout = Layout(sheet, header, footer, decimal, blank_rows, encoding, wanted)
    table, entities = _read(path, layout, where, categories)
    splits = default_groups(entities) if groups is None else as_list(groups)
    labels = _labels_with_levels(table)

    # Runs are counted first, since the row that starts one may be dropped.
    if parts or new_run is not None:
        sort_events(table, {})
    outer = [own for name in splits for own in table.named([columns.get(name, name)])]
    counts = None if new_run is None else count_runs(table, new_run, outer)
    if parts:
        join_events(table, parts, repeated, outer)
    key, joined = None, list[str]()
    if subjects is not None:
        own = {columns.get(name, name): value for name, value in where.items()}
        key, joined = join_subjects(table, *_read_subjects(subjects, path), outer, own)
    for new, old in columns.items():
        if FIELD.search(str(old)) and not table.named([old]):
            columns[new] = add_lookup(
                table, old, {columns.get(name, name): to for name, to in recode.items()}
            )

    table.rename(columns)
    runs = [] if counts is None else [add_runs(table, counts, [table.find(name) for name in outer])]
    splits = list(dict.fromkeys([*map(table.find, splits), *runs]))
    where, recode, categories = (_by_column(table, option) for option in (where, recode, categories))
    doubts = _prepare(table, list(columns), splits, where, recode, categories, numbers=decimal is not None)
    sort_events(table, doubts)
    _check_groups(table, entities, splits, list(categories))
    joined = [name for name in table.frame if table.original[name] in joined and name not in splits]
    # Runs that a flag made say nothing of who played them.
    if (people := [name for name in splits if name not in runs]) or groups is None:
        whole = isinstance(path, pd.DataFrame) and len(path) == len(table.frame)
        require_one_person(
            table.frame.drop(columns=joined),
            people,
            table.source,
            outcome=next((name for name in table.frame if fold(name) == "x"), "x"),
            inputs=list(columns),
            chosen=groups is not None,
            index=path.index if whole and isinstance(path, pd.DataFrame) else None,
        )

    trials = from_frame(table.frame, splits)
    if joined and (by := [name for name in splits if table.original[name] == key]):
        each = from_frame(table.frame[[by[0], *joined]].drop_duplicates(by[0]), by[:1])
        trials = trials.assign_coords(each.isel({TRIAL: 0}, drop=True).data_vars)
    for variable in trials.variables.values():
        if "column" in variable.attrs:
            name = variable.attrs["column"]
            variable.attrs["column"] = table.original[name]
            variable.attrs |= {"doubt": doubts[name]} if name in doubts else {}
            about = table.described.get(table.original[name], {})
            seen = None if name in categories else labels.get(table.original[name])
            _describe(variable.attrs, about, recode.get(name), seen)
    # With `events`, every row is known to be a trial, even if it has no outcome.
    blank_rows = "missing" if parts else blank_rows
    return trials.assign_attrs({"source": table.source} | ({"blank_rows": blank_rows} if blank_rows else {}))


def _labels_with_levels(table: Table) -> dict[str, list[str]]:
    """The values of each column that has levels in a sidecar, before any row is dropped."""
    return {
        own: [label for label in table.values(name).spelt if meaning(label) is not None]
        for name, own in table.original.items()
        if "levels" in table.described.get(own, {})
    }


def _describe(
    attrs: dict[str, Any], about: dict[str, Any], changes: Mapping[Any, Any] | None, seen: list[str] | None
) -> None:
    """Adds what the sidecars say. A level that never occurs is still a class, which an observer may expect.

    That holds only if the levels are known to be the outcomes: they cover the labels that were `seen` in the
    files, and none of those went with the rows that were dropped.
    """
    attrs |= {key: value for key, value in about.items() if key == "description" or not changes}
    if seen is not None and "categories" in attrs and set(seen) <= set(about["levels"]):
        present, declared = (
            sorted(map(spell, recoded_categories(labels, changes or {})))
            for labels in (seen, about["levels"])
        )
        if present == attrs["categories"]:
            attrs["categories"] = declared


def _read_subjects(option: Any, trials: Paths | pd.DataFrame) -> tuple[Table, str | None]:
    """The table of subjects, and its column of ids if that was given. A BIDS folder is searched first."""
    settings = dict(option) if isinstance(option, Mapping) else {"path": option}
    path, column = settings.pop("path", None), settings.pop("id", None)
    known = [field.name for field in fields(Layout) if field.name != "wanted"]
    if not isinstance(path, str | PathLike | pd.DataFrame) or set(settings) - set(known):
        raise InputError(
            f"`subjects` must be a file, a DataFrame, or a mapping with 'path' and any of "
            f"{listed(['id', *known])}, not {option!r}."
        )
    if isinstance(trials, str | PathLike) and not isinstance(path, pd.DataFrame):
        path = inside if (inside := Path(trials).expanduser() / path).is_file() else path
    try:
        settings.setdefault("footer", 0)  # A row of totals matches no subject, so it does no harm.
        layout = Layout(**settings, wanted=(str(column),) if column else ())
        return _read(path, layout, {}, {}, "The DataFrame of subjects")[0], column
    except InputError as error:
        hint = (
            " Options for this table go in subjects={'path': ..., OPTION: ...}." if "=" in str(error) else ""
        )
        raise InputError(f"{error}{hint}") from None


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
    path: Paths | pd.DataFrame,
    layout: Layout,
    where: dict[str, Any],
    categories: dict[str, Any],
    name: str = "DataFrame",
) -> tuple[Table, pd.DataFrame]:
    if isinstance(path, pd.DataFrame):
        entities = pd.DataFrame(index=[""])
        table = Table.join(name, {"": (read_frame(path, name, layout), {})}, {}, entities)
    else:
        table, entities = _read_files(path, layout, where, categories)
    if table.frame.empty:
        raise InputError(f"{table.source} is empty: it has no trials.")
    return table, entities


def _read_files(
    paths: Paths, layout: Layout, where: dict[str, Any], categories: dict[str, Any]
) -> tuple[Table, pd.DataFrame]:
    tables = find_tables(paths)
    files = {name: path for name, (path, _) in tables.items()}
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
    files = {name: tables[name][1] for name in entities.index}
    read = {file: read_file(file, layout) for file in dict.fromkeys(files.values())}
    return Table.join(source, {name: read[file] for name, file in files.items()}, files, entities), entities


def _prepare(
    table: Table,
    chosen: list[str],
    groups: list[str],
    where: dict[str, Any],
    recode: dict[str, Any],
    categories: dict[str, Any],
    *,
    numbers: bool,
) -> dict[str, str]:
    """Applies the options and types the columns. Returns why some are unsafe as a model's input.

    `numbers` says that the user gave a decimal mark, so that in a chosen column 1.10 is a number.
    """
    categories = dict(categories)
    for name, changes in recode.items():
        if isinstance(dtype := table.frame[name].dtype, pd.CategoricalDtype) and isinstance(changes, Mapping):
            categories.setdefault(name, recoded_categories(dtype.categories, changes))
    settled = {*categories, SOURCE_FILE, *(set(table.entities) - set(recode))}

    keep = _recode_and_select(table, recode, where)
    doubts = {name: fault for name in table.frame if (fault := table.fault(name, keep))}
    for name in doubts.keys() & {*chosen, *groups, *categories, "x"}:
        raise InputError(doubts[name])
    # Ids and codes are found before rows are dropped, so that "10" is text whether or not "09" is kept.
    text = [name for name in table.frame if name not in settled and cells.is_text(table.frame[name])]
    declared_numbers = {*chosen, "x"} if numbers else set()
    codes = [
        name for name in text if name not in declared_numbers and cells.looks_like_codes(table.frame[name])
    ]
    for name in set(groups) & set(text):
        table.frame[name] = cells.typed_as_ids(table.frame[name])
    if not keep.all():
        table.frame = table.frame[keep].copy()
    for name, labels in categories.items():
        _fix_categories(table, name, labels)

    for name in (name for name in table.frame if name not in {*settled, *groups}):
        if name in text:
            column = table.frame[name]
            if name in chosen:
                stays = name in codes and bool(cells.same_number(column))
            else:
                stays = name in codes or cells.looks_like_ids(column)
            table.frame[name] = column = cells.labels(column) if stays else cells.typed(column)
            if column.dtype == cells.TEXT and (doubt := cells.doubt(column)):
                doubts.setdefault(name, f"{table.place(name, doubt[0])}: {doubt[1]}")
        if (twin := f"{table.original[name]}{REPEAT}2") in table.original.values():
            doubts[name] = (
                f"{table.source} has two columns named {table.original[name]!r}. "
                f"Rename one in the file; the second can also be chosen as {twin!r}."
            )
        if name in chosen and name in doubts:
            raise InputError(doubts[name])
        if name in chosen and table.frame[name].isna().all():
            raise InputError(f"{table.source}: column {table.original[name]!r} has no values.")
    return doubts


def _recode_and_select(table: Table, recode: dict[str, Any], where: dict[str, Any]) -> np.ndarray:
    every, meets = np.ones(len(table.frame), bool), {}
    for name in dict.fromkeys([*recode, *where]):
        versions = [table.values(name)]
        if name in recode:
            table.frame[name] = recoded(versions[0], recode[name])
            versions.insert(0, table.values(name))
        if name in where:
            meets[name] = rows_where(where[name], *versions)
    sound = np.all([every, *(rows for name, rows in meets.items() if not table.fault(name, every))], axis=0)
    for name in where:
        # A file that lacks the column would be left out unseen, unless another condition leaves it out.
        if fault := table.fault(name, sound):
            raise InputError(fault)
    if not (keep := np.all([every, *meets.values()], axis=0)).any():
        raise InputError(f"{table.source}: no row meets all of where={where}.")
    return keep


def _fix_categories(table: Table, name: str, labels: object) -> None:
    column, others = categorised(table.values(name), labels)
    if others.any():
        row = int(others.argmax())
        raise InputError(
            f"{table.place(name, row)}: {str(table.frame[name].iloc[row])!r} is not among the categories "
            f"{listed(column.categories)}. Add it, map it with `recode`, or drop its rows with `where`."
        )
    table.frame[name] = column


def _check_groups(table: Table, entities: pd.DataFrame, groups: list[str], ordered: list[str]) -> None:
    frame = table.frame
    for name in groups:
        if (missing := frame[name].isna().to_numpy()).any():
            place = table.place(name, int(missing.argmax()))
            raise InputError(f"{place}: the cell is empty, but the column splits the sequences.")
        if frame[name].dtype == cells.TEXT and (twin := cells.near_duplicate(frame[name])):
            raise InputError(f"{table.place(name, twin[0])}: {twin[1]}")
    if SOURCE_FILE in frame and not set(default_groups(entities)) <= set(groups):
        sequences = frame[list(dict.fromkeys([SOURCE_FILE, *groups]))].drop_duplicates()
        check_joinable(entities, sequences.set_index(SOURCE_FILE, drop=False)[groups], ordered)
