"""What the command prints. Nothing is read as markup, since labels and paths are the user's own text."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from surprise_ppl.data.names import PADDING, TRIAL
from surprise_ppl.engines.model.reading import model_name

if TYPE_CHECKING:
    from surprise_ppl.experiments.jobs import Outcome
    from surprise_ppl.experiments.study.study import Study

_MOST_ROWS = 12
_LOG_WIDTH = 200
_HEADINGS = {"rmse": "RMSE", "ess": "ESS"}

shows_progress = ContextVar("shows_progress", default=True)


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def say(text: str, style: str | None = None) -> None:
    _console().print(text, style=style, soft_wrap=True)


@contextmanager
def working(description: str) -> Iterator[Callable[[int, int], None]]:
    """A bar that pulses until it is told how much is done, and of how much."""
    console = _console()
    title = TextColumn("{task.description}", markup=False)  # its first argument is a template
    columns = title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    hidden = not (console.is_terminal and shows_progress.get())
    with Progress(
        *columns, console=console, transient=True, redirect_stderr=False, disable=hidden
    ) as progress:
        task = progress.add_task(description, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


def show_study(study: Study) -> None:
    data = study.sample.dataset
    sizes = {**study.sample.sizes, TRIAL: data.sizes[TRIAL]}
    sizes = {dim: len(study.seeds) or size if dim == "seed" else size for dim, size in sizes.items()}
    trials = int((~data[PADDING]).sum()) if PADDING in data.coords else math.prod(sizes.values())
    groups = " × ".join(f"{size:,} {dim}" for dim, size in sizes.items() if dim != TRIAL)
    source = data.attrs.get("source") or data.attrs.get("task")
    say(f"data      {source}: {trials:,} trials" + (f" in {groups}" if groups else ""))
    say(f"observer  {model_name(study.request.model)}")
    for key, filled in study.filled.items():
        say(f"          {key}={filled.value}  ({filled.reason})")


def show_outcome(outcome: Outcome) -> None:
    attrs = outcome.result.attrs
    if {"rule", "reference", "engine"} <= attrs.keys():
        say(f"rule      {attrs['rule']}, {attrs['reference']} reference, {attrs['engine']} engine")
    if not outcome.headline.empty:
        show_table(outcome.headline)
    for note in outcome.notes:
        say(note)


def show_table(rows: pd.DataFrame, file: str = "summary.tsv") -> None:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for name, column in rows.items():
        heading = _HEADINGS.get(str(name), str(name).replace("_", " "))
        table.add_column(heading, justify="right" if column.dtype.kind in "iuf" else "left", overflow="fold")
    shown = np.unique(np.linspace(0, len(rows) - 1, _MOST_ROWS).round().astype(int))
    for row in rows.iloc[shown].itertuples(index=False):
        table.add_row(*map(_cell, row))
    console = _console()
    if not console.is_terminal:  # a log has no edge to fold at
        console.width = _LOG_WIDTH
    console.print(table)
    if len(shown) < len(rows):
        say(f"{len(shown)} of {len(rows)} rows; {file} has them all.")


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def show_files(folder: Path, names: Iterable[str]) -> None:
    say(f"\nSaved in {folder}", "bold")
    say("  " + "  ".join(names))
