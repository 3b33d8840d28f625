"""A job's identity: its settings, its observer's source, its data and the package's version."""

import ast
import glob
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import surprise_ppl
from surprise_ppl.experiments.digests import digest
from surprise_ppl.experiments.groups import TARGET
from surprise_ppl.experiments.jobs import Workplace
from surprise_ppl.experiments.study.study import Study


def fingerprint(study: Study | Workplace) -> str:
    """Where the job runs has no say, so it can be resumed with another launcher or device."""
    settings = {key: value for key, value in study.settings.items() if key != "device"}
    if isinstance(study, Workplace):
        read = {key: value for key, value in settings["job"].items() if key != "store"}
        return digest([settings, list(_file_stamps(read)), surprise_ppl.__version__])
    addresses = [settings["observer"]["model"], *(settings[group][TARGET] for group in ("job", "rule"))]
    sources: list[Any] = [_source_hashes(address) for address in addresses]
    # A job's own settings may name files too: a custom response, an environment, or an earlier fit.
    sources += [_source_hashes(text) for text in _texts(settings["job"]) if ".py:" in text]
    sources += [list(_file_stamps(truth)) for truth in [settings["job"].get("truth")] if truth]
    return digest([settings, sources, _data_hashes(study.sample.dataset), surprise_ppl.__version__])


def _file_stamps(setting: Any) -> Iterator[tuple[str, int, int]]:
    """The size and age of each file that the settings name. Films are too large to hash."""
    for text in _texts(setting):
        with suppress(OSError, RuntimeError):  # most settings are not paths
            for file in _files_at(str(Path(text).expanduser())):
                yield str(file), file.stat().st_size, file.stat().st_mtime_ns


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


def _data_hashes(data: xr.Dataset) -> dict[str, list[str]]:
    hashes = {}
    for name, variable in data.variables.items():
        values = variable.values
        content = (
            repr(values.tolist()).encode() if values.dtype.kind in "OT" else np.asarray(values).tobytes()
        )
        hashes[str(name)] = [str((variable.dims, values.shape, values.dtype)), _hash(content)]
    return hashes


def _source_hashes(address: str) -> list[str]:
    """Of the file that FILE.py:NAME, MODULE:NAME or MODULE.NAME is in, and of its local imports."""
    source = address.rpartition(":" if ":" in address else ".")[0]
    if source.partition(".")[0] == surprise_ppl.__name__:
        return []  # the version stands for these
    if source.endswith(".py"):
        file, root = Path(source), Path(source).parent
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
