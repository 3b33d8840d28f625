"""The hash by which a sweep knows a job: of its settings, its data, its functions and the package's version.

A function is known by its jaxpr and constants, so whatever it reads counts and its comments do not. Only code
that JAX cannot trace is known by its source.
"""

import ast
import functools
import glob
import hashlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from numpyro import handlers
from numpyro.distributions import Distribution

import surprise_ppl
from surprise_ppl.errors import InputError
from surprise_ppl.experiments.config import TARGET, digest, is_address
from surprise_ppl.experiments.jobs.fitting import listed_candidates, listed_models, own_candidate
from surprise_ppl.experiments.loading import is_built_in, load_code, on_load
from surprise_ppl.experiments.prepare import prepare
from surprise_ppl.experiments.study import Study, Workplace
from surprise_ppl.experiments.tracing import program_of
from surprise_ppl.fitting.simulate import simulate
from surprise_ppl.learner import Learner, Parameterised

_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_CALLBACK = re.compile(r"(pure|io)_callback")


def fingerprint(study: Study | Workplace) -> str:
    """Hash the job. The device is left out, so that a sweep can be resumed on another."""
    settings = {key: value for key, value in study.settings.items() if key != "device"}
    job = settings["job"]
    parts: list[Any] = [settings, surprise_ppl.__version__, _source_hashes(job[TARGET])]
    if isinstance(study, Workplace):
        return digest([*parts, _file_hashes({key: value for key, value in job.items() if key != "store"})])
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        parts += [_data(study), [*map(_observer, _variants(study))], _job_functions(study)]
    return digest([*parts, _file_hashes(job.get("truth"))])


def _data(study: Study) -> list[Any]:
    """Identify the data, including the order of the categories, which decides their codes."""
    datasets = [_plain(study.traced.categories), _plain(study.traced.data)]
    if study.seeds and not is_built_in(study.settings["dataset"][TARGET]):
        # A built-in task is fixed by the version, but a user's may change for any seed.
        datasets += [_plain(part.data) for part in study.parts()]
    return datasets


def _variants(study: Study) -> Iterator[Study]:
    """Yield the study, and the same with the rule and the observer of each model that its job compares."""
    yield study
    settings, job = study.settings, study.settings["job"]
    with suppress(InputError):  # The job reports it.
        for entry in listed_models(job.get("models"), job.get("priors"), job.get("response")):
            if entry.learner:
                changed = prepare({**settings, "observer": entry.learner}, lambda _: study.traced.data)
                assert isinstance(changed, Study)
                yield changed
                # The study's own model may yet import the modules beside it.
                load_code(settings["observer"]["model"], "observer.model")
            elif entry.observer or not is_built_in(entry.rule[TARGET]):
                observer = {**settings["observer"], **entry.observer}
                nested = observer.get("params") or {}
                observer["params"] = {key: nested[key] for key in nested.keys() - entry.observer.keys()}
                # A built-in rule needs no trace, and the study's own is known to suit the data.
                rule = settings["rule"] if is_built_in(entry.rule[TARGET]) else entry.rule
                changed = prepare(
                    {**settings, "observer": observer, "rule": rule}, lambda _: study.traced.data
                )
                assert isinstance(changed, Study)
                yield changed


def _observer(study: Study) -> list[str]:
    """Identify the model, and one whole trial if the learner, the rule or an output is the user's own."""
    settings = study.settings
    parts = [_identity(study.traced.model_program(), settings["observer"]["model"])]
    addresses = [settings["rule"][TARGET], *filter(is_address, _texts(settings["outputs"]))]
    addresses += [settings["observer"]["model"]] * isinstance(study.model, Learner)
    if own := [address for address in addresses if not is_built_in(address)]:
        parts.append(_identity(study.traced.step_program(), *own))
    return parts


