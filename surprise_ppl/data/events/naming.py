"""Which file each trial belongs in, by BIDS's entities."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd
import xarray as xr

from surprise_ppl.data.entities import MAIN_ENTITIES, entities_in
from surprise_ppl.data.events.columns import at_rows
from surprise_ppl.data.names import fold
from surprise_ppl.data.spelling import meaning, spell
from surprise_ppl.data.table import SOURCE_FILE
from surprise_ppl.errors import InputError, listed

_SHORT = {"subject": "sub", "session": "ses"}
_ORDER = {"subject": 0, "session": 1, "task": 2, "run": 4, "desc": 5}  # any other entity is 3
DATATYPES = ("func", "eeg", "meg", "ieeg", "nirs", "beh")
# What `read_trials` fills in for a file whose name lacks an entity that other files have.
_ABSENT = {"session": "none", "run": "1"}


def entity_columns(result: xr.Dataset, given: Mapping[str, Any]) -> dict[str, str]:
    """The result's column for each entity that has one."""
    by_folded = {fold(name): str(name) for name in (*result.dims, *result.coords)}
    wanted = {entity: entity if value is None else value for entity, value in given.items()}
    return {entity: by_folded[fold(name)] for entity, name in wanted.items() if fold(name) in by_folded}


def file_names(
    result: xr.Dataset, positions: pd.DataFrame, given: Mapping[str, Any], datatype: str | None
) -> pd.Series:
    """Each row's path within the folder. Names follow those of the files that the trials came from."""
    if datatype not in (None, *DATATYPES):
        raise InputError(f"`datatype` must be one of {listed(DATATYPES)}, not {datatype!r}.")
    columns = entity_columns(result, {entity: given[entity] for entity in given if entity != "desc"})
    rows = pd.DataFrame(
        {entity: at_rows(result[name].variable, positions) for entity, name in columns.items()},
        positions.index,
    )
    known = SOURCE_FILE in result.coords
    rows[SOURCE_FILE] = (
        at_rows(result[SOURCE_FILE].variable, positions) if known else result.attrs.get("source", "")
    )
    groups = rows.groupby(list(rows), sort=False, dropna=False)
    spellings: dict[tuple[str, str], str] = {}
    names = []
    for row in groups.head(1).to_dict("records"):
        source = str(row.pop(SOURCE_FILE))
        # From the root, so that the folders above a relative path lend it no entities.
        path = Path("/", "" if re.search(r"[*?\[]|, ", source) else source)
        labels = _labels(
            entities_in(path), {str(entity): spell(label) for entity, label in row.items()}, given
        )
        labels = {entity: _checked(entity, label, spellings) for entity, label in labels.items()}
        names.append(
            _path(labels, datatype or (path.parent.name if path.parent.name in DATATYPES else "beh"))
        )
    return pd.Series(names).take(groups.ngroup().to_numpy()).set_axis(positions.index)


def _labels(in_source: dict[str, str], in_row: dict[str, str], given: Mapping[str, Any]) -> dict[str, str]:
    labels = dict(in_source)
    for entity, label in in_row.items():
        if given[entity] is None and in_source:
            filled_in = entity not in in_source and label == _ABSENT.get(entity)
            # The source's spelling, such as run-01, is that of the images.
            same = entity in in_source and (
                entity not in MAIN_ENTITIES or meaning(label) == meaning(in_source[entity])
            )
            if filled_in or same:
                continue
        labels[entity] = label
    labels |= {
        entity: spell(value) for entity, value in given.items() if value is not None and entity not in in_row
    }
    for entity in ("subject", "task"):
        if entity not in labels:
            raise InputError(
                f"A BIDS name needs a {entity}, and the result has none. Give {entity}= a label or a "
                "column's name, or write one sequence to a path that ends in .tsv."
            )
    return labels


def _checked(entity: str, label: str, spellings: dict[tuple[str, str], str]) -> str:
    plain = re.sub("[^0-9A-Za-z]", "", re.sub(f"^{_SHORT.get(entity, entity)}[-_]", "", label))
    if not plain or (entity == "run" and not plain.isdecimal()):
        needs = "a whole number" if entity == "run" else "letters or digits"
        raise InputError(f"The {entity} {label!r} cannot go in a BIDS name, which needs {needs}.")
    if (other := spellings.setdefault((entity, plain.lower()), label)) != label:
        raise InputError(
            f"The {entity}s {other!r} and {label!r} would share the BIDS label {plain!r}. Rename one."
        )
    return plain


def _path(labels: dict[str, str], datatype: str) -> str:
    order = sorted(labels, key=lambda entity: _ORDER.get(entity, 3))
    parts = {entity: f"{_SHORT.get(entity, entity)}-{labels[entity]}" for entity in order}
    folders = [parts[entity] for entity in _SHORT if entity in parts]
    return str(PurePosixPath(*folders, datatype, "_".join([*parts.values(), "events.tsv"])))
