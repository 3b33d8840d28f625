"""Gaze tables, as fixations or raw samples, read as one recording for each viewing, in the video's pixels."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.checks import ARGUMENT, is_finite
from surprise_ppl.data import encode, fold, read_trials
from surprise_ppl.data.cells import near_duplicate, spell
from surprise_ppl.data.files import Paths, find_files
from surprise_ppl.data.names import SOURCE_ROW, find_column
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.vision.video import open_video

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

STANDARD_GRID = (30, 40)
VALUES_AT_ONCE = 2**21  # cells of maps that are held in memory together
_ROUNDING = 1e-7  # s; a time that falls on a frame's onset belongs to that frame
_SAME_LENGTH = 0.1  # s

MISSING, REPEATED, OTHER_EVENT = "missing a value", "repeated", "not a fixation"
_VIEWING = ["observer", "viewing", "source"]
_BRIEFEST_FIXATIONS = 0.06  # s; rows that are typically closer than this are samples
_LONGEST_SACCADE = 0.1  # s; gaze is taken to stay where it was over a gap this short
_FIXATION = r"(?i)\be?fix(?:a|ations?)?\b"
_LOST = (0, -1)  # trackers write these for both coordinates of a sample that they lost
_MOST_STEPS_BACK = 0.25  # in a table that is in order of time

_MOST_OFF_THE_FRAME = 0.25
_FEWEST_TO_JUDGE = 20  # rows
# Gaze that keeps within these shares of the frame's top left is refused, or warned of, as in wrong units.
_CORNER, _QUADRANT = 0.15, 0.55
_BOX = "video_box=(left, top, width, height), the video's place in the gaze's own units"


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


@dataclass(frozen=True)
class Screen:
    width: float  # pixels
    height: float
    duration: float  # seconds from the start of playback to the end of the last frame
    start: float = 0  # when the first frame appears, which is later than 0 if the sound begins first

    @classmethod
    def of_video(cls, video: Any) -> Self:
        opened = open_video(video)
        start = float(next(opened.frames([])).time)
        end = round(start + opened.expected_frames / opened.frame_rate, 6)
        return cls(opened.width, opened.height, end, max(start, 0))

    @classmethod
    def of_maps(cls, maps: xr.DataArray, place: str) -> Self:
        if missing := [name for name in ("width", "height", "duration") if name not in maps.attrs]:
            raise InputError(
                f"{place} lack the attributes {listed(missing)}. Maps need the video's width and height "
                "in pixels, and its duration in seconds."
            )
        width, height, duration = (float(maps.attrs[name]) for name in ("width", "height", "duration"))
        return cls(width, height, duration, max(float(maps.attrs.get("start", 0)), 0))

    def __str__(self) -> str:
        return f"{self.width:g}×{self.height:g} pixels and {self.duration:g} s"

    def matches(self, other: Self) -> bool:
        same_size = (self.width, self.height) == (other.width, other.height)
        return same_size and abs(self.duration - other.duration) < _SAME_LENGTH

    @property
    def cell(self) -> float:
        """The side in pixels of a square that is 1/1200 of the frame. Blurs and discs are measured in it."""
        return float(np.sqrt(self.width * self.height / np.prod(STANDARD_GRID)))

    def spacing(self, shape: tuple[int, ...]) -> np.ndarray:
        """The height and width, in pixels, of a cell of maps whose last axes have this shape."""
        return np.array([self.height, self.width]) / shape[-2:]

    def contains(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (x >= 0) & (x <= self.width) & (y >= 0) & (y <= self.height)

    def relative(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Positions (point, 2) as fractions of the height and the width."""
        return np.stack([y / self.height, x / self.width], axis=-1)


def frames_at(maps: xr.DataArray, times: np.ndarray) -> np.ndarray:
    """The position of the frame that is on the screen at each time, or −1 before the first."""
    return np.searchsorted(maps["time"].values, times + _ROUNDING, side="right") - 1


def standardised(frames: np.ndarray) -> np.ndarray:
    """Each map as z-scores of shape (frame, cell). A flat map gives zeros."""
    flat = frames.reshape(len(frames), -1)
    varies = np.ptp(flat, axis=1, keepdims=True) > 0
    centred = np.where(varies, flat - flat.mean(axis=1, keepdims=True), 0)
    return centred / np.where(varies, centred.std(axis=1, keepdims=True), 1)


