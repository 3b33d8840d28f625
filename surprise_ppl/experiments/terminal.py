"""Text, tables and progress bars. Nothing is read as markup, since labels and paths are the user's own."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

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
    """Show a progress bar, which pulses until the yielded function is called with (done, total)."""
    console = _console()
    title = TextColumn("{task.description}", markup=False)  # Its first argument is a template.
    columns = title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    hidden = not (console.is_terminal and shows_progress.get())
    with Progress(
        *columns, console=console, transient=True, redirect_stderr=False, disable=hidden
    ) as progress:
        task = progress.add_task(description, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


def show_table(rows: pd.DataFrame, file: str = "summary.tsv") -> None:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for name, column in rows.items():
        heading = _HEADINGS.get(str(name), str(name).replace("_", " "))
        table.add_column(heading, justify="right" if column.dtype.kind in "iuf" else "left", overflow="fold")
    shown = np.unique(np.linspace(0, len(rows) - 1, _MOST_ROWS).round().astype(int))
    for row in rows.iloc[shown].itertuples(index=False):
        table.add_row(*map(_cell, row))
    console = _console()
    if not console.is_terminal:  # A log file has no width at which to wrap.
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


@contextmanager
def stages(title: str = "") -> Iterator[Callable[[str, int, int], None]]:
    """Show a progress bar for each stage of a fit in turn."""
    with ExitStack() as bars:
        shown = {"": bars.enter_context(working(f"{title}Compiling"))}

        def progress(stage: str, done: int, total: int) -> None:
            if stage not in shown:
                bars.close()
                shown.clear()
                shown[stage] = bars.enter_context(working(title + stage))
            shown[stage](done, total)

        yield progress
