"""The cells of a text file or a sheet, and the options that settle what is ambiguous in them."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from surprise_ppl.errors import InputError, listed


@dataclass(frozen=True)
class Layout:
    sheet: str | None = None
    header: int | None = None
    footer: int | None = None
    decimal: str | None = None
    blank_rows: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("decimal", (".", ",")), ("blank_rows", ("skip", "missing"))):
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(f"`{name}` must be one of {listed(choices)}, not {value!r}.")
        for name in ("header", "footer"):
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < 0):
                raise InputError(f"`{name}` must be a whole number, 0 or more, not {value!r}.")


@dataclass
class Grid:
    """A header (None if there is none) and the text below it, column by column."""

    place: str
    header: list[str] | None
    columns: list[pa.Array]
    lines: np.ndarray
    delimiter: str | None = None
    # What is wrong with a line, by its number. It matters unless the line is dropped as a footer.
    faults: dict[int, str] = field(default_factory=dict)

    def keep(self, rows: np.ndarray) -> None:
        if not rows.all():
            self.columns = [column.filter(rows) for column in self.columns]
            self.lines = self.lines[rows]

    def row(self, index: int | np.integer) -> list[str]:
        return [column[index].as_py() for column in self.columns]
