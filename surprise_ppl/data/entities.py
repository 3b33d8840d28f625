"""What BIDS-style file names say: subject, session, run, task and so on."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from surprise_ppl.data.names import natural_key
from surprise_ppl.data.spelling import meaning
from surprise_ppl.errors import InputError, listed

MAIN_ENTITIES = ("subject", "session", "run")
FILE = "file"

_LONG_NAMES = {"sub": "subject", "ses": "session"}
# `sub_01` is a common spelling too; it needs a digit, or `run_data.csv` would name a run.
_MAIN = re.compile(r"(?:^|(?<=_))(sub|ses|run)(?:-|_(?=[A-Za-z]*\d))([^_./]+)_?")
_ANY = re.compile(r"(?:^|(?<=_))([a-z]+)-([^_./]+)_?")
_FOLDER_DEPTH = 3


def entities_in(path: Path) -> dict[str, str]:
    folders = [_MAIN.fullmatch(folder) for folder in path.absolute().parent.parts[-_FOLDER_DEPTH:]]
    pairs = [match.groups() for match in folders if match] + _MAIN.findall(path.name)
    if pairs:
        pairs += _ANY.findall(path.name)
    return {_LONG_NAMES.get(key, key): label for key, label in pairs}


def entity_table(files: dict[str, Path]) -> pd.DataFrame:
    """A row for each file and a column for each entity, with `file` if entities do not tell them apart."""
    found = [entities_in(path) for path in files.values()]
    names = dict.fromkeys(name for entities in found for name in entities)
    order = {"subject": 0, "session": 1, "run": 3}
    columns: dict[str, list[Any]] = {}
    for name in sorted(names, key=lambda name: order.get(name, 2)):
        # BIDS leaves the run out when there is only one.
        labels = [entities.get(name, "1" if name == "run" else "none") for entities in found]
        columns[name] = list(map(int, labels)) if name == "run" and "".join(labels).isdecimal() else labels
    table = pd.DataFrame(columns, index=list(files))
    if len(files) > 1 and (not columns or table.duplicated().any()):
        table[FILE] = [_without_entities(name) if columns else name for name in files]
        if table.duplicated().any():
            table[FILE] = list(files)
    return table


def default_groups(entities: pd.DataFrame) -> list[str]:
    return [name for name in entities if name in MAIN_ENTITIES or entities[name].nunique() > 1]


def in_order(entities: pd.DataFrame, orders: dict[str, list[Any]]) -> pd.DataFrame:
    """The files in natural order, or in that of `orders`. Those whose names say nothing stay as given."""
    if list(entities) in ([], [FILE]):
        return entities
    rows = entities.to_dict("index")

    def key(file: str, name: str) -> tuple[int, object]:
        label, order = rows[file].get(name), list(map(meaning, orders.get(name, [])))
        return order.index(meaning(label)) if meaning(label) in order else 0, natural_key(label)

    return entities.loc[sorted(rows, key=lambda file: [key(file, name) for name in (*MAIN_ENTITIES, FILE)])]


def check_joinable(entities: pd.DataFrame, sequences: pd.DataFrame, ordered: Sequence[str]) -> None:
    """Files may share a sequence only if they are parts of one recording, in a known order.

    `sequences` holds each file's values of the groups; `ordered` names the entities whose order was given.
    """
    if list(entities) == [FILE]:
        return
    keys = [sequences[group].to_numpy() for group in sequences] or [[0] * len(sequences)]
    for name in entities:
        labels = entities.loc[sequences.index, name].astype(str)
        if name in ("session", "run", FILE):
            if name in ordered:
                continue
            kinds = labels.str.replace(r"\d+", "", regex=True)
            fix = f"Their order is unknown: give it with categories={{{name!r}: [...]}}, or add"
        else:
            kinds, fix = labels, "Choose one with `where`, or add"
        clash = kinds.groupby(keys, observed=True).transform("nunique") > 1
        if clash.any():
            raise InputError(
                f"Files that differ in {name} ({listed(labels[clash].unique())}) would be joined into one "
                f"sequence. {fix} {name!r} to `groups`."
            )


def _without_entities(name: str) -> str:
    return "/".join(filter(None, (_ANY.sub("", _MAIN.sub("", part)) for part in name.split("/"))))
