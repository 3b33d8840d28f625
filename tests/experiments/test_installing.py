"""The command outside the checkout, in a fresh environment."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def uv(*words):
    subprocess.run(["uv", *map(str, words)], cwd=ROOT, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_default_job_runs_when_installed(source, tmp_path):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        uv("build", "--out-dir", tmp_path / "dist")
        (package,) = (tmp_path / "dist").glob("*.whl")
    uv("venv", "--python", sys.executable, tmp_path / "venv")
    uv("pip", "install", "--python", tmp_path / "venv", package)
    finished = subprocess.run(
        [tmp_path / "venv/bin/surprise-ppl"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "beats all 100 fixed delta rules" in finished.stdout
    words = [tmp_path / "venv/bin/surprise-ppl", "-m", "rule.m=0.1,1", "save.figures=false"]
    subprocess.run(words, cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("runs/sweep-*/report.html"))) == 1
    refused = subprocess.run([*words, "hydra/launcher=slurm"], cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 1 and "surprise-ppl[slurm]" in refused.stderr
    assert len(list(tmp_path.glob("runs/*/*.png"))) == 2
