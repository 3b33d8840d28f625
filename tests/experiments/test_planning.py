"""Which jobs a sweep makes, and that their numbers are those of single runs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import signal

import surprise_ppl as sp
from surprise_ppl.experiments import study

MODELS = """
import numpyro, numpyro.distributions as dist

def drift(x=None, noise=4.0, start=0.0):
    numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal(start, 4.0)), noise), obs=x)

def branching(x=None, noise=4.0):
    drift(x, noise, 0.0 if noise < 3 else 10.0)
"""
SHORT = "dataset.trials=50 hydra.sweep.dir=s"


def swept(tree):
    """The dimensions of each job, but for the trials."""
    return {name: node.shannon.dims[:-1] for name, node in tree.children.items()}


def test_numbers_and_seeds_are_one_job_with_the_typed_coordinates(command):
    command(
        f"-m rule=delta rule.rate=range(0.1,0.4,0.1) observer.prior_mean=5,0,5 seed=range(3,0,-1) {SHORT}"
    )
    tree = sp.load("s")
    assert swept(tree) == {"all": ("rate", "prior_mean", "seed")}
    result = tree["all"]
    assert [result[dim].values.tolist() for dim in swept(tree)["all"]] == [[0.1, 0.2, 0.3], [5, 0], [3, 2, 1]]
    x = sp.tasks.gaussian_jumps(50, seed=2).x.values
    expected = 5 + signal.lfilter([0.3], [1, -0.7], x - 5)
    assert_allclose(result.mean_mean.sel(rate=0.3, prior_mean=5, seed=2), expected)


def test_axes_in_a_file_and_spaced_values(command):
    Path("mine.yaml").write_text(
        "defaults: [main, _self_]\nhydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n"
        "      rule: smile,delta\n      rule.m: geomspace(0.01,1,3)\n      rule.rate: linspace(0,0.3,4)\n"
    )
    command(f"mine.yaml {SHORT}")
    tree = sp.load("s")
    assert tree["rule=smile"].m.values.tolist() == [0.01, 0.1, 1]
    assert tree["rule=delta"].rate.values.tolist() == [0, 0.1, 0.2, 0.3]


def test_a_setting_goes_only_where_it_means_something(command):
    Path("t.csv").write_text("x\n" + "1.5\n2.5\n" * 25)
    command(
        f"dataset=gaussian_jumps,table -m rule=smile,bayes rule.m=0.1,1 seed=0,1 dataset.path=t.csv "
        f"dataset.hazard=0,0.5 {SHORT}"
    )
    tree = sp.load("s")
    assert swept(tree) == {
        "dataset=gaussian_jumps,dataset.hazard=0,rule=smile": ("m", "seed"),
        "dataset=gaussian_jumps,dataset.hazard=0.5,rule=smile": ("m", "seed"),
        "dataset=gaussian_jumps,dataset.hazard=0,rule=bayes": ("seed",),
        "dataset=gaussian_jumps,dataset.hazard=0.5,rule=bayes": ("seed",),
        "dataset=table,rule=smile": ("m",),
        "dataset=table,rule=bayes": (),
    }
    assert tree["dataset=table,rule=bayes"].attrs["job"] == {"dataset": "table", "rule": "bayes"}
    assert not tree["dataset=gaussian_jumps,dataset.hazard=0,rule=bayes"].change.any()


def test_paths_that_hydra_would_need_quoted(command):
    Path("été (1).csv").write_text("x\n1.5\n2\n")
    Path("b.csv").write_text("x\n7\n2\n")
    command("-m dataset=table 'dataset.path=été (1).csv,b.csv' rule=bayes hydra.sweep.dir=s")
    firsts = {name: node.x[0].item() for name, node in sp.load("s").children.items()}
    assert firsts == {"dataset.path=été (1).csv": 1.5, "dataset.path=b.csv": 7}


def test_own_observers_beside_a_built_in_one(command):
    Path("m.py").write_text(MODELS)
    command(
        "-m observer=gaussian,custom observer.model=m.py:drift,m.py:branching observer.start=1,2 "
        f"observer.noise=2,4 rule=bayes {SHORT}"
    )
    tree, custom = sp.load("s"), "observer=custom,observer.model=m.py:"
    assert swept(tree) == {
        "observer=gaussian": ("noise",),
        f"{custom}drift": ("start", "noise"),
        f"{custom}branching,observer.noise=2": (),
        f"{custom}branching,observer.noise=4": (),
    }
    assert tree["observer=gaussian"].attrs["model"] == "gaussian"
    assert [tree[f"{custom}branching,observer.noise={noise}"].prediction[0] for noise in (2, 4)] == [0, 10]


def test_observers_in_two_folders_keep_their_own_modules(command):
    for folder, start in (("a", 1.0), ("b", 2.0)):
        Path(folder).mkdir()
        Path(folder, "constants.py").write_text(f"START = {start}")
        Path(folder, "m.py").write_text(
            "from constants import START" + MODELS.replace("start=0.0", "start=START")
        )
    command(f"-m observer=custom observer.model=a/m.py:drift,b/m.py:drift rule=bayes {SHORT}")
    starts = {name: node.prediction[0].item() for name, node in sp.load("s").children.items()}
    assert starts == {"observer.model=a|m.py:drift": 1, "observer.model=b|m.py:drift": 2}


def test_what_sets_a_shape_or_a_scale_or_is_interpolated_is_not_fused(command):
    Path("t.csv").write_text("x\n0\n1\n1\n")
    table = "rule=bayes dataset=table dataset.path=t.csv"
    command(
        f"-m observer=categorical observer.classes=2,5 observer.concentration=1,2 {table} hydra.sweep.dir=c"
    )
    tree = sp.load("c")
    assert swept(tree) == dict.fromkeys(["observer.classes=2", "observer.classes=5"], ("concentration",))
    assert_allclose(
        np.exp(-tree["observer.classes=5"].shannon.sel(concentration=2)), [2 / 10, 2 / 11, 3 / 12]
    )

    command(f"-m observer=poisson observer.shape=1,9 {table} hydra.sweep.dir=p")
    assert_allclose([node.prediction[0] for node in sp.load("p").children.values()], [2 / 3] * 2, rtol=1e-3)

    command(f"-m observer.noise=2,6 observer.prior_sd=${{observer.noise}} rule=bayes {SHORT}")
    assert_allclose([node.mean_sd[0] for node in sp.load("s").children.values()], np.array([2, 6]) / 2**0.5)


@pytest.mark.parametrize("job", ["job=observe", "job.stream=true", "job=summarise"])
def test_neither_chunks_nor_order_change_the_numbers(command, monkeypatch, job):
    command(f"-m rule.m=0.1,1 seed=range(5) {SHORT}")
    whole = sp.load("s")["all"].to_dataset()
    generated, generate = [], sp.tasks.gaussian_jumps

    def gaussian_jumps(trials, hazard, noise, low, high, seed):
        generated.append(np.size(seed))
        return generate(trials, hazard=hazard, noise=noise, low=low, high=high, seed=seed)

    monkeypatch.setattr(sp.tasks, "gaussian_jumps", gaussian_jumps)
    monkeypatch.setattr(study, "PART_UPDATES", 200)
    monkeypatch.setattr(study, "BLOCK_VALUES", 30)
    command(f"-m seed=3,0,4,1,2 rule.m=1,0.1 {job} {SHORT}")
    result = sp.load("s")["all"].to_dataset()
    assert max(generated) == 2 and result.seed.values.tolist() == [3, 0, 4, 1, 2]
    result, mse = result.sortby(["m", "seed"]), (whole.mean_mean - whole.true_mean) ** 2
    if job == "job=summarise":
        assert "trial" not in result.dims
        assert_allclose(result.mse, mse.mean("trial"), rtol=1e-12)
        assert_allclose(result.log_score, -whole.shannon.mean("trial"), rtol=1e-12)
    else:
        xr.testing.assert_allclose(result, whole, rtol=1e-12)
        assert set(result.coords) == set(whole.coords) and result.shannon.attrs == whole.shannon.attrs
    summary = pd.read_table("s/summary.tsv").sort_values("m")
    assert_allclose(summary.rmse, mse.mean(["seed", "trial"]) ** 0.5, rtol=1e-12)
    assert_allclose(summary.gamma, whole.gamma.mean(["seed", "trial"]), rtol=1e-12)


def test_a_streamed_run_has_its_figure(command):
    command("job.stream=true rule.m=[0.1,1] dataset.trials=50 hydra.run.dir=r", figures=True)
    names = "config.yaml results.nc summary.tsv trials.png trials.tsv versions.yaml"
    assert sorted(file.name for file in Path("r").iterdir()) == names.split()
    assert_allclose(pd.read_table("r/trials.tsv").shannon, sp.load("r").shannon.values.ravel())


def test_what_cannot_fit_is_refused_with_its_size_and_the_way_out(command):
    line = "-m rule.m=linspace(0.1,1,100) seed=range(2000) dataset.trials=1000000"
    (error,) = command(line, succeeds=False).err.splitlines()
    assert "11,250.0 GB" in error and "job.stream=true" in error and "job=summarise" in error
    assert "the disk has" in command(f"{line} job.stream=true", succeeds=False).err
