"""Where maps go as they are made: into memory, or into a file."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from pathlib import Path

import numpy as np
import xarray as xr

from surprise_ppl.data.netcdf import filling_netcdf, read_netcdf
from surprise_ppl.errors import InputError

type Label = Callable[[np.ndarray], xr.DataArray]  # labels values whose first axis is the frame

_BLOCK_FRAMES = 256


def frame_blocks(count: int) -> Iterator[slice]:
    """Runs of frames that are short enough to hold in memory."""
    return (slice(start, min(start + _BLOCK_FRAMES, count)) for start in range(0, count, _BLOCK_FRAMES))


def in_memory(pieces: Iterable[np.ndarray], label: Label) -> xr.DataArray:
    return label(np.concatenate(list(pieces)))


def on_disk(pieces: Iterable[np.ndarray], label: Label, store: str | PathLike[str]) -> xr.DataArray:
    """Only decoding tells how many frames there are, so maps wait in a nameless file until it ends."""
    path = Path(store).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: store must name a file in a folder that exists.")
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        count = 0
        for piece in pieces:
            spool.write(piece.tobytes())
            count += len(piece)
        spool.seek(0)
        blank = label(np.broadcast_to(np.float32(np.nan), (count, *piece.shape[1:])))
        axis = blank.dims.index("frame")
        with filling_netcdf(blank.to_dataset(), path, np.float32) as variables:
            for frames in frame_blocks(count):
                data = spool.read((frames.stop - frames.start) * piece[0].nbytes)
                block = np.frombuffer(data, np.float32).reshape(-1, *piece.shape[1:])
                variables[str(blank.name)][*[slice(None)] * axis, frames] = np.moveaxis(block, 0, axis)
    return load_maps(path)


def load_maps(path: str | PathLike[str]) -> xr.DataArray:
    """The maps that `surprise_maps(..., store=path)` wrote. Values are read only when they are used."""
    dataset = read_netcdf(path, lazy=True)
    found = [array for array in dataset.data_vars.values() if {"frame", "y", "x"} <= set(array.dims)]
    if len(found) != 1:
        dataset.close()
        raise InputError(f"{path} does not hold one array of maps, with dimensions frame, y and x.")
    found[0].set_close(dataset.close)
    return found[0]
