"""One command for each public data set."""

from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from numpy.testing import assert_allclose
from scipy import stats

import surprise_ppl as sp


def test_helicopter(command, shared):
    root = shared / "data/mcguire2014_helicopter"
    command(f"experiment=helicopter 'dataset.path={root}' hydra.run.dir=r")
    table = pd.read_table("r/trials.tsv")
    source = pd.concat(map(pd.read_table, sorted(root.rglob("*_events.tsv"))))
    assert len(table) == 15_358 and table.subject.nunique() == 32
    prior_sd = yaml.safe_load(Path("r/config.yaml").read_text())["observer"]["prior_sd"]
    sd_before = table.mean_sd.shift().where(table.trial > 0, prior_sd)
    predictive = stats.norm(table.prediction, np.hypot(sd_before, source["outcome noise"].values))
    assert_allclose(table.shannon, -predictive.logpdf(source["current outcome"]), rtol=1e-9)


def test_oddball(command, shared):
    command(f"experiment=oddball 'dataset.path={shared}/data/delorme2020_oddball' rule=bayes hydra.run.dir=r")
    result = sp.load("r")
    assert result["class"].values.tolist() == ["noise", "oddball", "standard"]
    events = pd.read_table(min((shared / "data/delorme2020_oddball").rglob("*_events.tsv")))
    tones = events.value[events.trial_type == "stimulus"].str.split("_").str[0].values
    counts = 1 + pd.crosstab(tones[:-1], tones[1:]).values
    assert_allclose(result.p_mean[0, 0, len(tones) - 1], counts / counts.sum(axis=1, keepdims=True))


def test_well_log(command, shared):
    command(f"dataset=table 'dataset.path={shared}/data/well_log/well_log.txt' hydra.run.dir=r")
    result = sp.load("r")
    assert np.array_equal(result.x, np.loadtxt(shared / "data/well_log/well_log.txt"))
    noise = yaml.safe_load(Path("r/config.yaml").read_text())["observer"]["noise"]
    assert_allclose(noise, np.median(np.abs(np.diff(result.x))) / stats.norm.ppf(0.75) / 2**0.5, rtol=1e-3)
    assert np.isfinite(result.confidence_corrected).all() and 0.1 < result.gamma.median() < 0.3
