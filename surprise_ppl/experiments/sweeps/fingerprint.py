"""A job's identity: its settings, its data, what its functions compute, and the package's version.

A function is known by its jaxpr and constants, so whatever it reads has a say and its comments have none.
Only code that JAX cannot trace is known by its source.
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
from surprise_ppl.drivers import scan
from surprise_ppl.drivers.batching.batch import Batch
from surprise_ppl.engines.model.graph import Graph
from surprise_ppl.errors import InputError
from surprise_ppl.experiments.digests import digest
from surprise_ppl.experiments.fits.arguments import listed_candidates, own_candidate
from surprise_ppl.experiments.groups import TARGET
from surprise_ppl.experiments.jobs import Workplace
from surprise_ppl.experiments.study.models import load_model, on_load
from surprise_ppl.experiments.study.preparing import prepare
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.fitting.simulate import simulate

_ADDRESS = re.compile(r"(.+\.py|[\w.]+):\w+")
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_CALLBACK = re.compile(r"(pure|io)_callback")


def fingerprint(study: Study | Workplace) -> str:
    """Where the job runs has no say, so it can be resumed with another launcher or device."""
    settings = {key: value for key, value in study.settings.items() if key != "device"}
    job = settings["job"]
    parts = [settings, surprise_ppl.__version__, _source_hashes(job[TARGET])]
    if isinstance(study, Workplace):
        return digest([*parts, _file_hashes({key: value for key, value in job.items() if key != "store"})])
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        parts += [_data(study), _observers(study), _rule(study), _job_functions(study)]
    return digest([*parts, _file_hashes(job.get("truth"))])


def _data(study: Study) -> list[Any]:
    """Attributes count too: they hold the order of the categories, which decides their codes."""
    datasets = [_plain(study.sample.categories), _plain(study.sample.dataset)]
    if study.seeds and not _is_built_in(study.settings["dataset"][TARGET]):
        # One seed stands for all only where the package's version stands for the task.
        datasets += [_plain(part.data) for part in study.parts()]
    return datasets


def _observers(study: Study) -> list[str]:
    """The study's observer, and those of the compared models that change its settings."""
    settings, studies = study.settings, [study]
    for model in models if isinstance(models := settings["job"].get("models"), list) else ():
        if isinstance(model, dict) and isinstance(changes := model.get("observer"), dict):
            observer = {**settings["observer"], **changes}
            observer["params"] = {k: v for k, v in (observer.get("params") or {}).items() if k not in changes}
            with suppress(InputError):  # The job reports it.
                changed = prepare({**settings, "observer": observer}, lambda _: study.sample.dataset)
                assert isinstance(changed, Study)
                studies.append(changed)
    programs = [(one.plan.program, one.constants) for one in studies]
    traced = [(p.graph.key, [*p.arguments.values()], p.sites, constants) for p, constants in programs]
    return [_identity(one, settings["observer"]["model"]) for one in traced]


def _rule(study: Study) -> str | None:
    """A user's own rule, as the program that learns from one trial with it."""
    if _is_built_in(address := study.settings["rule"][TARGET]):
        return None
    lanes = Batch.of(study.request, (study.sample, study.plan, study.constants), "auto", None).lanes

    def learn(setup: scan.Setup, trials: Mapping[str, jax.Array]) -> Any:
        return scan.advance(study.plan, setup, scan.begin(study.plan, setup)[0], trials)

    first = {name: rows.for_lanes(slice(1))[:1] for name, rows in lanes.trials.items()}
    return _identity(_traced(learn, lanes.setup(slice(1)), first), address)


