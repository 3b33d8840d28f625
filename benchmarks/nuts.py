"""The grid and the particles on a Student-t observer under SMiLe, beside refitting by NUTS at each trial.

Each method takes the cheapest setting at which 95% of trials are within 0.02 nats or 2% of the truth.
The engines must reach that on all three surprises. NUTS need reach it only on `confidence_corrected`, is
handed each belief's exact weights and a start at its mean, and is timed on its two compiled fits alone:
the bridge sampling that turns its draws into a divergence is not counted.
"""

import functools

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.infer.hmc import hmc
from scipy import special, stats

import surprise_ppl as sp
from benchmarks.timing import best_of, machine, print_header, print_row, timed

PARAMS = {"prior_mean": 0.0, "prior_sd": 15.0, "noise": 4.0, "degrees": 4.0}
SURPRISES = ["shannon", "bayesian", "confidence_corrected"]
TRIALS, NUTS_TRIALS, WINDOW, WARMUP = 1000, 60, 64, 100
SETTINGS = {
    "grid": [sp.engines.Grid(tolerance, boxes) for tolerance, boxes in ((1e-3, 32), (1e-5, 48))],
    "particles": [sp.engines.Particles(2**power) for power in range(10, 15)],
}


def share_close(estimate, truth):
    return float(np.mean(np.abs(estimate - truth) <= 0.02 * np.maximum(1, np.abs(truth))))


def run(x, engine, outputs=(*SURPRISES, "gamma")):
    return sp.observe(
        sp.observers.student_t, x, rule=sp.rules.SMiLe(0.1), params=PARAMS, engine=engine, outputs=outputs
    )


def log_density(mean, xs, weights, prior_weight):
    fit = dist.StudentT(PARAMS["degrees"], mean[..., None], PARAMS["noise"]).log_prob(xs)
    return prior_weight * dist.Normal(PARAMS["prior_mean"], PARAMS["prior_sd"]).log_prob(mean) + fit @ weights


@functools.partial(jax.jit, static_argnums=0)
def fit(draws, key, start, *density):
    begin, step = hmc(lambda mean: -log_density(mean, *density), algo="NUTS")
    state = begin(start, WARMUP, rng_key=key)
    return jax.lax.scan(lambda state, _: (step(state), state.z), state, length=WARMUP + draws)[1][WARMUP:]


def log_normaliser(draws, density, rng):
    """Meng & Wong's bridge to a Student-t that is fitted to the draws."""
    proposal = stats.t(3, np.median(draws), stats.iqr(draws) / 1.5)
    own, other = (
        np.asarray(log_density(at, *density)) - proposal.logpdf(at)
        for at in (draws, proposal.rvs(len(draws), random_state=rng))
    )
    estimate = np.median(own)
    for _ in range(30):
        estimate += np.log(special.expit(other - estimate).mean() / special.expit(estimate - own).mean())
    return estimate


def nuts_surprises(x, truth, draws):
    """The estimates for trials 1 to NUTS_TRIALS, and the median seconds of a trial's two fits."""
    rng, estimates, seconds = np.random.default_rng(0), [], []
    xs, weights, prior_weight = np.zeros(WINDOW), np.zeros(WINDOW), 1.0
    for trial in range(1, NUTS_TRIALS + 1):
        gamma = truth["gamma"].values[trial - 1]
        xs, weights = np.append(xs[1:], x[trial - 1]), np.append(weights[1:] * (1 - gamma), gamma)
        prior_weight *= 1 - gamma
        densities = (xs, weights, prior_weight), (x[trial : trial + 1], np.ones(1), 0.0)
        starts, key = (truth["mean_mean"].values[trial - 1], x[trial]), jax.random.key(trial)
        fits = [
            functools.partial(fit, draws, key, start, *d) for start, d in zip(starts, densities, strict=True)
        ]
        elapsed, (belief, scaled) = timed(lambda fits=fits: [np.asarray(one()) for one in fits])
        ratio = np.mean(log_density(belief, *densities[0]) - log_density(belief, *densities[1]))
        estimates.append(
            ratio - log_normaliser(belief, densities[0], rng) + log_normaliser(scaled, densities[1], rng)
        )
        seconds.append(elapsed)
    return np.array(estimates), np.median(seconds)


def main():
    x = sp.tasks.gaussian_jumps(trials=TRIALS, seed=0)["x"].values
    truth = run(x, sp.engines.Grid(tolerance=1e-10, boxes=128), [*SURPRISES, "gamma", "mean_mean"])
    with jax.enable_x64(True):
        for draws in (500, 1000, 2000, 4000, 8000, 16_000, 32_000, 64_000):
            estimates, baseline = nuts_surprises(x, truth, draws)
            if (
                close := share_close(estimates, truth["confidence_corrected"].values[1 : NUTS_TRIALS + 1])
            ) >= 0.95:
                break
    print_header("method", "setting", "trials within tolerance", "ms a trial", "× NUTS")
    print_row("NUTS", f"{draws:,} draws for each fit", f"{close:.0%}", f"{baseline * 1e3:.1f}", 1)

    def accuracy(engine):
        result = run(x, engine)
        return min(share_close(result[name], truth[name]) for name in SURPRISES)

    for name, engines in SETTINGS.items():
        cheapest = next(engine for engine in engines if accuracy(engine) >= 0.95)
        for label, engine in ((repr(cheapest), cheapest), ("the defaults", name)):
            close, seconds = accuracy(engine), best_of(lambda e=engine: run(x, e), repeats=2) / TRIALS
            print_row(name, label, f"{close:.0%}", f"{seconds * 1e3:.2f}", f"{baseline / seconds:,.0f}")


if __name__ == "__main__":
    print(machine())
    main()
