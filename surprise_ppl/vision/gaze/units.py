"""Gaze in the video's pixels, or a message that says why it cannot be."""

import warnings

import numpy as np
import pandas as pd

from surprise_ppl.errors import InputError
from surprise_ppl.vision.gaze.screen import Screen
from surprise_ppl.vision.gaze.tables import Format

_MOST_OFF_THE_FRAME = 0.25
_FEWEST_TO_JUDGE = 20  # rows
# How far across and down the frame nearly all gaze reaches, if its units are wrong, or may be.
_CORNER, _QUADRANT = 0.15, 0.55
_BOX = "video_box=(left, top, width, height), the video's place in the gaze's own units"


class GazeWarning(UserWarning):
    """Some gaze was left out, or may not be what it was taken for."""


def in_video_pixels(rows: pd.DataFrame, clip: str, screen: Screen, written: Format) -> pd.DataFrame:
    """The rows of one clip, none with a missing value, checked against the clip's size."""
    place = f"{rows['source'].iloc[0]}: gaze on {clip!r} ({screen})"
    x, y = rows["x"].to_numpy(), rows["y"].to_numpy()
    (left, right), (top, bottom) = np.quantile([x, y], [0.01, 0.99], axis=1).T
    place += f" spans x = {left:.4g} to {right:.4g} and y = {top:.4g} to {bottom:.4g}"
    furthest, reach = max(right, bottom), max(right / screen.width, bottom / screen.height)
    if (box := written.for_clip("video_box", clip)) is not None:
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
        doubt = (
            f"{place}, only the top left of the frame. It may be in degrees, in percent, or in pixels of "
            f"another size. Give {_BOX}, even if those are its pixels."
        )
        if reach < _CORNER:
            raise InputError(doubt)
        warnings.warn(doubt, GazeWarning, stacklevel=2)


def _box(box: object) -> np.ndarray:
    try:
        sides = np.asarray(box, float)
    except TypeError, ValueError:
        sides = np.empty(0)
    if sides.shape != (4,) or not np.isfinite(sides).all() or not sides[2:].all():
        raise InputError(f"`video_box` must be four numbers, (left, top, width, height), not {box!r}.")
    return sides
