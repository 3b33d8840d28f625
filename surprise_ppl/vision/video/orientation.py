"""Turning and mirroring stored pictures as a player would."""

from typing import Any, NamedTuple

import numpy as np

from surprise_ppl.errors import InputError
from surprise_ppl.vision.video.base import Size


class Orientation(NamedTuple):
    """The steps from a stored picture to the displayed one, in order."""

    transposed: bool = False
    step_x: int = 1  # −1 mirrors
    step_y: int = 1

    def turned(self, size: Size) -> Size:
        return (size[1], size[0]) if self.transposed else size

    def upright(self, picture: np.ndarray) -> np.ndarray:
        return (picture.swapaxes(0, 1) if self.transposed else picture)[:: self.step_y, :: self.step_x]


def orientation_of(frame: Any, name: str) -> Orientation:
    """From the display matrix, which sends the stored point (p, q) to (a·p + c·q, b·p + d·q)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    (a, b), (c, d) = np.sign(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]).tolist()
    if a and d and not (b or c):
        return Orientation(False, a, d)
    if b and c and not (a or d):
        return Orientation(True, c, b)
    raise InputError(
        f"{name} asks to be shown turned by {frame.rotation}°, and only quarter turns are supported. "
        "Encode it again as it is shown."
    )
