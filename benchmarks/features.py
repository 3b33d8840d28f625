"""Every feature on a small and a large input, from Python and from the command (Linux only).

Each row is a new process with no compiled programs cached. `python -m benchmarks.features WORD` runs the rows
whose names contain the word.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import surprise_ppl as sp
from benchmarks.timing import in_new_process, machine, peak_memory, print_header, print_row, timed
from benchmarks.video import encode
from surprise_ppl import observers, rules

LOCATION = {"prior_mean": 0.0, "prior_sd": 12.0}
FITTED = {"rule": rules.SMiLe(dist.LogNormal(-1.5, 1.5)), "response": sp.responses.Estimate("before")}
TRUTH = {"response_noise": 1.0, "degrees": 4.0}


def jumps(sequences, trials):
    return sp.tasks.gaussian_jumps(trials, seed=range(sequences)).rename(seed="subject")


def observing(model, rule, sequences, trials, **settings):
    if model is observers.transitions:
        task, params = sp.tasks.roving(trials, classes=4, seed=range(sequences))[["x"]], {"classes": 4}
    else:
        task, params = jumps(sequences, trials), LOCATION
    return partial(sp.observe, model, task, rule=rule, params=params, **settings)


def table(subjects, trials, responses=False):
    task = people(subjects, trials) if responses else jumps(subjects, trials)
    rows = task[["x", *["response"] * responses]].reset_coords(drop=True).to_dataframe()
    rows.to_csv(path := f"{subjects}x{trials}.csv")
    return path


def people(subjects, trials):
    return sp.simulate(observers.gaussian, jumps(subjects, trials), **FITTED, params=LOCATION, truth=TRUTH)


def fitting(subjects, trials, **settings):
    return partial(
        sp.fit, observers.gaussian, people(subjects, trials), **FITTED, params=LOCATION, **settings
    )


def comparing(subjects, trials):
    fit = fitting(subjects, trials, method="map")()
    return partial(sp.compare, {"one": fit, "other": fit.copy()})


def events(subjects, trials):
    result = observing(observers.gaussian, rules.SMiLe(0.1), subjects, trials)()
    result = result.assign_coords(onset=2.0 * result.trial)
    return lambda: sp.write_events(result, tempfile.mkdtemp(dir="."), task="jumps", duration=1.0)


def gradient(_, trials):
    x, params = jumps(1, trials).x.values[0], {**LOCATION, "noise": 4.0}
    run = partial(sp.trajectory, observers.gaussian, x, params=params, outputs="shannon")
    slope = jax.jit(jax.grad(lambda m: run(rule=rules.SMiLe(m))["shannon"].sum()))
    return lambda: slope(0.1).block_until_ready()


def drawing(_, trials):
    task = jumps(1, trials).squeeze()
    return partial(sp.belief_draws, observers.student_t, task, rule=rules.Leaky(0.98), params=LOCATION)


def film(frames, height):
    clip = sp.vision.demo_clip()[:frames]
    scale = height // clip.shape[1]
    encode(clip.repeat(scale, axis=1).repeat(scale, axis=2), path := Path(f"{frames}x{height}.mp4"))
    return str(path)


def gaze(clips, landings):
    rng, maps = np.random.default_rng(0), sp.vision.surprise_maps(sp.vision.demo_clip(), "frame_difference")
    limits = [maps.duration, maps.width, maps.height]

    def looks():
        rows = pd.DataFrame(rng.uniform(0, limits, (landings, 3)), columns=["time", "x", "y"])
        return rows.assign(observer=rows.index % (landings // 20)).sort_values(["observer", "time"])

    names = [f"clip{number}" for number in range(clips)]
    return partial(sp.vision.score_gaze, dict.fromkeys(names, maps), {name: looks() for name in names})


BATCHES, FEW = ((1, 300), (300, 3000)), ((1, 100), (4, 1000))
STUDIES = ((4, 100), (60, 500))
_RULES = (
    rules.Bayes(),
    rules.Leaky(0.9),
    rules.SMiLe(0.1),
    rules.VariationalSMiLe(0.1),
    rules.ChangePoint(0.02),
)
# By name: what makes the call from a size, and the two sizes.
CALLS = {
    **{
        f"`observe`, 4 × 4 transitions, `{type(rule).__name__}`": (
            partial(observing, observers.transitions, rule),
            BATCHES,
        )
        for rule in _RULES
    },
    "`observe`, Gaussian `postdictive`": (
        partial(observing, observers.gaussian, rules.SMiLe(0.1), outputs="postdictive"),
        FEW,
    ),
    "`observe`, `entropy` of a mixture": (
        partial(observing, observers.gaussian, rules.ChangePoint(0.05), outputs="entropy"),
        FEW,
    ),
    "`observe`, grid, `ChangePoint`": (partial(observing, observers.student_t, rules.ChangePoint(0.05)), FEW),
    "`observe`, particles, `SMiLe`": (
        partial(observing, observers.student_t, rules.SMiLe(0.1), engine="particles"),
        ((1, 100), (1, 500)),
    ),
    "`trajectory` under `grad`": (gradient, ((1, 300), (1, 100_000))),
    "`belief_draws`": (drawing, ((1, 50), (1, 2000))),
    "`read_trials`": (lambda *size: partial(sp.read_trials, table(*size), groups=["subject"]), BATCHES),
    "`fit`, MAP": (partial(fitting, method="map"), STUDIES),
    "`compare`": (comparing, STUDIES),
    "`write_events`": (events, STUDIES),
    "`surprise_maps` (frames × height)": (
        lambda *size: partial(sp.vision.surprise_maps, film(*size)),
        ((30, 240), (180, 1200)),
    ),
    "`score_gaze` (clips × fixations)": (gaze, ((3, 100), (50, 2000))),
}
MEASURED = """
from surprise_ppl.experiments.cli import main
assert not main()
print(open("/proc/self/status").read())
"""
TABLE = "dataset=table dataset.groups=[subject] dataset.path="
MAP = "rule.m=LogNormal(-1.5,1.5) job.sampler.method=map"
COMMANDS = {
    "`job=observe`, a table": (lambda *size: f"{TABLE}{table(*size)} rule=change_point", BATCHES),
    "`job=fit`, MAP": (
        lambda *size: f"job=fit {TABLE}{table(*size, True)} {MAP}",
        STUDIES,
    ),
    "`job=video` (frames × height)": (
        lambda *size: f"job=video job.path={film(*size)}",
        ((30, 240), (180, 1200)),
    ),
}


def time_call(name):
    make, sizes = CALLS[name]
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        small, large = (make(*size) for size in sizes)
        return [timed(call)[0] for call in (small, small, large, large)]


def time_command(line):
    """The seconds and the peak memory of the command's own process."""
    caches = {"JAX_COMPILATION_CACHE_DIR": tempfile.mkdtemp(dir=".")}
    run = partial(
        subprocess.run,
        [sys.executable, "-c", MEASURED, *line.split()],
        env=os.environ | caches,
        check=True,
        capture_output=True,
    )
    first, (second, finished) = timed(run)[0], timed(run)
    return first, second, peak_memory(finished.stdout.decode())


def spelt(size):
    return " × ".join(f"{count:,}" for count in size)


def main(word=""):
    heads = "small", "first, s", "again, s", "large", "first, s", "again, s", "peak memory, GB"

    def show(name, sizes, seconds, memory):
        times = [f"{value:.2g}" if value < 10 else f"{value:.0f}" for value in seconds]
        print_row(name, spelt(sizes[0]), *times[:2], spelt(sizes[1]), *times[2:], f"{memory / 1e9:.1f}")

    print_header("`sp.`", *heads)
    for name in (name for name in CALLS if word in name):
        show(name, CALLS[name][1], *in_new_process(time_call, name))
    print_header("`surprise-ppl`", *heads)
    for name, (make, sizes) in COMMANDS.items():
        if word in name:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                small, large = (time_command(make(*size)) for size in sizes)
            show(name, sizes, [*small[:2], *large[:2]], large[2])


if __name__ == "__main__":
    print(machine())
    main(*sys.argv[1:])
