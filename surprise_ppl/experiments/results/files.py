"""The netCDF files of jobs: joined from parts, or holding a tree of draws."""

from collections.abc import Sequence
from pathlib import Path

import h5netcdf
import numpy as np
import xarray as xr

from surprise_ppl.data import read_netcdf
from surprise_ppl.data.atomic import replacing
from surprise_ppl.data.netcdf import FORMAT_VERSION
from surprise_ppl.experiments.results.blocks import blocks

_LARGEST_LOADED = 2**28  # bytes


def open_result(file: Path) -> xr.Dataset | xr.DataTree:
    """A large file's numbers are read only when they are used."""
    result = read_netcdf(file, lazy=file.is_file() and file.stat().st_size > _LARGEST_LOADED)
    if result.variables and not result.attrs.get("is_tree"):  # a fit's root holds only groups
        return result
    tree = xr.load_datatree(file, engine="h5netcdf")
    tree.attrs = {key: value for key, value in result.attrs.items() if key != "is_tree"}
    return tree


def write_tree(tree: xr.DataTree, path: Path) -> None:
    """In ArviZ's own layout. netCDF holds only numbers and text as attributes."""
    stored = tree.copy()
    stored.attrs = {
        key: value if type(value) in (str, int, float) else str(value) for key, value in tree.attrs.items()
    } | {"is_tree": 1, "format_version": FORMAT_VERSION}
    with replacing(path) as temporary:
        stored.to_netcdf(temporary, engine="h5netcdf")


def join_files(files: Sequence[Path], dim: str, length: int, path: Path) -> None:
    """Concatenates the files along `dim`, whose whole `length` is given, a block at a time."""
    with replacing(path) as temporary, h5netcdf.File(temporary, "w") as whole:
        start = 0
        for file in files:
            with h5netcdf.File(file) as part:
                # A grid that gave way to particles leaves more variables, and says so in its attributes.
                if len(part.variables) > len(whole.variables):
                    whole.attrs.update(part.attrs)
                for name, dimension in part.dimensions.items():
                    if name not in whole.dimensions:
                        whole.dimensions[name] = length if name == dim else dimension.size
                for name, variable in part.variables.items():
                    if dim in variable.dimensions or name not in whole.variables:
                        _copy(variable, _counterpart(whole, name, variable), {dim: start})
                start += part.dimensions[dim].size


def _counterpart(whole: h5netcdf.File, name: str, variable: h5netcdf.Variable) -> h5netcdf.Variable:
    if name not in whole.variables:
        blank = np.nan if variable.dtype == float else None
        made = whole.create_variable(name, variable.dimensions, variable.dtype, fillvalue=blank)
        made.attrs.update({key: value for key, value in variable.attrs.items() if key != "_FillValue"})
    return whole.variables[name]


def _copy(source: h5netcdf.Variable, target: h5netcdf.Variable, offsets: dict[str, int]) -> None:
    shifts = [offsets.get(dim, 0) for dim in source.dimensions]
    for block in blocks(source.shape):
        moved = tuple(slice(s.start + by, s.stop + by) for s, by in zip(block, shifts, strict=True))
        target[moved] = source[block]
