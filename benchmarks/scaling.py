"""How time and memory grow with the work, and how long the smallest calls take.

Each size runs in a fresh process, which reports its best warm time and its peak memory (Linux only).
"""

import numpy as np

import surprise_ppl as sp
from benchmarks.timing import best_of, in_new_process, machine, print_header, print_row

PARAMS = {"prior_mean": 0.0, "prior_sd": 4.0}
SIZES = [
    ("observe", 1024, 1000),
    ("observe", 1024, 10_000),
    ("observe", 10_240, 1000),
    ("summarise", 1024, 10_000),
    ("summarise", 10_240, 10_000),
    ("summarise", 1024, 100_000),
    ("summarise", 1024, 1_000_000),
]


def measure(function, sequences, trials):
    task = sp.tasks.gaussian_jumps(trials=trials, seed=0)
    rule = sp.rules.SMiLe(np.geomspace(0.01, 1, sequences))
    extra = {"truth": {"mean_mean": "true_mean"}} if function == "summarise" else {}
    run = getattr(sp, function)
    repeats = 2 if sequences * trials > 10**8 else 4
    return best_of(lambda: run(sp.observers.gaussian, task, rule=rule, params=PARAMS, **extra), repeats)


def main():
    print_header("call", "sequences × trials", "seconds", "ns an update", "peak memory, GB")
    for function, sequences, trials in SIZES:
        seconds, memory = in_new_process(measure, function, sequences, trials)
        each = f"{seconds / (sequences * trials) * 1e9:.0f}"
        print_row(
            f"`sp.{function}`", f"{sequences:,} × {trials:,}", f"{seconds:.3g}", each, f"{memory / 1e9:.2f}"
        )

    x, params = np.random.default_rng(0).normal(size=100), {**PARAMS, "noise": 1.0}
    settings = {"rule": sp.rules.SMiLe(0.1), "params": params}
    stream = sp.Stream(sp.observers.gaussian, **settings)
    calls = {
        "`sp.observe`, 100 trials": lambda: sp.observe(sp.observers.gaussian, x, **settings),
        "`Stream.update`": lambda: stream.update(x=x[stream.trials % 100]),
    }
    print_header("warm call", "median ms")
    for name, call in calls.items():
        print_row(name, f"{np.median([best_of(call, 1) for _ in range(200)]) * 1e3:.2g}")


if __name__ == "__main__":
    print(machine())
    main()
