"""The entry point. Nothing here imports JAX, so that `--help` and mistakes in overrides come at once."""

import os
import shlex
import sys
from collections.abc import Sequence
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from surprise_ppl.experiments.arguments import read_arguments
from surprise_ppl.experiments.folders import FolderGuard
from surprise_ppl.experiments.groups import CONF, HYDRA_SETTINGS
from surprise_ppl.experiments.mistakes import Mistake, reporting_mistakes, warnings_at_the_end

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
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
    # Stored, so that a saved config finds it even when --config-path replaces conf/.
    ConfigStore.instance().store(HYDRA_SETTINGS, OmegaConf.load(CONF / "command.yaml"))

    @hydra.main(str(CONF), "main", version_base="1.3")
    def job(config: DictConfig) -> None:
        with reporting_mistakes(), warnings_at_the_end():
            settings = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
            from surprise_ppl.experiments.running import run_job

            run_job(settings, arguments.swept_options, shlex.join(["surprise-ppl", *typed]))

    # Hydra takes its arguments only from sys.argv, and lets errors through only under HYDRA_FULL_ERROR.
    with (
        patch("sys.argv", ["surprise-ppl", *arguments.for_hydra]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
    ):
        job()
