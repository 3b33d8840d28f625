"""Gaze tables, as fixations or raw samples, brought to one set of columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data import encode, fold, read_trials
from surprise_ppl.data.cells import near_duplicate, spell
from surprise_ppl.data.files import Paths, find_files
from surprise_ppl.data.names import SOURCE_ROW, find_column
from surprise_ppl.errors import InputError, listed, suggest

type GazeTables = Paths | pd.DataFrame | Mapping[str, Paths | pd.DataFrame]

# What each column may be called, when `columns` does not say.
_NAMES = {
    "time": ("time", "time_s", "time_ms", "onset", "onset_s", "onset_ms", "timestamp", "t"),
    "x": ("x", "x_px", "gaze_x", "x_coordinate"),
    "y": ("y", "y_px", "gaze_y", "y_coordinate"),
    "duration": ("duration", "duration_s", "duration_ms"),
    "observer": ("observer", "subject", "participant", "subject_id", "participant_id"),
    "clip": ("clip", "video", "stimulus"),
    "viewing": ("viewing", "repeat"),
    "event": ("event", "label", "event_type", "type", "trial_type"),
}
_REQUIRED = ("time", "x", "y")
_PASSED_ON = ("where", "recode", "sheet", "header", "footer", "decimal", "encoding")
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6}
_KINDS = ("fixations", "samples")


@dataclass(frozen=True)
class GazeFormat:
    """The layout and units of a study's gaze tables. From `where` on, the options are `read_trials`'s."""

    columns: Mapping[str, str] = field(default_factory=dict)
    kind: str | None = None
    time_unit: str | None = None
    clip_onset: float | str | Mapping[str, float] | None = None
    video_box: Sequence[float] | Mapping[str, Sequence[float]] | None = None
    pixels_per_degree: float | Mapping[str, float] | None = None
    where: Mapping[str, Any] | None = None
    recode: Mapping[str, Mapping[Any, Any]] | None = None
    sheet: str | None = None
    header: int | None = None
    footer: int | None = None
    decimal: str | None = None
    encoding: str | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        known = [option.name for option in fields(cls)]
        for name in options.keys() - known:
            raise InputError(f"There is no option {name!r}. {suggest(name, known)}")
        return cls(**{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        if not isinstance(self.columns, Mapping):
            raise InputError(f"`columns` must be a mapping such as {{'x': 'GazeX'}}, not {self.columns!r}.")
        for role in self.columns.keys() - _NAMES.keys():
            raise InputError(f"`columns` names {role!r}, which gaze does not have. {suggest(role, _NAMES)}")
        for name, choices in (("kind", _KINDS), ("time_unit", tuple(_SECONDS))):
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(f"`{name}` must be one of {listed(choices)}, not {value!r}.")

    def for_clip(self, option: str, clip: str) -> Any:
        """The value of an option that may be given once, or for each clip."""
        value = getattr(self, option)
        if not isinstance(value, Mapping):
            return value
        by_name = {str(name): own for name, own in value.items()}
        if clip not in by_name:
            raise InputError(f"`{option}` has no entry for clip {clip!r}. {suggest(clip, by_name)}")
        return by_name[clip]

    def seconds(self, column: xr.DataArray) -> float:
        """The length in seconds of one unit of a column of times."""
        return _SECONDS[self.time_unit or ("ms" if fold(column.name).endswith("ms") else "s")]

    def degree(self, clip: str) -> float | None:
        pixels = self.for_clip("pixels_per_degree", clip)
        if pixels is None:
            return None
        ARGUMENT.positive(pixels_per_degree=pixels)
        return float(pixels)


def read_gaze(gaze: GazeTables, gaze_format: GazeFormat, only_clip: str | None = None) -> pd.DataFrame:
    """Read all tables into one, with clip, observer, viewing, time, duration, x, y, event, source and line.

    Times are in seconds, and `unit` is the length of the table's own unit. A table that names no clip belongs
    to its key in a mapping, to `only_clip`, or to its file's name.
    """
    tables = []
    for key, given in gaze.items() if isinstance(gaze, Mapping) else [(None, gaze)]:
        sources = [given] if isinstance(given, pd.DataFrame) else list(find_files(given).values())
        for source in sources:
            stem = source.stem if isinstance(source, Path) else ""
            table = _read_one(source, gaze_format, observer=stem)
            if key is not None:
                table["clip"] = spell(key)
            elif "clip" not in table:
                table["clip"] = only_clip if only_clip and len(sources) == 1 else stem
            tables.append(table)
    if not tables:
        raise InputError("No gaze table was given.")
    return pd.concat(tables, ignore_index=True)


def rows_by_clip(rows: pd.DataFrame, clips: Collection[str]) -> dict[str, pd.DataFrame]:
    """Group the rows by clip, which a table may name by its video's file. Unknown clips keep their names."""
    names = {name: PureWindowsPath(name).stem for name in rows["clip"].unique()}
    names = {name: stem if stem in clips and name not in clips else name for name, stem in names.items()}
    if len(names) == len(clips) == 1 and "clip" in clips:  # maps that were given without a name
        names = dict.fromkeys(names, "clip")
    groups = {str(name): own for name, own in rows.groupby(rows["clip"].map(names))}
    if lacking := [clip for clip in clips if clip not in groups]:
        raise InputError(
            f"There is no gaze on {listed(lacking)}; the tables have {listed(groups)}. Name each table as "
            "its clip, give a dict from clips to tables, or name a column with columns={'clip': ...}."
        )
    return {clip: groups[clip] for clip in clips} | groups


