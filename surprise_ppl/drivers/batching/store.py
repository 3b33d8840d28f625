"""Streaming tiles' outputs into a netCDF file."""

import itertools
import math
import shutil
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl.data.netcdf import filling_netcdf
from surprise_ppl.drivers.batching.sinks import Outputs, any_defined, gigabytes, total_bytes
from surprise_ppl.errors import InputError

_BUFFER_BYTES = 2**25  # for each thread; writing single tiles would scatter small pieces over the file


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

    def take(self, lanes: slice, trials: slice, outputs: Outputs) -> None:
        waiting = self._waiting.setdefault(lanes.start, [])
        waiting.append(outputs)
        full = len(waiting) * sum(values.nbytes for values in outputs.values()) >= _BUFFER_BYTES
        with self._lock:
            self._variables = self._variables or self._open(outputs)
            if full or trials.stop == self._shape[-1]:
                del self._waiting[lanes.start]
                for name, variable in self._variables.items():
                    values = np.concatenate([tile[name] for tile in waiting], axis=1)
                    self._write(variable, lanes, trials.stop, values)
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

    def _write(self, variable: Any, lanes: slice, end: int, values: np.ndarray) -> None:
        trials = slice(end - values.shape[1], end)
        if len(self._shape) == 1:
            variable[trials] = values[0]
            return
        # Lanes are contiguous in the file only along their last dimension.
        *outer, row, _ = self._shape
        breaks = [lanes.start, *range((lanes.start // row + 1) * row, lanes.stop, row), lanes.stop]
        for first, last in itertools.pairwise(breaks):
            index = np.unravel_index(first // row, outer) if outer else ()
            along = slice(first % row, first % row + last - first)
            variable[*index, along, trials] = values[first - lanes.start : last - lanes.start]
