"""Running a study in groups of seeds. Each finished group is a file, which a later attempt takes up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import h5netcdf
import numpy as np

from surprise_ppl.data.netcdf import replacing_netcdf
from surprise_ppl.experiments.digests import digest
from surprise_ppl.experiments.results.blocks import blocks
from surprise_ppl.experiments.saving import RESULTS
from surprise_ppl.experiments.study.datasets import SEED
from surprise_ppl.experiments.study.study import Study


def run_in_parts(study: Study, run_into: Callable[[Study, Path], object]) -> Path:
    """The file that holds the whole result. `run_into` writes that of one part."""
    study.scratch.mkdir(parents=True, exist_ok=True)
    whole, parts = _unused_name(study, RESULTS), study.parts()
    if len(parts) == 1:
        run_into(study, whole)
    else:
        _join(list(_finished(parts, run_into)), SEED, len(study.seeds), whole)
    return whole


def _finished(parts: list[Study], run_into: Callable[[Study, Path], object]) -> Iterator[Path]:
    while parts:
        part = parts.pop(0)  # which holds its data from here on, and so must not be kept
        file = part.scratch / f"seeds-{digest(part.seeds)}.nc"
        if not file.exists():
            run_into(part, written := _unused_name(part, "part.nc"))
            with suppress(FileExistsError):  # On Windows, another command was first.
                written.rename(file)
        yield file


def _unused_name(study: Study, ending: str) -> Path:
    """Another command may be at the same work."""
    return study.scratch / f"{uuid4().hex}-{ending}"


def _join(files: Sequence[Path], dim: str, length: int, path: Path) -> None:
    """Concatenates the files along `dim`, whose whole `length` is given, a block at a time."""
    size = sum(file.stat().st_size for file in files)
    with replacing_netcdf(path, size) as temporary, h5netcdf.File(temporary, "w") as whole:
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
