from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import surprise_ppl as sp
from surprise_ppl.experiments.jobs import observing

LINE = (
    "job=diagnose observer=bernoulli rule=bayes dataset=table dataset.path=t.csv dataset.groups=[subject] "
    "job.sequence.subject=02 job.trial=3"
)


@pytest.fixture(autouse=True)
def _table(command):
    Path("t.csv").write_text("subject,x\n01,0\n" + "".join(f"02,{x}\n" for x in (1, 1, 0, 1, 0, 0)))


@pytest.mark.costly
def test_the_draws_their_summary_the_plots_and_the_check(command):
    finished = command(f"{LINE} hydra.run.dir=r", figures=True)
    assert "NUTS agrees with the conjugate engine on the belief after subject 02, trial 3" in finished.out
    assert not finished.err and {file.stem for file in Path("r").glob("*.png")} == {
        "trace",
        "rank",
        "prior_posterior",
    }
    assert_allclose(pd.read_table("r/check.tsv").engine, [4 / 6, (8 / 252) ** 0.5])  # Beta(4, 2)
    draws = sp.load("r")
    assert draws["posterior"].p.shape == (4, 1000) and sp.check_engine(draws).agrees.all()
    assert_allclose(pd.read_table("r/summary.tsv")["mean"], draws["posterior"].p.mean())
    assert_allclose(draws["posterior"].p.mean(), 4 / 6, atol=0.02)


def test_a_wrong_engine_fails_the_command_and_keeps_the_evidence(command, monkeypatch):
    def with_a_wrong_mean(*arguments, **options):
        tree = sp.belief_draws(*arguments, **options)
        tree["engine"]["p_mean"] = tree["engine"]["p_mean"] + 0.05
        return tree

    monkeypatch.setattr(observing, "belief_draws", with_a_wrong_mean)
    (error,) = command(f"{LINE} hydra.run.dir=r", succeeds=False).err.splitlines()
    assert "NUTS disagrees" in error and "'mean of p'" in error
    assert pd.read_table("r/check.tsv").agrees.tolist() == [False, True]
    for _ in range(2):
        assert "NUTS disagrees" in command(f"-m {LINE} hydra.sweep.dir=s", succeeds=False).err
    assert sp.load("s")["all/posterior"].p.shape == (4, 1000)
