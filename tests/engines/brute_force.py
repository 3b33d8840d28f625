"""Filters on one fixed, dense grid, in NumPy and SciPy alone, and worlds to run them on."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import optimize, signal, special, stats

import surprise_ppl as sp


class World(NamedTuple):
    sites: dict[str, np.ndarray]  # each site's value at each node
    volume: np.ndarray | float
    prior: np.ndarray  # a density
    move: Callable[[np.ndarray], np.ndarray]  # of masses
    likelihood: Callable[[float], np.ndarray]
    mean: np.ndarray | float = 0.0  # of the outcome


def unit(mass):
    return mass / mass.sum()


def divergence(first, second):
    return special.rel_entr(first, np.maximum(second, 1e-320)).sum()


def brute_force(world, xs, retention=1.0, hazard=0.0, smile=None, variational=None, reference="flat"):
    """Every output on every trial. `smile` and `variational` are those rules' m."""
    prior = belief = unit(world.prior * world.volume)
    rows = []
    for x in xs:
        stayed = unit(np.maximum(world.move(belief), 0) ** retention * prior ** (1 - retention))
        belief = before = (1 - hazard) * stayed + hazard * prior
        row = {"prediction": (before * world.mean).sum()}
        if not np.isnan(x):
            likelihood = world.likelihood(x)
            belief = unit(before * likelihood)
            scaled = unit(likelihood * (world.volume if reference == "flat" else prior))
            row["shannon"] = -np.log((before * likelihood).sum())
            row["bayesian"] = divergence(belief, before)
            row["bayesian_reverse"] = divergence(before, belief)
            row["confidence_corrected"] = surprise = divergence(before, scaled)
            row["log_bayes_factor"] = np.log((prior * likelihood).sum() / (stayed * likelihood).sum())
            if smile:
                bound = divergence(scaled, before) * smile * surprise / (1 + smile * surprise)
                row["gamma"], belief = _bounded_step(before, scaled, bound)
            if variational:
                row["gamma"] = gamma = special.expit(np.log(variational) + row["log_bayes_factor"])
                belief = unit(before ** (1 - gamma) * prior**gamma * likelihood)
            row["belief_shift"] = divergence(belief, before)
        row["entropy"] = -special.rel_entr(belief, world.volume).sum()
        for name, values in world.sites.items():
            row[f"{name}_mean"] = mean = (belief * values).sum()
            row[f"{name}_sd"] = np.sqrt((belief * (values - mean) ** 2).sum())
        rows.append(row)
    return {name: np.array([row.get(name, np.nan) for row in rows]) for name in set().union(*rows)}


def _bounded_step(belief, scaled, bound):
    def at(gamma):
        return unit(belief ** (1 - gamma) * scaled**gamma)

    gamma = optimize.brentq(lambda gamma: divergence(at(gamma), belief) - bound, 0, 1)
    return gamma, at(gamma)


def on_line(values, volume, initial, step, likelihood, mean=0.0):
    """`step` takes the new values and the last ones to a density."""
    matrix = step(values[:, None], values) * np.reshape(volume, (-1, 1))
    return World({"level": values}, volume, initial, matrix.__matmul__, likelihood, mean)


def even(low, high, count):
    edges, spacing = np.linspace(low, high, count + 1, retstep=True)
    return edges[1:] - spacing / 2, spacing


# Each family has a model, and a function of the same two parameters that gives its world and some outcomes.


def _walk(step, start=0.0):
    return sp.state("level", dist.Normal(start, 2.0), lambda last: dist.Normal(last, step))


def _walked(step, likelihood, mean=lambda u: u, reach=25):
    u, spacing = even(-reach, reach, 1500)
    return on_line(
        u,
        spacing,
        stats.norm.pdf(u, 0, 2),
        lambda y, x: stats.norm.pdf(y, x, step),
        lambda x: likelihood(x, u),
        mean(u),
    )


def _path(rng, step, trials):
    """A walk that jumps once, and stays within the grids."""
    return 3 * np.sin(rng.normal(0, step, trials).cumsum() / 3) + 3 * (np.arange(trials) > trials / 2) - 1


def student(x=None, step=0.3, noise=0.5):
    numpyro.sample("x", dist.StudentT(4.0, _walk(step), noise), obs=x)


def student_world(rng, trials, step, noise):
    xs = _path(rng, step, trials) + noise * rng.standard_t(4, trials)
    return _walked(step, lambda x, u: stats.t.pdf(x, 4, u, noise)), xs


def counts(x=None, step=0.3, noise=0.5):
    numpyro.sample("x", dist.Poisson(jnp.exp(_walk(step)) / noise), obs=x)