def cells_at(relative: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The flat index of the cell under each point. The far edges belong to the last cells."""
    # Rounding first keeps a point on a boundary, such as 24/240 of 30 rows, in the cell that it starts.
    rows, columns = np.round(relative * shape[-2:], 9).astype(int).T
    return np.ravel_multi_index((rows, columns), shape[-2:], mode="clip")


@dataclass(frozen=True)
class Recording:
    observer: str
    viewing: str
    sampled: bool  # raw samples, or else fixations
    time: np.ndarray
    until: np.ndarray  # the last time for which each position is taken to hold
    position: np.ndarray  # (row, 2): x and y
    place: str  # the table and the observer, for messages

    def at(self, times: np.ndarray) -> np.ndarray:
        """The gaze position (time, 2) at each time, or NaN where it is unknown."""
        rows = np.searchsorted(self.time, times, side="right") - 1
        known = (rows >= 0) & (times <= self.until[rows])
        return np.where(known[:, None], self.position[rows], np.nan)


def recordings_of(
    rows: pd.DataFrame, clip: str, screen: Screen | None, gaze_format: GazeFormat
) -> tuple[list[Recording], Counter[str]]:
    """Split a clip's rows into recordings, and count the rows that were dropped for each reason.

    Without a screen, positions stay in the table's units.
    """
    dropped: Counter[str] = Counter()

    def drop(unwanted: pd.Series, reason: str) -> pd.DataFrame:
        dropped[reason] += int(unwanted.sum())
        if unwanted.all():
            raise InputError(f"{rows['source'].iloc[0]}: every row of gaze on {clip!r} is {reason}.")
        return rows[~unwanted]

    if gaze_format.clip_onset is not None and not isinstance(gaze_format.clip_onset, str):
        onset = gaze_format.for_clip("clip_onset", clip)
        ARGUMENT.require(is_finite(onset), "clip_onset", onset, "a number or the name of a column")
        rows = rows.assign(time=rows["time"] - onset * rows["unit"])
    rows = drop(~np.isfinite(rows[["time", "x", "y"]]).all(axis=1), MISSING)
    rows = drop(rows.duplicated([*_VIEWING, "time", "x", "y", "event"]), REPEATED)
    interval = rows.sort_values("time").groupby(_VIEWING)["time"].diff().replace(0, np.nan).median()
    sampled = gaze_format.kind == "samples" if gaze_format.kind else bool(interval < _BRIEFEST_FIXATIONS)
    if sampled:
        rows = drop((rows["x"] == rows["y"]) & rows["x"].isin(_LOST), MISSING)
    elif (fixation := rows["event"].str.normalize("NFKC").str.contains(_FIXATION)).any():
        rows = drop(~fixation & (rows["event"] != ""), OTHER_EVENT)
    if screen is not None:
        rows = in_video_pixels(rows, clip, screen, gaze_format)
    viewings = rows.groupby(_VIEWING)
    in_order = (viewings["time"].diff().dropna() < 0).mean() < _MOST_STEPS_BACK
    for _, own in viewings:
        _require_one_viewing(own, in_order)
    return [_recording(own, sampled) for _, own in viewings], dropped


def _recording(rows: pd.DataFrame, sampled: bool) -> Recording:
    rows = rows.sort_values("time")
    time = rows["time"].to_numpy()
    lasts = np.zeros(len(time)) if sampled else rows["duration"].fillna(np.inf).to_numpy()
    observer = rows["observer"].iloc[0]
    place = f"{rows['source'].iloc[0]}, observer {observer!r}"
    until, position = time + lasts + _LONGEST_SACCADE, rows[["x", "y"]].to_numpy()
    return Recording(observer, rows["viewing"].iloc[0], sampled, time, until, position, place)


def _require_one_viewing(rows: pd.DataFrame, in_order: bool) -> None:
    """Refuse two viewings that were merged into one, since they would give saccades that nobody made."""
    time = rows["time"].to_numpy()
    twice = rows["time"].duplicated().to_numpy()
    restarts = np.diff(time, prepend=time[0]) < -np.ptp(time) / 2
    if twice.any():
        row, fault = twice.argmax(), "a second position is given for the time"
    elif in_order and restarts.any() and time[restarts.argmax() :].max() > time[: restarts.argmax()].min():
        row, fault = restarts.argmax(), "the time goes back to"
    else:
        return
    raise InputError(
        f"{place_of(rows, int(row))}: {fault} {time[row]:g} s within one viewing. Name the column that tells "
        "them apart with columns={'observer': ...}, {'clip': ...} or {'viewing': ...}, "
        "or choose rows with `where`."
    )


class GazeWarning(UserWarning):
    """Some gaze was left out, or may not be what it was taken for."""


def in_video_pixels(rows: pd.DataFrame, clip: str, screen: Screen, gaze_format: GazeFormat) -> pd.DataFrame:
    """Convert a clip's positions to the video's pixels, and check that they fit its frame."""
    place = f"{rows['source'].iloc[0]}: gaze on {clip!r} ({screen})"
    x, y = rows["x"].to_numpy(), rows["y"].to_numpy()
    (left, right), (top, bottom) = np.quantile([x, y], [0.01, 0.99], axis=1).T
    place += f" spans x = {left:.4g} to {right:.4g} and y = {top:.4g} to {bottom:.4g}"
    furthest, reach = max(right, bottom), max(right / screen.width, bottom / screen.height)
    if (box := gaze_format.for_clip("video_box", clip)) is not None:
        left, top, width, height = _box(box)
        x, y = (x - left) * screen.width / width, (y - top) * screen.height / height
    if (share := 1 - screen.contains(x, y).mean()) > _MOST_OFF_THE_FRAME:
        fix = f"Check {_BOX}." if box is not None else f"For screen pixels or degrees, give {_BOX}."
        raise InputError(
            f"{place}, so {share:.0%} of it is outside the frame, whose origin is its top left. {fix}"
        )
    if box is None:
        _check_reach(furthest, reach, len(x), place)
    return rows.assign(x=x, y=y)


def _check_reach(furthest: float, reach: float, count: int, place: str) -> None:
    if furthest < 2:
        raise InputError(f"{place}, which cannot be pixels. For fractions, give video_box=(0, 0, 1, 1).")
    if count >= _FEWEST_TO_JUDGE and reach < _QUADRANT:
        message = (
            f"{place}, only the top left of the frame. It may be in degrees, in percent, or in pixels of "
            f"another size. Give {_BOX}, even if those are its pixels."
        )
        if reach < _CORNER:
            raise InputError(message)
        warnings.warn(message, GazeWarning, stacklevel=2)


def _box(box: object) -> np.ndarray:
    try:
        sides = np.asarray(box, float)
    except TypeError, ValueError:
        sides = np.empty(0)
    if sides.shape != (4,) or not np.isfinite(sides).all() or not sides[2:].all():
        raise InputError(f"`video_box` must be four numbers, (left, top, width, height), not {box!r}.")
    return sides
