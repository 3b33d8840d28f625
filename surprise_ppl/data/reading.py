"""`read_trials`: from files to one long table, and from that to labelled trials."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data import cells
from surprise_ppl.data.arrays import from_frame
from surprise_ppl.data.cells import (
    MAYBE_MISSING,
    TEXT,
    is_text,
    looks_like_codes,
    meaning,
    spell,
    typed_as_ids,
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
from surprise_ppl.data.names import SOURCE_FILE, SOURCE_ROW, as_list, find_column, fold, free_name
from surprise_ppl.data.parsing import REPEAT, Layout, read_file, read_frame
from surprise_ppl.data.sequences import require_one_person
from surprise_ppl.errors import InputError, listed, suggest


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
    encoding: str | None = None,
) -> xr.Dataset:
    """A file, glob, list of files, BIDS folder or DataFrame as a Dataset with dims (groups..., trial).

    Args:
        columns: new name -> the file's column. The other columns are kept under their own names.
        groups: what splits the rows into sequences; by default the entities in the file names.
            `[]` says that all the rows are one sequence.
        where: column -> the value or values whose rows are kept.
        recode: column -> {old label: new label}. None is a missing value.
        categories: column -> its labels in order. Otherwise they are the sorted labels that occur.
        sheet: the sheet to read, where a workbook has several.
        header: the line of the column names, from 1; 0 if there is none.
        footer: how many rows at the end are not trials.
        decimal: "." or ","; the other one then separates thousands.
        blank_rows: "skip" them, or read them as "missing" trials. "missing" also treats every row without
            an outcome as a trial.
        encoding: of text files, such as "cp1252" or "utf-16". The default is UTF-8.
    """
    columns, where = _mapping(columns, "columns"), _mapping(where, "where")
    recode, categories = _mapping(recode, "recode"), _mapping(categories, "categories")
    wanted = tuple(map(str, [*columns.values(), *as_list(() if groups is None else groups), *where]))
    layout = Layout(sheet, header, footer, decimal, blank_rows, encoding, wanted)
    if isinstance(path, pd.DataFrame):
        entities = pd.DataFrame(index=[""])
        table = Table.join("DataFrame", {"": (read_frame(path, "DataFrame", layout), {})}, {}, entities)
    else:
        table, entities = _read(path, layout, where, categories)
    if table.frame.empty:
        raise InputError(f"{table.source} is empty: it has no trials.")

    table.rename(columns)
    splits = default_groups(entities) if groups is None else as_list(groups)
    splits = list(dict.fromkeys(map(table.find, splits)))
    where, recode, categories = (_by_column(table, option) for option in (where, recode, categories))
    doubts = _prepare(table, list(columns), splits, where, recode, categories, numbers=decimal is not None)
    _sort_events(table, doubts)
    _check_groups(table, entities, splits, list(categories))
    if groups is None or splits:
        whole = isinstance(path, pd.DataFrame) and len(path) == len(table.frame)
        require_one_person(
            table.frame,
            splits,
            table.source,
            outcome=next((name for name in table.frame if fold(name) == "x"), "x"),
            inputs=list(columns),
            chosen=groups is not None,
            index=path.index if whole and isinstance(path, pd.DataFrame) else None,
        )

    trials = from_frame(table.frame, splits)
    for variable in trials.variables.values():
        if "column" in variable.attrs:
            name = variable.attrs["column"]
            variable.attrs["column"] = table.original[name]
            variable.attrs |= {"doubt": doubts[name]} if name in doubts else {}
    return trials.assign_attrs({"source": table.source} | ({"blank_rows": blank_rows} if blank_rows else {}))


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
    vouched = {*chosen, "x"} if numbers else set()
    codes = [name for name in text if name not in vouched and cells.looks_like_codes(table.frame[name])]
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


def _sort_events(table: Table, doubts: dict[str, str]) -> None:
    """Puts the rows of each BIDS events file in the order of their onsets, which BIDS does not require."""
    events = [file for file, path in table.paths.items() if path.name.endswith("events.tsv")]
    name = next((name for name, own in table.original.items() if fold(own) == "onset"), None)
    if not events or name is None:
        return
    frame = table.frame
    files = frame.get(SOURCE_FILE, pd.Series(events[0], frame.index))
    onsets = pd.to_numeric(frame[name].astype(object), errors="coerce").where(files.isin(events))
    unread = (onsets.isna() & frame[name].notna() & files.isin(events)).to_numpy()
    if unread.any():
        place = table.place(name, int(unread.argmax()))
        raise InputError(doubts.get(name, f"{place}: onsets order the events, so they must be numbers."))
    unsorted = onsets < onsets.groupby(files).cummax()
    if (unplaced := (onsets.isna() & unsorted.groupby(files).transform("any")).to_numpy()).any():
        raise InputError(
            f"{table.place(name, int(unplaced.argmax()))}: the file is not in the order of its onsets and "
            "this event has none, so its place is unknown. Give it an onset, or sort the file."
        )
    if unsorted.any():
        times = onsets.where(unsorted.groupby(files).transform("any"), 0)
        table.frame = frame.iloc[np.lexsort((times, pd.factorize(files)[0]))]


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


@dataclass
class Table:
    source: str
    frame: pd.DataFrame
    # Each column's name in the files.
    original: dict[str, str]
    # For each file, why some columns cannot be used in it, by their names in `original`.
    faults: dict[str, dict[str, str]]
    paths: dict[str, Path]
    entities: list[str]

    @classmethod
    def join(
        cls,
        source: str,
        tables: dict[str, tuple[pd.DataFrame, dict[str, str]]],
        paths: dict[str, Path],
        entities: pd.DataFrame,
    ) -> Self:
        """Stacks what `read_file` gave for each file, and adds what the file names say as columns."""
        frames = _spelt_alike({file: frame for file, (frame, _) in tables.items()})
        stacked = pd.concat([frame for frame in frames.values() if len(frame)] or frames.values())
        added = {
            name: column.array
            for name, column in entities.items()
            # A table's own `task` column says more than a task that every file name shares.
            if name in MAIN_ENTITIES or name not in stacked or column.nunique() > 1
        }
        used = list(added)
        if len(frames) > 1 or (paths and Path(source).expanduser().is_dir()):
            added[SOURCE_FILE] = entities.index.array
        file_of_row = np.repeat(np.arange(len(frames)), [len(frame) for frame in frames.values()])
        added = {name: values.take(file_of_row) for name, values in added.items()}
        added[SOURCE_ROW] = stacked.index.to_numpy()

        taken = {*added, *stacked}
        reserved = {*added, SOURCE_FILE}
        original = {free_name(name, taken) if name in reserved else name: name for name in stacked}
        frame = stacked.set_axis(list(original), axis=1).reset_index(drop=True)
        frame = pd.concat([frame, pd.DataFrame(added)], axis=1)
        faults = {}
        for file, (read, doubts) in tables.items():
            own = dict(zip(read, frames[file], strict=True))
            faults[file] = {own[name]: doubt for name, doubt in doubts.items()} | {
                name: f"{paths[file]} has no column {name!r}, which other files have. Add or rename the "
                f"column, or leave the file out. It has {listed(own)}."
                for name in stacked
                if name not in {*own.values(), *added}
            }
        return cls(source, frame, original | {name: name for name in added}, faults, paths, used)

    def find(self, name: object) -> str:
        """The column that a user's name means: its present name, or its name in the files."""
        return find_column(name, self.source, {column: column for column in self.original}, self.original)

    def rename(self, columns: dict[str, object]) -> None:
        """Gives columns their new names. Another column that would answer to one of them steps aside."""
        sources = {new: self.find(old) for new, old in columns.items()}
        for new, old in sources.items():
            if new in (*self.entities, SOURCE_ROW, SOURCE_FILE) and new != old:
                raise InputError(f"{self.source}: the name {new!r} is already in use. Choose another.")
        kept = {*self.entities, SOURCE_ROW, SOURCE_FILE}
        claimed = set(map(fold, sources))
        for name in self.original:
            if name in kept or name not in sources.values():
                clashes = fold(name) in claimed and name not in kept
                sources[free_name(name, {*self.original, *sources}) if clashes else name] = name
        self.frame = self.frame[list(sources.values())].set_axis(list(sources), axis=1)
        self.original = {new: self.original[old] for new, old in sources.items()}

    def fault(self, name: str, rows: np.ndarray) -> str | None:
        """Why the column cannot be used in some file that has one of these rows."""
        faults = {file: own[key] for file, own in self.faults.items() if (key := self.original[name]) in own}
        files = self.frame[SOURCE_FILE][rows].unique() if faults and SOURCE_FILE in self.frame else faults
        return next((faults[file] for file in files if file in faults), None)

    def values(self, name: str) -> Values:
        return Values(self.frame[name], f"{self.source}: column {self.original[name]!r}")

    def place(self, name: str, row: int) -> str:
        """Where the cell at this position of the frame came from."""
        file = self.frame[SOURCE_FILE].iloc[row] if SOURCE_FILE in self.frame else next(iter(self.faults))
        start = f"{self.paths[file]}, line" if self.paths else f"{self.source}, row"
        return f"{start} {self.frame[SOURCE_ROW].iloc[row]}, column {self.original[name]!r}"


