"""The particle filter against exact filters on fine even grids."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import surprise_ppl as sp
from tests.oracle.filters import DiscreteTrial, Masses, filtered

NODES = np.linspace(-9, 9, 241)


def assert_covered(result, truth, names):
    """Surprise is within 0.05 nats, and the errors are about as large as their standard errors say."""
    for name in names:
        error = np.ravel(result[name]) - truth[name]
        assert (np.isnan(error) == np.isnan(truth[name])).all()
        z = error[~np.isnan(error)] / np.ravel(result[f"{name}_se"])[~np.isnan(error)]
        assert np.abs(z).max() < 6 and 0.4 < np.sqrt(np.mean(z**2)) < 1.8, name
        assert name not in ("shannon", "bayesian") or np.nanmax(np.abs(error)) < 0.05, name


def robust(x=None, elapsed=1.0):
    mean = sp.state(
        "mean", dist.Normal(0.0, 1.5), lambda last: dist.Normal(0.9 * last, 0.4 * jnp.sqrt(elapsed))
    )
    outlier = sp.local("outlier", dist.Bernoulli(0.1))
    numpyro.sample("x", dist.StudentT(5.0, mean, jnp.where(outlier, 4.0, 0.7)), obs=x)


def kernel(centres, scale):
    rows = stats.norm.pdf(NODES, centres[:, None], scale)
    return rows / rows.sum(axis=1, keepdims=True)


@pytest.mark.engines
@pytest.mark.parametrize(("rule", "value"), [("Bayes", None), ("ChangePoint", 0.1)])
def test_a_robust_walk(rule, value):
    rng = np.random.default_rng(0)
    x, elapsed = np.sin(np.arange(60) / 5) + 0.7 * rng.standard_t(3, 60), rng.uniform(0.5, 2, 60)
    x[[3, 20, 21]] = np.nan
    wide, narrow = (
        share * stats.t.pdf(x[:, None], 5, NODES, scale) for share, scale in ((0.1, 4), (0.9, 0.7))
    )
    trials = [
        DiscreteTrial(kernel(0.9 * NODES, 0.4 * t**0.5), both, NODES)
        for both, t in zip(wide + narrow, elapsed, strict=True)
    ]
    truth = filtered(Masses(kernel(np.zeros(1), 1.5)[0]), trials, rule, value)
    truth["mean_mean"] = truth["mass"] @ NODES
    truth["mean_sd"] = np.sqrt(truth["mass"] @ NODES**2 - truth["mean_mean"] ** 2)
    truth["outlier_mean"] = (truth["mass"] * wide / (wide + narrow)).sum(axis=1)
    names = [
        "shannon",
        "bayesian",
        "bayesian_reverse",
        "log_bayes_factor",
        "prediction",
        "mean_mean",
        "mean_sd",
        "outlier_mean",
    ]
    ours = getattr(sp.rules, rule)(*filter(None, [value]))
    result = sp.observe(robust, {"x": x, "elapsed": elapsed}, rule=ours, outputs=names, engine="particles")
    assert_covered(result, truth, names)


def with_a_fixed_scale(x=None):
    scale = numpyro.sample("scale", dist.Uniform(0.1, 0.9))
    mean = sp.state("mean", dist.Normal(0.0, 1.0), lambda last: dist.Normal(last, scale))
    other = sp.state("other", dist.Normal(0.0, 1.0), lambda last: dist.Normal(0.0, 0.6))
    numpyro.sample("x", dist.Normal(mean + other + sp.local("error", dist.Normal(0.0, 0.3)), 0.8), obs=x)


@pytest.mark.slow
def test_a_fixed_latent_beside_states():
    """Given the scale it is a Kalman filter, so the oracle is one for each scale."""
    x = sp.tasks.random_walk(80, step=0.4, noise=1.04, start_sd=1.0).x.values
    scales, mean, variance = np.linspace(0.1, 0.9, 801)[1::2], 0.0, 1.0
    weights, truth = np.full(400, 1 / 400), {"shannon": [], "scale_mean": [], "mean_mean": []}
    for value in x:
        variance = variance + scales**2
        joint, gain = (
            weights * stats.norm.pdf(value, mean, np.sqrt(variance + 1.09)),
            variance / (variance + 1.09),
        )
        weights, mean, variance = joint / joint.sum(), mean + gain * (value - mean), (1 - gain) * variance
        for name, one in zip(truth, (-np.log(joint.sum()), weights @ scales, weights @ mean), strict=True):
            truth[name].append(one)
    result = sp.observe(with_a_fixed_scale, x)
    assert result.attrs["engine"] == "particles" and "bayesian" not in result
    assert_covered(result, jax.tree.map(np.array, truth, is_leaf=lambda one: isinstance(one, list)), truth)


@pytest.mark.slow
def test_the_reference_stochastic_volatility(shared):
    def model(x=None):
        level = sp.state("level", dist.Normal(0.0, 2.0), lambda last: dist.Normal(last, 0.2))
        numpyro.sample("x", dist.Normal(0.0, jnp.exp(level / 2)), obs=x)

    cases = json.loads((shared / "reference" / "moving_worlds.json").read_text())
    case = next(one for one in cases if one["case"].startswith("stochastic volatility"))
    result = sp.observe(model, np.array(case["x"]), engine="particles")
    assert_covered(
        result, {name: np.array(one) for name, one in case["outputs"].items()}, ["shannon", "bayesian"]
    )


@pytest.mark.engines
def test_gradients_pass_discrete_draws_and_resampling():
    x, engine = sp.tasks.hidden_markov(15, switch=0.2, seed=3).x.values, sp.engines.Particles(2**15)

    def surprise(switch, engine):
        params = {"switch": switch, "confusion": 0.1, "classes": 2}
        return sp.trajectory(sp.observers.hidden_markov, x, params=params, outputs="shannon", engine=engine)[
            "shannon"
        ].sum()

    with jax.enable_x64(True):
        sampled, exact = (float(jax.grad(surprise)(0.05, one)) for one in (engine, "auto"))
    assert sampled == pytest.approx(exact, rel=0.15)


@pytest.mark.engines
def test_an_outcome_beyond_the_particles_is_refused():
    params = {"prior_mean": 0.0, "prior_sd": 1.0, "step": 0.1, "noise": 0.3}
    with pytest.raises(sp.InputError, match=r"Too few particles.* trial 2"):
        sp.observe(
            sp.observers.random_walk, [0.0, 0.2, 6.0], params=params, engine=sp.engines.Particles(4096)
        )


@pytest.mark.parametrize(
    "options",
    [
        {"rule": sp.rules.SMiLe(0.1)},
        {"rule": sp.rules.Leaky(0.9)},
        {"outputs": "entropy"},
        {"outputs": "confidence_corrected"},
    ],
)
def test_what_needs_a_density_is_refused(options):
    with pytest.raises(sp.InputError, match="needs the belief's density"):
        sp.observe(robust, np.zeros(3), engine="particles", **options)
