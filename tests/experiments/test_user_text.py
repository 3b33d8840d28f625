"""A user's labels stay text in a job's tables and on its progress bars."""

import pandas as pd
import xarray as xr

from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.jobs import Outcome


def labelled_job(*_):
    table = pd.DataFrame({"subject": ["=1+1", "b", None], "@model": [-1.5, 2.0, None]})
    return Outcome(xr.Dataset(), table, table, [], tables={"subjects.tsv": table})


def test_no_table_of_a_job_holds_a_formula(command, tmp_path, monkeypatch):
    monkeypatch.setattr("surprise_ppl.experiments.running.call_target", labelled_job)
    command("experiment=gaussian hydra.run.dir=run")
    for name in ("summary.tsv", "subjects.tsv"):
        lines = (tmp_path / "run" / name).read_text().splitlines()
        assert lines == ["subject\t'@model", "'=1+1\t-1.5", "b\t2.0", "n/a\tn/a"]


def test_a_progress_bar_may_have_braces_in_its_title(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    with terminal.working("SMiLe{fast}") as progress:
        progress(1, 2)
    assert "SMiLe{fast}" in capsys.readouterr().out
