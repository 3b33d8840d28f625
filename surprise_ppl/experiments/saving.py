"""A run's folder: the names of its files, none of which is ever overwritten."""

from collections.abc import Callable, Iterable
from pathlib import Path

from surprise_ppl.errors import InputError

RESULTS, SCORES, SUMMARY, CONFIG = "results.nc", "scores.nc", "summary.tsv", "config.yaml"

type Writer = Callable[[Path], object]


def taken_names(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if (folder / name).exists()]


def require_free(folder: Path) -> None:
    if taken := taken_names(folder, (RESULTS, CONFIG)):
        raise InputError(
            f"{folder} already holds {taken[0]}, and a run overwrites nothing. "
            "Choose another hydra.run.dir, or leave it out for a new folder."
        )


def finished_results(folder: Path) -> Path | None:
    """A whole result that a failed job left in a folder of its own, perhaps under a temporary name."""
    patterns = (f"*{RESULTS}", ".*.partial")
    return next((file for name in patterns for file in folder.glob(name)), None)
