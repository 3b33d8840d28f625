"""Models, and their exact measures by linear algebra or quadrature, independent of the package."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats
from scipy.special import logsumexp


def assert_close(result, name, exact, most_se=np.inf):
    """Within three standard errors, which must themselves be small enough to mean something."""
    value, se = result[name].item(), result[f"{name}_se"].item()
    assert abs(value - exact) < 3 * se, f"{name}: {value} ± {se}, not {exact}"
    assert se < most_se


def level(x=None, noise=2.0, centre=1.0, width=3.0):
    mean = numpyro.sample("mean", dist.Normal(centre, width))
    numpyro.sample("x", dist.Normal(mean, noise), obs=x)


def regression(y, design):
    slopes = numpyro.sample("slopes", dist.Normal(0, 1).expand(design.shape[1:]).to_event(1))
    numpyro.sample("y", dist.Normal(design @ slopes, 1.0), obs=y)


def gaussian_kl(first, second):
    (mean, covariance), (other_mean, other) = first, second
    ratio, gap = np.linalg.solve(other, covariance), mean - other_mean
    return (np.trace(ratio) - len(mean) - np.linalg.slogdet(ratio)[1] + gap @ np.linalg.solve(other, gap)) / 2


def updated(belief, y, design, noise):
    precision = np.linalg.inv(belief[1])
    covariance = np.linalg.inv(precision + design.T @ design / noise**2)
    return covariance @ (precision @ belief[0] + design.T @ y / noise**2), covariance


def linear_gaussian(belief, y, design, noise):
    posterior = updated(belief, y, design, noise)
    scaled = np.linalg.lstsq(design, y)[0], noise**2 * np.linalg.inv(design.T @ design)
    predictive = design @ belief[1] @ design.T + noise**2 * np.eye(len(y))
    return {
        "shannon": -stats.multivariate_normal(design @ belief[0], predictive).logpdf(y),
        "bayesian": gaussian_kl(posterior, belief),
        "confidence_corrected": gaussian_kl(belief, scaled),
        "bayesian_reverse": gaussian_kl(belief, posterior),
    }


def level_belief(given=(), noise=2.0, centre=1.0, width=3.0):
    prior = np.array([centre]), np.array([[width**2]])
    return updated(prior, np.array(given), np.ones((len(given), 1)), noise)


def level_exact(x, given=(), noise=2.0, centre=1.0, width=3.0):
    return linear_gaussian(
        level_belief(given, noise, centre, width), np.array(x), np.ones((len(x), 1)), noise
    )


SCHOOLS = {"y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), "sd": np.array([15.0, 10, 16, 11, 9, 11, 10, 18])}


def schools(y, sd):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", 8):
        z = numpyro.sample("z", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(mu + tau * z, sd), obs=y)


def centred_schools(y, sd):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", 8):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta, sd), obs=y)


def schools_exact():
    """Each school's effect is integrated analytically, and (mu, tau) on a grid of the prior's quantiles."""
    y, sd = SCHOOLS.values()
    mu = np.linspace(-35, 35, 281)
    tau = stats.halfcauchy(scale=5).ppf((np.arange(1500) + 0.5) / 1500)
    prior = stats.norm(0, 5).pdf(mu)[:, None] * np.ones(len(tau))
    prior /= prior.sum()
    mu, tau = mu[:, None, None], tau[:, None]
    log_marginal = stats.norm(mu, np.hypot(tau, sd)).logpdf(y).sum(axis=-1)
    log_evidence = logsumexp(log_marginal, b=prior)
    posterior = prior * np.exp(log_marginal - log_evidence)
    shrinkage = sd**2 / (sd**2 + tau**2)
    squares = (shrinkage * (y - mu)) ** 2 + shrinkage * tau**2
    fit = (-squares / (2 * sd**2) - np.log(sd * np.sqrt(2 * np.pi))).sum(axis=-1)
    return {
        "shannon": -log_evidence,
        "bayesian": (posterior * fit).sum() - log_evidence,
        "mu": stats.entropy(posterior.sum(axis=1), prior.sum(axis=1)),
        "tau": stats.entropy(posterior.sum(axis=0), prior.sum(axis=0)),
        "mu tau": stats.entropy(posterior.ravel(), prior.ravel()),
    }


def on_grid(log_belief, log_likelihood):
    """The measures from log densities on an even grid, or over discrete hypotheses."""
    belief, scaled = (np.exp(logs - logsumexp(logs)) for logs in (log_belief, log_likelihood))
    return {
        "shannon": -logsumexp(log_likelihood, b=belief),
        "bayesian": stats.entropy(belief * scaled, belief, axis=None),
        "confidence_corrected": (belief * (log_belief - logsumexp(log_belief) - log_likelihood)).sum()
        + logsumexp(log_likelihood),
    }
