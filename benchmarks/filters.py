"""`sp.observe` beside Dynamax, on the Kalman filter and the forward algorithm.

Run it with `uv run --with dynamax python -m benchmarks.filters`. Both give, in float64 and as NumPy arrays,
the belief after every trial: its mean and sd, or its probabilities. Dynamax adds each sequence's log
evidence, and we add each trial's. Times are the best of several warm runs, by the clock and in CPU time.
"""

import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from dynamax.hidden_markov_model import hmm_filter
from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

import surprise_ppl as sp
from benchmarks.timing import machine, print_header, print_row

REGIMES = 4
# The sequences, the trials, and whether each sequence has parameters of its own.
SHAPES = {
    "1,024 × 2,000, shared": (1024, 2000, False),
    "1,024 × 2,000, per sequence": (1024, 2000, True),
    "1 × 1,000,000": (1, 1_000_000, False),
}


def kalman(size, rng, shape):
    slope = 0.95 * np.linalg.qr(rng.normal(size=(size, size)))[0]
    design, identity = np.eye(size) + 0.3 * rng.normal(size=(size, size)), np.eye(size)

    def model(x=None, step=1.0):
        initial = dist.Normal(jnp.zeros(size), 1.0).to_event(1)
        z = sp.state("z", initial, lambda last: dist.Normal(slope @ last, step).to_event(1))
        numpyro.sample("x", dist.Normal(design @ z, 1.0), obs=x)

    def theirs(x, step):
        spread = step**2 * identity  # Its initial distribution is that after the first step.
        params = make_lgssm_params(jnp.zeros(size), slope @ slope.T + spread, slope, spread, design, identity)
        found = lgssm_filter(jax.tree.map(jnp.asarray, params), x)
        sd = jnp.sqrt(jnp.diagonal(found.filtered_covariances, axis1=1, axis2=2))
        return found.marginal_loglik, found.filtered_means, sd

    return model, theirs, rng.normal(size=(*shape, size)), ["shannon", "z_mean", "z_sd"]


def hidden_markov(rng, shape):
    means = jnp.arange(REGIMES, dtype=float)

    def transition(step):
        return step / REGIMES + (1 - step) * jnp.eye(REGIMES)

    def model(x=None, step=1.0):
        initial = dist.Categorical(jnp.full(REGIMES, 1 / REGIMES))
        regime = sp.state("regime", initial, lambda last: dist.Categorical(transition(step)[last]))
        numpyro.sample("x", dist.Normal(means[regime], 1.0), obs=x)

    def theirs(x, step):
        logs = jax.scipy.stats.norm.logpdf(x[:, None], means)
        found = hmm_filter(jnp.full(REGIMES, 1 / REGIMES), transition(step), logs)
        return found.marginal_loglik, found.filtered_probs

    return model, theirs, rng.normal(1.5, 1.5, shape), ["shannon", "regime_probabilities"]


FILTERS = {
    "Kalman, 1-D": partial(kalman, 1),
    "Kalman, 4-D": partial(kalman, 4),
    f"HMM, {REGIMES} states": hidden_markov,
}


def best_times(run):
    """Seconds by the clock and of CPU time. A slow run is repeated less."""
    times = []
    while len(times) < 7 and sum(clock for clock, _ in times) < 1.5:
        start = time.perf_counter(), time.process_time()
        run()
        times.append((time.perf_counter() - start[0], time.process_time() - start[1]))
    return np.min(times, axis=0)


def compare(make, sequences, trials, own):
    rng = np.random.default_rng(0)
    model, of_one, x, outputs = make(rng, (sequences, trials))
    step = rng.uniform(0.2, 0.4, sequences) if own else 0.3
    data = xr.Dataset({"x": (("sequence", "trial", "sensor")[: x.ndim], x)})
    params = {"step": xr.DataArray(step, dims="sequence") if own else step}
    ours = partial(sp.observe, model, data, params=params, outputs=outputs)
    compiled = jax.jit(jax.vmap(of_one, (0, 0 if own else None)) if sequences > 1 else of_one)

    def theirs():
        return jax.device_get(compiled(x if sequences > 1 else x[0], step))

    result, (evidence, *beliefs) = ours(), theirs()
    # Dynamax adds 10⁻⁹ to the diagonal of each matrix that it inverts.
    np.testing.assert_allclose(-result.shannon.sum("trial"), evidence, rtol=1e-7)
    for name, values in zip(outputs[1:], beliefs, strict=True):
        np.testing.assert_allclose(result[name].values.ravel(), values.ravel(), atol=1e-7)
    return [best_times(run) * 1e9 / (sequences * trials) for run in (ours, theirs)]


def main(chosen=""):
    print_header("filter", "sequences × trials", "ns a trial", "Dynamax", "× Dynamax", "× in CPU time")
    for name, make in FILTERS.items():
        for size, shape in SHAPES.items():
            if chosen in f"{name} {size}":
                with jax.enable_x64(True):
                    ours, theirs = compare(make, *shape)
                gains = (f"{gain:.1f}" for gain in theirs / ours)
                print_row(name, size, f"{ours[0]:,.0f}", f"{theirs[0]:,.0f}", *gains)


if __name__ == "__main__":
    print(machine(("jax", "dynamax")))
    main(*sys.argv[1:])