def _read_one(source: Path | pd.DataFrame, gaze_format: GazeFormat, observer: str) -> pd.DataFrame:
    trials = read_trials(source, groups=[], **{name: getattr(gaze_format, name) for name in _PASSED_ON})
    place = trials.attrs["source"]
    found = _find_columns(trials, gaze_format.columns, place)
    table = pd.DataFrame({"source": place, "line": trials[SOURCE_ROW].values})
    table = table.assign(observer=observer, viewing="", event="", duration=np.nan)
    table["unit"] = gaze_format.seconds(found["time"])
    for role, column in found.items():
        if role in ("x", "y"):
            table[role] = _numbers(column, place)
        elif role in ("time", "duration"):
            table[role] = _numbers(column, place) * gaze_format.seconds(column)
        else:
            table[role] = _labels(column, table, required=role != "event")
    if isinstance(gaze_format.clip_onset, str):
        column = trials[find_column(gaze_format.clip_onset, place, _headers(trials))]
        unit = 1e-3 if fold(column.name).endswith("ms") else table["unit"]
        table["time"] -= _numbers(column, place) * unit
    return table


def _headers(trials: xr.Dataset) -> dict[str, str]:
    """Each variable's header in the table."""
    columns = {str(name): column for name, column in trials.data_vars.items() if name != SOURCE_ROW}
    return {name: str(column.attrs.get("column", name)) for name, column in columns.items()}


def _find_columns(trials: xr.Dataset, given: Mapping[str, str], place: str) -> dict[str, xr.DataArray]:
    own, found = _headers(trials), {}
    for role, names in _NAMES.items():
        usual = [column for name in names for column in own if fold(own[column]) == fold(name)]
        if role in given:
            found[role] = trials[find_column(given[role], place, own)]
        elif len(usual) > 1 and role in _REQUIRED:
            raise InputError(
                f"{place}: {listed(usual)} could each be the gaze's {role}. "
                f"Choose with columns={{{role!r}: {usual[0]!r}}}."
            )
        elif usual:
            found[role] = trials[usual[0]]
        elif role in _REQUIRED:
            raise InputError(
                f"{place} has no column for the gaze's {role}. "
                f"Name one of {listed(own.values())} with columns={{{role!r}: ...}}."
            )
    return found


def _numbers(column: xr.DataArray, place: str) -> np.ndarray:
    values, labels = encode(column)
    if labels is not None:
        raise InputError(
            f"{place}: column {column.name!r} must hold numbers, not text such as {labels[0]!r}."
        )
    return values.astype(float)


def _labels(column: xr.DataArray, table: pd.DataFrame, *, required: bool) -> pd.Series:
    positions, distinct = pd.factorize(column.values, use_na_sentinel=False)
    labels = pd.Series(np.array([spell(label) for label in distinct], object)[positions], dtype=str)
    fault = (int((labels == "").argmax()), "the cell is empty.") if (labels == "").any() else None
    if required and (fault := fault or near_duplicate(labels)):
        # The data layer's advice goes on to options that gaze does not have.
        cause = fault[1].split(" Merge them")[0]
        raise InputError(f"{place_of(table, fault[0])}, column {column.name!r}: {cause}")
    return labels


def place_of(table: pd.DataFrame, position: int) -> str:
    source, line = table["source"].iloc[position], table["line"].iloc[position]
    return f"{source}, {'row' if source == 'DataFrame' else 'line'} {line}"
