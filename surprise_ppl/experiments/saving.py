"""A run's folder: its files, written so that none is overwritten."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from surprise_ppl.errors import InputError

RESULTS, SCORES, SUMMARY, CONFIG = "results.nc", "scores.nc", "summary.tsv", "config.yaml"

type Writer = Callable[[Path], object]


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
