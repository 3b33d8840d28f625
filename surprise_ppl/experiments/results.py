"""Stored results: `sp.load`, and the folder in which a sweep keeps its jobs.

A sweep's folder needs no lock, since each job's folder appears whole by a rename that only one process can
win.
"""

import json
import os
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import xarray as xr

from surprise_ppl.data.atomic import replacing
from surprise_ppl.data.netcdf import read_result
from surprise_ppl.errors import InputError, listed
from surprise_ppl.experiments.folders import RESULTS

_LARGEST_LOADED = 2**28  # bytes
FORMAT_VERSION = 1
INDEX, UNFINISHED = "sweep.json", ".unfinished"
_JOBS, _HISTORY = "jobs", "history"


def load(path: str | PathLike[str]) -> xr.Dataset | xr.DataTree:
    """Open a finished run as a Dataset, from its folder or its `results.nc`, or a sweep as a DataTree.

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
    """Open a result. The numbers of a large file are read only when they are used."""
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


@dataclass(frozen=True)
class Job:
    """One job of a sweep."""

    name: str
    labels: dict[str, Any]  # These swept settings tell it from the other jobs.
    folder: str = ""  # The name ends in the job's fingerprint.
    settings: dict[str, Any] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    error: str = ""  # This says why the job cannot start, if it cannot.


class Failure(NamedTuple):
    message: str
    traceback: str = ""  # Only a bug has one.


@dataclass(frozen=True)
class Edition:
    """The list of jobs that one command stands for. Another command, or a changed file, starts a new one."""

    path: Path
    command: str
    jobs: list[Job]

    @classmethod
    def read(cls, path: Path) -> Self:
        index = json.loads((path / INDEX).read_text(encoding="utf-8"))
        if (version := index["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path / INDEX} has format version {version}, and this surprise-ppl reads up to "
                f"{FORMAT_VERSION}. Upgrade surprise-ppl."
            )
        return cls(path, index["command"], [Job(**job) for job in index["jobs"]])

    @property
    def sweep(self) -> SweepFolder:
        return SweepFolder(self.path.resolve().parents[1])


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    def of(self, job: Job) -> Path:
        return self.path / _JOBS / job.folder

    def scratch_of(self, job: Job) -> Path:
        return self.path / UNFINISHED / job.folder

    def has(self, job: Job) -> bool:
        return bool(job.folder) and self.of(job).is_dir()

    def latest(self) -> Edition | None:
        indexes = sorted(self.path.glob(f"{_HISTORY}/*/{INDEX}"))
        return Edition.read(indexes[-1].parent) if indexes else None

    def require_own(self) -> None:
        if self.path.is_dir() and any(self.path.iterdir()) and not (self.path / _HISTORY).is_dir():
            raise InputError(
                f"{self.path} is not empty, and is not a sweep's folder. Choose another hydra.sweep.dir."
            )

    def enter(self, jobs: Sequence[Job], command: str) -> Edition:
        """Return the latest edition if it lists these jobs, or else record a new one."""
        listed = [{key: getattr(job, key) for key in ("name", "labels", "folder", "error")} for job in jobs]
        if (latest := self.latest()) and latest.jobs == [Job(**job) for job in listed]:
            return latest
        path = self.path / _HISTORY / f"{datetime.now(UTC):%Y-%m-%d_%H%M%S_%f}"
        path.mkdir(parents=True)
        index = {"format_version": FORMAT_VERSION, "command": command, "jobs": listed}
        with replacing(path / INDEX) as temporary:
            temporary.write_text(json.dumps(index, indent=1, ensure_ascii=False), encoding="utf-8")
        return Edition.read(path)

    def publish(self, job: Job, written: Path) -> None:
        """Move a finished job into place. This raises OSError if another command was first."""
        for file in written.iterdir():
            with file.open("rb+") as opened:  # A power cut must not leave a finished job with empty files.
                os.fsync(opened.fileno())
        self.of(job).parent.mkdir(exist_ok=True)
        written.rename(self.of(job))

    def clear_scratch(self, job: Job) -> None:
        shutil.rmtree(self.scratch_of(job), ignore_errors=True)
