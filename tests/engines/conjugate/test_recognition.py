"""Conjugacy is recognised in its many spellings, and never where it does not hold.

The oracle is NumPyro's own log density of the model, summed on a grid.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.infer.util import log_density
from scipy.special import logsumexp

import surprise_ppl as sp


def midpoints(low, high, count):
    return low + (np.arange(count) + 0.5) * (high - low) / count


def product_grid(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


UNIT, REAL = midpoints(0, 1, 20_000), midpoints(-20, 20, 4000)
POSITIVE = midpoints(0, 60, 60_000)
PLANE = product_grid(*[midpoints(-9, 9, 240)] * 2)
SQUARE = product_grid(*[midpoints(0, 1, 700)] * 2)


def complement(x=None, cue=0.0):
    p = sample("t", dist.Beta(3, 2))
    sample("x", dist.Bernoulli(jnp.where(cue > 0, p, 1 - p)), obs=x)


def stacked(x=None):
    p = sample("t", dist.Beta(3, 2))
    sample("x", dist.Categorical(jnp.stack([p, 1 - p])), obs=x)


def uniform(x=None, n=1):
    sample("x", dist.Binomial(n, sample("t", dist.Uniform(0, 1))), obs=x)


def bandit(x=None, arm=0):
    with plate("arm", 2):
        p = sample("t", dist.Beta(jnp.array([3.0, 4.0]), 3))
    sample("x", dist.Bernoulli(p[arm]), obs=x)


def several_arms(x=None, arms=None):
    p = sample("t", dist.Beta(3, 3).expand([2]).to_event())
    with plate("pull", 3):
        sample("x", dist.Bernoulli(p[arms]), obs=x)


def scaled_and_masked(x=None, seen=None):
    p = sample("t", dist.Beta(3, 2))
    with plate("pull", 3), handlers.scale(scale=0.4), handlers.mask(mask=seen):
        sample("x", dist.Bernoulli(p), obs=x)


def exposure(x=None, hours=1.0):
    sample("x", dist.Poisson(sample("t", dist.Exponential(0.5)) * hours / 2), obs=x)


def mean_interval(x=None):
    sample("x", dist.Exponential(1 / sample("t", dist.InverseGamma(6, 9))), obs=x)


def precision(x=None):
    sample("x", dist.Normal(1.0, sample("t", dist.Gamma(3, 1)) ** -0.5), obs=x)


def chi_squared(x=None):
    sample("x", dist.Normal(1.0, 2 / jnp.sqrt(sample("t", dist.Chi2(6)))), obs=x)


def two_sites(x=None, wait=None):
    rate = sample("t", dist.Gamma(3, 1))
    sample("x", dist.Poisson(rate), obs=x)
    sample("wait", dist.Exponential(2 * rate), obs=wait)


def logged(x=None, gain=1.0):
    sample("x", dist.Normal(3 - gain * sample("t", dist.Normal(0, 2)), 1.5), obs=jnp.log(x))


def tempered_whole(x=None):
    with handlers.scale(scale=0.5):
        sample("x", dist.Normal(sample("t", dist.Normal(1, 2)), 1.0), obs=x)


def two_means(x=None, arm=0):
    mean = sample("t", dist.Normal(jnp.array([1.0, -1.0]), 1.5).to_event())
    sample("x", dist.Normal(2 * mean[arm] + 1, 1.0), obs=x)


def regression(x=None, features=None):
    weights = sample("t", dist.MultivariateNormal(jnp.ones(2), jnp.array([[1.0, 0.3], [0.3, 2.0]])))
    sample("x", dist.Normal(features @ weights, 1.0), obs=x)


def contrast(x=None, first=0):
    skill = sample("t", dist.Normal(0, 1.5).expand([2]))
    sample("x", dist.Normal(skill[first] - skill[1 - first], 1.0), obs=x)


def correlated(x=None):
    mean = sample("t", dist.Normal(0, 1.5).expand([2]))
    sample("x", dist.MultivariateNormal(mean, precision_matrix=jnp.array([[1.0, 0.6], [0.6, 2.0]])), obs=x)


BITS = [1, 0, 1, 1]
PULLS = [[1, 0, 1], [0, 0, 1], [1, 1, 1]]
SPELLINGS = [
    (complement, UNIT, {"x": BITS, "cue": [1, 1, 0, 1]}),
    (stacked, UNIT, {"x": BITS}),
    (uniform, UNIT, {"x": [2, 1, 0], "n": [5, 2, 3]}),
    (bandit, SQUARE, {"x": BITS, "arm": [0, 1, 1, 0]}),
    (several_arms, SQUARE, {"x": PULLS, "arms": [[0, 1, 1], [0, 0, 0], [1, 0, 1]]}),
    (scaled_and_masked, UNIT, {"x": PULLS, "seen": np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1]], bool)}),
    (exposure, POSITIVE, {"x": [3, 0, 7], "hours": [1, 0.5, 4]}),
    (mean_interval, POSITIVE, {"x": [1.5, 0.2, 3.0]}),
    (precision, POSITIVE, {"x": [1.5, 0.2, 3.0]}),
    (chi_squared, POSITIVE, {"x": [1.5, 0.2, 3.0]}),
    (two_sites, POSITIVE, {"x": [3, 0, 7], "wait": [0.2, 1.0, 0.1]}),
    (logged, REAL, {"x": [1.5, 0.2, 30.0], "gain": [1, 2, -1]}),
    (tempered_whole, REAL, {"x": [1.5, 0.2, 3.0]}),
    (two_means, PLANE, {"x": [1.5, 0.2, 3.0], "arm": [1, 0, 1]}),
    (regression, PLANE, {"x": [1.5, 0.2, 3.0], "features": [[1, 0.5], [1, -1], [0, 2]]}),
    (contrast, PLANE, {"x": [1.5, 0.2, 3.0], "first": [1, 0, 1]}),
    (correlated, PLANE, {"x": [[1.5, 0.2], [3.0, -1.0]]}),
]


def on_grid(model, nodes, data):
    """Shannon surprise and the posterior means under Bayes. `nodes` maps sites to their values."""
    shannon, means, belief = [], [], None
    for values in zip(*data.values(), strict=True):
        arguments = dict(zip(data, map(np.asarray, values), strict=True))

        def densities(node, arguments=arguments):
            joint = log_density(model, (), arguments, node)[0]
            prior = handlers.block(model, hide=["x", "wait"])
            prior = log_density(handlers.seed(prior, 0), (), arguments, node)[0]
            return prior, joint - prior

        with jax.enable_x64(True), numpyro.validation_enabled(False):
            prior, likelihood = map(np.asarray, jax.jit(jax.vmap(densities))(nodes))
        belief = prior if belief is None else belief
        shannon.append(logsumexp(belief) - logsumexp(belief + likelihood))
        belief = belief + likelihood
        weights = np.exp(belief - logsumexp(belief))
        means.append({name: weights @ node for name, node in nodes.items()})
    return shannon, {name: np.array([mean[name] for mean in means]) for name in nodes}


def assert_matches_grid(model, nodes, data, tolerance=2e-5):
    outputs = ["shannon", *(f"{name}_mean" for name in nodes)]
    result = sp.observe(model, data, engine="conjugate", outputs=outputs)
    shannon, means = on_grid(model, nodes, data)
    np.testing.assert_allclose(result["shannon"], shannon, atol=tolerance)
    for name, mean in means.items():
        np.testing.assert_allclose(result[f"{name}_mean"], mean, atol=tolerance)


@pytest.mark.parametrize(("model", "nodes", "data"), SPELLINGS, ids=[case[0].__name__ for case in SPELLINGS])
def test_conjugate_spellings(model, nodes, data):
    assert_matches_grid(model, {"t": nodes}, data)


def test_hierarchy_of_separate_sites():
    def model(x=None, time=0.0):
        level = sample("level", dist.Normal(1, 1.5))
        slope = sample("slope", dist.Normal(0.5 * level, 1))
        sample("x", dist.Normal(level + slope * time, 1), obs=x)

    assert_matches_grid(model, {"level": PLANE[:, 0], "slope": PLANE[:, 1]}, {"x": [1, 3], "time": [0, 2]})


def test_unknown_variance_through_a_covariance_matrix():
    def model(x=None):
        variance = sample("variance", dist.InverseGamma(8, 8))
        mean = sample("mean", dist.MultivariateNormal(jnp.ones(1), variance * jnp.array([[0.5]])))
        sample("x", dist.Normal(mean.sum(), jnp.sqrt(variance)), obs=x)

    grid = product_grid(midpoints(0, 20, 1000), midpoints(-9, 11, 300))
    assert_matches_grid(model, {"variance": grid[:, 0], "mean": grid[:, 1:]}, {"x": [1.0, 2.5]})


def near_miss(prior, likelihood):
    def model(x=None):
        sample("x", likelihood(sample("t", prior)), obs=x)

    return model


NEAR_MISSES = {
    "scale from the mean": (dist.Normal(), lambda t: dist.Normal(t, jnp.exp(t))),
    "lapse": (dist.Beta(1, 1), lambda t: dist.Bernoulli(0.05 + 0.9 * t)),
    "clip": (dist.Beta(1, 1), lambda t: dist.Bernoulli(jnp.clip(t, 0.01, 0.99))),
    "where on the latent": (dist.Normal(), lambda t: dist.Normal(jnp.where(t > 0, t, 2 * t), 1)),
    "truncated prior": (dist.TruncatedNormal(low=0.0), lambda t: dist.Normal(t, 1)),
    "narrow uniform": (dist.Uniform(0, 0.9), dist.Bernoulli),
    "square": (dist.Normal(), lambda t: dist.Normal(t * t, 1)),
    "rounded": (dist.Normal(), lambda t: dist.Normal(t.astype(int), 1)),
    "stopped gradient": (dist.Normal(), lambda t: dist.Normal(jax.lax.stop_gradient(t), 1)),
    "background rate": (dist.Gamma(2, 1), lambda t: dist.Poisson(t + 0.1)),
    "gamma on the sd": (dist.Gamma(2, 1), lambda t: dist.Normal(0, t)),
    "gamma on the variance": (dist.Gamma(2, 1), lambda t: dist.Normal(0, jnp.sqrt(t))),
    "sum of rates": (dist.Gamma(2, 1).expand([2]), lambda t: dist.Poisson(t.sum())),
    "one class of three": (dist.Dirichlet(np.ones(3)), lambda t: dist.Bernoulli(t[0])),
    "confusion": (dist.Dirichlet(np.ones(2)), lambda t: dist.Categorical(t @ np.array([[0.9, 0.1]] * 2))),
    "logits": (dist.Beta(1, 1), lambda t: dist.Bernoulli(logits=t)),
    "constant branch": (dist.Beta(1, 1), lambda t: dist.Bernoulli(jnp.stack([t, 0.5])[1])),
    "heavy tails": (dist.Normal(), lambda t: dist.StudentT(3, t, 1)),
    "latent index": (dist.Normal().expand([2]), lambda t: dist.Normal(t[jnp.argmax(t)], 1)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_not_conjugate(name):
    with pytest.raises(ValueError, match=r"not conjugate.*site '[tx]'"):
        sp.observe(near_miss(*NEAR_MISSES[name]), [1, 0], engine="conjugate")


def test_independent_mean_and_variance_are_not_conjugate():
    def model(x=None):
        variance, mean = sample("variance", dist.InverseGamma(2, 2)), sample("mean", dist.Normal())
        sample("x", dist.Normal(mean, jnp.sqrt(variance)), obs=x)

    with pytest.raises(ValueError, match="scale of site 'mean' is not proportional to variance"):
        sp.observe(model, [1.0], engine="conjugate")


def test_a_column_of_a_transition_matrix_is_refused():
    def model(x=None, previous=0):
        sample("x", dist.Categorical(sample("p", dist.Dirichlet(jnp.ones((3, 3))))[:, previous]), obs=x)

    with pytest.raises(ValueError, match="probabilities that sum to 1"):
        sp.observe(model, [0, 1, 2])


@pytest.mark.parametrize("rule", [sp.rules.SMiLe(0.3), sp.rules.Delta(0.4)], ids=repr)
def test_each_arm_with_unknown_variance_learns_alone(rule):
    def arms(x=None, arm=0, count=2):
        with plate("arm", count):
            variance = sample("variance", dist.InverseGamma(3, 2))
            mean = sample("mean", dist.Normal(0, 2 * jnp.sqrt(variance)))
        sample("x", dist.Normal(mean[arm], jnp.sqrt(variance)[arm]), obs=x)

    x, arm = np.array([1.0, -4.0, 2.0, -3.0, 0.0]), np.array([0, 1, 0, 1, 1])
    both = sp.observe(arms, {"x": x, "arm": arm}, rule=rule, reference="prior")
    for one in (0, 1):
        alone = sp.observe(arms, x[arm == one], params={"count": 1}, rule=rule, reference="prior")
        for name in ("shannon", "gamma", "confidence_corrected"):
            np.testing.assert_allclose(both[name][arm == one], alone[name], rtol=1e-10)
        np.testing.assert_allclose(both["mean_sd"][arm == one, one], alone["mean_sd"][:, 0], rtol=1e-10)
