"""The values that a user names in `where`, `recode` and `categories`, matched to a column's cells."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from surprise_ppl.data.cells import TEXT, typed
from surprise_ppl.data.spelling import MAYBE_MISSING, ZERO_PADDED, meaning, spell
from surprise_ppl.errors import InputError, listed, suggest


def as_list(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


class Values:
    """A column's distinct values, where 1, "1" and "1.0" are one value and None is a missing one."""

    def __init__(self, column: pd.Series, place: str) -> None:
        self.column, self.place = column, place
        self.positions, distinct = pd.factorize(column, use_na_sentinel=False)
        self.spelt = [spell(value) for value in distinct]
        self._by_meaning: dict[object, list[int]] = {}
        for at, text in enumerate(self.spelt):
            self._by_meaning.setdefault(meaning(text), []).append(at)

    def find(self, value: object) -> list[int]:
        found = self._by_meaning.get(meaning(value), [])
        if any(re.match(ZERO_PADDED, self.spelt[at]) for at in found):
            # Ids such as "01" and "1" are not the same when the table has both.
            return [at for at in found if self.spelt[at] == spell(value)] or found
        return found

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
    if not given or len(set(map(meaning, given)) - {None}) < len(given):
        raise InputError(f"{values.place}: `categories` must be distinct and not missing: {listed(given)}.")
    labels = typed(pd.Series(given, dtype=TEXT), keep_ids=True)
    numeric = labels.dtype.kind in "bif" and not labels.hasnans
    missing = values.find(None) + [at for marker in MAYBE_MISSING if numeric for at in values.find(marker)]
    other = -2
    codes = np.full(len(values.spelt), other)
    codes[missing] = -1
    for code, label in enumerate(given):
        codes[values.find(label)] = code
    codes = codes[values.positions]
    column = pd.Categorical.from_codes(np.maximum(codes, -1), labels.tolist() if numeric else given)
    return column, codes == other
