"""`sp.observe` under SMiLe, beside a NumPy + `brentq` loop and threaded Numba.

All three compute the surprise, γ and the prediction for every trial, and must agree to 1e-7. Times are
the best of several warm runs. The NumPy loop is timed on the first 1,000 trials of one sequence.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xarray as xr

import surprise_ppl as sp
from benchmarks import numba_smile, numpy_smile
from benchmarks.timing import best_of, machine, print_header, print_row, timed

M = 0.1
OUTPUTS = ["confidence_corrected", "gamma", "prediction"]
NUMPY_TRIALS = 1000
HAZARD = 0.05


class Workload(NamedTuple):
    model: Callable
    params: dict
    data: dict  # arrays of (sequences, trials), in the order that the baselines take them
    baseline: str
    settings: tuple


def regimes(rng, shape):
    """For each trial, the number of the last trial on which the world changed."""
    return np.maximum.accumulate((rng.random(shape) < HAZARD) * np.arange(shape[1]), axis=1)


def normal(rng, shape):
    means = np.take_along_axis(rng.uniform(-20, 20, shape), regimes(rng, shape), axis=1)
    params = {"prior_mean": 0.0, "prior_sd": 10.0, "noise": 4.0}
    return Workload(sp.observers.gaussian, params, {"x": rng.normal(means, 4)}, "normal", (10.0, 4.0))


def favoured_classes(rng, shape, classes):
    favourite = np.take_along_axis(rng.integers(classes, size=shape), regimes(rng, shape), axis=1)
    return np.where(rng.random(shape) < 0.5, favourite, rng.integers(classes, size=shape))


def beta(rng, shape):
    return Workload(sp.observers.bernoulli, {}, {"x": favoured_classes(rng, shape, 2)}, "dirichlet", (1, 2))


def dirichlet(rng, shape):
    data = {"x": favoured_classes(rng, shape, 15)}
    return Workload(sp.observers.categorical, {"classes": 15}, data, "dirichlet", (1, 15))


def maze(rng, shape):
    # One seed at a time, since each comes with a true matrix for every trial.
    walks = [sp.tasks.maze(shape[1], seed=seed)[["x", "room"]] for seed in range(shape[0])]
    data = {name: np.stack([walk[name].values for walk in walks]) for name in ("x", "room")}
    return Workload(sp.observers.maze, {"rooms": 16}, data, "dirichlet", (16, 15))


WORKLOADS = {"Normal": normal, "Beta": beta, "Dirichlet, 15 classes": dirichlet, "maze": maze}
SHAPES = {"1,024 × 1,000": (1024, 1000), "1,024 × 8,000": (1024, 8000), "1 × 100,000": (1, 100_000)}


def compare(work):
    """Seconds a trial for each method, and the first call's seconds."""
    dataset = xr.Dataset({name: (("sequence", "trial"), values) for name, values in work.data.items()})
    arrays = list(work.data.values())
    if work.baseline == "dirichlet" and len(arrays) == 1:
        arrays.append(np.zeros_like(arrays[0]))
    runs = {
        "ours": lambda: sp.observe(
            work.model, dataset, rule=sp.rules.SMiLe(M), params=work.params, outputs=OUTPUTS
        ),
        "numba": lambda: getattr(numba_smile, work.baseline)(*arrays, M, *work.settings),
        "numpy": lambda: getattr(numpy_smile, work.baseline)(
            *(array[0, :NUMPY_TRIALS] for array in arrays), M, *work.settings
        ),
    }
    first_call, ours = timed(runs["ours"])
    for name, compiled, looped in zip(OUTPUTS, runs["numba"](), runs["numpy"](), strict=True):
        if ours[name].ndim < compiled.ndim:  # Bernoulli's prediction is that of the second class
            compiled, looped = compiled[..., 1], looped[..., 1]
        np.testing.assert_allclose(ours[name][:64], compiled[:64], rtol=1e-7, atol=1e-7)
        np.testing.assert_allclose(ours[name][0, :NUMPY_TRIALS], looped, rtol=1e-7, atol=1e-7)
    trials = {"ours": arrays[0].size, "numba": arrays[0].size, "numpy": NUMPY_TRIALS}
    return {
        name: best_of(run, 3 if trials[name] > 2e6 else 7) / trials[name] for name, run in runs.items()
    }, first_call


def main():
    print_header(
        "belief", "sequences × trials", "ns a trial", "Numba", "NumPy", "× Numba", "× NumPy", "first call, s"
    )
    for size, shape in SHAPES.items():
        for name, make in WORKLOADS.items():
            seconds, first_call = compare(make(np.random.default_rng(0), shape))
            times = (f"{value * 1e9:,.0f}" for value in seconds.values())
            gains = f"{seconds['numba'] / seconds['ours']:.1f}", f"{seconds['numpy'] / seconds['ours']:,.0f}"
            print_row(name, size, *times, *gains, f"{first_call:.1f}")


if __name__ == "__main__":
    print(machine())
    main()
