import numpy as np
import pytest
import xarray as xr
from scipy import signal, stats

import surprise_ppl as sp
from tests.sampling import cases
from tests.sampling.cases import assert_close, level, level_belief, level_exact

pytestmark = pytest.mark.filterwarnings("error::surprise_ppl.DrawsWarning")
X = [3.0, 4.0, 6.0]
BOTH = ["shannon", "bayesian"]


def draws_of(belief, shape=(4, 2000), memory=0.0, seed=0):
    """An autoregressive chain whose stationary distribution is this Gaussian."""
    noise = np.random.default_rng(seed).normal(size=(shape[0], shape[1] + 500))
    chain = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise)[:, 500:]
    return {"mean": belief[0].item() + np.sqrt(belief[1].item()) * chain}


def as_tree(diverging=False, **groups):
    datasets = {name: xr.Dataset({"mean": (("chain", "draw"), one["mean"])}) for name, one in groups.items()}
    flags = np.zeros(datasets["posterior"]["mean"].shape, bool)
    flags[0, 0] = diverging
    return xr.DataTree.from_dict(
        {**datasets, "sample_stats": xr.Dataset({"diverging": (("chain", "draw"), flags)})}
    )


def test_posterior_draws_as_a_dict_or_a_tree():
    posterior = draws_of(level_belief(X))
    result = sp.surprise(level, X, posterior=posterior, outputs=BOTH)
    for name in BOTH:
        assert_close(result, name, level_exact(X)[name], most_se=0.02)
    xr.testing.assert_equal(
        sp.surprise(level, X, posterior=as_tree(posterior=posterior), outputs=BOTH), result
    )
    flat = sp.surprise(level, X, posterior={"mean": posterior["mean"].ravel()}, outputs=BOTH)
    assert_close(flat, "bayesian", level_exact(X)["bayesian"], most_se=0.02)


def test_standard_errors_allow_for_autocorrelation():
    runs = [
        sp.surprise(level, X, posterior=draws_of(level_belief(X), memory=0.8, seed=seed), outputs="bayesian")
        for seed in range(30)
    ]
    z = [((run["bayesian"] - level_exact(X)["bayesian"]) / run["bayesian_se"]).item() for run in runs]
    assert 0.65 < np.sqrt(np.mean(np.square(z))) < 1.35  # it would be 2.5 if they did not


@pytest.mark.parametrize(
    "belief", [level_belief(), level_belief([3.0, 4.0, 8.0]), level_belief(X, noise=1.6)]
)
def test_draws_of_another_posterior_are_refused(belief):
    with pytest.raises(sp.InputError, match="not of this model"):
        sp.surprise(level, X, posterior=draws_of(belief), outputs=BOTH)


@pytest.mark.parametrize(
    ("posterior", "doubt"),
    [
        (as_tree(True, posterior=draws_of(level_belief(X))), "1 of the 8000 draws of the posterior diverged"),
        (draws_of(level_belief(X), memory=0.99), "effective sample size of .* at site 'mean'"),
        ({"mean": draws_of(level_belief(X))["mean"] + [[0.4], [0], [0], [-0.4]]}, "R-hat is 1.0"),
    ],
)
def test_poor_chains_are_reported(posterior, doubt):
    with pytest.warns(sp.DrawsWarning) as doubts:
        sp.surprise(level, X, posterior=posterior, outputs=BOTH)
    with pytest.raises(sp.DrawsWarning, match=doubt):
        raise sp.DrawsWarning(" ".join(str(one.message) for one in doubts))


def test_prior_draws_are_the_belief_whatever_the_model_declares():
    other = {"centre": 5.0, "width": 0.8}
    prior, exact = draws_of(level_belief(**other)), level_exact(X, **other)
    result = sp.surprise(level, X, prior=prior, outputs=list(exact))
    for name, value in exact.items():
        assert_close(result, name, value, most_se=0.02)

    tree = as_tree(prior=prior, posterior=draws_of(level_belief(X, **other), seed=1))
    bridged = sp.surprise(level, X, prior=tree, posterior=tree, reference="prior")
    assert_close(bridged, "bayesian", exact["bayesian"], most_se=0.01)
    assert_close(bridged, "confidence_corrected", exact["bayesian_reverse"], most_se=0.01)
    with pytest.raises(sp.InputError, match="not of this model"):
        sp.surprise(level, X, prior=prior, posterior=draws_of(level_belief(X)))


def test_prior_draws_that_miss_the_data_give_no_number():
    with pytest.raises(sp.InputError, match="overlap poorly"):
        sp.surprise(level, X, prior=draws_of(level_belief(centre=-30.0, width=1.0)))


def test_draws_of_the_declared_prior_that_miss_the_data_lend_it_their_place():
    far = [30.0, 31.0, 29.0]
    with pytest.warns(sp.DrawsWarning, match="its density is used"):
        result = sp.surprise(level, far, prior=draws_of(level_belief()), outputs=BOTH)
    assert_close(result, "bayesian", level_exact(far)["bayesian"], most_se=0.25)


@pytest.mark.slow
def test_fifty_dimensions_from_supplied_draws():
    rng = np.random.default_rng(1)
    design = rng.normal(size=(100, 50))
    data = {"y": design @ rng.normal(size=50) + rng.normal(size=100), "design": design}
    prior = np.zeros(50), np.eye(50)
    exact = cases.linear_gaussian(prior, *data.values(), 1.0)
    posterior = {"slopes": rng.multivariate_normal(*cases.updated(prior, *data.values(), 1.0), 4000)}
    with pytest.warns(sp.DrawsWarning, match="its density is used"):
        result = sp.surprise(
            cases.regression, data, prior={"slopes": rng.normal(size=(4000, 50))}, posterior=posterior
        )
    for name in (*BOTH, "confidence_corrected"):
        assert_close(result, name, exact[name], most_se=0.003 * exact[name])


@pytest.mark.slow
def test_a_marginal_from_prior_draws_is_calibrated():
    exact, z = cases.schools_exact(), []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        tau = stats.halfcauchy(scale=5).rvs(20_000, rng)
        prior = {"mu": rng.normal(0, 5, 20_000), "tau": tau, "z": rng.normal(size=(20_000, 8))}
        result = sp.surprise(cases.schools, cases.SCHOOLS, prior=prior, sites="mu")
        assert result["bayesian_se"] < 0.03
        z.append(((result["bayesian"] - exact["mu"]) / result["bayesian_se"]).item())
    assert 0.4 < np.sqrt(np.mean(np.square(z))) < 1.4
