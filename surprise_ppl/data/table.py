"""The rows of one or more files as one long table that knows where each row came from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from surprise_ppl.data.entities import MAIN_ENTITIES
from surprise_ppl.data.names import find_column, fold, free_name
from surprise_ppl.errors import InputError, suggest

SOURCE_FILE = "source_file"
SOURCE_ROW = "source_row"


@dataclass
class Table:
    source: str
    frame: pd.DataFrame
    # Each column's name in the files.
    original: dict[str, str]
    # The columns of each file, by their names in `original`.
    contents: dict[str, set[str]]
    paths: dict[str, Path]
    entities: list[str]

    @classmethod
    def join(
        cls, source: str, frames: dict[str, pd.DataFrame], paths: dict[str, Path], entities: pd.DataFrame
    ) -> Self:
        """Stacks the frames, whose index is the line, and adds what the file names say as columns."""
        frames = _spelt_alike(frames)
        stacked = pd.concat([frame for frame in frames.values() if len(frame)] or frames.values())
        added = {
            name: column.array
            for name, column in entities.items()
            # A table's own `task` column says more than a task that every file name shares.
            if name in MAIN_ENTITIES or name not in stacked or column.nunique() > 1
        }
        used = list(added)
        if len(frames) > 1:
            added[SOURCE_FILE] = entities.index.array
        file_of_row = np.repeat(np.arange(len(frames)), [len(frame) for frame in frames.values()])
        added = {name: values.take(file_of_row) for name, values in added.items()}
        added[SOURCE_ROW] = stacked.index.to_numpy()

        taken = {*added, *stacked}
        reserved = {*added, SOURCE_FILE}
        original = {free_name(name, taken) if name in reserved else name: name for name in stacked}
        frame = stacked.set_axis(list(original), axis=1).reset_index(drop=True)
        frame = pd.concat([frame, pd.DataFrame(added)], axis=1)
        contents = {name: set(frame) | set(added) for name, frame in frames.items()}
        return cls(source, frame, original | {name: name for name in added}, contents, paths, used)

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

    def files(self) -> list[str]:
        """The files that still have rows."""
        return list(self.frame[SOURCE_FILE].unique() if SOURCE_FILE in self.frame else self.contents)

    def require(self, names: list[str]) -> None:
        for file in self.files():
            for column in (self.original[name] for name in names):
                if column not in self.contents[file]:
                    hint = suggest(column, sorted(self.contents[file]))
                    raise InputError(f"{self.paths[file]} has no column {column!r}. {hint}")

    def place(self, name: str, row: int) -> str:
        """Where the cell at this position of the frame came from."""
        file = self.frame[SOURCE_FILE].iloc[row] if SOURCE_FILE in self.frame else next(iter(self.contents))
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
