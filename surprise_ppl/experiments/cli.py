"""The entry point. Nothing here imports JAX, so that `--help` and mistakes in overrides come at once."""

import atexit
import gc
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from surprise_ppl.experiments.arguments import read_arguments, typed_command
from surprise_ppl.experiments.digests import digest
from surprise_ppl.experiments.folders import FolderGuard
from surprise_ppl.experiments.groups import CONF, HYDRA_SETTINGS
from surprise_ppl.experiments.mistakes import Mistake, reporting_mistakes, warnings_at_the_end

_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    if arguments is None:
        # The process is the command's own. Imports make many lasting objects, which Python would
        # otherwise search for garbage again and again, and once more at exit.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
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
    ConfigStore.instance().store(HYDRA_SETTINGS, hydra_settings)

    @hydra.main(str(CONF), "main", version_base="1.3")
    def job(config: DictConfig) -> None:
        with reporting_mistakes(), warnings_at_the_end():
            settings = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
            from surprise_ppl.experiments.running import run_single

            run_single(settings, Path(HydraConfig.get().runtime.output_dir), typed_command.get())

    # Hydra takes its arguments only from sys.argv, and lets errors through only under HYDRA_FULL_ERROR.
    with (
        patch("sys.argv", ["surprise-ppl", *arguments.for_hydra]),
        patch.dict(os.environ, _jax_defaults() | os.environ, HYDRA_FULL_ERROR="1"),
    ):
        job()


def _jax_defaults() -> dict[str, str]:
    """As environment variables, which the user's own override and which a launcher's workers inherit."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return {
        "JAX_COMPILATION_CACHE_DIR": str(caches / "surprise-ppl"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # so that several jobs can share a GPU
    }
