"""The rows of one or more files as one long table, and the values that a user's options name in it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from surprise_ppl.data.cells import (
    MAYBE_MISSING,
    TEXT,
    is_text,
    looks_like_codes,
    meaning,
    spell,
    typed_as_ids,
)
from surprise_ppl.data.files import MAIN_ENTITIES
from surprise_ppl.data.names import SOURCE_FILE, SOURCE_ROW, as_list, find_column, fold, free_name
from surprise_ppl.errors import InputError, listed, suggest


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
