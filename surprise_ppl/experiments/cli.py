"""The entry point. Nothing here imports JAX, so that `--help` and mistakes in overrides come at once."""

import atexit
import gc
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from surprise_ppl.errors import InputError
from surprise_ppl.experiments.arguments import read_arguments, typed_command
from surprise_ppl.experiments.digests import digest
from surprise_ppl.experiments.groups import CONF, HYDRA_SETTINGS
from surprise_ppl.experiments.mistakes import (
    Mistake,
    escape_unprintable,
    reporting_mistakes,
    warnings_at_the_end,
)

_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    if arguments is None:
        # The process is the command's own. Imports make many lasting objects, which Python would
        # otherwise search for garbage again and again, and once more at exit.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    escape_unprintable()
    typed = list(sys.argv[1:] if arguments is None else arguments)
    show_traceback = os.environ.get("HYDRA_FULL_ERROR") == "1"
    try:
        with reporting_mistakes():
            _run_hydra(typed)
    except Mistake as mistake:
        if show_traceback:
            raise
        print(f"error: {mistake}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    finally:
        FolderGuard.remove_unused()
    return 0


def _run_hydra(typed: list[str]) -> None:
    arguments = read_arguments(typed)
    typed_command.set(shlex.join(["surprise-ppl", *typed]))
    hydra_settings = OmegaConf.load(CONF / "command.yaml")
    # The same command thus finds its folder again.
    hydra_settings.hydra.sweep.dir += f"-{digest(arguments.identity)}"
    # Stored, so that a saved config finds it even when --config-path replaces conf/.
    store = ConfigStore.instance()
    store.store(HYDRA_SETTINGS, hydra_settings, replace=True)
    Plugins.instance().register(FusingSweeper)
    sweeper = {"_target_": f"{__name__}.FusingSweeper", "params": None}
    store.store("fusing", sweeper, group="hydra/sweeper", replace=True)

    @hydra.main(str(CONF), "main", execution_whitelist=[f"{__name__}.FolderGuard"])
    def job(config: DictConfig) -> None:
        with reporting_mistakes(), warnings_at_the_end():
            settings = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
            from surprise_ppl.experiments.running import run_single

            run_single(settings, Path(HydraConfig.get().runtime.output_dir), typed_command.get())

    # Hydra takes its arguments only from sys.argv, and lets errors through only under HYDRA_FULL_ERROR.
    variables = {name: value for name, value in _jax_defaults().items() if name not in os.environ}
    with _invoked_with(arguments.for_hydra, variables | {"HYDRA_FULL_ERROR": "1"}):
        job()


@contextmanager
def _invoked_with(arguments: list[str], variables: Mapping[str, str]) -> Iterator[None]:
    """Sets the command line and environment variables, and restores them for a caller that goes on."""
    argv, before = sys.argv, {name: os.environ[name] for name in variables if name in os.environ}
    sys.argv = ["surprise-ppl", *arguments]
    os.environ.update(variables)
    try:
        yield
    finally:
        sys.argv = argv
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _jax_defaults() -> dict[str, str]:
    """As environment variables, which the user's own override and which a launcher's workers inherit."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return {
        "JAX_COMPILATION_CACHE_DIR": str(caches / "surprise-ppl"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # so that several jobs can share a GPU
    }


class FusingSweeper(Sweeper):
    """The sweeper of `surprise-ppl -m`, which makes one job of the values that one program can run."""

    def __init__(self, params: dict[str, Any] | None = None) -> None:
        self.params = params or {}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context, self.config = hydra_context, config

    def sweep(self, arguments: list[str]) -> None:
        from surprise_ppl.experiments.sweeps.running import run_sweep

        assert self.hydra_context and self.config
        run_sweep(self.hydra_context, self.config, self.params, arguments)


class FolderGuard(Callback):
    """Removes the empty run folder that Hydra leaves when a job fails early."""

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
