"""What the command computes and saves, against formulas worked out here."""

import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import yaml
from numpy.testing import assert_allclose
from scipy import signal, stats

import surprise_ppl as sp
from surprise_ppl.experiments.config import CONF

OBSERVER = """
import numpyro, numpyro.distributions as dist

def drift(x=None, noise=1.0, start=0.0):
    mean = numpyro.sample("mean", dist.Normal(start, 2.0))
    numpyro.sample("x", dist.Normal(mean, noise), obs=x)
"""


def poster_smile(outcomes, m, noise):
    """The belief's mean, from 0, when the belief is as wide as the noise."""
    means = [0.0]
    for x in outcomes:
        surprise = (x - means[-1]) ** 2 / (2 * noise**2)
        means.append(means[-1] + np.sqrt(m * surprise / (1 + m * surprise)) * (x - means[-1]))
    return np.array(means[1:])


def rmse(estimates, truth):
    return np.sqrt(np.mean((estimates - np.asarray(truth)) ** 2))


def saved(folder, name="config.yaml"):
    return yaml.safe_load(Path(folder, name).read_text())


def test_the_default_job_compares_smile_with_delta_rules(command):
    out = command("dataset.trials=3000 seed=5", figures=True).out
    (folder,) = Path("runs").iterdir()
    result, task = sp.load(folder), sp.tasks.gaussian_jumps(3000, seed=5)
    smile = rmse(poster_smile(task.x.values, 0.1, 4), task.true_mean)
    rates = np.arange(1, 101) / 100
    deltas = [rmse(signal.lfilter([rate], [1, rate - 1], task.x), task.true_mean) for rate in rates]
    assert_allclose(result.rmse, smile, rtol=1e-8)
    assert_allclose(result.delta_rmse.sel(delta_rate=rates), deltas, rtol=1e-8)
    assert_allclose(pd.read_table(folder / "summary.tsv").rmse, [smile, *deltas], rtol=1e-8)
    assert f"Delta(rate={rates[np.argmin(deltas)]:g}), the best" in out
    assert "SMiLe(m=0.1) beats all 100" in out and f": {min(deltas) - smile:.3g} (95% interval" in out
    assert str(folder) in out and saved(folder, "versions.yaml")["seed"] == 5
    files = "config.yaml error.png results.nc summary.tsv trials.png trials.tsv versions.yaml"
    assert sorted(file.name for file in folder.iterdir()) == files.split()


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("dataset.trials=3000 rule.m=0.0001", "SMiLe(m=0.0001) loses"),
        ("dataset.trials=3000 rule.m=[0.0001,0.1]", "SMiLe(m=0.1) beats"),
        ("dataset.trials=200", "do not tell"),
    ],
)
def test_the_verdict_follows_the_numbers(command, line, verdict):
    assert verdict in command(f"experiment=smile_vs_delta {line}").out


def test_lists_sweep_and_the_observer_may_be_wrong_about_the_task(command):
    command("rule.m=[0.03,0.3] observer.noise=[2,4] seed=[1,2] dataset.trials=50 units=bits hydra.run.dir=r")
    result = sp.load("r")
    assert result.shannon.dims == ("m", "noise", "seed", "trial")
    task = sp.tasks.gaussian_jumps(50, seed=[1, 2])
    means = np.array([poster_smile(x, 0.3, 4) for x in task.x.values])
    assert_allclose(result.mean_mean.sel(m=0.3, noise=4), means, rtol=1e-8)
    first = -stats.norm(0, np.hypot(4, 2)).logpdf(task.x[:, 0]) / np.log(2)
    assert_allclose(result.shannon.sel(m=0.03, noise=2, trial=0), first)
    summary = pd.read_table("r/summary.tsv").set_index(["m", "noise"])
    assert_allclose(summary.rmse[0.3, 4], rmse(means, task.true_mean), rtol=1e-8)
    assert_allclose(summary.shannon[0.03, 4], result.shannon.values[0, 1].mean())


