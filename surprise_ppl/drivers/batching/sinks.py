"""Where tiles' outputs go: into arrays, or into running totals."""

import math
import threading
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from surprise_ppl.errors import InputError

type Outputs = Mapping[str, np.ndarray]  # of (lanes, trials, *event)

_SURELY_FITS = 2**28  # bytes
_USABLE_SHARE = 0.8
_WAYS_OUT = (
    "Ask for fewer `outputs`, stream them to a file with `store`, or keep summaries with sp.summarise."
)


class Sink(Protocol):
    def take(self, lanes: slice, trials: slice, outputs: Outputs) -> None:
        """Called from several threads, each with lanes of its own and its trials in order."""


def any_defined(values: np.ndarray) -> bool:
    return not np.isnan(values).all()


def total_bytes(outputs: Outputs, lanes: int, trials: int) -> int:
    return 8 * lanes * trials * sum(math.prod(values.shape[2:]) for values in outputs.values())


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def require_memory(size: int, what: str, cure: str) -> None:
    if size > _SURELY_FITS:
        import psutil

        if size > _USABLE_SHARE * (free := psutil.virtual_memory().available):
            raise InputError(
                f"{what} would take {gigabytes(size)}, and {gigabytes(free)} of memory is free. {cure}"
            )


def require_arrays_fit(size: int) -> None:
    require_memory(size, "The result", _WAYS_OUT)


class Arrays:
    """Every trial's outputs, in memory."""

    def __init__(self, lanes: int, trials: int) -> None:
        self._shape, self._lock = (lanes, trials), threading.Lock()
        self.outputs: dict[str, np.ndarray] = {}

    def take(self, lanes: slice, trials: slice, outputs: Outputs) -> None:
        with self._lock:
            if not self.outputs:
                require_arrays_fit(total_bytes(outputs, *self._shape))
                self.outputs = {name: self._empty(values.shape[2:]) for name, values in outputs.items()}
        for name, values in outputs.items():
            self.outputs[name][lanes, trials] = values

    def _empty(self, event_shape: tuple[int, ...]) -> np.ndarray:
        """Lanes are innermost in memory, as they are in a tile, which saves transposing every output."""
        lanes, trials = self._shape
        return np.moveaxis(np.empty((trials, *event_shape, lanes)), -1, 0)

    def join(self, lanes: int, trials: int) -> None:
        """Put consecutive lanes, which held pieces of one sequence, end to end."""
        self.outputs = {
            name: v.reshape(lanes, -1, *v.shape[2:])[:, :trials] for name, v in self.outputs.items()
        }


class Totals:
    """Sums over trials, which each tile has already begun."""

    def __init__(self, lanes: int, trials: int) -> None:
        self._lanes, self._lock = lanes, threading.Lock()
        self.outputs: dict[str, np.ndarray] = {}

    def take(self, lanes: slice, trials: slice, outputs: Outputs) -> None:
        with self._lock:
            self.outputs = self.outputs or {name: np.zeros(self._lanes) for name in outputs}
        for name, values in outputs.items():
            self.outputs[name][lanes] += values[:, 0]

    def join(self, lanes: int, trials: int) -> None:
        self.outputs = {name: values.reshape(lanes, -1).sum(axis=1) for name, values in self.outputs.items()}
