"""Particles against closed forms and quadrature, and the honesty of their standard errors."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import special, stats

import surprise_ppl as sp
from surprise_ppl.observers import gaussian_unknown_variance, student_t
from surprise_ppl.rules import Bayes, SMiLe
from tests.engines import quadrature
from tests.engines.cases import RULES, case, jumping

slow = pytest.mark.slow
MEASURES = ["shannon", "bayesian", "confidence_corrected", "gamma"]


def assert_accurate_and_honest(runs):
    """Within 0.02 nats or 2% on 95% of trials, with ±2 standard errors covering 85% of the truths."""
    for name in filter(runs[0][0].__contains__, MEASURES):
        estimate, error, truth = (
            np.concatenate(parts)
            for parts in zip(*((r[name], r[f"{name}_se"], t[name]) for r, t in runs), strict=True)
        )
        miss = np.abs(estimate - truth)
        close = np.mean(miss <= 0.02 * np.maximum(1, np.abs(truth)))
        covered = np.mean(miss <= 2 * error + 1e-12)
        print(f"{name}: {close:.3f} close, {covered:.3f} covered")
        assert close >= 0.95, name
        assert covered >= 0.85, name


@slow
@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("name", ["normal", "normal 10", "dirichlet 10"])
def test_conjugate_models(name, rule):
    runs = []
    for seed in range(6 if name == "normal" else 3):
        model, data, settings = case(name, 80, seed)
        runs.append(
            [
                sp.observe(model, data, rule=rule, engine=e, seed=seed, **settings)
                for e in ("particles", "conjugate")
            ]
        )
    assert_accurate_and_honest(runs)


@pytest.mark.parametrize(
    "rule", [pytest.param(r, marks=[] if isinstance(r, SMiLe) else slow) for r in RULES], ids=str
)
@pytest.mark.engines
def test_student_t(rule):
    nodes, weights = quadrature.real_line(10, 1e9, 16_001)
    params, runs = {"prior_mean": 0.0, "prior_sd": 10.0, "noise": 1.0}, []
    for seed in range(6):
        x = jumping(np.random.default_rng(seed), 80)
        likelihoods = [stats.t.logpdf(one, 4, nodes) for one in x]
        truth = quadrature.run(nodes, weights, stats.norm.logpdf(nodes, 0, 10), likelihoods, rule)
        runs.append(
            (sp.observe(student_t, x, rule=rule, params=params, engine="particles", seed=seed), truth)
        )
    assert_accurate_and_honest(runs)
    assert all(result["ess"].min() > 1000 for result, _ in runs)
    again = sp.observe(student_t, x[:70], rule=rule, params=params, engine="particles", seed=seed)
    np.testing.assert_array_equal(again["shannon"], runs[-1][0]["shannon"][:70])


@slow
def test_the_moments_of_a_heavy_tailed_belief():
    """They are unbiased and their errors cover, and those that diverge are infinite."""
    x = np.random.default_rng(0).normal([0, 0, 0, 0, 5, 5], 1.0)

    def run(noise_trials, **settings):
        params = {"prior_mean": 1.0, "prior_sd": 3.0, "prior_noise": 1.0, "noise_trials": noise_trials}
        return sp.observe(
            gaussian_unknown_variance, x, rule=SMiLe(0.2), params=params, reference="prior", **settings
        )

    names = ["mean_sd", "variance_mean", "variance_sd"]
    for noise_trials in (8.0, 5.0):
        exact, runs = run(noise_trials), [run(noise_trials, engine="particles", seed=s) for s in range(12)]
        for name in names:
            miss = np.array([result[name] - exact[name] for result in runs])
            assert np.abs(miss.mean(axis=0) / exact[name]).max() < 0.025, name
            assert np.mean(np.abs(miss) < [2 * result[f"{name}_se"] for result in runs]) >= 0.85, name
    for noise_trials in (3.5, 3.0, 1.5):
        exact, result = run(noise_trials), run(noise_trials, engine="particles")
        assert np.isinf(exact["variance_sd"]).any()
        for name in names:
            np.testing.assert_array_equal(np.isinf(result[name]), np.isinf(exact[name]), name)


@slow
def test_moments_diverge_under_polynomial_tails():
    """The belief's tails fall with the power degrees + 1, and each trial adds as much again."""

    def model(x=None, degrees=1.0):
        sample("x", dist.StudentT(degrees, sample("s", dist.StudentT(degrees))), obs=x)

    for degrees, moments in [(0.8, 0), (2.0, 1), (2.5, 2)]:
        outputs = ["s_mean_before", "s_sd_before"]
        result = sp.observe(
            model, [1.0, 2.0], params={"degrees": degrees}, outputs=outputs, engine="particles"
        )
        assert np.isnan(result["s_mean_before"].values).tolist() == [moments < 1, False]
        assert np.isinf(result["s_sd_before"].values).tolist() == [moments < 2, False]


@slow
def test_four_peaks_in_four_dimensions():
    """Two dimensions are seen only through their squares. Each dimension is a problem of its own."""

    def squares(x=None):
        roots = sample("roots", dist.Normal(0.3, 2).expand([2]).to_event())
        others = sample("others", dist.Normal(0.3, 2).expand([2]).to_event())
        sample("x", dist.Normal(jnp.concatenate([roots**2, others]), 1).to_event(), obs=x)

    x = np.random.default_rng(0).normal(6, 1, (8, 4))
    nodes, step = np.linspace(-15, 15, 6001, retstep=True)
    parts = [
        quadrature.run(
            nodes,
            np.full(nodes.shape, step),
            stats.norm.logpdf(nodes, 0.3, 2),
            [stats.norm.logpdf(one, nodes**power) for one in column],
            Bayes(),
        )
        for column, power in zip(x.T, (2, 2, 1, 1), strict=True)
    ]
    result = sp.observe(squares, x, outputs=["shannon", "bayesian", "roots_mean"])
    assert result.attrs["engine"] == "particles"
    for name in ("shannon", "bayesian"):
        np.testing.assert_allclose(result[name], sum(part[name] for part in parts), rtol=0.02, atol=0.03)
    np.testing.assert_allclose(result["roots_mean"][:, 0], parts[0]["mean"], atol=0.1)


@slow
def test_a_funnel():
    def hierarchy(x=None):
        spread = sample("spread", dist.HalfNormal(3))
        effects = sample("effects", dist.Normal(0, spread).expand([4]).to_event())
        sample("x", dist.Normal(effects, 2).to_event(), obs=x)

    x = np.random.default_rng(0).normal([1, -1, 2, 0], 2, (5, 4))
    spread = (np.arange(1000) + 0.5) / 50
    evidence = [
        special.logsumexp(
            [
                stats.multivariate_normal.logpdf(x[:n].T, cov=s**2 + 4 * np.eye(n)).sum()
                + stats.halfnorm.logpdf(s, 0, 3)
                for s in spread
            ]
        )
        - np.log(50)
        for n in range(1, 6)
    ]
    for seed in range(8):
        result = sp.observe(hierarchy, x, outputs="shannon", seed=seed)
        miss = np.abs(result["shannon"] + np.diff(evidence, prepend=0))
        assert (miss < 4 * result["shannon_se"] + 0.005).all()
        assert (result["shannon_se"] < 0.05).all()
