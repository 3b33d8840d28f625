"""Surprise at how things look, found a few times a second and carried along the optical flow between."""

import math

import numpy as np

from surprise_ppl.errors import InputError
from surprise_ppl.vision.extra import require
from surprise_ppl.vision.scene.features import Describer
from surprise_ppl.vision.scene.observers import Scorer
from surprise_ppl.vision.scene.pictures import displaced, with_inner_edges

_ROUNDING = 1e-6  # a frame that falls on a look's time belongs to that look


def scored(scorer: Scorer, vectors: np.ndarray, time: float) -> np.ndarray:
    """(rows, columns) scores of (rows, columns, dimensions) vectors."""
    rows, columns, dimensions = vectors.shape
    scores = np.asarray(scorer(vectors.reshape(-1, dimensions), time), np.float32)
    if scores.shape != (rows * columns,) or not np.isfinite(scores).all():
        raise InputError(
            f"At {time:g} s the observer did not give a finite score for each of {rows * columns} patches."
        )
    return scores.reshape(rows, columns)


class Appearance:
    def __init__(self, describe: Describer, margin: int, scorer: Scorer, looks_per_second: float) -> None:
        self._describe, self._margin, self._scorer, self._rate = describe, margin, scorer, looks_per_second
        self._origin: float | None = None
        self._look = -1

    def __call__(self, picture: np.ndarray, time: float, flow: np.ndarray) -> np.ndarray:
        self._origin = time if self._origin is None else self._origin
        look = math.floor((time - self._origin) * self._rate + _ROUNDING)
        if look > self._look:
            self._look, self._shift = look, np.zeros_like(flow)
            self._map = require("cv2").resize(self._scores(picture, time), flow.shape[1::-1])
        else:
            # Shifts are chained, since moving the map itself at every frame would blur it.
            self._shift = flow + displaced(self._shift, flow)
        return displaced(self._map, self._shift)

    def _scores(self, picture: np.ndarray, time: float) -> np.ndarray:
        vectors = np.asarray(self._describe(picture))
        if vectors.ndim != 3 or min(vectors.shape[:2]) <= 2 * self._margin or not np.isfinite(vectors).all():
            raise InputError(
                f"At {time:g} s the features are not finite (rows, columns, dimensions) vectors with patches "
                f"inside their margin. Their shape is {vectors.shape}."
            )
        return with_inner_edges(scored(self._scorer, vectors, time), self._margin)
