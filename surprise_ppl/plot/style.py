"""What all figures share: colours, text, legends and saving."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from surprise_ppl.errors import InputError

type Destination = str | PathLike[str] | BytesIO | None  # a buffer takes SVG

# Okabe and Ito's palette, which stays distinct in the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GREY = "#666666"
_LONGEST_LABEL = 32
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "savefig.dpi": 150,
    "svg.hashsalt": "",  # the same figure is the same file
    "text.usetex": False,
    "text.parse_math": True,
}


@contextmanager
def new_figure(size: tuple[float, float], path: Destination) -> Iterator[Figure]:
    """Yield a new figure. It is then saved to `path`, or without one is left to pyplot to show."""
    with mpl.rc_context(_STYLE):
        if path is None:
            from matplotlib import pyplot

            yield pyplot.figure(figsize=size, layout="constrained")
            return
        figure = Figure(figsize=size, layout="constrained")
        if isinstance(path, BytesIO):
            yield figure
            figure.savefig(path, format="svg", metadata={"Date": None})
            return
        file = Path(path).expanduser()
        if not file.parent.is_dir():
            raise InputError(f"Cannot write {file}: the folder {file.parent} does not exist.")
        yield figure
        figure.savefig(file)


def short_text(value: object) -> str:
    """A coordinate's value, short enough for a label."""
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def escaped(text: str) -> str:
    """Escape text, since Matplotlib reads `$` as mathematics and hides labels that start with `_`."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def tick_label(value: object) -> str:
    return escaped(short_text(value))


def set_title(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=9)


def add_legend(axes: Axes, title: str = "") -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(1.005, 1), title=escaped(title), alignment="left")
