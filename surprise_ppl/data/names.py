"""How names are matched, ordered and kept apart."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from surprise_ppl.errors import InputError, listed, suggest

TRIAL = "trial"
PADDING = "padding"
SOURCE_FILE = "source_file"
SOURCE_ROW = "source_row"


def fold(name: object) -> str:
    """The key under which names match regardless of case, spaces and underscores."""
    return "".join(str(name).replace("_", " ").split()).casefold()


def find_column(name: object, place: str, *namings: Mapping[str, str]) -> str:
    """The column that `name` means. Each naming maps columns to a name they go by; the first wins."""
    for key in (str, fold):
        for naming in namings:
            found = [column for column, known_as in naming.items() if key(known_as) == key(name)]
            if len({naming[column] for column in found}) > 1:
                raise InputError(f"{place}: {name!r} could mean {listed(found)}. Spell it exactly.")
            if found:
                return found[0]
    choices = dict.fromkeys(known_as for naming in namings for known_as in naming.values())
    raise InputError(f"{place} has no column {name!r}. {suggest(name, choices)}")


def free_name(name: str, taken: Container[str]) -> str:
    """What a table's column is called when its own name is needed for something else."""
    name = f"data_{name}"
    return free_name(name, taken) if name in taken else name


def natural_key(label: object) -> tuple[list[str | int], str]:
    """Sorts run-2 before run-10."""
    parts = re.split(r"(\d+)", str(label))
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], str(label)


def as_list(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
