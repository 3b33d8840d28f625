import os
import shlex
import subprocess
import sys
from typing import NamedTuple

import jax  # noqa: F401  # loaded by the command, it would keep the command's cache for all later tests
import pytest

from surprise_ppl.experiments.cli import main


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def no_deprecated_use_of_hydra(monkeypatch):
    monkeypatch.setenv("HYDRA_DEPRECATION_WARNINGS_AS_ERRORS", "1")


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


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture
def start(tmp_path, monkeypatch, caches):
    """Starts a command line as a process, which is ended with the test."""
    monkeypatch.chdir(tmp_path)
    processes = []

    def run(line, before="", **environment):
        script = f"{before}\nfrom surprise_ppl.experiments.cli import main\nraise SystemExit(main())"
        shared = {"XDG_CACHE_HOME": caches, "PYTHONPYCACHEPREFIX": caches, "PYTHONDONTWRITEBYTECODE": ""}
        process = subprocess.Popen(
            [sys.executable, "-c", script, *shlex.split(line), "save.figures=false"],
            env=os.environ | shared | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield run
    for process in processes:
        process.kill()
        process.wait()
