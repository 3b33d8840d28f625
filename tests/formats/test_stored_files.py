"""Files of every released format version must keep opening, whole. Never regenerate them."""

import functools
import gzip
import shutil
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import surprise_ppl as sp
from surprise_ppl.experiments.cli import main
from surprise_ppl.rules import Bayes, ChangePoint, SMiLe
from tests.engines import quadrature

HERE = Path(__file__).parent


def test_results_of_version_1():
    """Tones b, a, b in run 1 and a in run 2, under Leaky with retentions 0 and 1."""
    result = sp.load(HERE / "results_1.nc")
    assert result["p_mean"].dims == ("retention", "run", "trial", "class")
    assert result["class"].values.tolist() == ["a", "b"]
    assert result["x"].sel(run=1).values.tolist() == ["b", "a", "b"]
    assert result["padding"].values.tolist() == [[False] * 3, [False, True, True]]
    assert_allclose(
        result["p_mean"].sel(run=1, **{"class": "b"}), [[2 / 3, 1 / 3, 2 / 3], [2 / 3, 2 / 4, 3 / 5]]
    )
    assert (result.attrs["rule"], result["shannon"].attrs["units"]) == ("Leaky(retention=[0, 1])", "nats")


def test_a_stream_of_version_1():
    """It has seen the tones a, b, a under Bayes."""
    stream = sp.Stream.load(HERE / "stream_1.json", sp.observers.transitions)
    assert stream.trials == 3
    assert_allclose(stream.update("b")["p_mean"], [[1 / 4, 3 / 4], [2 / 3, 1 / 3]])


def assert_is_the_sweep_of_tones(sweep):
    """Subject a hears 1, 0, 1 and subject b hears 0, 0, under Bayes and Leaky with retentions 0 and 1."""
    assert set(sweep.children) == {"rule=bayes", "rule=leaky"} and sweep.attrs["missing"] == []
    remembering = [[1 / 2, 1 / 3, 1 / 2], [1 / 2, 2 / 3, np.nan]]
    assert_allclose(np.exp(-sweep["rule=bayes"]["shannon"]), remembering)
    assert_allclose(np.exp(-sweep["rule=leaky"]["shannon"].sel(retention=1)), remembering)
    assert sweep["rule=leaky"]["rt|ms"].sel(subject="a").values.tolist() == [510, 480, 495]
    assert sweep["rule=leaky"].attrs["job"] == {"rule": "leaky"}


def test_a_sweep_of_version_1():
    sweep = sp.load(HERE / "sweep_1")
    assert_is_the_sweep_of_tones(sweep)
    for node in sweep.children.values():
        stored = xr.load_dataset(Path(node.attrs["folder"], "results.nc"))
        assert len(node.variables) == len(stored.variables)


def test_a_sweep_of_version_1_runs_again_beside_its_old_jobs(tmp_path, monkeypatch, capsys):
    """Another version may give other numbers, so none of its jobs is reused, and none is lost."""
    monkeypatch.chdir(shutil.copytree(HERE, tmp_path / "copy"))
    (old,) = Path("sweep_1/history").iterdir()
    before = {file: file.read_bytes() for file in Path("sweep_1").glob("*/*/*")}
    words = sp.load("sweep_1").attrs["command"].replace("'", "").split()[1:]
    assert main(words) == 0 and "finished before" not in capsys.readouterr().out
    assert main(words) == 0 and "2 finished before" in capsys.readouterr().out
    assert len(list(Path("sweep_1/jobs").iterdir())) == 4
    assert all(file.read_bytes() == content for file, content in before.items())
    for folder in ("sweep_1", old):
        assert_is_the_sweep_of_tones(sp.load(folder))


def heavy(x=None, scale=1.0):
    numpyro.sample("x", dist.StudentT(4, numpyro.sample("mean", dist.Normal(0, 3)), scale), obs=x)


@pytest.mark.parametrize(
    ("name", "rule", "tolerance"),
    [
        ("grid", SMiLe(0.3), 1e-6),
        pytest.param("regimes", ChangePoint(0.1), 1e-6, marks=pytest.mark.slow),
        pytest.param("particles", Bayes(), 0.03, marks=pytest.mark.engines),
    ],
)
def test_streams_of_version_1_on_nodes(name, rule, tolerance, tmp_path):
    """They have seen 1, 2.5 and −0.5."""
    path = tmp_path / "stream.json"
    path.write_bytes(gzip.decompress((HERE / f"stream_1_{name}.json.gz").read_bytes()))
    nodes, weights = quadrature.real_line(1, 1e6)
    fits = [stats.t.logpdf(x, 4, nodes) for x in (1, 2.5, -0.5, 3)]
    exact = quadrature.run(nodes, weights, stats.norm.logpdf(nodes, 0, 3), fits, rule)
    outputs = sp.Stream.load(path, heavy).update(3.0)
    assert_allclose(outputs["shannon"], exact["shannon"][-1], atol=tolerance)
    assert_allclose(outputs["mean_mean"], exact["mean"][-1], atol=tolerance)
    if name == "grid":
        with pytest.raises(sp.InputError, match="another model"):
            sp.Stream.load(path, functools.partial(heavy, scale=1.1))
