"""Relations that hold on paper, and need no oracle."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special

import surprise_ppl as sp
from tests.engines.conjugate.cases import generator
from tests.engines.conjugate.problems import PROBLEMS


def test_the_general_solver_gives_the_posters_delta_rule():
    """Equations 5 to 7 of Faraji, Preuschoff & Gerstner hold for a belief as wide as the noise."""
    rng, noise, m = generator("poster"), 4.0, np.array([1e-6, 0.01, 0.1, 10, 1e6])
    x = rng.normal(np.repeat(rng.uniform(-20, 20, 20), 15), noise)
    result = sp.observe(
        sp.observers.gaussian,
        x,
        rule=sp.rules.SMiLe(m),
        params={"prior_mean": 0.0, "prior_sd": noise, "noise": noise},
        outputs=["confidence_corrected", "gamma", "learning_rate", "mean_mean", "mean_sd"],
    )
    mean, expected = np.zeros(len(m)), []
    for value in x:
        surprise = (value - mean) ** 2 / (2 * noise**2)
        gamma = np.sqrt(m * surprise / (1 + m * surprise))
        mean = gamma * value + (1 - gamma) * mean
        expected.append([surprise, gamma, gamma, mean, np.full(len(m), noise)])
    assert_allclose(result.to_dataarray().transpose("trial", ...), expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "params", "x", "log_integral"),
    [
        (sp.observers.categorical, {"classes": 3}, [0, 2, 2, 1], lambda x: -np.log(6)),
        (sp.observers.poisson, {"shape": 2, "rate": 3, "exposure": 5}, [4, 0, 19], lambda x: -np.log(5)),
        (
            PROBLEMS["Precision"].model,
            {"shape": 2, "rate": 3, "centre": 0},
            [0.5, -3, 2],
            lambda x: special.gammaln(1.5) - 1.5 * np.log(x**2 / 2) - np.log(2 * np.pi) / 2,
        ),
    ],
)
def test_confidence_corrected_surprise_decomposes(model, params, x, log_integral):
    outputs = ["confidence_corrected", "shannon", "bayesian_reverse", "entropy_before"]
    result = sp.observe(model, x, params=params, outputs=outputs)
    parts = result.shannon + result.bayesian_reverse - result.entropy_before + log_integral(np.array(x))
    assert_allclose(result.confidence_corrected, parts, rtol=1e-11)


def test_only_confidence_corrected_surprise_depends_on_the_parameterisation():
    def by_precision(x=None, *, shape, rate, centre):
        precision = numpyro.sample("precision", dist.Gamma(shape, rate))
        with numpyro.plate("row", 3):
            numpyro.sample("x", dist.Normal(centre, 1 / jnp.sqrt(precision)), obs=x)

    x, params = generator("spread").normal(size=(8, 3)), {"shape": 2, "rate": 3, "centre": 0.5}
    invariant = ["shannon", "bayesian", "bayesian_reverse"]
    first, second = (
        sp.observe(model, x, params=params, outputs=[*invariant, "confidence_corrected"])
        for model in (by_precision, PROBLEMS["VarianceOfBatches"].model)
    )
    assert_allclose(first[invariant].to_dataarray(), second[invariant].to_dataarray(), rtol=1e-12)
    assert not np.isclose(first.confidence_corrected, second.confidence_corrected).any()


def test_an_outcome_that_says_nothing_of_the_latent_has_no_bayesian_surprise():
    result = sp.observe(
        PROBLEMS["Slope"].model,
        {"x": [1.0, 1e3], "features": [2.0, 0.0]},
        params={"prior_mean": 1, "prior_sd": 2, "noise": 1},
        outputs=["shannon", "bayesian", "bayesian_reverse"],
    ).isel(trial=1)
    assert result.shannon == pytest.approx(5e5 + np.log(2 * np.pi) / 2, rel=1e-14)
    assert result.bayesian == result.bayesian_reverse == 0


def test_smile_holds_a_tempered_posterior_and_never_grows_confident():
    x = generator("tempered").choice(3, 400, p=[0.8, 0.15, 0.05])
    prior = np.array([30.0, 0.2, 5.0])
    result = sp.observe(
        sp.observers.categorical,
        x,
        rule=sp.rules.SMiLe(0.5),
        params={"concentration": sp.fixed(prior)},
        outputs=["gamma", "p_mean"],
    )
    gamma = result.gamma.values
    for t in (3, 399):
        weights = [gamma[s] * np.prod(1 - gamma[s + 1 : t + 1]) for s in range(t + 1)]
        concentration = 1 + np.prod(1 - gamma[: t + 1]) * (prior - 1) + np.bincount(x[: t + 1], weights, 3)
        assert_allclose(result.p_mean[t], concentration / concentration.sum(), rtol=1e-11)
    # Concentrations in [1, 2] that sum to 4.
    assert ((result.p_mean[-100:] > 0.25 - 1e-9) & (result.p_mean[-100:] < 0.5 + 1e-9)).all()


def test_confidence_raises_surprise_only_in_a_belief_narrower_than_the_noise():
    params = {"prior_mean": 0, "prior_sd": [0.25, 0.5, 1, 2, 4], "noise": 1}
    result = sp.observe(sp.observers.gaussian, [3.0], params=params, outputs="confidence_corrected")
    assert list(np.sign(np.diff(result.confidence_corrected.values.ravel()))) == [-1, -1, 1, 1]
