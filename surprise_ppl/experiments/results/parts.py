"""Running a study in groups of seeds. Each finished group is a file, which a later attempt takes up."""

from collections.abc import Callable, Iterator
from pathlib import Path
from uuid import uuid4

from surprise_ppl.experiments.digests import digest
from surprise_ppl.experiments.results.files import join_files
from surprise_ppl.experiments.study.datasets import SEED
from surprise_ppl.experiments.study.study import Study


def run_in_parts(study: Study, run_into: Callable[[Study, Path], object]) -> Path:
    """The file that holds the whole result. `run_into` writes that of one part."""
    study.scratch.mkdir(parents=True, exist_ok=True)
    whole, parts = _unused_name(study), study.parts()
    if len(parts) == 1:
        run_into(study, whole)
    else:
        join_files(list(_finished(parts, run_into)), SEED, len(study.seeds), whole)
    return whole


def _finished(parts: list[Study], run_into: Callable[[Study, Path], object]) -> Iterator[Path]:
    while parts:
        part = parts.pop(0)  # which holds its data from here on, and so must not be kept
        file = part.scratch / f"seeds-{digest(part.seeds)}.nc"
        if not file.exists():
            run_into(part, written := _unused_name(part))
            written.replace(file)
        yield file


def _unused_name(study: Study) -> Path:
    """Another command may be at the same work."""
    return study.scratch / f"{uuid4().hex}.nc"
