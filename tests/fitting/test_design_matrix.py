"""What may be a factor's levels, and which sequences may share parameters."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import surprise_ppl as sp
from surprise_ppl.responses import Linear
from tests.fitting.cases import reports, tracker

pytestmark = pytest.mark.filterwarnings("ignore::surprise_ppl.DrawsWarning")


@pytest.mark.parametrize("ages", [[21.5, 34.25, 60.0, 21.5, 34.25, 60.0], [19, 20, 21, 22, 23, 24]])
def test_amounts_do_not_become_levels(settings, ages):
    data = reports(np.full((6, 1), 0.4)).assign(age=("subject", ages))
    options = {**settings, "effects": {"rate": "age"}, "method": "map", "draws": 20}
    with pytest.raises(sp.InputError, match=r"'age' holds amounts.*categories="):
        sp.fit(tracker, data, **options)


def channels(dim="channel"):
    """Two channels whose slopes on surprise are 3 and −3."""
    rng = np.random.default_rng(0)
    x = xr.DataArray(rng.random((3, 80)) < 0.2, dims=("subject", "trial"))
    shannon = -stats.bernoulli.logpmf(x, (x.values.cumsum(axis=1) - x.values + 1) / np.arange(2, 82))
    signal = shannon[..., None] * [3, -3] + rng.normal(0, 0.1, (3, 80, 2))
    return xr.Dataset({"x": x, "response": (("subject", "trial", dim), signal)}, {dim: ["Cz", "Pz"]})


@pytest.mark.parametrize(
    ("data", "by"),
    [
        (channels(), "subject"),
        (xr.broadcast(channels("sensor"))[0].transpose("sensor", ...), "subject"),
        (channels("latency").isel(subject=0), None),
    ],
)
def test_channels_are_not_pooled_as_runs(data, by):
    with pytest.raises(sp.InputError, match="along which the stimuli are the same"):
        sp.fit(sp.observers.bernoulli, data, rule=sp.rules.Bayes(), response=Linear(), by=by)


@pytest.mark.slow
def test_channels_may_have_their_own_slopes_and_runs_may_repeat_a_sequence():
    options = {"rule": sp.rules.Bayes(), "response": Linear(degrees=np.inf), "method": "map", "draws": 20}
    effects = {"slope_shannon": "channel", "intercept": "channel"}
    fit = sp.fit(sp.observers.bernoulli, channels(), **options, effects=effects)
    assert_allclose(fit["estimates"]["slope_shannon"], [[3, -3]] * 3, atol=0.05)
    repeated = channels("run").isel(run=[0, 0]).assign_coords(run=[1, 2])
    assert_allclose(
        sp.fit(sp.observers.bernoulli, repeated, **options)["estimates"]["slope_shannon"], 3, atol=0.05
    )


@pytest.mark.slow
def test_numbers_that_name_conditions_or_groups_are_levels(settings):
    data = reports(np.full((6, 3), 0.4)).assign(
        dose=("run", [0.5, 2.0, 8.0]),
        site=("subject", [1.0, 2, 3, 1, 2, 3]),
        grade=("subject", [10, 10, 20, 20, 40, 40], {"categories": [10, 20, 40]}),
    )
    fit = sp.fit(
        tracker, data, **settings, effects={"rate": ["dose", "site", "grade"]}, method="map", draws=20
    )
    contrasts = [fit["posterior"][f"{name}_contrast"].values.tolist() for name in ("dose", "site", "grade")]
    assert contrasts == [[2, 8], [2, 3], [20, 40]]
