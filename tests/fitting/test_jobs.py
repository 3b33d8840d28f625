from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import surprise_ppl as sp
from tests.experiments.conftest import command  # noqa: F401
from tests.fitting.cases import delta_rule, reports

DATA = reports(np.repeat([[0.2], [0.35], [0.5], [0.7], [0.4]], 2, axis=1))
LINE = (
    "dataset=table dataset.path=t.csv dataset.groups=[subject,run] observer.prior_mean=0 observer.prior_sd=5 "
    "observer.noise=5 job.response.noise=3 job.response.degrees=inf job.sampler.method=map hydra.run.dir=r"
)


@pytest.fixture
def run(command):  # noqa: F811
    data = DATA.assign(jump=DATA["trial"] % 5 == 0)
    data.to_dataframe().reset_index().drop(columns="trial").to_csv("t.csv", index=False)
    return lambda line, **options: command(f"{LINE} {line}", **options)


@pytest.mark.costly
def test_fit(run):
    finished = run("job=fit rule=delta 'rule.rate=Beta(2, 3)' job.change=jump", figures=True)
    assert "rate_median" in finished.out and not finished.err
    assert {file.stem for file in Path("r").glob("*.png")} == {"parameters", "responses", "learning_rates"}
    grid = np.linspace(0, 1, 201)
    squares = (DATA.response.values - delta_rule(DATA.x.values, grid[:, None, None])) ** 2
    assert_allclose(pd.read_table("r/estimates.tsv")["rate"], grid[squares.sum((2, 3)).argmin(0)], atol=0.02)
    assert sp.fitted(sp.load("r"))["params"] == {"prior_mean": 0, "prior_sd": 5, "noise": 5}


@pytest.mark.slow
def test_compare_and_recover(run):
    run("job=compare 'job.models=[smile,delta,{rule:delta,name:late,response:{timing:after}}]'", figures=True)
    assert sp.load("r")["winner"].values.tolist() == ["Delta"] * 5
    assert pd.read_table("r/summary.tsv")["model"][0] == "Delta"
    assert (
        pd.read_table("r/summary.tsv")["frequency"].idxmax() == 0 and Path("r/model_selection.png").exists()
    )
    run("job=fit rule=delta 'rule.rate=Beta(2,3)' hydra.run.dir=f")
    run("job=recover job.models=[delta,smile] job.truth.Delta=f hydra.run.dir=s", figures=True)
    recovery = sp.load("s")
    assert_allclose(recovery["truth"].sel(model="Delta", parameter="rate"), sp.load("f")["estimates"]["rate"])
    assert np.diag(recovery["confusion"]).min() >= 0.6 and Path("s/recovery.png").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("job=fit 'rule.m=LogNorml(0,1)'", "Did you mean 'LogNormal'"),
        ("job=fit 'rule.m=LogNormal(0,-1)'", "not a valid prior"),
        ("job=fit 'rule.m=LogNormal(a,1)'", "cannot read"),
        ("job=fit job.response.kind=choice", "is not a setting of kind=choice"),
        ("job=compare job.models=[smile,delt]", "Did you mean 'delta'"),
        ("job=compare job.models=[smile,smile]", "twice"),
    ],
)
def test_mistakes(run, line, message):
    (error,) = run(line, succeeds=False).err.splitlines()
    assert message in error


@pytest.mark.slow
def test_covariates_and_groups(run):
    table = pd.read_csv("t.csv")
    table["age"] = table["subject"].map({"s0": 20, "s1": 30, "s2": 40, "s3": 50, "s4": 33})
    table.assign(old=table["age"] > 35).to_csv("t.csv", index=False)
    design = "rule=delta 'rule.rate=Beta(2,3)' job.covariates.rate=age job.sampler.draws=100"
    run(f"job=fit {design} job.group=old")
    assert_allclose(sp.load("r")["posterior"]["rate_age_slope"].mean(), 0.073, atol=0.015)
    assert "old" in pd.read_table("r/learning_rate_by_error.tsv")
    run(f"job=recover {design} job.truth.rate_age_slope=0.1 hydra.run.dir=s")
    assert pd.read_table("s/effects.tsv")["effect_truth"].tolist() == pytest.approx([0.1])


@pytest.mark.slow
def test_several_responses(command):  # noqa: F811
    DATA.assign(rt=1 + DATA["x"] ** 2).to_dataframe().reset_index().drop(columns="trial").to_csv(
        "t.csv", index=False
    )
    command(
        "job=fit dataset=table dataset.path=t.csv dataset.groups=[subject,run] rule=delta rule.rate=0.4 "
        "job.response.response.kind=estimate job.response.rt.kind=linear job.response.rt.predictors=x_lag1 "
        "job.sampler.method=map job.sampler.draws=50 job.pooling=complete hydra.run.dir=r"
    )
    assert {"rt_noise", "response_noise", "slope_x_lag1"} < set(sp.load("r")["posterior"].data_vars)
