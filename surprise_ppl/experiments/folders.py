"""Keeping Hydra, which makes a run's folder before the job starts, from littering."""

from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from surprise_ppl.errors import InputError
from surprise_ppl.experiments.mistakes import reporting_mistakes


class FolderGuard(Callback):
    """Notes which folders are new. Hydra makes the instance, so the notes are kept on the class."""

    _new: ClassVar[list[Path]] = []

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
        """Removes the new folders that no job wrote to."""
        for folder in cls._new:
            with suppress(OSError):
                folder.rmdir()
        cls._new.clear()
