"""Compiling a fit's functions once, and reporting progress as they run on every core."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from surprise_ppl.drivers.batching.kernels import COMPILER_OPTIONS
from surprise_ppl.sampling.montecarlo.threads import on_every_core

type Progress = Callable[[str, int, int], None]  # the stage, the steps done in it, and the steps in all


def silent(stage: str, done: int, total: int) -> None:
    pass


@functools.cache
def jitted(function: Callable[..., Any]) -> Any:
    return jax.jit(function, compiler_options=COMPILER_OPTIONS)


def compiled(function: Callable[..., Any], *arguments: Any) -> Callable[[Any], Any]:
    """As a function of its last argument. Threads that met it uncompiled would each compile it."""
    return functools.partial(jitted(function).lower(*arguments).compile(), *arguments[:-1])


def counter(stage: str, total: int, progress: Progress) -> Callable[[int], None]:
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
    """`on_every_core`, counting each item as a step of the `stage`."""
    count = counter(stage, len(items), progress)

    def run(item: Any) -> Any:
        result = jax.device_get(function(item))
        count(1)
        return result

    return on_every_core(run, items, stopped)
