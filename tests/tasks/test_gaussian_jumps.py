import numpy as np
import pytest
import xarray as xr
from scipy import stats

import surprise_ppl as sp


def test_draws_follow_the_stated_distributions():
    task = sp.tasks.gaussian_jumps(20_000, hazard=0.1, noise=3.0, low=5.0, high=45.0, seed=range(10))
    mean, change = task.true_mean.values, task.change.values
    assert not change[:, 0].any()
    assert np.array_equal(np.diff(mean) != 0, change[:, 1:])
    assert stats.binomtest(change.sum(), change[:, 1:].size, 0.1).pvalue > 1e-3
    assert stats.kstest(mean[change], stats.uniform(5, 40).cdf).pvalue > 1e-3
    assert stats.kstest((task.x.values - mean).ravel(), stats.norm(0, 3).cdf).pvalue > 1e-3
    assert (task.noise, task.attrs["start_mean"], task.attrs["start_sd"]) == (3, 25, 3)
    assert sp.tasks.truths(task)["mean"].name == "true_mean"


def test_a_sequence_depends_on_its_own_seed_alone():
    several = sp.tasks.gaussian_jumps(300, seed=[7, 2, 11])
    assert several.x.dims == ("seed", "trial")
    xr.testing.assert_identical(
        several.sel(seed=2).isel(trial=slice(100)), sp.tasks.gaussian_jumps(100, seed=2)
    )
    assert not np.isin(several.x.sel(seed=7), several.x.sel(seed=11)).any()


@pytest.mark.parametrize(("hazard", "means"), [(0, 1), (1, 50)])
def test_extreme_hazards(hazard, means):
    assert len(np.unique(sp.tasks.gaussian_jumps(50, hazard=hazard).true_mean)) == means


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("trials", 0),
        ("trials", 2.5),
        ("hazard", 1.1),
        ("hazard", [0.1]),
        ("noise", 0),
        ("noise", np.nan),
        ("low", -np.inf),
        ("high", -20),
        ("seed", -1),
        ("seed", None),
        ("seed", []),
        ("seed", [1, 1]),
        ("seed", "one"),
    ],
)
def test_bad_parameters_are_named(name, value):
    with pytest.raises(sp.InputError, match=f"task's {name} must be"):
        sp.tasks.gaussian_jumps(**{name: value})
