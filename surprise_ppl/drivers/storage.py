"""Where the outputs of chunks go: into arrays, into running totals, or into a netCDF file."""

import itertools
import math
import shutil
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xarray as xr

from surprise_ppl.data.netcdf import filling_netcdf
from surprise_ppl.drivers.devices import gigabytes, require_arrays_fit
from surprise_ppl.errors import InputError

type Outputs = Mapping[str, np.ndarray]  # of (sequences, trials, *event)


class Sink(Protocol):
    def take(self, sequences: slice, trials: slice, outputs: Outputs) -> None:
        """Called from several threads, each with sequences of its own and its trials in order."""


def any_defined(values: np.ndarray) -> bool:
    return not np.isnan(values).all()


def total_bytes(outputs: Outputs, sequences: int, trials: int) -> int:
    return 8 * sequences * trials * sum(math.prod(values.shape[2:]) for values in outputs.values())


class Arrays:
    """Every trial's outputs, in memory."""

    def __init__(self, sequences: int, trials: int) -> None:
        self._shape, self._lock = (sequences, trials), threading.Lock()
        self.outputs: dict[str, np.ndarray] = {}

    def take(self, sequences: slice, trials: slice, outputs: Outputs) -> None:
        with self._lock:
            if not self.outputs:
                require_arrays_fit(total_bytes(outputs, *self._shape))
                self.outputs = {name: self._empty(values.shape[2:]) for name, values in outputs.items()}
        for name, values in outputs.items():
            self.outputs[name][sequences, trials] = values

    def _empty(self, event_shape: tuple[int, ...]) -> np.ndarray:
        """Sequences are innermost in memory, as they are in a chunk, which saves transposing every output."""
        sequences, trials = self._shape
        return np.moveaxis(np.empty((trials, *event_shape, sequences)), -1, 0)

    def join(self, sequences: int, trials: int) -> None:
        """Put consecutive sequences, which held segments of one sequence, end to end."""
        self.outputs = {
            name: v.reshape(sequences, -1, *v.shape[2:])[:, :trials] for name, v in self.outputs.items()
        }


class Totals:
    """Sums over trials, which each chunk has already begun."""

    def __init__(self, sequences: int, trials: int) -> None:
        self._sequences, self._lock = sequences, threading.Lock()
        self.outputs: dict[str, np.ndarray] = {}

    def take(self, sequences: slice, trials: slice, outputs: Outputs) -> None:
        with self._lock:
            self.outputs = self.outputs or {name: np.zeros(self._sequences) for name in outputs}
        for name, values in outputs.items():
            self.outputs[name][sequences] += values[:, 0]

    def join(self, sequences: int, trials: int) -> None:
        self.outputs = {
            name: values.reshape(sequences, -1).sum(axis=1) for name, values in self.outputs.items()
        }


_BUFFER_BYTES = 2**25  # Each thread buffers this much, to avoid many small writes.


class Store(ExitStack):
    """The file takes its place when the `with` block ends without an error."""

    def __init__(
        self, path: Path, shape: tuple[int, ...], label: Callable[[Mapping[str, np.ndarray]], xr.Dataset]
    ) -> None:
        super().__init__()
        self._path, self._shape, self._label, self._lock = path, shape, label, threading.Lock()
        self._variables: dict[str, Any] = {}
        self._waiting: dict[int, list[Outputs]] = {}
        self._defined: set[str] = set()

    def has_values(self, name: str) -> bool:
        return name in self._defined

    def leave_out(self, names: Iterable[str]) -> None:
        for name in names:
            self._variables.pop(name, None)

    def take(self, sequences: slice, trials: slice, outputs: Outputs) -> None:
        waiting = self._waiting.setdefault(sequences.start, [])
        waiting.append(outputs)
        full = len(waiting) * sum(values.nbytes for values in outputs.values()) >= _BUFFER_BYTES
        with self._lock:
            self._variables = self._variables or self._open(outputs)
            if full or trials.stop == self._shape[-1]:
                del self._waiting[sequences.start]
                for name, variable in self._variables.items():
                    values = np.concatenate([chunk[name] for chunk in waiting], axis=1)
                    self._write(variable, sequences, trials.stop, values)
                    if name not in self._defined and any_defined(values):
                        self._defined.add(name)

    def _open(self, outputs: Outputs) -> dict[str, Any]:
        size = total_bytes(outputs, math.prod(self._shape[:-1]), self._shape[-1])
        if self._path.parent.is_dir() and size > (free := shutil.disk_usage(self._path.parent).free):
            raise InputError(
                f"{self._path} would take {gigabytes(size)}, and its disk has {gigabytes(free)} free. "
                "Ask for fewer `outputs`, or keep only summaries with sp.summarise."
            )
        blanks = {name: np.broadcast_to(np.nan, self._shape + v.shape[2:]) for name, v in outputs.items()}
        return self.enter_context(filling_netcdf(self._label(blanks), self._path))

    def _write(self, variable: Any, sequences: slice, end: int, values: np.ndarray) -> None:
        trials = slice(end - values.shape[1], end)
        if len(self._shape) == 1:
            variable[trials] = values[0]
            return
        # Sequences are contiguous in the file only along their last dimension.
        *outer, row, _ = self._shape
        breaks = [
            sequences.start,
            *range((sequences.start // row + 1) * row, sequences.stop, row),
            sequences.stop,
        ]
        for first, last in itertools.pairwise(breaks):
            index = np.unravel_index(first // row, outer) if outer else ()
            along = slice(first % row, first % row + last - first)
            variable[*index, along, trials] = values[first - sequences.start : last - sequences.start]
