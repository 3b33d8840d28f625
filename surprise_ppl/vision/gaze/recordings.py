"""A clip's gaze as one recording for each viewing, with a count of the rows that were of no use."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from surprise_ppl.checks import ARGUMENT, is_finite
from surprise_ppl.errors import InputError
from surprise_ppl.vision.gaze.screen import Screen
from surprise_ppl.vision.gaze.tables import Format, place_of
from surprise_ppl.vision.gaze.units import in_video_pixels

MISSING, REPEATED, OTHER_EVENT = "missing a value", "repeated", "not a fixation"
_VIEWING = ["observer", "viewing", "source"]
_BRIEFEST_FIXATIONS = 0.06  # s; rows that are typically closer than this are samples
_LONGEST_SACCADE = 0.1  # s; gaze is taken to stay where it was over a gap this short
_FIXATION = r"(?i)\be?fix(?:a|ations?)?\b"
_LOST = (0, -1)  # trackers write these for both coordinates of a sample that they lost
_MOST_STEPS_BACK = 0.25  # in a table that is in order of time


@dataclass(frozen=True)
class Recording:
    observer: str
    viewing: str
    sampled: bool  # raw samples, or else fixations
    time: np.ndarray
    until: np.ndarray
    position: np.ndarray  # (row, 2): x and y
    place: str

    def at(self, times: np.ndarray) -> np.ndarray:
        """(time, 2): where the eye was, or NaN if that is not known."""
        rows = np.searchsorted(self.time, times, side="right") - 1
        known = (rows >= 0) & (times <= self.until[rows])
        return np.where(known[:, None], self.position[rows], np.nan)


def recordings_of(
    rows: pd.DataFrame, clip: str, screen: Screen | None, written: Format
) -> tuple[list[Recording], Counter[str]]:
    """Without a screen, positions stay in the table's units."""
    dropped: Counter[str] = Counter()

    def drop(unwanted: pd.Series, reason: str) -> pd.DataFrame:
        dropped[reason] += int(unwanted.sum())
        if unwanted.all():
            raise InputError(f"{rows['source'].iloc[0]}: every row of gaze on {clip!r} is {reason}.")
        return rows[~unwanted]

    if written.clip_onset is not None and not isinstance(written.clip_onset, str):
        onset = written.for_clip("clip_onset", clip)
        ARGUMENT.require(is_finite(onset), "clip_onset", onset, "a number or the name of a column")
        rows = rows.assign(time=rows["time"] - onset * rows["unit"])
    rows = drop(~np.isfinite(rows[["time", "x", "y"]]).all(axis=1), MISSING)
    rows = drop(rows.duplicated([*_VIEWING, "time", "x", "y", "event"]), REPEATED)
    interval = rows.sort_values("time").groupby(_VIEWING)["time"].diff().replace(0, np.nan).median()
    sampled = written.kind == "samples" if written.kind else bool(interval < _BRIEFEST_FIXATIONS)
    if sampled:
        rows = drop((rows["x"] == rows["y"]) & rows["x"].isin(_LOST), MISSING)
    elif (fixation := rows["event"].str.normalize("NFKC").str.contains(_FIXATION)).any():
        rows = drop(~fixation & (rows["event"] != ""), OTHER_EVENT)
    if screen is not None:
        rows = in_video_pixels(rows, clip, screen, written)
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
    return Recording(
        observer,
        rows["viewing"].iloc[0],
        sampled,
        time,
        time + lasts + _LONGEST_SACCADE,
        rows[["x", "y"]].to_numpy(),
        place,
    )


def _require_one_viewing(rows: pd.DataFrame, in_order: bool) -> None:
    """Rows may come in any order, but two viewings merged into one would give saccades that nobody made."""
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
