"""Opening a run or a sweep again."""

import warnings
from os import PathLike
from pathlib import Path

import xarray as xr

from surprise_ppl.errors import InputError, listed
from surprise_ppl.experiments.results.files import open_result
from surprise_ppl.experiments.saving import RESULTS
from surprise_ppl.experiments.sweeps.folder import INDEX, Edition, SweepFolder


def load(path: str | PathLike[str]) -> xr.Dataset | xr.DataTree:
    """A finished run as a Dataset, from its folder or its `results.nc`; a sweep as a DataTree.

    A sweep has a node for each finished job, named by what tells it from the others, such as
    `"observer=gaussian,rule=smile"`, or `"all"` if there is one job. Each node's attributes hold those
    settings as `job`, and the root's list the jobs that are `missing`.
    """
    place = Path(path).expanduser()
    if not place.is_dir() or (place / RESULTS).is_file():
        return open_result(place / RESULTS if place.is_dir() else place)
    if edition := Edition.read(place) if (place / INDEX).is_file() else SweepFolder(place).latest():
        return _tree(edition)
    inner = sorted(file.parent.name for file in place.glob(f"*/{RESULTS}"))
    hint = f" Choose one of the runs inside it: {listed(inner)}." if inner else ""
    raise InputError(f"{place} holds no {RESULTS}, so it is not a finished run.{hint}")


def _tree(edition: Edition) -> xr.DataTree:
    sweep, nodes = edition.sweep, {}
    for job in filter(sweep.has, edition.jobs):
        nodes[job.name] = result = open_result(sweep.of(job) / RESULTS)
        result.attrs |= {"job": job.labels, "folder": str(sweep.of(job))}
    if missing := [job.name for job in edition.jobs if job.name not in nodes]:
        warnings.warn(
            f"These jobs of the sweep failed or have not finished: {listed(missing)}.", stacklevel=3
        )
    tree = xr.DataTree.from_dict(nodes)
    tree.attrs = {"command": edition.command, "missing": missing}
    return tree
