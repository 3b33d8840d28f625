"""Response models written as functions, and the kinds of likelihood that they give."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import surprise_ppl as sp
from surprise_ppl.responses import Custom, Estimate
from tests.fitting.cases import (
    checked,
    reports,
    tracker,
)

pytestmark = pytest.mark.filterwarnings("ignore::surprise_ppl.DrawsWarning")


def with_repeats(prediction, previous_response):
    chance = jnp.where(jnp.isnan(previous_response), 0, 0.3)
    parts = [dist.Delta(jnp.nan_to_num(previous_response)), dist.Normal(prediction, 3.0)]
    weights = dist.Categorical(jnp.stack([chance, 1 - chance]))
    return dist.MixtureGeneral(weights, parts, support=dist.constraints.real)


class Sticky(dist.Normal):
    """The same by hand, with a point mass at 1."""

    def log_prob(self, value):
        return jnp.where(jnp.isclose(value, 1.0), np.log(0.3), np.log(0.7) + super().log_prob(value))


class Slider(dist.Normal):
    def log_prob(self, value):
        return jnp.where(value >= 6, jnp.log(1 - self.cdf(6)), super().log_prob(value))


def spiked(width):
    return lambda prediction: dist.MixtureSameFamily(
        dist.Categorical(jnp.array([0.3, 0.7])),
        dist.Normal(jnp.stack([1.0, prediction]), jnp.array([width, 3.0])),
    )


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (with_repeats, "DMDDDD"),
        (lambda prediction: Sticky(prediction, 3.0), "MMDDDD"),
        (lambda prediction: Slider(prediction, 3.0), "DDDDDM"),
        (lambda response: dist.RightCensoredDistribution(dist.Normal(0.0, 3.0), response >= 6), "DDDDDM"),
        (spiked(1e-4), "SSDDDD"),
        (spiked(1e-15), "SSDDDD"),
        (lambda x: dist.Normal(0.0, 3.0).mask(x > 0), "DSDDDD"),
        (lambda: dist.Laplace(1.0, 0.5), "DDDDDD"),
        (lambda: dist.Normal(1.0, 500.0), "DDDDDD"),
        (lambda: dist.Uniform(1e-6, 6.0), "DDDDDD"),
        (lambda: dist.Gamma(0.5, 1.0), "DDDDDD"),
    ],
)
def test_each_response_of_a_custom_model_is_a_density_a_mass_or_a_spike(function, expected):
    data = {"x": [4.0, -2, 9, 3, 7, 1], "response": [1.0, 1, 1e-6, 2, 4, 6]}
    with jax.enable_x64(True):
        found = checked(tracker, data, Custom(function))
        kinds = found.scorer.kinds(found.pilot, found.pilot.inputs, found.fixed)
    assert "".join("DMS"[kind] for kind in kinds[0]) == expected


@pytest.mark.slow
def test_a_custom_point_mass_is_compared_only_with_the_same_point_mass():
    data = reports([[0.3], [0.5]], trials=60)
    data["response"][..., 1::3] = data["response"][..., ::3].values

    def fitted(response):
        return sp.fit(
            tracker,
            data,
            rule=sp.rules.Delta(dist.Beta(2.0, 3.0)),
            response=response,
            method="map",
            draws=200,
        )

    fits = {"custom": fitted(Custom(with_repeats))}
    for repeat in (0, 0.3):
        fits["built-in"] = fitted(Estimate(noise=3.0, degrees=np.inf, repeat=repeat))
        if not repeat:
            with pytest.raises(sp.InputError, match="gives 40 responses a probability where"):
                sp.compare(fits)
    assert_allclose(sp.compare(fits)["difference"], 0, atol=1e-4)
    data["response"][..., :6] = 1.0
    with pytest.raises(sp.InputError, match="far narrower than they are precise"):
        sp.compare(
            {"spiked": fitted(Custom(spiked(1e-6))), "plain": fitted(Estimate(noise=3.0, degrees=np.inf))}
        )


@pytest.mark.slow
def test_a_custom_count_that_depends_on_the_last_one_is_simulated_and_fitted():
    def presses(absolute, previous_response, gain, inertia):
        return dist.Poisson(gain * absolute + inertia * jax.numpy.nan_to_num(previous_response))

    x = np.random.default_rng(0).normal(0, 10, 200)
    response = Custom(
        lambda prediction_error, previous_response, gain, inertia: presses(
            abs(prediction_error), previous_response, gain, inertia
        ),
        gain=dist.LogNormal(),
        inertia=dist.Uniform(),
    )
    options, truth = (
        {"rule": sp.rules.Delta(dist.Uniform()), "response": response},
        {"gain": 2.0, "inertia": 0.4, "rate": 0.3},
    )
    simulated = sp.simulate(tracker, {"x": x}, **options, truth=truth, subjects=10)
    fit = sp.fit(tracker, simulated, **options, pooling="complete", method="map")
    assert {name: fit["estimates"][name].item() for name in truth} == pytest.approx(truth, rel=0.05)
