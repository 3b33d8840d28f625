"""Opening a run or a sweep again."""

import warnings
from os import PathLike
from pathlib import Path

import xarray as xr

from surprise_ppl.data.netcdf import read_result
from surprise_ppl.errors import InputError, listed
from surprise_ppl.experiments.saving import RESULTS
from surprise_ppl.experiments.sweeps.folder import INDEX, Edition, SweepFolder

_LARGEST_LOADED = 2**28  # bytes


def load(path: str | PathLike[str]) -> xr.Dataset | xr.DataTree:
    """A finished run as a Dataset, from its folder or its `results.nc`; a sweep as a DataTree.

    A sweep has a node for each finished job, named by what tells it from the others, such as
    `"observer=gaussian,rule=smile"`, or `"all"` if there is one job. Each node's attributes hold those
    settings as `job`, and the root's list the jobs that are `missing`. A DataTree allows no "/" in a name,
    so "|" takes its place.
    """
    place = Path(path).expanduser()
    if not place.is_dir() or (place / RESULTS).is_file():
        return _open(place / RESULTS if place.is_dir() else place)
    if edition := Edition.read(place) if (place / INDEX).is_file() else SweepFolder(place).latest():
        return _tree(edition)
    inner = sorted(file.parent.name for file in place.glob(f"*/{RESULTS}"))
    hint = f" Choose one of the runs inside it: {listed(inner)}." if inner else ""
    raise InputError(f"{place} holds no {RESULTS}, so it is not a finished run.{hint}")


def _open(file: Path) -> xr.Dataset | xr.DataTree:
    """A large file's numbers are read only when they are used."""
    return read_result(file, lazy=file.is_file() and file.stat().st_size > _LARGEST_LOADED)


def _without_slashes(result: xr.Dataset) -> xr.Dataset:
    names = dict.fromkeys(map(str, (*result.variables, *result.dims)))
    renamed: dict[str, str] = {}
    for name in names:
        if (new := name.replace("/", "|")) != name:
            while new in names or new in renamed.values():
                new += "_"
            renamed[name] = new
    node = result.rename(renamed)
    if (observation := node.attrs.get("observation")) in renamed:
        node.attrs["observation"] = renamed[observation]
    return node


def _tree(edition: Edition) -> xr.DataTree:
    sweep, nodes = edition.sweep, {}
    for job in filter(sweep.has, edition.jobs):
        result = _open(sweep.of(job) / RESULTS)
        nodes[job.name] = result = _without_slashes(result) if isinstance(result, xr.Dataset) else result
        result.attrs |= {"job": job.labels, "folder": str(sweep.of(job))}
    if missing := [job.name for job in edition.jobs if job.name not in nodes]:
        warnings.warn(
            f"These jobs of the sweep failed or have not finished: {listed(missing)}.", stacklevel=3
        )
    tree = xr.DataTree.from_dict(nodes)
    tree.attrs = {"command": edition.command, "missing": missing}
    return tree
