import numpy as np
import pytest
import xarray as xr

import surprise_ppl as sp
from surprise_ppl.experiments.prepare import omitted_scales


def filled(model, x, params=None, **columns):
    data = xr.Dataset({name: (("run", "trial"), np.atleast_2d(v)) for name, v in {"x": x, **columns}.items()})
    return {
        name: scale.value for name, scale in omitted_scales(model, data, dict(data), params or {}).items()
    }


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-13, 0), (1e12, 0), (1e-2, 1e9)])
def test_noise_ignores_jumps_outliers_gaps_and_scale(scale, offset):
    x = sp.tasks.gaussian_jumps(20_000, hazard=0.01, noise=2.0).x.values
    x[::500], x[7::50] = 1e6, np.nan
    scales = filled(sp.observers.gaussian, offset + scale * x)
    assert scales["noise"] / scale == pytest.approx(2, rel=0.05)
    assert (scales["prior_mean"] - offset) / scale == pytest.approx(np.nanmedian(x), abs=0.01)
    assert 10 < scales["prior_sd"] / scale < 20


def test_steps_between_sequences_are_not_noise():
    x = np.random.default_rng(0).normal(1000 * np.arange(5000)[:, None], 1, (5000, 2))
    assert filled(sp.observers.gaussian, x)["noise"] == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("sd", [0.3, 0.6, 2])
def test_rounded_data(sd):
    x = np.random.default_rng(0).normal(0, sd, 5000).round()
    assert filled(sp.observers.gaussian, x)["noise"] == pytest.approx(x.std(), rel=0.45)


@pytest.mark.parametrize("x", [[0, 0, 0], [3e-9] * 3, [5.0], [0] * 50 + [1] * 50, [[1, 1], [4, 4]]])
def test_data_with_no_noise_get_positive_scales(x):
    scales = filled(sp.observers.gaussian_unknown_variance, x)
    assert 0 < scales["prior_noise"] <= scales["prior_sd"] < np.inf


def test_what_is_given_is_left_alone():
    assert list(filled(sp.observers.gaussian, [1, 2], {"prior_sd": [1, 2]}, noise=[1, 1])) == ["prior_mean"]
    assert filled(lambda x, noise: None, [1, 2]) == {}


def test_the_poisson_prior_has_the_mean_intensity():
    x, exposure = [6, np.nan, 14], [1, 100, 3]
    assert filled(sp.observers.poisson, x, exposure=exposure) == {"shape": 1, "rate": 0.2}
    assert filled(sp.observers.poisson, x, {"shape": 3}, exposure=exposure) == {"rate": 0.6}
    assert filled(sp.observers.poisson, x, {"rate": 2, "exposure": 5}) == {"shape": 4}
    assert filled(sp.observers.poisson, [0, 0, 0, 0]) == {"shape": 1, "rate": 4}


def test_classes():
    assert filled(sp.observers.transitions, [0, 2, np.nan, 1]) == {"classes": 3}
    with pytest.warns(UserWarning, match="never holds 0"):
        assert filled(sp.observers.categorical, [1, 2, 3]) == {"classes": 4}


@pytest.mark.parametrize(
    ("dataset", "filled"),
    [
        ("volatile_gaussian dataset.noise=5", {"prior_mean": 0, "prior_sd": 1}),
        ("volatile_categorical dataset.concentration=0.01 dataset.hazard=0", {"classes": 5}),
        ("maze dataset.side=3", {"rooms": 9}),
        ("oddball", {}),
        ("roving dataset.classes=3", {"classes": 3}),
    ],
)
def test_each_task_is_a_dataset_with_its_own_observer_and_scales(command, dataset, filled):
    done = command(f"dataset={dataset} dataset.trials=20 rule=bayes outputs=shannon job=summarise")
    assert ": 20 trials\n" in done.out
    assert "RMSE" in done.out
    for name, value in filled.items():
        assert f"observer.{name}={value}" in done.out