def _job_functions(study: Study) -> list[list[str]]:
    """Identify the response models, measures and environment that a fitting job names as FILE.py:NAME.

    The shapes of their arguments depend on the observer, so each is traced as a simulation calls it.
    """
    calls = {text: set[str]() for text in _texts(study.settings["job"]) if is_address(text)}

    def watched(function: Callable[..., Any], address: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            calls[address].add(_identity(_traced_call(function, arguments, keywords), address))
            return function(*arguments, **keywords)

        if address in calls and isinstance(function, type) and issubclass(function, Parameterised):
            calls[address].add("a rule or a learner, which is traced with the study")
            return function
        return call if address in calls else function

    if calls:
        with on_load.set(watched):
            _simulate_candidates(study)
    return [sorted(seen) or _source_hashes(address) for address, seen in sorted(calls.items())]


def _simulate_candidates(study: Study) -> None:
    """Simulate each model once. Errors are left for the job, since some of them would not stop a fit."""
    job = study.settings["job"]
    with suppress(Exception):
        options = study.keywords() | {"by": job["by"]}
        if job.get("environment"):
            options["environment"] = load_code(job["environment"], "job.environment")
        if job.get("models") is None:
            candidates = [own_candidate(study, job["response"])]
        else:
            candidates = [*listed_candidates(study, job["models"], job["priors"], job["response"]).values()]
        for candidate in candidates:
            with suppress(Exception):
                simulate(data=study.data, **candidate.keywords, **candidate.own_options(options, candidates))


def _traced_call(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    """Trace one call. A distribution that it returns is known by its density and its support."""
    kinds = []

    def run(arguments: Any, keywords: Any) -> Any:
        with handlers.block(), handlers.seed(rng_seed=0):
            result = function(*arguments, **keywords)
        if isinstance(result, Distribution):
            value = jnp.zeros(result.shape(), int if result.support.is_discrete else float)
            result = {type(result).__qualname__: (result.log_prob(value), result.support(value))}
        kinds.append(str(jax.tree.structure(result)))
        return result

    return program_of(run, arguments, keywords), kinds


def _identity(traced: Any, *addresses: str) -> str:
    """Hash a traced program. A trace does not show what a Python callback does, so its source is added."""
    plain = _plain(traced)
    return digest([plain, [*map(_source_hashes, addresses)] if _CALLBACK.search(repr(plain)) else []])


def _plain(value: Any) -> Any:
    """Convert the value to nested lists of text, which are the same in every process."""
    match value:
        case str() | bytes() | type() | None:
            return repr(value)
        case list() | tuple():
            return [*map(_plain, value)]
        case xr.Dataset():
            return _plain([value.attrs, dict(value.variables)])
        case xr.Variable():
            return _plain([value.dims, value.attrs, [*getattr(value.dtype, "categories", ())], value.values])
        case Mapping():
            return _plain(sorted(value.items(), key=lambda item: repr(item[0])))
        case Set():
            return sorted(map(_plain, value), key=repr)
        case jax.Array() if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return _plain(jax.random.key_data(value))
    if not hasattr(value, "__array__"):
        return _MEMORY_ADDRESS.sub("", repr(value))
    array = np.asarray(value)
    content = repr(array.tolist()).encode() if array.dtype.kind in "OT" else array.tobytes()
    return [str(array.dtype), str(array.shape), _hash(content)]


def _file_hashes(setting: Any) -> list[tuple[str, str]]:
    """Hash the content of each file that the settings name."""
    hashes = []
    for text in _texts(setting):
        with suppress(OSError, RuntimeError):  # Most settings are not paths.
            for file in _files_at(str(Path(text).expanduser())):
                status = file.stat()
                stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
                hashes.append((str(file), _file_hash(file.absolute(), stamp)))
    return hashes


@functools.cache
def _file_hash(file: Path, stamp: tuple[int, ...]) -> str:
    """Hash a file once for all of a sweep's jobs, unless its size or times in `stamp` change."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _texts(setting: Any) -> Iterator[str]:
    if isinstance(setting, dict | list):
        for inner in setting.values() if isinstance(setting, dict) else setting:
            yield from _texts(inner)
    elif isinstance(setting, str) and setting:
        yield setting


def _files_at(pattern: str) -> list[Path]:
    """List the files that a path or glob means.

    A folder stands for its files and its MODEL/CLIP.nc maps, and not for all below it, since that may include
    the sweep's own folder.
    """
    places = [Path(place) for place in {pattern, *glob.glob(pattern, recursive=True)}]  # noqa: PTH207
    inside = [file for place in places for file in (*place.glob("*"), *place.glob("*/*.nc"))]
    return sorted(file for file in {*places, *inside} if file.is_file())


def _source_hashes(address: str) -> list[str]:
    """Hash the file that FILE.py:NAME, MODULE:NAME or MODULE.NAME is in, and its local imports."""
    source = address.rpartition(":" if ":" in address else ".")[0]
    if is_built_in(address):
        return []  # The package's version identifies its own code.
    if source.endswith(".py"):
        file = Path(source).expanduser()
        root = file.parent
    else:
        file, root = _file_of(source), Path.cwd()
    waiting, contents = [file], dict[Path, bytes]()
    while waiting:
        if (file := waiting.pop()) not in contents and file.suffix == ".py" and file.is_file():
            contents[file] = file.read_bytes()
            with suppress(SyntaxError):  # The job reports it, if it ever imports the file.
                waiting += _imported_files(contents[file], file, root)
    return sorted(map(_hash, contents.values()))


def _file_of(module: str) -> Path:
    with suppress(ImportError, ValueError):  # The job reports a wrong name.
        if (spec := find_spec(module)) and spec.origin:
            return Path(spec.origin)
    return Path()


def _imported_files(source: bytes, file: Path, root: Path) -> Iterator[Path]:
    """Yield every file under `root`, or in the file's own package, that one of its imports could mean."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            start, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1] if node.level else root
            names = [".".join(filter(None, [node.module, alias.name])) for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names if name.partition(".")[0] != surprise_ppl.__name__):
            for depth in range(1, len(parts) + 1):
                place = start.joinpath(*parts[:depth])
                yield from (place.with_suffix(".py"), place / "__init__.py")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
