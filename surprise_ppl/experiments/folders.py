"""A run's folder: the names of its files, which are never overwritten, and its removal if it stays empty."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from surprise_ppl.errors import InputError
from surprise_ppl.experiments.mistakes import reporting_mistakes

RESULTS, SCORES, SUMMARY, CONFIG = "results.nc", "scores.nc", "summary.tsv", "config.yaml"
type Writer = Callable[[Path], object]


def taken_names(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if (folder / name).exists()]


def require_free(folder: Path) -> None:
    if taken := taken_names(folder, (RESULTS, CONFIG)):
        raise InputError(
            f"{folder} already holds {taken[0]}, and a run overwrites nothing. "
            "Choose another hydra.run.dir, or leave it out for a new folder."
        )


def finished_results(folder: Path) -> Path | None:
    """Find a complete result that a failed job left in its scratch folder, under any temporary name."""
    patterns = (f"*{RESULTS}", ".*.partial")
    return next((file for name in patterns for file in folder.glob(name)), None)


class FolderGuard(Callback):
    """A callback that removes the empty run folder that Hydra leaves when a job fails early."""

    _new: ClassVar[list[Path]] = []  # Hydra makes the instance, so the list is kept on the class.

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with reporting_mistakes():
            self._note(Path(str(config.hydra.run.dir)))

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with reporting_mistakes():
            self._note(Path(str(config.hydra.sweep.dir)))

    def _note(self, folder: Path) -> None:
        if folder.is_file():
            raise InputError(f"{folder} is a file, so it cannot be the run's folder.")
        self._new.extend(path.absolute() for path in (folder, *folder.parents) if not path.exists())

    @classmethod
    def remove_unused(cls) -> None:
        for folder in cls._new:
            with suppress(OSError):  # A job wrote to it.
                folder.rmdir()
        cls._new.clear()
