"""What the benchmarks share."""

import platform
import time
from importlib.metadata import version
from pathlib import Path

import jax

from surprise_ppl.drivers.batching.devices import cores


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def best_of(function, repeats=5):
    return min(timed(function)[0] for _ in range(repeats))


def machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.machine())
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "numba", "numpy", "scipy"))
    return f"{processor}, {cores()} cores, {jax.devices()[0].device_kind}; {versions}"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
