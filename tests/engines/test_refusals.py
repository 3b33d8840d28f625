"""What the numerical engines can't compute is an error that names the trial and the cure."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample

import surprise_ppl as sp
from surprise_ppl.observers import logistic, student_t
from surprise_ppl.rules import Delta, SMiLe

slow = pytest.mark.slow
ENGINES = ["grid", pytest.param("particles", marks=slow)]
NORMAL = {"prior_mean": 0.0, "prior_sd": 5.0, "noise": 1.0}


def unknown_sd(x=None):
    sample("x", dist.Normal(0, sample("sd", dist.LogNormal())), obs=x)


def naive_sigmoid(x=None):
    odds = jnp.exp(sample("log_odds", dist.Normal()))
    sample("x", dist.Bernoulli(odds / (1 + odds)), obs=x)


def robust_regression(x=None, time=1.0):
    level, slope = sample("level", dist.Normal()), sample("slope", dist.Normal())
    sample("x", dist.StudentT(5, level + slope * time), obs=x)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "model",
    [logistic, *(pytest.param(m, marks=slow) for m in (unknown_sd, naive_sigmoid, robust_regression))],
)
def test_an_improper_scaled_likelihood(model, engine):
    with pytest.raises(sp.InputError, match=r'reference="prior".*trial 1'):
        sp.observe(model, [np.nan, 1.0], rule=Delta(0.5), engine=engine)


@pytest.mark.parametrize("engine", [pytest.param(engine, marks=slow) for engine in ("grid", "particles")])
def test_it_is_left_out_of_the_defaults(engine):
    result = sp.observe(logistic, [1, 0], engine=engine)
    assert "confidence_corrected" not in result
    np.testing.assert_allclose(result["shannon"][0], np.log(2), atol=2e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_divergent_bound(engine):
    for degrees in (1.0, 2.0):
        with pytest.raises(sp.InputError, match=r"infinite.*more than 2 degrees.*trial 0"):
            sp.observe(
                student_t, [1.0], rule=SMiLe(0.1), params={**NORMAL, "degrees": degrees}, engine=engine
            )
    result = sp.observe(student_t, [1.0], rule=SMiLe(0.1), params={**NORMAL, "degrees": 3.0}, engine=engine)
    assert 0 < result["gamma"].item() < 1


@pytest.mark.parametrize("engine", ENGINES)
def test_a_nan_density_and_an_impossible_observation(engine):
    def bounded(x=None, floor=0.0):
        width = sample("width", dist.Uniform(1, 2))
        sample("x", dist.Uniform(0, jnp.sqrt(width - floor)), obs=x)

    with pytest.raises(sp.InputError, match=r"density is NaN.*trial 1"):
        sp.observe(bounded, {"x": [0.5, 0.1], "floor": [0, 1.5]}, engine=engine, outputs="shannon")
    with pytest.raises(sp.InputError, match=r"probability zero.*x = 3 at trial 1"):
        sp.observe(bounded, {"x": [0.5, 3.0], "floor": [0, 0]}, engine=engine, outputs="shannon")


def ring(x=None):
    point = sample("point", dist.Normal(0, 1).expand([2]).to_event())
    sample("x", dist.Normal(jnp.linalg.norm(point), 1e-6), obs=x)


@slow
def test_a_belief_that_no_engine_can_hold():
    with pytest.raises(sp.InputError, match=r"can't resolve.*Grid\(boxes=.*trial 0"):
        sp.observe(ring, [1.0], engine=sp.engines.Grid(boxes=64), outputs="shannon")
    with pytest.raises(sp.InputError, match=r"collapsed.*Particles\(draws=.*trial 0"):
        sp.observe(ring, [1.0], outputs="shannon")


def test_what_is_known_before_any_trial():
    def arms(x=None, arm=0):
        with plate("arm", 2):
            mean = sample("mean", dist.Normal())
        sample("x", dist.StudentT(4, mean[arm]), obs=x)

    def count(x=None):
        sample("x", dist.Normal(sample("n", dist.Poisson(3.0))), obs=x)

    def switch(x=None):
        sample("x", dist.Normal(sample("on", dist.Bernoulli(0.5))), obs=x)

    cases = [
        (arms, {"x": [1.0], "arm": [0]}, {"rule": SMiLe(0.1)}, "one block of site 'mean'"),
        (count, [1.0], {}, "infinitely many values"),
        (switch, [1.0], {"engine": "particles"}, "discrete latent site"),
        (switch, [1.0], {"outputs": "shannon_se"}, "draws no samples"),
        (logistic, {"x": [1], "features": np.ones((1, 4))}, {"engine": "grid"}, "4 continuous dimensions"),
        (robust_regression, [1.0], {"outputs": "level_mode"}, "one site among several"),
    ]
    for model, data, settings, message in cases:
        with pytest.raises(sp.InputError, match=message):
            sp.observe(model, data, **settings)
    with pytest.raises(sp.InputError, match="draws must be"):
        sp.engines.Particles(draws=10)


def test_invalid_data_are_named_as_on_the_conjugate_engine():
    with pytest.raises(sp.InputError, match=r"must be 0 or 1\. Found x = 2 at trial 1"):
        sp.observe(logistic, [np.nan, 2.0], rule=Delta(0.5))
