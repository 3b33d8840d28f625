"""Running one compiled function on every core."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from surprise_ppl.drivers.batching.devices import cores


def on_every_core(
    function: Callable[[Any], Any], items: Iterable[Any], stopped: threading.Event | None = None
) -> list[Any]:
    """In float64. `stopped` is set on the way out, so that a long item can end soon after an interruption."""

    def run(item: Any) -> Any:
        with jax.enable_x64(True):  # the setting is local to a thread
            return jax.device_get(function(item))

    pool = ThreadPoolExecutor(cores())
    try:
        return list(pool.map(run, items))
    finally:
        if stopped:
            stopped.set()
        pool.shutdown(cancel_futures=True)