def test_a_saved_config_repeats_the_run_from_any_folder(command, monkeypatch):
    values = np.random.default_rng(0).normal(1e6, 300, 40)
    pd.DataFrame({"outcome": values, "note": "${a}"}).to_csv("données (1).csv", index=False)
    out = command(
        "observer=gaussian rule=smile rule.m=0.3 dataset=table 'dataset.path=données (1).csv' "
        r"+dataset.columns.x=outcome 'dataset.where.note=\${a}' hydra.run.dir=runs/mine"
    ).out
    observer = saved("runs/mine")["observer"]
    assert all(f"observer.{name}={observer[name]} " in out for name in ("prior_mean", "prior_sd", "noise"))
    predictive = stats.norm(observer["prior_mean"], np.hypot(observer["prior_sd"], observer["noise"]))
    assert_allclose(pd.read_table("runs/mine/trials.tsv").shannon[0], -predictive.logpdf(values[0]))
    monkeypatch.chdir("runs")
    assert "observer.noise" not in command("mine/config.yaml hydra.run.dir=again").out
    xr.testing.assert_equal(sp.load("again"), sp.load("mine/results.nc"))


def test_a_run_overwrites_nothing(command):
    command("rule=bayes dataset.trials=50 hydra.run.dir=mine")
    before = {file: file.read_bytes() for file in Path("mine").iterdir()}
    assert "already holds" in command("rule=smile hydra.run.dir=mine", succeeds=False).err
    assert "not empty" in command("-m rule=smile,bayes hydra.sweep.dir=mine", succeeds=False).err
    assert {file: file.read_bytes() for file in Path("mine").iterdir()} == before

    Path("trials.tsv").write_text("x\n1.5\n2.5\n")
    assert (
        "trials.tsv" in command("dataset=table dataset.path=trials.tsv hydra.run.dir=.", succeeds=False).err
    )
    assert Path("trials.tsv").read_text() == "x\n1.5\n2.5\n" and not Path("config.yaml").exists()
    with pytest.raises(sp.InputError, match=r"not a finished run.*'mine'"):
        sp.load(".")


@pytest.mark.parametrize("address", ["drifts.py:drift", "drifts:drift"])
def test_a_custom_observer(command, address):
    Path("drifts.py").write_text(OBSERVER)
    command(
        f"observer=custom observer.model={address} observer.noise=3 observer.params.start=7 rule=bayes "
        "outputs=prediction dataset.trials=50 hydra.run.dir=r"
    )
    result = sp.load("r")
    before = np.cumsum([0, *result.x.values[:-1]])
    assert list(result.data_vars) == ["prediction"]
    assert_allclose(result.prediction, (7 / 4 + before / 9) / (1 / 4 + np.arange(50) / 9))


def test_the_summary_has_the_mean_size_of_prediction_errors(command):
    command(
        "rule=bayes outputs=[prediction,absolute_error,squared_error] dataset.trials=50 save.figures=false "
        "hydra.run.dir=r"
    )
    errors = (sp.load("r").x - sp.load("r").prediction).values
    summary = pd.read_csv("r/summary.tsv", sep="\t")
    assert list(summary) == ["absolute_error", "squared_error"]
    assert_allclose(summary.iloc[0], [np.abs(errors).mean(), (errors**2).mean()])


def test_table_options_a_fixed_vector_and_labels_that_look_like_markup(command):
    Path("t.csv").write_text(
        "My study\nwho;tone;level\nA;[/b];0,5\nA;hi;0,5\nA;=lo;1,5\nA;=lo;0,5\nB;=lo;0,5\nB;high;0,5\nend;;\n"
    )
    line = (
        "observer=categorical rule=bayes dataset=table dataset.path=t.csv dataset.columns.x=tone "
        "dataset.groups=[who] dataset.where.level=0.5 dataset.recode.x={hi:high} dataset.header=2 "
        "dataset.footer=1 dataset.decimal=, dataset.blank_rows=skip"
    )
    assert "observer.classes=3  (for '=lo', '[/b]', 'high')" in command(line).out
    command(f"{line} observer.concentration={{fixed:[1,2,3]}} hydra.run.dir=r")
    table = pd.read_table("r/trials.tsv")
    assert table.x.tolist() == ["[/b]", "high", "'=lo", "'=lo", "high"]
    assert_allclose(np.exp(-table.shannon), [2 / 6, 3 / 7, 1 / 8, 1 / 6, 3 / 7])


def test_an_encoding_and_rows_between_trials(command):
    Path("t.csv").write_text("kind,x\n" + "Kreuz,\nTon,é\nKreuz,\nTon,a\n" * 3, encoding="cp1252")
    line = "observer=transitions rule=bayes dataset=table dataset.path=t.csv"
    assert "dataset.encoding=cp1252" in command(line, succeeds=False).err
    line += " dataset.encoding=cp1252"
    assert "dataset.where=" in command(line, succeeds=False).err
    command(f"{line} dataset.where.kind=Ton hydra.run.dir=r")
    assert_allclose(
        np.exp(-pd.read_table("r/trials.tsv").shannon), [np.nan, 1 / 2, 1 / 2, 2 / 3, 2 / 3, 3 / 4]
    )


