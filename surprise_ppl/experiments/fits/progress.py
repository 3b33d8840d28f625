"""A fit's progress on the terminal."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from surprise_ppl.experiments import terminal
from surprise_ppl.fitting.threads import Progress


@contextmanager
def stages(title: str = "") -> Iterator[Progress]:
    """A bar for each stage in turn."""
    with ExitStack() as bars:
        shown = {"": bars.enter_context(terminal.working(f"{title}Compiling"))}

        def progress(stage: str, done: int, total: int) -> None:
            if stage not in shown:
                bars.close()
                shown.clear()
                shown[stage] = bars.enter_context(terminal.working(title + stage))
            shown[stage](done, total)

        yield progress
