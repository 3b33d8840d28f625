"""What the benchmarks share."""

import multiprocessing
import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import jax

from surprise_ppl.drivers.devices import cores


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def best_of(function, repeats=5):
    return min(timed(function)[0] for _ in range(repeats))


def peak_memory(status):
    """In bytes, from a process's /proc status. getrusage would report the peak that it inherited."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def _with_peak_memory(function, *arguments):
    return function(*arguments), peak_memory(Path("/proc/self/status").read_text())


def in_new_process(function, *arguments):
    """The function's result, and that process's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak_memory, function, *arguments).result()


def machine(libraries=("jax", "numba", "numpy", "scipy")):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.machine())
    versions = ", ".join(f"{name} {version(name)}" for name in libraries)
    return f"{processor}, {cores()} cores, {jax.devices()[0].device_kind}; {versions}"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