def counts_world(rng, trials, step, noise):
    xs = rng.poisson(np.exp(_path(rng, step, trials) - 1) / noise)
    return _walked(
        step, lambda x, u: stats.poisson.pmf(x, np.exp(u) / noise), lambda u: np.exp(u) / noise, 20
    ), xs


def outliers(x=None, step=0.3, noise=0.5):
    level, outlier = _walk(step), sp.local("outlier", dist.Bernoulli(0.1))
    numpyro.sample("x", dist.Normal(jnp.where(outlier, 1.0, level), jnp.where(outlier, 8.0, noise)), obs=x)


def outliers_world(rng, trials, step, noise):
    xs = np.where(
        rng.random(trials) < 0.1, rng.normal(1, 5, trials), rng.normal(_path(rng, step, trials), noise)
    )

    def likelihood(x, u):
        return 0.9 * stats.norm.pdf(x, u, noise) + 0.1 * stats.norm.pdf(x, 1, 8)

    return _walked(step, likelihood, lambda u: 0.9 * u + 0.1), xs


def _with_steps(family):
    def model(x=None, step=0.3, noise=0.5):
        level = sp.state("level", dist.Normal(0.0, 2.0), lambda last: family(0.9 * last, step))
        numpyro.sample("x", dist.Normal(level, noise), obs=x)

    return model


def heavy_steps_world(rng, trials, step, noise):
    u, spacing = even(-60, 60, 3000)
    world = on_line(
        u,
        spacing,
        stats.norm.pdf(u, 0, 2),
        lambda y, x: stats.t.pdf(y, 5, 0.9 * x, step),
        lambda x: stats.norm.pdf(x, u, noise),
        u,
    )
    return world, rng.normal(_path(rng, step, trials), noise)


def kinked_steps(x=None, step=0.3, noise=0.5):
    level = sp.state("level", dist.Normal(0.0, 2.0), lambda last: dist.Laplace(last, step))
    numpyro.sample("x", dist.Normal(level, noise), obs=x)


def kinked_steps_world(rng, trials, step, noise):
    u, spacing = even(-20, 20, 20000)
    kernel = unit(stats.laplace.pdf(spacing * np.arange(-9000, 9001), 0, step))
    world = World(
        {"level": u},
        spacing,
        stats.norm.pdf(u, 0, 2),
        lambda mass: signal.fftconvolve(mass, kernel, "same"),
        lambda x: stats.norm.pdf(x, u, noise),
        u,
    )
    return world, rng.normal(_path(rng, step, trials), noise)


def positive(x=None, step=0.3, noise=0.5):
    level = sp.state("level", dist.LogNormal(0.0, 1.0), lambda last: dist.Gamma(step**-2, step**-2 / last))
    numpyro.sample("x", dist.Gamma(noise**-2, noise**-2 / level), obs=x)


def positive_world(rng, trials, step, noise):
    u, spacing = even(-16, 12, 1500)
    level = np.exp(u)
    world = on_line(
        level,
        spacing * level,
        stats.lognorm.pdf(level, 1),
        lambda y, x: stats.gamma.pdf(y, step**-2, scale=x * step**2),
        lambda x: stats.gamma.pdf(x, noise**-2, scale=level * noise**2),
        level,
    )
    return world, rng.gamma(noise**-2, np.exp(_path(rng, step, trials) / 2) * noise**2)


def fraction(x=None, step=0.3, noise=0.5):
    count = 4 / step**2
    level = sp.state(
        "level", dist.Beta(1.0, 1.0), lambda last: dist.Beta(1 + count * last, 1 + count * (1 - last))
    )
    numpyro.sample("x", dist.Bernoulli(level), obs=x)


def fraction_world(rng, trials, step, noise):
    (points, weights), count = special.roots_legendre(800), 4 / step**2
    p = (points + 1) / 2
    world = on_line(
        p,
        weights / 2,
        1 + 0 * p,
        lambda y, x: stats.beta.pdf(y, 1 + count * x, 1 + count * (1 - x)),
        lambda x: p if x else 1 - p,
        p,
    )
    return world, rng.logistic(_path(rng, step, trials)) > 0


def angle(x=None, step=0.3, noise=0.5):
    level = sp.state("level", dist.VonMises(1.0, 0.5), lambda last: dist.VonMises(last + 0.1, step**-2))
    numpyro.sample("x", dist.VonMises(level, noise**-2), obs=x)


def angle_world(rng, trials, step, noise):
    u, spacing = even(-np.pi, np.pi, 1000)
    world = on_line(
        u,
        spacing,
        stats.vonmises.pdf(u, 0.5, 1),
        lambda y, x: stats.vonmises.pdf(y, step**-2, x + 0.1),
        lambda x: stats.vonmises.pdf(x, noise**-2, u),
    )
    return world, rng.vonmises(_path(rng, step, trials) + 0.1 * np.arange(trials), noise**-2)