def test_an_unknown_variance_gets_the_prior_reference(command):
    assert (
        "reference=prior"
        in command("observer=gaussian_unknown_variance dataset.trials=50 hydra.run.dir=r").out
    )
    assert saved("r")["reference"] == sp.load("r").attrs["reference"] == "prior"


@pytest.mark.slow
def test_an_engine_takes_settings_and_particles_report_their_errors(command):
    line = "engine=particles engine.draws=1024 rule=bayes outputs=shannon dataset.trials=6"
    out = command(f"{line} seed=[4,3] hydra.run.dir=both").out
    command(f"{line} seed=4 hydra.run.dir=one")
    both, one = sp.load("both"), sp.load("one")
    assert 100 < both.ess.max() <= 1024 and saved("both")["engine"] == {"name": "particles", "draws": 1024}
    assert_allclose(both.shannon.sel(seed=4), one.shannon, rtol=1e-12)
    assert "ESS" in out and f"at most: shannon {both.shannon_se.mean():.2g}" in out

    Path("t.csv").write_text("x\n" + "1.5\n2.5\n4\n" * 2)
    table = line.replace("dataset.trials=6", "dataset=table dataset.path=t.csv")
    command(f"-m {table} seed=1,2 hydra.sweep.dir=s")
    first, second = sp.load("s")["all"].shannon
    assert 0 < abs(first - second).max() < 0.1


@pytest.mark.slow
def test_the_error_of_an_angle_takes_the_short_way_round(command):
    command(
        "observer=von_mises observer.period=100 observer.concentration=16 rule=leaky outputs=mean_mean "
        "engine=grid engine.tolerance=1e-5 dataset.trials=20 dataset.low=-3 dataset.high=-1 hydra.run.dir=r"
    )
    result = sp.load("r")
    assert result.mean_mean.max() > 90
    signed = np.where(result.mean_mean > 50, result.mean_mean - 100, result.mean_mean)
    assert_allclose(pd.read_table("r/summary.tsv").rmse, rmse(signed, result.true_mean))


@pytest.mark.parametrize("name", sp.observers.__all__)
def test_each_built_in_observer_has_a_config_with_its_arguments(name):
    config = saved(CONF / "observer", f"{name}.yaml")
    assert config.pop("model") == f"surprise_ppl.observers:{name}"
    assert set(config) == set(inspect.signature(getattr(sp.observers, name)).parameters) - {"x", "previous"}


def test_help_loads_no_numerical_library(tmp_path):
    words = [sys.executable, "-X", "importtime", "-m", "surprise_ppl.experiments", "--help"]
    finished = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "hydra" in imported and not imported & {"jax", "numpy", "xarray", "matplotlib"}
    assert "rule: bayes, change_point, custom, delta" in finished.stdout and not list(tmp_path.iterdir())


def test_events_subjects_and_runs_from_the_command(command):
    rows = ["cue,a,1", "press,left,0", "cue,b,0", "press,right,0", "press,left,0", "cue,b,1", "press,left,0"]
    lines = [f"7,{row},1.5,-2" for row in rows]
    Path("t.csv").write_text("\n".join(["subject,trial_type,value,new,left,right", *lines]))
    Path("people.csv").write_text("subject,noise\n3,9\n7,2\n")
    line = (
        "observer=gaussian rule=bayes dataset=table dataset.path=t.csv dataset.groups=[subject] "
        "dataset.events=[cue,press] dataset.subjects=people.csv dataset.new_run=new "
        """"dataset.columns.x='{press_value}'" observer.prior_mean=0 observer.prior_sd=1"""
    )
    assert "dataset.repeated=first" in command(line, succeeds=False).err
    command(f"{line} dataset.repeated=first hydra.run.dir=r")
    table = pd.read_table("r/trials.tsv")
    assert table[["run", "x", "noise"]].values.tolist() == [[1, 1.5, 2], [1, -2, 2], [2, 1.5, 2]]
    assert_allclose(table.shannon[[0, 2]], -stats.norm.logpdf(1.5, 0, 5**0.5))
