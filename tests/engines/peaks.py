"""Seeded random families of observers whose beliefs have narrow, separated peaks, with brute-force answers.

Each family has one continuous latent `s`, and perhaps a discrete one. Its numbers are arguments of the
model, so that a family compiles once. The oracle is a dense trapezoid rule with SciPy's densities.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, sample
from scipy import special, stats

import surprise_ppl as sp
from tests.engines import quadrature

FAMILIES = {}
norm = stats.norm.logpdf


class Case(NamedTuple):
    model: object
    data: dict
    params: dict
    nodes: np.ndarray
    weights: np.ndarray
    log_prior: np.ndarray
    log_likelihoods: list

    def observe(self, **settings):
        params = {name: sp.fixed(v) if np.ndim(v) else float(v) for name, v in self.params.items()}
        return sp.observe(self.model, self.data, params=params, **settings)

    def exact(self, rule, reference="prior"):
        return quadrature.run(self.nodes, self.weights, self.log_prior, self.log_likelihoods, rule, reference)


def family(model):
    def register(make):
        FAMILIES[make.__name__] = lambda seed, trials: Case(model, *make(np.random.default_rng(seed), trials))
        return make

    return register


def ratio(rng, most=1e4):
    """How many times narrower a peak is than the prior."""
    return most ** rng.uniform(0.4, 1)


def line(low, high, width):
    """Nodes that resolve a Gaussian of this sd."""
    nodes, step = np.linspace(low, high, int(1.3 * (high - low) / width) + 2000, retstep=True)
    return nodes, np.full(nodes.shape, step)


def joined(lines):
    """Each hypothesis's nodes and weights end to end, with the hypothesis of each node."""
    nodes, weights = map(np.concatenate, zip(*lines, strict=True))
    return nodes, weights, np.concatenate([np.full(len(own), index) for index, (own, _) in enumerate(lines)])


def switching(rng, trials, places, noise):
    """Outcomes about one place, and later about another."""
    first, second = rng.choice(places, 2)
    return np.where(np.arange(trials) < rng.integers(1, 4), first, second) + noise * rng.normal(size=trials)


def categories(x=None, probs=None, centres=None, widths=None, noise=1.0):
    category = sample("category", dist.Categorical(probs))
    sample("x", dist.Normal(sample("s", dist.Normal(centres[category], widths[category])), noise), obs=x)


@family(categories)
def narrow_hypotheses(rng, trials):
    probs, centres = rng.dirichlet([2, 2, 2]), rng.uniform(-1000, 1000, 3)
    widths = 1000 / np.array([ratio(rng) for _ in range(3)])
    noise = rng.uniform(1, 3) * widths.max()
    x = switching(rng, trials, centres, noise)
    s, weights, c = joined([line(-1400, 1400, min(w, noise / trials**0.5)) for w in widths])
    params = {"probs": probs, "centres": centres, "widths": widths, "noise": noise}
    log_prior = np.log(probs[c]) + norm(s, centres[c], widths[c])
    return {"x": x}, params, s, weights, log_prior, [norm(one, s, noise) for one in x]


@family(categories)
def spike_and_slab(rng, trials):
    probs, centres = rng.dirichlet([2, 2, 2]), rng.normal(0, 3, 3)
    widths = rng.permutation([10, 10 / ratio(rng), 10 / ratio(rng)])
    x = switching(rng, trials, centres, 1)
    s, weights, c = joined(
        [line(m - 30 * w, m + 30 * w, min(w, 0.2)) for m, w in zip(centres, widths, strict=True)]
    )
    params = {"probs": probs, "centres": centres, "widths": widths, "noise": 1}
    return (
        {"x": x},
        params,
        s,
        weights,
        np.log(probs[c]) + norm(s, centres[c], widths[c]),
        [norm(v, s) for v in x],
    )


def rates(x=None, shapes=None, means=None):
    category = sample("category", dist.Categorical(jnp.ones(3) / 3))
    rate = sample("s", dist.Gamma(shapes[category], shapes[category] / means[category]))
    sample("x", dist.Poisson(rate), obs=x)