_SWITCH = np.array([[0.95, 0.05], [0.2, 0.8]])


def regimes(x=None, step=0.3, noise=0.5):
    wild = sp.state("wild", dist.Bernoulli(0.3), lambda last: dist.Bernoulli(jnp.asarray(_SWITCH)[last, 1]))
    level = _walk(jnp.where(wild, 6 * step, step))
    numpyro.sample("x", dist.Normal(level, noise), obs=x)


def regimes_world(rng, trials, step, noise):
    u, spacing = even(-30, 30, 1500)
    kernels = np.stack([stats.norm.pdf(u[:, None], u, size) * spacing for size in (step, 6 * step)])
    world = World(
        {"level": u, "wild": np.arange(2)[:, None]},
        spacing,
        np.outer([0.7, 0.3], stats.norm.pdf(u, 0, 2)),
        lambda mass: np.matvec(kernels, _SWITCH.T @ mass),
        lambda x: stats.norm.pdf(x, u, noise),
        u,
    )
    return world, rng.normal(_path(rng, step, trials), noise)


FAMILIES = {
    "student": (student, student_world),
    "counts": (counts, counts_world),
    "outliers": (outliers, outliers_world),
    "heavy_steps": (_with_steps(lambda mean, step: dist.StudentT(5.0, mean, step)), heavy_steps_world),
    "kinked_steps": (kinked_steps, kinked_steps_world),
    "positive": (positive, positive_world),
    "fraction": (fraction, fraction_world),
    "angle": (angle, angle_world),
    "regimes": (regimes, regimes_world),
}


def _blurred(mass, spacing, variance, axis):
    """A Gaussian step through the spectrum, which is exact however narrow it is."""
    frequency = 2 * np.pi * np.fft.rfftfreq(mass.shape[axis], spacing)
    damping = np.exp(-variance * np.expand_dims(frequency, 1 - axis) ** 2 / 2)
    return np.fft.irfft(np.fft.rfft(mass, axis=axis) * damping, mass.shape[axis], axis)


def hgf_world(omega2, omega3, kappa, noise=None):
    (v, dv), (z, dz) = even(-17, 15, 128), even(-300, 300, 2048) if noise is None else even(-60, 60, 2048)
    v = v[:, None]

    def likelihood(x):
        return special.expit(z if x else -z) if noise is None else stats.norm.pdf(x, z, noise)

    def move(mass):
        return _blurred(_blurred(mass, dv, np.exp(omega3), 0), dz, np.exp(kappa * v + omega2), 1)

    prior = stats.norm.pdf(v, 1, 1) * stats.norm.pdf(z)
    return World(
        {"volatility": v, "tendency": z},
        dv * dz,
        prior,
        move,
        likelihood,
        special.expit(z) if noise is None else z,
    )


def behrens(x=None, k=None):
    """Behrens et al. (2007). The log of the volatility's step, k, is learnt unless it is given."""
    k = numpyro.sample("k", dist.Normal(-1.5, 0.3)) if k is None else k
    v = sp.state("volatility", dist.Normal(-3.0, 1.0), lambda last: dist.Normal(last, jnp.exp(k)))
    count = jnp.exp(-v)
    rate = sp.state(
        "rate", dist.Beta(1.0, 1.0), lambda last: dist.Beta(1 + count * last, 1 + count * (1 - last))
    )
    numpyro.sample("x", dist.Bernoulli(rate), obs=x)


def behrens_world(k=None):
    ks = even(-3, 0, 15)[0] if k is None else np.array([k])
    (v, dv), (p, dp) = even(-15, 13, 112), even(0, 1, 400)
    count = np.exp(-v)[:, None, None]
    # A step far narrower than the spacing leaves the mass where it is, once its column sums to 1.
    kernels = special.softmax(count * (p * np.log(p[:, None]) + (1 - p) * np.log1p(-p[:, None])), axis=1)

    def move(mass):
        mass = np.stack([_blurred(one, dv, np.exp(2 * size), 0) for one, size in zip(mass, ks, strict=True)])
        return (kernels @ mass.transpose(1, 2, 0)).transpose(2, 0, 1)

    prior = stats.norm.pdf(ks, -1.5, 0.3)[:, None, None] * stats.norm.pdf(v, -3, 1)[:, None] + 0 * p
    return World({"volatility": v[:, None], "rate": p}, dv * dp, prior, move, lambda x: p if x else 1 - p, p)
