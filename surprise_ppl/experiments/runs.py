"""A run's folder: writing it, and opening it again."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path

import xarray as xr

from surprise_ppl.data import read_netcdf
from surprise_ppl.errors import InputError, listed

RESULTS, CONFIG = "results.nc", "config.yaml"

type Writer = Callable[[Path], object]


def load(path: str | PathLike[str]) -> xr.Dataset:
    """The results of a finished run, from its folder or its `results.nc`."""
    place = Path(path).expanduser()
    if place.is_dir() and not (place / RESULTS).is_file():
        inner = sorted(file.parent.name for file in place.glob(f"*/{RESULTS}"))
        hint = f" Choose one of the runs inside it: {listed(inner)}." if inner else ""
        raise InputError(f"{place} holds no {RESULTS}, so it is not a finished run.{hint}")
    return read_netcdf(place / RESULTS if place.is_dir() else place)


def require_free(folder: Path, names: Iterable[str] = (RESULTS, CONFIG)) -> None:
    if taken := [name for name in names if (folder / name).exists()]:
        raise InputError(
            f"{folder} already holds {taken[0]}, and a run overwrites nothing. "
            "Choose another hydra.run.dir, or leave it out for a new folder."
        )


def write_run(folder: Path, config: str, files: Mapping[str, Writer]) -> None:
    """Writes the config and then the files, in order."""
    folder.mkdir(parents=True, exist_ok=True)
    require_free(folder, [*files, CONFIG])
    # Of two runs that get this far at once, only one can create the file.
    (folder / CONFIG).touch(exist_ok=False)
    try:
        (folder / CONFIG).write_text(config, encoding="utf-8")
        for name, write in files.items():
            write(folder / name)
    finally:
        if not (folder / RESULTS).exists():
            for name in (*files, CONFIG):
                (folder / name).unlink(missing_ok=True)
