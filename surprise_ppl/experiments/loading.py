"""Python objects that settings spell as text: code as FILE.py:NAME, and priors as `LogNormal(-1.5, 1.5)`."""

import ast
import importlib
import inspect
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpyro.distributions as dist

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.experiments.config import TARGET, is_address, require_known
from surprise_ppl.fitting.population import Prior

_folders: dict[str, str] = {}  # The folder that was added to `sys.path` for each setting.
# It is given each loaded function and its address as typed, and returns the function to use.
on_load: ContextVar[Callable[[Any, str], Any]] = ContextVar("on_load", default=lambda function, _: function)
_PRIOR = re.compile(r"\s*([A-Z]\w*)\s*\(.*", re.DOTALL)


def call_target(group: str, settings: Mapping[str, Any], *leading: Any) -> Any:
    """Call the group's `_target_` with the `leading` arguments, and the other settings as keywords."""
    target = load_target(group, settings.get(TARGET))
    keywords = {key: value for key, value in settings.items() if key != TARGET}
    signature = inspect.signature(target)
    require_known(group, keywords, list(signature.parameters)[len(leading) :], f"this {group}")
    try:
        signature.bind(*leading, **keywords)
    except TypeError as error:
        raise InputError(f"The {group} is {error}.") from error
    return target(*leading, **keywords)


def load_target(group: str, address: Any) -> Callable[..., Any]:
    """Load a group's `_target_`, which may also be in Hydra's spelling, MODULE.NAME."""
    key = f"{group}.{TARGET}"
    if ":" in str(address):
        return load_code(address, key)
    if not is_built_in(address):
        _import_from(Path.cwd(), key)
    try:
        return pkgutil.resolve_name(str(address))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{key} names nothing that can be imported: {error}.") from error


def load_code(address: Any, key: str) -> Callable[..., Any]:
    """Load the function or class at FILE.py:NAME or MODULE:NAME. Errors name the setting `key`."""
    if not is_address(address):
        raise InputError(f"{key} must be FILE.py:NAME or MODULE:NAME, not {address!r}.")
    source, _, name = address.rpartition(":")
    file = Path(source).expanduser().absolute() if source.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"{key}: there is no file {source}.")
    _import_from(file.parent if file else Path.cwd(), key)
    try:
        # A module's constants identify a job, so a GPU must not round them in its own way.
        with jax.default_device("cpu" if "cpu" in (jax.config.jax_platforms or "cpu") else None):
            module = _run(file) if file else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # It is the user's code, and may raise anything.
        raise InputError(f"Cannot load {source}{_explained(error, file)}") from error

    if not callable(code := getattr(module, name, None)):
        known = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise InputError(f"{source} has no function or class {name!r}. {suggest(name, known)}")
    return on_load.get()(code, address)


def is_built_in(address: Any) -> bool:
    return str(address).startswith("surprise_ppl.")


def with_absolute_addresses(setting: Any) -> Any:
    """Return the setting with an absolute path in each FILE.py:NAME, so that it holds from any folder."""
    if isinstance(setting, dict):
        return {key: with_absolute_addresses(value) for key, value in setting.items()}
    if isinstance(setting, list):
        return [*map(with_absolute_addresses, setting)]
    is_in_file = is_address(setting) and setting.rpartition(":")[0].endswith(".py")
    return str(Path(setting).expanduser().absolute()) if is_in_file else setting


def forget_local_modules(keys: Iterable[str] | None = None) -> None:
    """Unload the modules beside the code that these settings named, or any setting, so they are read anew."""
    for folder in {_folders.pop(key) for key in list(keys or _folders)} - {*_folders.values()}:
        specs = {name: getattr(one, "__dict__", {}).get("__spec__") for name, one in [*sys.modules.items()]}
        for name in [name for name, spec in specs.items() if spec and _is_in(Path(folder), spec)]:
            del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if entry != folder]


def _import_from(folder: Path, key: str) -> None:
    """Let the code import the modules beside it, as a script can, but not those of an earlier value."""
    if _folders.get(key, str(folder)) != str(folder):
        forget_local_modules([key])
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    elif str(folder) not in _folders.values():
        return  # The folder was on the path before, so its modules are not ours to unload.
    _folders[key] = str(folder)


def _is_in(folder: Path, spec: ModuleSpec) -> bool:
    """Whether the module was imported from the folder itself, and not from an environment within it."""
    home = str(folder.joinpath(*spec.name.split(".")))
    return spec.origin == f"{home}.py" or home in (spec.submodule_search_locations or ())


def _run(file: Path) -> ModuleType:
    """Execute the file as a module. Importing it would leave a __pycache__ beside it."""
    module = sys.modules["_user_code"] = ModuleType("_user_code")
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


def takes_priors(job: Mapping[str, Any]) -> bool:
    return "response" in job


def with_priors(settings: Any, key: str) -> Any:
    """Return the settings with a distribution in place of each text that spells one."""
    if isinstance(settings, Mapping):
        return {name: with_priors(value, f"{key}.{name}") for name, value in settings.items()}
    return (
        _read_prior(settings, key) if isinstance(settings, str) and _PRIOR.fullmatch(settings) else settings
    )


def refuse_priors(settings: Mapping[str, Any]) -> None:
    """Raise an error if the rule or the observer has a prior, in a job that fits nothing."""
    for group in ("rule", "observer"):
        for name, value in settings[group].items():
            if isinstance(value, str) and (prior := _PRIOR.fullmatch(value)) and prior[1] in dist.__all__:
                raise InputError(f"{group}.{name} is a prior. To fit it, add job=fit.")


def with_medians(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rule's and the observer's settings with each prior's median, to check them as usual."""

    def median(value: Any, key: str) -> Any:
        if isinstance(value, Mapping):
            return {name: median(inner, f"{key}.{name}") for name, inner in value.items()}
        return float(Prior.of(key, value).natural(0.0)) if isinstance(value, dist.Distribution) else value

    with jax.enable_x64(True):
        return {group: median(with_priors(settings[group], group), group) for group in ("rule", "observer")}


def _read_prior(text: str, key: str) -> dist.Distribution:
    name = text.partition("(")[0].strip()
    if name not in dist.__all__:
        raise InputError(f"{key}: NumPyro has no distribution {name!r}. {suggest(name, dist.__all__)}")
    try:
        call = ast.parse(text.strip(), mode="eval").body
        if not isinstance(call, ast.Call):
            raise SyntaxError
        arguments = [float(ast.literal_eval(argument)) for argument in call.args]
        keywords = {str(word.arg): float(ast.literal_eval(word.value)) for word in call.keywords}
    except SyntaxError, TypeError, ValueError:
        raise InputError(f"{key}: cannot read {text!r}. Write a prior as in 'LogNormal(-1.5,1.5)'.") from None
    try:
        with jax.enable_x64(True):
            return getattr(dist, name)(*arguments, **keywords, validate_args=True)
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{key}: {text} is not a valid prior: {str(error).rstrip('.')}.") from None
