import shlex
from typing import NamedTuple

import pytest

from surprise_ppl.experiments.cli import main


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in an empty folder. Figures are drawn only on request."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)

    def run(line, figures=False, succeeds=True):
        status = main([*shlex.split(line), *["save.figures=false"] * (not figures)])
        finished = Finished(status, *capsys.readouterr())
        assert (status == 0) == succeeds, finished.err
        return finished

    return run
