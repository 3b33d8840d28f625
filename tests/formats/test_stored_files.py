"""Files of every released format version must keep opening, whole. Never regenerate them."""

from pathlib import Path

from numpy.testing import assert_allclose

import surprise_ppl as sp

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
