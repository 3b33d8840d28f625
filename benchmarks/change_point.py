"""`sp.observe` under ChangePoint with 5 components, beside MP20 in threaded Numba.

Both give the belief's mean after every trial. With room for every trial, the baseline must agree with
the exact filter. Times are the best of several warm runs.
"""

from functools import partial

import numpy as np

import surprise_ppl as sp
from benchmarks import numba_message_passing as baseline
from benchmarks.timing import best_of, machine, print_header, print_row, timed

HAZARD, PUBLISHED_COMPONENTS, CHECKED_TRIALS = 0.01, 20, 100
SHAPES = {"1,024 × 1,000": (1024, 1000), "1,024 × 8,000": (1024, 8000), "1 × 100,000": (1, 100_000)}


def gaussian(sequences, trials):
    task = sp.tasks.volatile_gaussian(trials, HAZARD, noise=1.0, seed=list(range(sequences)))
    params = {"prior_mean": 0.0, "prior_sd": 1.0, "noise": 1.0}
    ours = partial(sp.observe, sp.observers.gaussian, params=params, outputs="mean_mean")
    return task[["x"]], task.true_mean, ours, lambda xs, kept: baseline.gaussian(xs, HAZARD, kept, 1.0, 1.0)


def categorical(sequences, trials):
    task = sp.tasks.volatile_categorical(trials, HAZARD, concentration=1.0, seed=list(range(sequences)))
    ours = partial(sp.observe, sp.observers.categorical, params={"classes": 5}, outputs="p_mean")
    return task[["x"]], task.true_p, ours, lambda xs, kept: baseline.categorical(xs, HAZARD, kept, 1.0, 5)


def compare(data, truth, ours, theirs):
    """For each of the two, seconds a trial and the mean squared error; and our first call's seconds."""
    head = data.isel(seed=slice(1), trial=slice(CHECKED_TRIALS))
    (exact,) = ours(head, rule=sp.rules.ChangePoint(HAZARD, None)).data_vars.values()
    np.testing.assert_allclose(theirs(np.ascontiguousarray(head.x), CHECKED_TRIALS + 1), exact, atol=1e-9)

    xs = np.ascontiguousarray(data.x)
    runs = lambda: ours(data, rule=sp.rules.ChangePoint(HAZARD)), lambda: theirs(xs, PUBLISHED_COMPONENTS)
    first_call, result = timed(runs[0])
    errors = [((means - truth.values) ** 2).sum() / xs.size for means in (*result.values(), runs[1]())]
    return [best_of(run, 3 if xs.size > 2e6 else 7) / xs.size for run in runs], errors, first_call


def main():
    print_header(
        "task", "sequences × trials", "ns a trial", "Numba MP20", "× Numba", "error / MP20's", "first call, s"
    )
    for size, shape in SHAPES.items():
        for make in (gaussian, categorical):
            (ours, theirs), errors, first_call = compare(*make(*shape))
            times = (f"{seconds * 1e9:,.0f}" for seconds in (ours, theirs))
            gain, error = f"{theirs / ours:.1f}", f"{float(errors[0] / errors[1]):.3f}"
            print_row(make.__name__, size, *times, gain, error, f"{first_call:.1f}")


if __name__ == "__main__":
    print(machine())
    main()
