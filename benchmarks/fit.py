"""A hierarchical SMiLe fit of the helicopter data, beside the same equations written by hand in NumPyro.

The hand-written model is specialised to the Gaussian observer, advances all runs together, takes two Newton
steps from a start that is nearly exact, and is centred, which suits data this strong. Each method runs one
chain in float64, with the same priors, warm-up and target acceptance, and is timed from the call to its
result, with compilation. That of `sp.fit` also holds the pointwise likelihood, the predictive draws and the
diagnostics.
"""

import os
import warnings
from pathlib import Path

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median

import surprise_ppl as sp
from benchmarks.timing import machine, print_header, print_row, timed

DATA = Path(
    os.environ.get("SURPRISE_PPL_SHARED", Path(__file__).parents[2] / "shared"), "data/mcguire2014_helicopter"
)
PRIOR = {"prior_mean": 150.0, "prior_sd": 100.0}
# Of each parameter's logarithm: the mean and the sd of its median's prior, and the scale of its spread's.
LOGS = {"m": (-1.5, 1.5, 1.5), "response_noise": (2.8, 1.5, 1.5), "degrees": (1.4, 0.75, 1.0)}
WARMUP, DRAWS, ACCEPTANCE = 300, 1000, 0.85


def predictions(m, x, noise):
    """`x` is (trials, subjects, runs)."""
    sharp = noise**-2

    def divergence(gap, ratio, precision):
        """KL between Gaussians: `ratio` is the second's precision, `precision`, over the first's."""
        return 0.5 * (ratio - 1 - jnp.log(ratio) + precision * gap**2) + 1e-30

    def step(belief, outcome):
        mean, precision = belief
        error = outcome - mean
        surprise = divergence(error, sharp / precision, sharp)
        most = divergence(error, precision / sharp, precision)
        root = jnp.sqrt(m * surprise / (1 + m * surprise))

        def moved(odds):
            gamma = odds / (1 + odds)
            blended = precision + gamma * (sharp - precision)
            return gamma, blended, gamma * sharp / blended * error

        def newton(odds):
            """On the logarithms of the odds of γ and of √(KL/B_max), which are nearly proportional."""
            gamma, blended, shift = moved(odds)
            reached = divergence(shift, precision / blended, precision)
            share = jnp.sqrt(reached / most)
            force = sharp * (error - shift) + precision * shift
            curvature = 0.5 * ((sharp - precision) / blended) ** 2 + force**2 / blended
            slope = gamma**2 * (1 - gamma) * curvature / (2 * reached * (1 - share))
            shortfall = jnp.log(root / (1 - root) * (1 - share) / share)
            return odds * jnp.exp(shortfall / jax.lax.stop_gradient(slope))

        # Only the last step is differentiated, which gives the implicit function's gradient.
        odds = newton(jax.lax.stop_gradient(newton(root / (1 - root) * most / surprise)))
        _, blended, shift = moved(odds)
        return (mean + shift, blended), mean

    start = jnp.full(x.shape[1:], PRIOR["prior_mean"]), jnp.full(x.shape[1:], PRIOR["prior_sd"] ** -2)
    return jax.lax.scan(step, start, x)[1]


def by_hand(x, noise, response, present):
    values = {}
    for name, (centre, sd, scale) in LOGS.items():
        median = numpyro.sample(f"{name}_median", dist.LogNormal(centre, sd))
        spread = numpyro.sample(f"{name}_spread", dist.HalfNormal(scale))
        values[name] = numpyro.sample(name, dist.LogNormal(jnp.log(median), spread).expand([x.shape[1]]))[
            :, None
        ]
    report = dist.StudentT(values["degrees"], predictions(values["m"], x, noise), values["response_noise"])
    numpyro.sample("response", report.mask(present), obs=response)


def arrays(trials):
    x, response = (
        np.nan_to_num(trials[n].transpose("trial", ...).values, nan=150.0) for n in ("x", "response")
    )
    return (
        x,
        trials["noise"].isel(trial=0).values,
        response,
        ~trials["padding"].transpose("trial", ...).values,
    )


def fit_by_hand(trials):
    kernel = NUTS(by_hand, target_accept_prob=ACCEPTANCE, init_strategy=init_to_median)
    mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
    with jax.enable_x64(True), numpyro.validation_enabled(False):
        mcmc.run(jax.random.key(0), *arrays(trials))
        return arviz.from_dict({"posterior": jax.device_get(mcmc.get_samples(group_by_chain=True))})


def fit_with_package(trials):
    m, noise, degrees = (dist.LogNormal(centre, sd) for centre, sd, _ in LOGS.values())
    with warnings.catch_warnings(action="ignore", category=sp.DrawsWarning):
        return sp.fit(
            sp.observers.gaussian,
            trials,
            rule=sp.rules.SMiLe(m),
            params=PRIOR,
            response=sp.responses.Estimate(noise=noise, degrees=degrees),
            spreads={name: dist.HalfNormal(scale) for name, (*_, scale) in LOGS.items()},
            chains=1,
            warmup=WARMUP,
            draws=DRAWS,
            target_accept=ACCEPTANCE,
        )


def main():
    if not DATA.is_dir():
        print(f"\nThe benchmark of fits needs the helicopter data in {DATA}.")
        return
    columns = {"x": "current outcome", "noise": "outcome noise", "response": "current prediction"}
    trials = sp.read_trials(DATA, columns=columns)
    exact = sp.observe(sp.observers.gaussian, trials, rule=sp.rules.SMiLe(0.3), params=PRIOR)["prediction"]
    with jax.enable_x64(True):
        gap = np.abs(np.moveaxis(predictions(0.3, *arrays(trials)[:2]), 0, -1) - exact).max()
    print(f"\nThe hand-written predictions are within {gap:.1g} of the package's, on a screen 300 wide.")
    print_header("hierarchical fit, one chain", "seconds", "least bulk ESS", "ESS per second", "median of m")
    for name, run in (("sp.fit", fit_with_package), ("NumPyro by hand", fit_by_hand)):
        seconds, fit = timed(lambda run=run: run(trials))
        least = min(float(sizes.min()) for sizes in arviz.ess(fit).data_vars.values())
        median = fit["posterior"]["m_median"]
        print_row(
            name,
            f"{seconds:.1f}",
            f"{least:.0f}",
            f"{least / seconds:.1f}",
            f"{median.mean():.2f} ± {median.std():.2f}",
        )


if __name__ == "__main__":
    print(machine())
    main()
