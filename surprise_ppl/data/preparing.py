"""Applying a user's `recode`, `where` and `categories` to a table, and giving each column its type."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from surprise_ppl.data import cells
from surprise_ppl.data.formats import REPEAT
from surprise_ppl.data.selection import Values, categorised, recoded, recoded_categories, rows_where
from surprise_ppl.data.table import SOURCE_FILE, Table
from surprise_ppl.errors import InputError, listed


def prepare(
    table: Table,
    chosen: list[str],
    groups: list[str],
    where: dict[str, Any],
    recode: dict[str, Any],
    categories: dict[str, Any],
) -> dict[str, str]:
    """Changes the table in place. Returns why some of its columns are unsafe as a model's input."""
    categories = dict(categories)
    for name, changes in recode.items():
        if isinstance(dtype := table.frame[name].dtype, pd.CategoricalDtype) and isinstance(changes, Mapping):
            categories.setdefault(name, recoded_categories(dtype.categories, changes))
    settled = {*categories, SOURCE_FILE, *(set(table.entities) - set(recode))}

    keep = _recode_and_select(table, recode, where)
    for name in set(groups) - settled:
        # Before the rows are dropped, so that subject "10" is text whether or not "09" is kept.
        table.frame[name] = _ids(table.frame[name])
    if not keep.all():
        table.frame = table.frame[keep].copy()
    table.require([*chosen, *groups, *categories])
    for name, labels in categories.items():
        _fix_categories(table, name, labels)
    return _type_columns(table, [name for name in table.frame if name not in {*settled, *groups}], chosen)


def _recode_and_select(table: Table, recode: dict[str, Any], where: dict[str, Any]) -> np.ndarray:
    keep = np.ones(len(table.frame), bool)
    for name in dict.fromkeys([*recode, *where]):
        versions = [_values(table, name)]
        if name in recode:
            table.frame[name] = recoded(versions[0], recode[name])
            versions.insert(0, _values(table, name))
        if name in where:
            keep &= rows_where(where[name], *versions)
    if not keep.any():
        raise InputError(f"{table.source}: no row meets all of where={where}.")
    return keep


def _values(table: Table, name: str) -> Values:
    return Values(table.frame[name], f"{table.source}: column {table.original[name]!r}")


def _ids(column: pd.Series) -> pd.Series:
    if not cells.is_text(column):
        return column
    ids = cells.typed(column, keep_ids=True)
    labels = cells.labels(column)
    # Versions "1.1" and "1.10" are two groups, though they are one number.
    return ids if ids.nunique() == labels.nunique() else labels


def _fix_categories(table: Table, name: str, labels: object) -> None:
    column, others = categorised(_values(table, name), labels)
    if others.any():
        row = int(others.argmax())
        raise InputError(
            f"{table.place(name, row)}: {str(table.frame[name].iloc[row])!r} is not among the categories "
            f"{listed(column.categories)}. Add it, map it with `recode`, or drop its rows with `where`."
        )
    table.frame[name] = column


def _type_columns(table: Table, names: list[str], chosen: list[str]) -> dict[str, str]:
    """Returns the doubts about each column. A doubt about a chosen one is an error at once."""
    doubts = {}
    for name in names:
        if cells.is_text(table.frame[name]):
            table.frame[name] = cells.typed(table.frame[name], keep_ids=name not in chosen)
            if table.frame[name].dtype == cells.TEXT and (doubt := cells.doubt(table.frame[name])):
                doubts[name] = f"{table.place(name, doubt[0])}: {doubt[1]}"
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