def _job_functions(study: Study) -> list[list[str]]:
    """The response models, readouts and environment that a fitting job names as FILE.py:NAME.

    The shapes of their arguments depend on the observer, so each is traced as a simulation calls it.
    """
    calls = {text: set[str]() for text in _texts(study.settings["job"]) if _ADDRESS.fullmatch(text)}

    def watched(function: Callable[..., Any], address: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            calls[address].add(_identity(_traced_call(function, arguments, keywords), address))
            return function(*arguments, **keywords)

        return call if address in calls else function

    if calls:
        with on_load.set(watched):
            _simulate_candidates(study)
    return [sorted(seen) or _source_hashes(address) for address, seen in sorted(calls.items())]


def _simulate_candidates(study: Study) -> None:
    """Errors are the job's to report. Some, such as a bandit's lack of an environment, don't stop a fit."""
    job = study.settings["job"]
    with suppress(Exception):
        options = {name: study.options[name] for name in ("engine", "reference", "seed")} | {"by": job["by"]}
        if job.get("environment"):
            options["environment"] = load_model(job["environment"])[0]
        if job.get("models") is None:
            candidates = [own_candidate(study, job["response"])]
        else:
            candidates = [*listed_candidates(study, job["models"], job["priors"], job["response"]).values()]
        for candidate in candidates:
            with suppress(Exception):
                simulate(data=study.data, **vars(candidate), **options)


def _traced_call(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    """A distribution that the function returns is known by its density and its support."""
    kinds = []

    def run(arguments: Any, keywords: Any) -> Any:
        with handlers.block(), handlers.seed(rng_seed=0):
            result = function(*arguments, **keywords)
        if isinstance(result, Distribution):
            value = jnp.zeros(result.shape(), int if result.support.is_discrete else float)
            result = {type(result).__qualname__: (result.log_prob(value), result.support(value))}
        kinds.append(str(jax.tree.structure(result)))
        return result

    return _traced(run, arguments, keywords), kinds


def _traced(function: Callable[..., Any], *arguments: Any) -> Any:
    graph, constants = Graph.of(jax.make_jaxpr(function)(*arguments))
    return graph.key, constants


def _identity(traced: Any, address: str) -> str:
    """A trace does not show what a callback into Python does, so the source stands in for that."""
    plain = _plain(traced)
    return digest([plain, _source_hashes(address) if _CALLBACK.search(repr(plain)) else []])


def _plain(value: Any) -> Any:
    """The value as nested lists of text, which are the same in every process."""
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
    """Of each file that the settings name."""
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
    """A film is read once for all of a sweep's jobs, unless its `stamp` changes."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _texts(setting: Any) -> Iterator[str]:
    if isinstance(setting, dict | list):
        for inner in setting.values() if isinstance(setting, dict) else setting:
            yield from _texts(inner)
    elif isinstance(setting, str) and setting:
        yield setting


def _files_at(pattern: str) -> list[Path]:
    """A folder stands for its files and its MODEL/CLIP.nc maps. Its other folders may be the sweep's own."""
    places = [Path(place) for place in {pattern, *glob.glob(pattern, recursive=True)}]  # noqa: PTH207
    inside = [file for place in places for file in (*place.glob("*"), *place.glob("*/*.nc"))]
    return sorted(file for file in {*places, *inside} if file.is_file())


def _is_built_in(address: str) -> bool:
    return address.startswith(f"{surprise_ppl.__name__}.")


def _source_hashes(address: str) -> list[str]:
    """Of the file that FILE.py:NAME, MODULE:NAME or MODULE.NAME is in, and of its local imports."""
    source = address.rpartition(":" if ":" in address else ".")[0]
    if _is_built_in(address):
        return []  # The version stands for these.
    if source.endswith(".py"):
        file = Path(source).expanduser()
        root = file.parent
    else:
        file, root = _file_of(source), Path.cwd()
    waiting, contents = [file], dict[Path, bytes]()
    while waiting:
        if (file := waiting.pop()) not in contents and file.suffix == ".py" and file.is_file():
            contents[file] = file.read_bytes()
            with suppress(SyntaxError):  # the job reports it, if it ever imports the file
                waiting += _imported_files(contents[file], file, root)
    return sorted(map(_hash, contents.values()))


def _file_of(module: str) -> Path:
    with suppress(ImportError, ValueError):  # the job reports a name that is wrong
        if (spec := find_spec(module)) and spec.origin:
            return Path(spec.origin)
    return Path()


def _imported_files(source: bytes, file: Path, root: Path) -> Iterator[Path]:
    """Every place under `root`, or in the file's own package, that an import in the source could mean."""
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