@family(rates)
def narrow_rates(rng, trials):
    shapes, means = 10 ** rng.uniform(2, 7, 3), 10 ** rng.uniform(0, 4, 3)
    x = rng.poisson(switching(rng, trials, means, 0))
    logs, steps, c = joined([line(-4, 10, (shape + x.sum()) ** -0.5) for shape in shapes])
    s = np.exp(logs)
    log_prior = stats.gamma.logpdf(s, shapes[c], scale=(means / shapes)[c])
    log_likelihoods = [stats.poisson.logpmf(one, s) for one in x]
    return {"x": x}, {"shapes": shapes, "means": means}, s, s * steps, log_prior, log_likelihoods


def contaminated(x=None, share=0.1, noise=1.0):
    parts = [dist.Normal(sample("s", dist.Normal(0, 100)), noise), dist.Normal(0, 100)]
    sample("x", dist.MixtureGeneral(dist.Categorical(jnp.array([1 - share, share])), parts), obs=x)


@family(contaminated)
def outliers(rng, trials):
    share, noise = special.expit(rng.uniform(-5, 7)), 100 / ratio(rng)
    x = switching(rng, trials, rng.uniform(-300, 300, 4), noise)
    s, weights = line(-800, 800, noise / (trials + 20) ** 0.5)
    fits = [np.logaddexp(np.log1p(-share) + norm(v, s, noise), np.log(share) + norm(v, 0, 100)) for v in x]
    return {"x": x}, {"share": share, "noise": noise}, s, weights, norm(s, 0, 100), fits


def contaminated_counts(x=None):
    rate = sample("s", dist.LogNormal(8, 2))
    parts = jnp.array([dist.Poisson(rate).log_prob(x), dist.Geometric(1e-5).log_prob(x)])
    factor("x", jax.nn.logsumexp(parts + jnp.log(jnp.array([0.8, 0.2]))))


@family(contaminated_counts)
def outlying_counts(rng, trials):
    x = rng.poisson(np.exp(switching(rng, trials, rng.uniform(6, 14, 4), 0)))
    logs, steps = line(-12, 30, (x.max() * (trials + 20)) ** -0.5)
    s = np.exp(logs)
    fits = [
        np.logaddexp(np.log(0.8) + stats.poisson.logpmf(v, s), np.log(0.2) + stats.geom.logpmf(v + 1, 1e-5))
        for v in x
    ]
    return {"x": x}, {}, s, s * steps, norm(logs, 8, 2) - logs, fits


def mixed_prior(x=None, probs=None, centres=None, widths=None):
    s = sample("s", dist.MixtureSameFamily(dist.Categorical(probs), dist.Normal(centres, widths)))
    sample("x", dist.Normal(s, 30), obs=x)


@family(mixed_prior)
def mixture_prior(rng, trials):
    probs, centres = rng.dirichlet([0.5] * 3), rng.uniform(-200, 200, 3)
    widths = np.array([100 / ratio(rng), 100 / ratio(rng), rng.choice([1, 50])])
    x = switching(rng, trials, centres, 30)
    s, weights = line(-700, 700, widths.min() / 5)
    log_prior = special.logsumexp(np.log(probs) + norm(s[:, None], centres, widths), axis=1)
    params = {"probs": probs, "centres": centres, "widths": widths}
    return {"x": x}, params, s, weights, log_prior, [norm(one, s, 30) for one in x]


def magnitude(x=None, centre=0.0, noise=1.0):
    sample("x", dist.Normal(jnp.abs(sample("s", dist.Normal(centre, 100))), noise), obs=x)


@family(magnitude)
def folded(rng, trials):
    centre, noise = rng.uniform(-250, 250), 100 / ratio(rng)
    x = rng.uniform(0, 200) + noise * rng.normal(10, 1, trials)
    s, weights = line(-1000, 1000, noise / trials**0.5)
    fits = [norm(one, np.abs(s), noise) for one in x]
    return {"x": x}, {"centre": centre, "noise": noise}, s, weights, norm(s, centre, 100), fits


def intensity(x=None, centre=0.0):
    sample("x", dist.Poisson(1 + sample("s", dist.Normal(centre, 1000)) ** 2), obs=x)