def _spelt_alike(frames: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """A column takes the spelling that it has in the first file that has it."""
    spellings: dict[str, str] = {}
    alike = {}
    for file, frame in frames.items():
        own = list(frame.columns)
        names = [spellings.setdefault(fold(name), name) for name in own]
        names = [name if names.count(name) == 1 else was for name, was in zip(names, own, strict=True)]
        alike[file] = frame if names == own else frame.set_axis(names, axis=1)
    return alike


class Values:
    """A column's distinct values, where 1, "1" and "1.0" are one value and None is a missing one."""

    def __init__(self, column: pd.Series, place: str) -> None:
        self.column, self.place = column, place
        self.positions, distinct = pd.factorize(column, use_na_sentinel=False)
        self.spelt = [spell(value) for value in distinct]
        self._codes = is_text(column) and looks_like_codes(pd.Series(self.spelt, dtype=TEXT))
        self._by_meaning: dict[object, list[int]] = {}
        for at, text in enumerate(self.spelt):
            self._by_meaning.setdefault(meaning(text), []).append(at)

    def find(self, value: object) -> list[int]:
        found = self._by_meaning.get(meaning(value), [])
        exact = [at for at in found if self.spelt[at] == spell(value)]
        if self._codes and isinstance(value, float) and len(found) > 1:
            codes = listed(self.spelt[at] for at in found)
            raise InputError(f"{self.place}: the number {value} could mean {codes}. Put the code in quotes.")
        # Codes such as "1.1" and "1.10" differ, and so do ids such as "01" and "1" if the table has both.
        padded = any(self.spelt[at].startswith("0") and self.spelt[at][1:].isdecimal() for at in found)
        return (exact or found) if self._codes or padded else found

    def require(self, value: object, option: str) -> list[int]:
        if found := self.find(value):
            return found
        hint = suggest(value, [text for text in self.spelt if text])
        raise InputError(f"{self.place} never holds {value!r}, which `{option}` names. {hint}")

    def rows(self, found: list[int]) -> np.ndarray:
        return np.isin(self.positions, found)


def rows_where(wanted: object, *versions: Values) -> np.ndarray:
    """The rows that hold a wanted value. Each is sought in the first version of the column that has it."""
    keep = np.zeros(len(versions[0].column), bool)
    for value in as_list(wanted):
        values = next((version for version in versions if version.find(value)), versions[0])
        keep |= values.rows(values.require(value, "where"))
    return keep


def recoded(values: Values, changes: object) -> pd.Series:
    """The column as text, with all the changes made at once."""
    if not isinstance(changes, Mapping):
        raise InputError(f"{values.place}: `recode` needs a mapping of old labels to new, not {changes!r}.")
    spelt = list(values.spelt)
    for old, new in changes.items():
        for at in values.require(old, "recode"):
            spelt[at] = spell(new)
    return pd.Series(pd.array(spelt, TEXT).take(values.positions), values.column.index)


def recoded_categories(declared: Iterable[object], changes: Mapping[Any, Any]) -> list[object]:
    new_of = {meaning(old): new for old, new in changes.items()}
    labels = (new_of.get(meaning(label), label) for label in declared)
    return list({meaning(label): label for label in labels if meaning(label) is not None}.values())


def categorised(values: Values, categories: object) -> tuple[pd.Categorical, np.ndarray]:
    """The column with these categories, and which of its rows hold something else."""
    given = [spell(label) for label in as_list(categories)]
    labels = typed_as_ids(pd.Series(given, dtype=TEXT))
    if not given or len(set(given)) < len(given) or None in map(meaning, given):
        raise InputError(f"{values.place}: `categories` must be distinct and not missing: {listed(given)}.")
    numeric = labels.dtype.kind in "bif" and not labels.hasnans
    missing = values.find(None) + [at for marker in MAYBE_MISSING if numeric for at in values.find(marker)]
    other = -2
    codes = np.full(len(values.spelt), other)
    codes[missing] = -1
    for code, label in enumerate(given):
        codes[[at for at in values.find(label) if values.spelt[at] not in set(given) - {label}]] = code
    codes = codes[values.positions]
    column = pd.Categorical.from_codes(np.maximum(codes, -1), labels.tolist() if numeric else given)
    return column, codes == other
