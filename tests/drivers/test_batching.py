"""Summaries, streaming to disk, memory limits and devices."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import surprise_ppl as sp
from surprise_ppl.observers import bernoulli, categorical, gaussian
from surprise_ppl.rules import Delta, Leaky, SMiLe

PARAMS = {"prior_mean": 0.0, "prior_sd": 4.0}
TRUTH = {"mean_mean": "true_mean"}


@pytest.mark.parametrize(("trials", "seeds"), [(300, 40), (20_000, 2)], ids=["wide", "long"])
def test_summaries_match_a_linear_filter(trials, seeds):
    task = sp.tasks.gaussian_jumps(trials=trials, seed=range(seeds))
    summary = sp.summarise(gaussian, task, rule=Delta([0.2, 0.6]), params=PARAMS, truth=TRUTH)
    assert summary["mse"].dims == ("rate", "seed")
    assert (summary["trials"] == trials).all()
    for rate in (0.2, 0.6):
        estimate = lfilter([rate], [1, rate - 1], task["x"])
        error = task["x"].values - np.pad(estimate[:, :-1], ((0, 0), (1, 0)))
        log_score = -0.5 * (error**2 / 32 + np.log(64 * np.pi)).mean(axis=1)
        assert_allclose(
            summary["mse"].sel(rate=rate), ((estimate - task["true_mean"]) ** 2).mean("trial"), rtol=1e-11
        )
        assert_allclose(summary["log_score"].sel(rate=rate), log_score, rtol=1e-11)
        assert_allclose(summary["gamma"].sel(rate=rate), rate)


def test_summaries_count_only_observed_trials():
    table = pd.DataFrame({"run": [1, 1, 1, 2], "x": [1, np.nan, 1, 0]})
    summary = sp.summarise(bernoulli, sp.read_trials(table, groups=["run"]), outputs="p_mean")
    assert list(summary.data_vars) == ["trials", "log_score", "p_mean"]
    assert_array_equal(summary["trials"], [2, 1])
    assert_allclose(summary["p_mean"], [(2 / 3 + 3 / 4) / 2, 1 / 3])


def test_a_vectors_error_is_summed_over_its_elements():
    data = xr.Dataset({"x": ("trial", [0]), "p": ("class", [1.0, 0.0, 0.0]), "q": ("pair", [0.5, 0.5])})
    settings = {"params": {"classes": 3}}
    assert_allclose(sp.summarise(categorical, data, truth={"p_mean": "p"}, **settings)["mse"], 0.25 + 2 / 16)
    with pytest.raises(ValueError, match=r"p_mean has shape \(3,\), but its truth has \(2,\)"):
        sp.summarise(categorical, data, truth={"p_mean": "q"}, **settings)
    with pytest.raises(ValueError, match="p_mean has several values"):
        sp.summarise(categorical, data, outputs="p_mean", **settings)


def test_summaries_take_flat_memory():
    def peak(trials):
        x = np.zeros(trials)
        tracemalloc.start()
        sp.summarise(bernoulli, x, rule=Leaky(np.linspace(0.5, 1, 256)), outputs="shannon")
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    # Both lengths are past that at which tiles stop growing. How many are in flight at once varies.
    peak(40_000)  # compiling takes memory too
    assert peak(400_000) < 2 * peak(40_000)


def test_a_stored_result_is_the_same_result(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"run": rng.integers(7, size=3000), "x": rng.choice(["=a", "b/c", "d"], 3000)})
    settings = {"rule": SMiLe(np.geomspace(0.01, 1, 50)), "params": {"classes": 3}}
    trials, path = sp.read_trials(table, groups=["run"]), tmp_path / "big.nc"
    with sp.observe(categorical, trials, store=path, **settings) as stored:
        xr.testing.assert_identical(stored, sp.observe(categorical, trials, **settings))
    with pytest.raises(ValueError, match="exists already"):
        sp.observe(categorical, trials, store=path, **settings)


def test_a_failed_run_stores_nothing(tmp_path):
    with pytest.raises(ValueError, match="trial 1000"):
        sp.observe(bernoulli, [0] * 1000 + [2], store=tmp_path / "result.nc")
    assert not list(tmp_path.iterdir())


def test_a_result_that_cannot_fit_is_refused_with_its_size(tmp_path):
    settings = {"rule": Leaky(np.linspace(0, 1, 10**6)), "outputs": "shannon"}
    with pytest.raises(ValueError, match=r"would take 80,000.0 GB.*`store`.*sp.summarise"):
        sp.observe(bernoulli, np.zeros(10**7), **settings)
    with pytest.raises(ValueError, match=r"would take 80,000.0 GB, and its disk"):
        sp.observe(bernoulli, np.zeros(10**7), store=tmp_path / "result.nc", **settings)


def test_an_absent_device_is_an_error():
    with pytest.raises(ValueError, match="no TPU here"):
        sp.observe(bernoulli, [1], device="tpu")
    with pytest.raises(ValueError, match="Did you mean 'gpu'"):
        sp.observe(bernoulli, [1], device="gpus")


SHARDED = """
import sys, jax, numpy as np, surprise_ppl as sp
from surprise_ppl.drivers.scan import Faults

assert len(jax.local_devices(backend="cpu")) == 4
used, check = set(), Faults.first
def record(faults, *others):
    used.update(faults.codes.devices() if isinstance(faults.codes, jax.Array) else ())
    return check(faults, *others)
Faults.first = record

task = sp.tasks.gaussian_jumps(trials=int(sys.argv[2]), seed=range(int(sys.argv[3])))
params = {"prior_mean": 0.0, "prior_sd": 4.0}
rule = sp.rules.SMiLe([0.1, 1.0])
result = sp.observe(sp.observers.gaussian, task, rule=rule, params=params, device="cpu", engine=sys.argv[4])
assert len(used) == 4, used
np.save(sys.argv[1], result["gamma"].values)
"""


@pytest.mark.parametrize(
    ("trials", "seeds", "engine"),
    [(200, 21, "auto"), (9000, 1, "auto"), pytest.param(20, 3, "grid", marks=pytest.mark.slow)],
)
@pytest.mark.costly
def test_sharding_over_virtual_devices_changes_nothing(tmp_path, trials, seeds, engine):
    path, environment = tmp_path / "gamma.npy", {**os.environ, "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run(
        [sys.executable, "-c", SHARDED, path, str(trials), str(seeds), engine], env=environment, check=True
    )
    task = sp.tasks.gaussian_jumps(trials=trials, seed=range(seeds))
    assert_allclose(
        np.load(path), sp.observe(gaussian, task, rule=SMiLe([0.1, 1.0]), params=PARAMS)["gamma"], atol=1e-10
    )
