"""The measures that concern outcomes, against SciPy's predictive distributions."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import surprise_ppl as sp

GAUSSIAN = {"prior_mean": 1.0, "prior_sd": 3.0, "noise": 0.5}


def binomial(x=None):
    numpyro.sample("x", dist.Binomial(30, numpyro.sample("p", dist.Beta(2.0, 3.0))), obs=x)


def waiting(x=None):
    numpyro.sample("x", dist.Exponential(numpyro.sample("rate", dist.Gamma(0.9, 2.0))), obs=x)


def unknown_spread(x=None):
    precision = numpyro.sample("precision", dist.Gamma(1.5, 2.0))
    numpyro.sample("x", dist.Normal(0.0, precision**-0.5), obs=x)


def gaussian_predictive(seen):
    precision = 3.0**-2 + len(seen) / 0.25
    return stats.norm((3.0**-2 + sum(seen) / 0.25) / precision, np.sqrt(0.25 + 1 / precision))


# The model, its parameters, the data, and the predictive distribution after some of them.
CASES = {
    "gaussian": (sp.observers.gaussian, GAUSSIAN, [0.3, 9.0, 2.0], gaussian_predictive),
    "bernoulli": (
        sp.observers.bernoulli,
        {},
        [1, 1, 0],
        lambda x: stats.bernoulli((1 + sum(x)) / (2 + len(x))),
    ),
    "binomial": (
        binomial,
        {},
        [4, 30, 11],
        lambda x: stats.betabinom(30, 2 + sum(x), 3 + 30 * len(x) - sum(x)),
    ),
    "poisson": (
        sp.observers.poisson,
        {"shape": 2.0, "rate": 0.1},
        [3, 0, 60],
        lambda x: stats.nbinom(2 + sum(x), (0.1 + len(x)) / (1.1 + len(x))),
    ),
    "waiting": (waiting, {}, [0.2, 7.0, 1.0], lambda x: stats.lomax(0.9 + len(x), scale=2 + sum(x))),
    "unknown spread": (
        unknown_spread,
        {},
        [0.1, -8.0, 1.0],
        lambda x: stats.t(3 + len(x), scale=np.sqrt((4 + np.dot(x, x)) / (3 + len(x)))),
    ),
}


def divergence(first, second):
    if hasattr(first, "pmf"):
        counts = np.arange(min(first.support()[1], 3000) + 1)
        return np.sum(first.pmf(counts) * (first.logpmf(counts) - second.logpmf(counts)))
    along = lambda share: first.logpdf(first.ppf(share)) - second.logpdf(first.ppf(share))  # noqa: E731
    return integrate.tanhsinh(along, 0, 1, rtol=1e-11).integral


@pytest.mark.parametrize(
    ("case", "engine", "tolerance"),
    [
        *((case, "conjugate", 1e-8) for case in CASES),
        ("gaussian", "grid", 1e-6),
        *(pytest.param(case, "grid", 1e-6, marks=pytest.mark.slow) for case in CASES if case != "gaussian"),
        *(
            pytest.param(case, "particles", 0.03, marks=pytest.mark.slow)
            for case in ("gaussian", "bernoulli")
        ),
    ],
)
def test_postdictive_is_the_divergence_between_predictives(case, engine, tolerance):
    model, params, x, predictive = CASES[case]
    expected = [divergence(predictive(x[:trial]), predictive(x[: trial + 1])) for trial in range(len(x))]
    result = sp.observe(model, [x[0], np.nan, *x[1:]], params=params, outputs="postdictive", engine=engine)
    np.testing.assert_allclose(result.postdictive, [expected[0], np.nan, *expected[1:]], rtol=tolerance)


def test_postdictive_follows_the_rule_and_not_bayes():
    rule = sp.rules.Delta([0.0, 1.0])
    result = sp.observe(sp.observers.gaussian, [4.0], rule=rule, params=GAUSSIAN, outputs="postdictive")
    moved = divergence(gaussian_predictive([]), stats.norm(4, np.sqrt(0.5)))
    np.testing.assert_allclose(result.postdictive[:, 0], [0, moved], rtol=1e-8, atol=1e-14)


@pytest.mark.parametrize("engine", ["conjugate", pytest.param("grid", marks=pytest.mark.slow)])
def test_errors_of_categories_are_those_of_one_hot_outcomes(engine):
    names = ["state_prediction_error", "absolute_error", "squared_error"]
    result = sp.observe(
        sp.observers.categorical, [2, np.nan, 0], params={"classes": 3}, outputs=names, engine=engine
    )
    # The predictions are (1, 1, 1)/3 and then (1, 1, 2)/4.
    expected = [[2 / 3, np.nan, 3 / 4], [4 / 3, np.nan, 6 / 4], [6 / 9, np.nan, 14 / 16]]
    np.testing.assert_allclose(result[names].to_dataarray(), expected, rtol=1e-6)


def test_errors_leave_out_elements_that_were_not_observed():
    def repeated(x=None):
        mean = numpyro.sample("mean", dist.Normal(1.0, 1.0))
        with numpyro.plate("repeat", 3):
            numpyro.sample("x", dist.Normal(mean, 1.0), obs=x)

    result = sp.observe(repeated, [[4.0, np.nan, -1.0]], outputs=["absolute_error", "squared_error"])
    assert (result.absolute_error.item(), result.squared_error.item()) == pytest.approx((5, 13))
    with pytest.raises(sp.InputError, match="observes one number"):
        sp.observe(repeated, [[4.0, 0.0, -1.0]], outputs="postdictive")


def test_measures_that_a_model_lacks_are_refused():
    def of_logs(x=None):
        numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal()), 1.0), obs=jnp.log(x))

    with pytest.raises(sp.InputError, match="a density, not a probability"):
        sp.observe(of_logs, [1.0], outputs="state_prediction_error")
    with pytest.raises(sp.InputError, match="Transform the data beforehand"):
        sp.observe(of_logs, [1.0], outputs="postdictive")


def test_a_predictive_that_the_sum_would_miss_is_an_error():
    with pytest.raises(sp.InputError, match="postdictive can't be summed"):
        sp.observe(sp.observers.poisson, [3], params={"shape": 0.5, "rate": 1e-5}, outputs="postdictive")
