"""Running one compiled function on every core, and reporting its progress."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from surprise_ppl.drivers.devices import COMPILER_OPTIONS, cores

type Progress = Callable[[str, int, int], None]  # It takes the stage, the steps done, and the steps in all.


def silent(stage: str, done: int, total: int) -> None:
    pass


@functools.cache
def jitted(function: Callable[..., Any]) -> Any:
    return jax.jit(function, compiler_options=COMPILER_OPTIONS)


def compiled(function: Callable[..., Any], *arguments: Any) -> Callable[[Any], Any]:
    """Compile now, as a function of the last argument. Otherwise each thread would compile it."""
    return functools.partial(jitted(function).lower(*arguments).compile(), *arguments[:-1])


def counter(stage: str, total: int, progress: Progress) -> Callable[[int], None]:
    """A function that any thread can call to add steps to the stage's progress."""
    lock, done = threading.Lock(), 0

    def count(steps: int) -> None:
        nonlocal done
        with lock:
            done += steps
            progress(stage, done, total)

    count(0)
    return count


def in_threads(
    function: Callable[[Any], Any],
    items: Sequence[Any],
    stage: str = "",
    progress: Progress = silent,
    stopped: threading.Event | None = None,
) -> list[Any]:
    """Map the function over the items in float64, and count each item as a step of the `stage`.

    `stopped` is set on the way out, so that a long item can end soon after an interruption.
    """
    count = counter(stage, len(items), progress)

    def run(item: Any) -> Any:
        with jax.enable_x64(True):  # The setting is local to a thread.
            result = jax.device_get(function(item))
        count(1)
        return result

    pool = ThreadPoolExecutor(cores())
    try:
        return list(pool.map(run, items))
    finally:
        if stopped:
            stopped.set()
        pool.shutdown(cancel_futures=True)
