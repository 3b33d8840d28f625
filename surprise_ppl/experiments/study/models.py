"""Finding the NumPyro function that `observer.model` names."""

import importlib
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from surprise_ppl.engines.model.reading import Model
from surprise_ppl.errors import InputError, suggest

_added_folders: list[str] = []
# It is given each loaded function and its address as typed, and returns the function to use.
on_load: ContextVar[Callable[[Model, str], Model]] = ContextVar("on_load", default=lambda model, _: model)


def load_model(address: Any, key: str = "observer.model") -> tuple[Model, str]:
    """The function at FILE.py:NAME or MODULE:NAME, and an address that holds from any folder."""
    source, _, name = str(address).rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"{key} must be FILE.py:NAME or MODULE:NAME, not {address!r}.")
    file = Path(source).expanduser().absolute() if source.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"{key}: there is no file {source}.")
    _import_from(file.parent if file else Path.cwd())
    try:
        # A module's constants identify a job, so a GPU must not round them in its own way.
        with jax.default_device("cpu" if "cpu" in (jax.config.jax_platforms or "cpu") else None):
            module = _run(file) if file else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # it is the user's code, and may raise anything
        raise InputError(f"Cannot load {source}{_explained(error, file)}") from error

    functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    if not callable(model := getattr(module, name, None)):
        raise InputError(f"{source} has no function {name!r}. {suggest(name, functions)}")
    return on_load.get()(model, str(address)), f"{file or source}:{name}"


def forget_local_modules() -> None:
    """The modules beside the last observer will be read again when they are next imported."""
    while _added_folders:
        folder = _added_folders.pop()
        specs = {name: getattr(one, "__dict__", {}).get("__spec__") for name, one in [*sys.modules.items()]}
        for name in [name for name, spec in specs.items() if spec and _is_in(Path(folder), spec)]:
            del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if entry != folder]


def _import_from(folder: Path) -> None:
    """As for a script, the modules beside an observer can be imported, and not an earlier observer's."""
    if _added_folders != [str(folder)]:
        forget_local_modules()
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _added_folders.append(str(folder))


def _is_in(folder: Path, spec: ModuleSpec) -> bool:
    """Imported from the folder itself, and not from an environment that lies within it."""
    home = str(folder.joinpath(*spec.name.split(".")))
    return spec.origin == f"{home}.py" or home in (spec.submodule_search_locations or ())


def _run(file: Path) -> ModuleType:
    """Importing the file would leave a __pycache__ beside it."""
    module = sys.modules["_observer"] = ModuleType("_observer")
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def _explained(error: BaseException, file: Path | None) -> str:
    if isinstance(error, SyntaxError):
        return f": {type(error).__name__}: {error}."
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
    ]
    return f"{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {str(error).rstrip('.')}."
