"""The report's numbers, against SciPy's, and what it may compare."""

import base64
import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import surprise_ppl as sp

MODELS = """
import jax.numpy as jnp, numpyro, numpyro.distributions as dist

def plain(x=None):
    numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, 4.0)), 1.0), obs=x)

def logged(x=None):
    plain(jnp.log(x + 1))
"""
MARKUP = "<img src=x onerror=alert(1)>$&"


def boards(folder="s"):
    """The rows under each heading."""
    found = re.findall(
        r"<h3>(.*?)</h3>.*?<tbody>(.*?)</tbody>", Path(folder, "report.html").read_text(), re.S
    )
    return {
        unescape(title): [
            [*map(unescape, re.findall(r"<td.*?>(.*?)</td>", row))] for row in body.splitlines()
        ]
        for title, body in found
    }


def interval(values):
    return np.mean(values), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def assert_shows(cell, value, margin):
    shown = cell.split(" ± ")
    assert [*map(float, shown)] == pytest.approx(
        [value, margin], abs=0.51 * 10.0 ** -len(shown[0].partition(".")[2])
    )


def test_scores_intervals_and_best_settings(command):
    command(
        "-m rule=delta,smile rule.m=0.001,0.1,100 rule.rate=0.1,0.5 seed=range(6) "
        "dataset.trials=200 hydra.sweep.dir=s"
    )
    tree, tables = sp.load("s"), boards()
    smile, delta = tree["rule=smile"].to_dataset().sel(m=0.1), tree["rule=delta"].to_dataset().sel(rate=0.5)
    first, second = tables["Mean log predictive density of x (nats), over 1,200 trials in 6 seeds"]
    assert [first[:3], second[:3]] == [["gaussian", "SMiLe", "m=0.1"], ["gaussian", "Delta", "rate=0.5*"]]
    assert_shows(first[3], *interval(-smile.shannon.mean("trial").values))
    assert_shows(second[4], *interval((delta.shannon - smile.shannon).mean("trial").values))

    first, _ = tables["RMSE of the belief's mean, over 1,200 trials in 6 seeds"]
    mse, margin = interval(((smile.mean_mean - smile.true_mean) ** 2).mean("trial").values)
    assert_shows(first[3], mse**0.5, margin / (2 * mse**0.5))
    best = Path("s/report.html").read_text().split("<h2>")[1]
    assert best.count("<td>m=0.1</td>") == 2 and "Delta" not in best


def test_only_scores_of_the_same_thing_share_a_table(command):
    Path("m.py").write_text(MODELS)
    pd.DataFrame({"x": [0, 1, 1, 2, 0, 1]}).to_csv("t.csv", index=False)
    command(
        "-m observer=gaussian,poisson,categorical,transitions,custom observer.model=m.py:plain,m.py:logged "
        "rule=bayes outputs=shannon dataset=table dataset.path=t.csv hydra.sweep.dir=s"
    )
    assert {
        title.removeprefix("Mean log predictive "): {row[0] for row in rows}
        for title, rows in boards().items()
    } == {
        "density of x (nats), over 6 trials": {"gaussian", "plain (model=m.py:plain)"},
        "probability of x (nats), over 6 trials": {"poisson", "categorical"},
        "probability of x (nats), over 5 trials": {"transitions"},
        "logged's own function of x (nats), over 6 trials": {"logged (model=m.py:logged)"},
    }


@pytest.fixture
def marked_up(command):
    """Three subjects with unequal numbers of runs and trials, and markup in the names."""
    runs = [(1, 1, 9), (1, 2, 3), (2, 1, 5), (3, 1, 20), (3, 2, 8)]
    rows = pd.DataFrame([(s, r) for s, r, trials in runs for _ in range(trials)], columns=["subject", "run"])
    rows[MARKUP] = np.random.default_rng(0).normal(0, rows.subject)
    rows.to_csv(f"{MARKUP}.csv", index=False)
    command(
        f"-m dataset=table 'dataset.path={MARKUP}.csv' 'dataset.columns.x={MARKUP}' "
        "dataset.groups=[subject,run] rule.m=0.1,1 hydra.sweep.dir=s"
    )
    return Path("s/report.html").absolute()


def test_a_table_gets_intervals_over_subjects_and_its_labels_are_escaped(marked_up):
    ((title, (row,)),) = boards().items()
    assert title == f"Mean log predictive density of {MARKUP} (nats), over 45 trials in 3 subjects"
    shannon = sp.load("s")["all"].shannon
    best = shannon.isel(m=shannon.mean(["subject", "run", "trial"]).argmin("m"))
    residuals = (best - best.mean()).sum(["run", "trial"])
    assert_shows(
        row[3], -float(best.mean()), stats.t.ppf(0.975, 2) * float(1.5 * (residuals**2).sum()) ** 0.5 / 45
    )
    text = marked_up.read_text()
    (chart,) = re.findall(r'src="data:image/svg\+xml;base64,(.*?)"', text)
    assert text.count("<img") == 1 and "http://" not in text and b"<svg" in base64.b64decode(chart)


@pytest.mark.browser
def test_a_browser_shows_the_chart_and_takes_no_label_for_markup(marked_up, tmp_path):
    chromium = shutil.which("chromium")
    assert chromium, "Install Chromium, as .ci/run does."
    flags = (
        "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    )
    flags += " --disable-quic --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    words = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'browser'}", marked_up.as_uri()]
    document = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert document.count("<img") == 1 and "<h2>&lt;img src=x onerror=alert(1)&gt;$&amp;.csv</h2>" in document