@family(intensity)
def squared_rate(rng, trials):
    centre = rng.uniform(-2000, 2000)
    x = rng.poisson(rng.uniform(10, 1500) ** 2, trials)
    s, weights = line(-9000, 9000, 0.5 / trials**0.5)
    return (
        {"x": x},
        {"centre": centre},
        s,
        weights,
        norm(s, centre, 1000),
        [stats.poisson.logpmf(v, 1 + s**2) for v in x],
    )


def neuron(shape):
    def model(x=None, stimulus=0.0, gain=1.0, width=1.0):
        preferred = sample("s", dist.Normal(0, 90))
        sample("x", dist.Poisson(2 + gain * shape(jnp, (stimulus - preferred) / width)), obs=x)

    return model


def tuned(name, shape, sharpness):
    def make(rng, trials):
        gain, width = 10 ** rng.uniform(-1, 2), 90 / ratio(rng, 1e4 / sharpness)
        preferred = rng.normal(0, 90)
        stimulus = np.where(
            rng.random(trials) < 0.5, rng.normal(preferred, width, trials), rng.normal(0, 90, trials)
        )
        x = rng.poisson(2 + gain * shape(np, (stimulus - preferred) / width))
        s, weights = line(-650, 650, width / sharpness / (x.sum() + gain + 30) ** 0.5)
        fits = [
            stats.poisson.logpmf(v, 2 + gain * shape(np, (at - s) / width))
            for v, at in zip(x, stimulus, strict=True)
        ]
        return (
            {"x": x, "stimulus": stimulus},
            {"gain": gain, "width": width},
            s,
            weights,
            norm(s, 0, 90),
            fits,
        )

    make.__name__ = name
    family(neuron(shape))(make)


tuned("gaussian_tuning", lambda xp, z: xp.exp(-0.5 * z**2), 1)
tuned("lorentzian_tuning", lambda xp, z: 1 / (1 + z * z), 2)
tuned("band_tuning", lambda xp, z: (xp.tanh(z + 2) - xp.tanh(z - 2)) / 2, 2)


def axis(x=None, concentration=1.0):
    """An orientation is seen twice around the circle, or is a guess."""
    direction = sample("s", dist.Uniform(-jnp.pi, jnp.pi))
    fit = dist.VonMises(2 * direction, concentration).log_prob(x)
    factor("x", jnp.logaddexp(fit, -jnp.log(2 * jnp.pi)) - jnp.log(2))


@family(axis)
def orientations(rng, trials):
    concentration = ratio(rng) ** 2
    x = switching(rng, trials, rng.uniform(-2.5, 2.5, 4), concentration**-0.5)
    s, weights = line(-np.pi, np.pi, 0.5 * (concentration * (trials + 20)) ** -0.5)
    weights[[0, -1]] /= 2
    fits = [
        np.logaddexp(stats.vonmises.logpdf(v - 2 * s, concentration), -np.log(2 * np.pi)) - np.log(2)
        for v in x
    ]
    return {"x": x}, {"concentration": concentration}, s, weights, 0 * s, fits


def null_or_effect(x=None):
    null = sample("null", dist.Bernoulli(0.5))
    sample("x", dist.Normal(sample("effect", dist.Normal(0, jnp.where(null, 0.001, 10))), 1), obs=x)


def tuning(x=None):
    preferred = sample("preferred", dist.Normal(0, 90))
    sample("x", dist.Poisson(2 + 40 * jnp.exp(-0.5 * ((17 - preferred) / 0.2) ** 2)), obs=x)


_THREE = {"probs": np.ones(3) / 3, "centres": np.array([250.0, 500, 1000]), "widths": np.full(3, 10.0)}
# The model, its parameters, an outcome, and that outcome's Shannon surprise to three decimals.
FIRST_TRIALS = [
    (categories, {name: sp.fixed(value) for name, value in _THREE.items()} | {"noise": 30.0}, 990.0, 5.521),
    (null_or_effect, {}, 0.3, 1.558),
    (contaminated, {}, 196.0, 7.445),
    (magnitude, {"centre": 30.0, "noise": 0.1}, 70.0, 5.099),
    (tuning, {}, 35, 9.333),
]
