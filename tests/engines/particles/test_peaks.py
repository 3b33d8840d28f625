"""Particles on beliefs with narrow, separated peaks, against brute force."""

import functools
import inspect
import itertools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from scipy import special, stats

import surprise_ppl as sp
from surprise_ppl.rules import Bayes, ChangePoint, Leaky, SMiLe
from tests.engines import quadrature
from tests.engines.peaks import FAMILIES, FIRST_TRIALS, line

slow = pytest.mark.slow
norm = stats.norm.logpdf
TRIALS = 6


def assert_within_errors(result, exact, most_error=0.02):
    """Each output is within five standard errors, and those are within 0.02 nats or 2%."""
    for name, truth in exact.items():
        error, scale = result[f"{name}_se"].values, np.maximum(1, np.abs(truth))
        miss = np.abs(result[name].values - truth)
        assert (miss < 5 * error + 1e-3 * scale).all(), name
        assert (error < most_error * scale).all(), name


@functools.cache
def among_others(model):
    """The model beside three more latents, which are seen through an observation of their own."""

    def larger(y=None, **arguments):
        model(**arguments)
        others = sample("others", dist.Normal(0, 3).expand([3]).to_event())
        sample("y", dist.Normal(others, 1).to_event(), obs=y)

    own, added = (list(inspect.signature(one).parameters.values()) for one in (model, larger))
    larger.__signature__ = inspect.Signature([*own, added[0]])
    return larger


def summed(nodes, weights, log_prior, columns, rule):
    """The surprises of independent dimensions add, under rules that treat each dimension alone."""
    parts = [quadrature.run(nodes, weights, log_prior, column, rule, "prior") for column in columns]
    return {name: sum(part[name] for part in parts) for name in ("shannon", "bayesian")}


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_families_among_other_latents(name):
    rule = Leaky(0.8) if list(FAMILIES).index(name) % 2 else Bayes()
    nodes, weights = line(-25, 25, 1)
    for seed in range(5):
        case, y = FAMILIES[name](seed, TRIALS), np.random.default_rng(seed).normal(1, 1, (TRIALS, 3))
        others = summed(nodes, weights, norm(nodes, 0, 3), norm(y.T[..., None], nodes), rule)
        own, case = (
            case.exact(rule),
            case._replace(model=among_others(case.model), data={**case.data, "y": y}),
        )
        result = case.observe(rule=rule, outputs=list(others), seed=seed)
        assert result.attrs["engine"] == "particles"
        assert_within_errors(result, {output: own[output] + others[output] for output in others})


@slow
@pytest.mark.parametrize("rule", [SMiLe(0.2), ChangePoint(0.1)], ids=str)
@pytest.mark.parametrize("name", ["narrow_hypotheses", "outliers", "folded", "gaussian_tuning"])
def test_rules_that_forget(name, rule):
    outputs = ["shannon", "bayesian", "confidence_corrected"]
    for seed in range(5):
        case = FAMILIES[name](seed, TRIALS)
        result = case.observe(rule=rule, reference="prior", outputs=outputs, engine="particles", seed=seed)
        exact = case.exact(rule)
        assert_within_errors(result, {output: exact[output] for output in outputs})


@pytest.mark.costly
def test_an_outlier_mixture_in_three_dimensions():
    """The evidence is a sum over which of the trials were outliers."""

    def model(x=None, noise=1.0):
        wide = dist.Normal(jnp.zeros(3), 100).to_event()
        parts = [dist.Normal(sample("m", wide), noise).to_event(), wide]
        sample("x", dist.MixtureGeneral(dist.Categorical(jnp.array([0.9, 0.1])), parts), obs=x)

    def log_evidence(x, noise):
        terms = []
        for kept in map(np.array, itertools.product([False, True], repeat=len(x))):
            covariance = 100**2 * np.where(np.outer(kept, kept), 1, np.eye(len(x))) + np.diag(kept * noise**2)
            factor = np.linalg.cholesky(covariance)
            fit = norm(np.linalg.solve(factor, x)).sum() - 3 * np.log(np.diag(factor)).sum()
            terms.append(fit + np.log(np.where(kept, 0.9, 0.1)).sum())
        return special.logsumexp(terms)

    for seed, noise in enumerate([1, 1, 0.1, 0.01, 0.01]):
        rng = np.random.default_rng(seed)
        x = rng.normal(rng.uniform(-250, 250, (3, 3))[[0, 1, 2, 0, 1, 1, 1]], noise)
        result = sp.observe(model, x, params={"noise": noise}, outputs="shannon", seed=seed)
        evidence = [log_evidence(x[:n], noise) for n in range(1, len(x) + 1)]
        assert_within_errors(result, {"shannon": -np.diff(evidence, prepend=0)})


@slow
def test_an_outlier_mixture_in_each_dimension():
    def model(x=None, noise=1.0):
        with plate("dimension", 4):
            parts = [dist.Normal(sample("m", dist.Normal(0, 100)), noise), dist.Normal(jnp.zeros(4), 100)]
            sample("x", dist.MixtureGeneral(dist.Categorical(jnp.array([0.9, 0.1])), parts), obs=x)

    for seed, noise in enumerate([1, 1, 0.1, 0.01]):
        rng = np.random.default_rng(seed)
        x = rng.normal(
            np.take_along_axis(rng.uniform(-250, 250, (3, 4)), rng.integers(3, size=(TRIALS, 4)), 0), noise
        )
        nodes, weights = line(-700, 700, noise / TRIALS**0.5)
        columns = [
            np.logaddexp(np.log(0.9) + norm(v, nodes, noise), np.log(0.1) + norm(v, 0, 100))
            for v in x.T[..., None]
        ]
        exact = summed(nodes, weights, norm(nodes, 0, 100), columns, Bayes())
        assert_within_errors(
            sp.observe(model, x, params={"noise": noise}, outputs=list(exact), seed=seed), exact, 0.04
        )


@slow
def test_256_peaks_in_eight_dimensions():
    def model(x=None):
        s = sample("s", dist.Normal(30, 100).expand([8]).to_event())
        sample("x", dist.Normal(jnp.abs(s), 0.1).to_event(), obs=x)

    nodes, weights = line(-700, 700, 0.1 / TRIALS**0.5)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.normal(rng.uniform(20, 200, 8), 0.1, (TRIALS, 8))
        exact = summed(
            nodes, weights, norm(nodes, 30, 100), norm(x.T[..., None], np.abs(nodes), 0.1), Bayes()
        )
        assert_within_errors(sp.observe(model, x, outputs=list(exact), seed=seed), exact, 0.04)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "params", "x", "exact"), FIRST_TRIALS)
def test_first_trials(model, params, x, exact):
    result = sp.observe(model, [x], params=params, engine="particles", outputs=["shannon", "bayesian"])
    assert abs(result["shannon"].item() - exact) < min(0.03, 1e-3 + 4 * result["shannon_se"].item())
