"""The command's entry point: it reads the arguments and starts Hydra.

Nothing here imports JAX, so that `--help` and mistakes in overrides are answered at once.
"""

import argparse
import atexit
import gc
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from surprise_ppl import __version__
from surprise_ppl.errors import InputError
from surprise_ppl.experiments.config import (
    ADDRESS_KEYS,
    CONF,
    CUSTOM,
    HYDRA_SETTINGS,
    TARGET,
    as_override,
    digest,
    is_address,
    typed_command,
)
from surprise_ppl.experiments.folders import FolderGuard
from surprise_ppl.experiments.mistakes import (
    Mistake,
    escape_unprintable,
    reporting_mistakes,
    warnings_at_the_end,
)

_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_SWITCHES = ("--help -h", "--hydra-help", "--resolve", "--run -r", "--multirun -m", "--shell-completion -sc")
_FLAGS_WITH_A_VALUE = ("--package -p", "--config-path -cp", "--config-name -cn", "--config-dir -cd")
_DEMONSTRATION = "experiment=smile_vs_delta"
_VARIES_DEMONSTRATION = re.compile(r"\+*(hydra[./]|dataset\.|job\.|save\.|seed=|units=|device=)")
_SAYS_WHERE_TO_RUN = re.compile(r"\+*(hydra[./](?!sweeper\.params)|device=)")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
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
    # With this hash, the same command finds its sweep folder again.
    hydra_settings.hydra.sweep.dir += f"-{digest(arguments.identity)}"
    # In the store, a saved config finds these settings even when --config-path replaces conf/.
    store = ConfigStore.instance()
    store.store(HYDRA_SETTINGS, hydra_settings, replace=True)
    Plugins.instance().register(FusingSweeper)
    sweeper = {"_target_": f"{__name__}.FusingSweeper", "params": None}
    store.store("fusing", sweeper, group="hydra/sweeper", replace=True)

    @hydra.main(str(CONF), "main", execution_whitelist=[f"{FolderGuard.__module__}.FolderGuard"])
    def job(config: DictConfig) -> None:
        with reporting_mistakes(), warnings_at_the_end():
            settings = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
            from surprise_ppl.experiments.run import run_single

            run_single(settings, Path(HydraConfig.get().runtime.output_dir), typed_command.get())

    # Hydra takes its arguments only from sys.argv, and lets errors through only under HYDRA_FULL_ERROR.
    variables = {name: value for name, value in _jax_defaults().items() if name not in os.environ}
    with _invoked_with(arguments.for_hydra, variables | {"HYDRA_FULL_ERROR": "1"}):
        job()


@contextmanager
def _invoked_with(arguments: list[str], variables: Mapping[str, str]) -> Iterator[None]:
    """Set the command line and environment variables, and restore them afterwards."""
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
    """Return JAX's settings as environment variables, which a launcher's workers inherit."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return {
        "JAX_COMPILATION_CACHE_DIR": str(caches / "surprise-ppl"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several jobs can then share a GPU.
    }


class FusingSweeper(Sweeper):
    """The sweeper of `surprise-ppl -m`, which makes one job of the values that one program can run."""

    def __init__(self, params: dict[str, Any] | None = None) -> None:
        self.params = params or {}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context, self.config = hydra_context, config

    def sweep(self, arguments: list[str]) -> None:
        from surprise_ppl.experiments.sweep import run_sweep

        assert self.hydra_context and self.config
        run_sweep(self.hydra_context, self.config, self.params, arguments)


class Arguments(NamedTuple):
    for_hydra: list[str]
    identity: list[str]  # It is the same however the same work is typed or launched.


class _Flags(argparse.ArgumentParser):
    """Hydra's flags, declared here to tell them and their values from the overrides."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        self.add_argument("overrides", nargs="*")
        self.add_argument("--version", action="version", version=f"surprise-ppl {__version__}")
        self.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
        self.add_argument("--info", "-i", nargs="?")
        for names in _SWITCHES:
            self.add_argument(*names.split(), action="store_true")
        for names in _FLAGS_WITH_A_VALUE:
            self.add_argument(*names.split())

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. Settings are written KEY=VALUE; see surprise-ppl --help.")


def read_arguments(typed: list[str]) -> Arguments:
    """Turn the typed words into Hydra's arguments. With nothing to study, they run the demonstration."""
    options = _Flags().parse_intermixed_args(typed)
    flags = [word for word in typed if word not in options.overrides]
    words = list(options.overrides)
    config = [options.config_name] if options.config_name else []
    if words and "=" not in words[0] and words[0].endswith(".yaml"):
        config = _config_flags(Path(words.pop(0)))
        flags += config
    if not (config or options.multirun) and all(map(_VARIES_DEMONSTRATION.match, words)):
        words.insert(0, _DEMONSTRATION)

    words = _with_custom_options(words, has_config=bool(config))
    overrides = [as_override(word, options.multirun) for word in words]
    work = [word.lstrip("+") for word in overrides if not _SAYS_WHERE_TO_RUN.match(word)]
    return Arguments([*overrides, *flags], [*config, *sorted(work)])


def _with_custom_options(words: list[str], has_config: bool) -> list[str]:
    """Spell out `rule=FILE.py:NAME` as `rule=custom rule._target_=FILE.py:NAME`, and `observer=` likewise."""
    spelt, keys = [], {word.partition("=")[0].lstrip("+") for word in words}
    if f"rule.{TARGET}" in keys and "rule" not in keys and not has_config:
        spelt.append(f"rule={CUSTOM}")  # The default rule's parameters are not meant for this one.
    for word in words:
        group, _, value = word.partition("=")
        options = value.split(",")
        if group in ADDRESS_KEYS and (addresses := [*filter(is_address, options)]):
            chosen = dict.fromkeys(CUSTOM if option in addresses else option for option in options)
            spelt += [f"{group}={','.join(chosen)}", f"{group}.{ADDRESS_KEYS[group]}={','.join(addresses)}"]
        else:
            spelt.append(word)
    return spelt


def _config_flags(file: Path) -> list[str]:
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    if file.stem in ("main", "command"):
        raise InputError(f"Rename {file}: Hydra would take the built-in config of that name.")
    if "defaults" not in OmegaConf.load(file):
        raise InputError(f"{file} needs the line `defaults: [main, _self_]`, for the settings it leaves out.")
    return ["--config-dir", str(file.parent), "--config-name", file.name]
