"""A clip's gaze as one recording for each viewing, in the video's pixels."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.checks import ARGUMENT, is_finite
from surprise_ppl.errors import InputError, listed
from surprise_ppl.vision.gaze.tables import GazeFormat, place_of
from surprise_ppl.vision.video import open_video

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
