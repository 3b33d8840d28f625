"""Keeping Hydra, which makes a run's folder before the job starts, from overwriting or littering."""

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
    _sweeps: ClassVar[list[Path]] = []

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with reporting_mistakes():
            self._note(Path(str(config.hydra.run.dir)))

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with reporting_mistakes():
            folder = Path(str(config.hydra.sweep.dir))
            if folder.is_dir() and any(folder.iterdir()):
                raise InputError(f"{folder} is not empty. Choose another hydra.sweep.dir.")
            self._note(folder)
            self._sweeps.append(folder.absolute())

    def _note(self, folder: Path) -> None:
        if folder.is_file():
            raise InputError(f"{folder} is a file, so it cannot be the run's folder.")
        self._new.extend(path.absolute() for path in (folder, *folder.parents) if not path.exists())

    @classmethod
    def remove_unused(cls) -> None:
        """Removes the new folders that no job wrote to."""
        for sweep in cls._sweeps:
            for path in sorted(sweep.rglob("*"), reverse=True):
                _remove_if_empty(path)
            if list(sweep.glob("*")) == [sweep / "multirun.yaml"]:
                (sweep / "multirun.yaml").unlink()
        for folder in cls._new:
            _remove_if_empty(folder)
        cls._new.clear()
        cls._sweeps.clear()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
