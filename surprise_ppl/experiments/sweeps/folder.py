"""A sweep's folder. It needs no lock: a job's folder appears whole, by a rename that only one can win."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from surprise_ppl.data.atomic import replacing
from surprise_ppl.errors import InputError
from surprise_ppl.experiments.sweeps.job import Job

FORMAT_VERSION = 1
INDEX, UNFINISHED = "sweep.json", ".unfinished"
_JOBS, _HISTORY = "jobs", "history"


@dataclass(frozen=True)
class Edition:
    """The jobs that one command stands for. Another command, or a change to a file, makes a new edition."""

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
        """The latest edition if it has these jobs, or else a new one."""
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
        """Raises OSError if another command was first."""
        for file in written.iterdir():
            with file.open("rb+") as opened:  # a power cut must not leave a finished job with empty files
                os.fsync(opened.fileno())
        self.of(job).parent.mkdir(exist_ok=True)
        written.rename(self.of(job))

    def clear_scratch(self, job: Job) -> None:
        shutil.rmtree(self.scratch_of(job), ignore_errors=True)
