"""The binary HGF with the enhanced update, beside pyhgf 0.3.2.

pyhgf needs an older Python and JAX, so it runs in a process of its own, which uv sets up. To use another
environment, give its interpreter as the argument.

Both sides compute the same three outputs in float64. pyhgf gets its fastest form: its step function in one
compiled scan that keeps only those outputs, with the sequences shared among the cores. Its Rust backend is
timed too. Each fit is one chain of NUTS with the same priors, timed from the call to the result, with
compilation. pyhgf's is sampled by NumPyro, which spares it the calls between PyMC and JAX.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

PEER = ["uv", "run", "--no-project", "--python=3.13", "--with=pyhgf==0.3.2", "--with=numpyro", "python"]
OUTPUTS = ("prediction", "tendency_mean", "volatility_mean")
OMEGA2, OMEGA3 = -3.0, -6.0
# Each row's sequences and trials, and whether each sequence has its own ω₂.
ROWS = {
    "batch, shared parameters": (4096, 500, False),
    "batch, per-sequence parameters": (4096, 500, True),
    "one long sequence": (1, 1_000_000, False),
}
RUST_TRIALS = 100_000  # The Rust backend runs one sequence at a time, so some of the trials give its rate.
SUBJECTS, TRIALS, WARMUP, DRAWS, ACCEPTANCE = 20, 320, 300, 500, 0.85
# The mean and the sd of each median's prior, and the scale of its spread's. The second is on the log scale.
PRIORS = {"omega2": (-3.0, 1.0, 1.0), "inverse_temperature": (1.0, 1.0, 1.0)}


def reversals(sequences, trials):
    """Outcomes whose probability is 0.2 or 0.8, and switches about every 40 trials."""
    switches, chances = np.random.default_rng(0).random((2, sequences, trials))
    return (chances < 0.2 + 0.6 * ((switches < 1 / 40).cumsum(axis=1) % 2)) * 1.0


def omegas(sequences, differ):
    return OMEGA2 + np.linspace(-1, 1, sequences) if differ else np.float64(OMEGA2)


def timed(function, repeats=1):
    """The least time in seconds, and the result."""
    times = []
    for _ in range(repeats):
        start, result = time.perf_counter(), function()
        times.append(time.perf_counter() - start)
    return min(times), result


def run_package(folder):
    import arviz
    import numpyro.distributions as dist
    import xarray as xr

    import surprise_ppl as sp

    found = {}
    for row, (sequences, trials, differ) in ROWS.items():
        data = xr.Dataset({"x": (("subject", "trial"), reversals(sequences, trials))})
        omega2 = xr.DataArray(omegas(sequences, differ), dims=["subject"] * differ)
        learner = sp.learners.HGF(omega2, OMEGA3)
        found[row], result = timed(lambda d=data, one=learner: sp.observe(one, d, outputs=OUTPUTS), 4)
        found[f"{row}: outputs"] = result.to_dataarray().values[:, -1]

    (mean, sd, _), (log_median, log_sd, _) = PRIORS.values()
    learner = sp.learners.HGF(dist.Normal(mean, sd), OMEGA3)
    response = sp.responses.Choice(inverse_temperature=dist.LogNormal(log_median, log_sd), lapse=0.0)
    task = xr.Dataset({"x": (("subject", "trial"), reversals(SUBJECTS, TRIALS))})
    truth = {"omega2": dist.Normal(-3.0, 0.7), "inverse_temperature": dist.LogNormal(1.2, 0.3)}
    data = sp.simulate(learner, task, response=response, truth=truth)
    np.save(folder / "choices.npy", data["response"].values)
    spreads = {name: dist.HalfNormal(scale) for name, (*_, scale) in PRIORS.items()}
    settings = {"chains": 1, "warmup": WARMUP, "draws": DRAWS, "target_accept": ACCEPTANCE}
    with warnings.catch_warnings(action="ignore", category=sp.DrawsWarning):
        found["fit"], fit = timed(
            lambda: sp.fit(learner, data, response=response, spreads=spreads, **settings)
        )
    found["ess"] = min(float(sizes.min()) for sizes in arviz.ess(fit).data_vars.values())
    return found | {"median": float(fit["posterior"]["omega2_median"].mean())}


def run_pyhgf(folder):
    import pyhgf.model  # It sets a flag of XLA's, so it comes before JAX.
    import pyhgf.rshgf

    # isort: split
    import arviz
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS, init_to_median

    jax.config.update("jax_enable_x64", True)

    def network(kind, omega2=OMEGA2):
        return (
            kind(volatility_updates="eHGF", mean_field_updates=True)
            .add_nodes(kind="binary-state")
            .add_nodes(value_children=0, mean=0.0, precision=1.0, tonic_volatility=omega2)
            .add_nodes(volatility_children=1, mean=1.0, precision=1.0, tonic_volatility=OMEGA3)
        )

    template = network(pyhgf.model.Network).create_belief_propagation_fn()

    def one_sequence(omega2, x):
        def step(nodes, outcome):
            nodes, _ = template.scan_fn(nodes, ((outcome[None],), (1,), 1.0, None))
            return nodes, (nodes[0]["expected_mean"], nodes[1]["mean"], nodes[2]["mean"])

        start = template.attributes | {1: template.attributes[1] | {"tonic_volatility": omega2}}
        return jax.lax.scan(step, start, x)[1]

    found, cores = {}, len(os.sched_getaffinity(0))
    for row, (sequences, trials, differ) in ROWS.items():
        x, omega2 = reversals(sequences, trials), omegas(sequences, differ)
        run = jax.jit(jax.vmap(one_sequence, (0 if differ else None, 0)))
        chunks = [slice(start, start + 256) for start in range(0, sequences, 256)]
        parts = [(omega2[chunk] if differ else omega2, x[chunk]) for chunk in chunks]

        def in_threads(run=run, parts=parts):
            with ThreadPoolExecutor(cores) as pool:
                results = pool.map(lambda part: jax.device_get(run(*part)), parts)
                return [np.concatenate(output) for output in zip(*results, strict=True)]

        found[row], results = timed(in_threads, 4)
        found[f"{row}: outputs"] = np.array(results)[:, -1]
        some = x[: max(RUST_TRIALS // trials, 1), :RUST_TRIALS]
        seconds, _ = timed(lambda some=some: [network(pyhgf.rshgf.Network).input_data(one) for one in some])
        found[f"{row}: rust"] = seconds * x.size / some.size

    def model(x, choices):
        values = {}
        for name, (mean, sd, scale) in PRIORS.items():
            median = numpyro.sample(f"{name}_median", dist.Normal(mean, sd))
            spread = numpyro.sample(f"{name}_spread", dist.HalfNormal(scale))
            values[name] = numpyro.sample(name, dist.Normal(median, spread).expand([SUBJECTS]))
        prediction = jax.vmap(one_sequence)(values["omega2"], x)[0]
        logits = jnp.exp(values["inverse_temperature"])[:, None] * (2 * prediction - 1)
        numpyro.sample("response", dist.Bernoulli(logits=logits), obs=choices)

    def fit():
        kernel = NUTS(model, target_accept_prob=ACCEPTANCE, init_strategy=init_to_median)
        mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
        mcmc.run(jax.random.key(0), reversals(SUBJECTS, TRIALS), np.load(folder / "choices.npy").astype(int))
        return jax.device_get(mcmc.get_samples(group_by_chain=True))

    found["fit"], draws = timed(fit)
    sizes = arviz.ess(arviz.from_dict({"posterior": draws})).data_vars.values()
    found |= {"ess": min(float(one.min()) for one in sizes), "median": draws["omega2_median"].mean()}
    np.savez(folder / "pyhgf.npz", **found)


def main(peer=PEER):
    from benchmarks.timing import print_header, print_row

    with tempfile.TemporaryDirectory() as folder:
        own = run_package(Path(folder))
        subprocess.run([*peer, __file__, "--pyhgf", folder], check=True, cwd=folder)
        other = dict(np.load(Path(folder, "pyhgf.npz")))
    print_header("HGF, ns a trial", "sp.observe", "pyhgf in JAX", "pyhgf in Rust", "speed-up", "greatest gap")
    for row, (sequences, trials, _) in ROWS.items():
        seconds = own[row], other[row], other[f"{row}: rust"]
        gap = np.abs(own[f"{row}: outputs"] - other[f"{row}: outputs"]).max()
        rates = (f"{1e9 * one / sequences / trials:,.0f}" for one in seconds)
        print_row(
            f"{row}, {sequences:,} × {trials:,}",
            *rates,
            f"{min(seconds[1:]) / seconds[0]:.1f}×",
            f"{gap:.0e}",
        )
    title = f"hierarchical fit, {SUBJECTS} × {TRIALS}"
    print_header(title, "seconds", "least bulk ESS", "ESS per second", "median of ω₂")
    for name, found in (("sp.fit", own), ("pyhgf with NumPyro", other)):
        seconds, ess = found["fit"], found["ess"]
        print_row(name, f"{seconds:.1f}", f"{ess:.0f}", f"{ess / seconds:.1f}", f"{found['median']:.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--pyhgf"]:
        run_pyhgf(Path(sys.argv[2]))
    else:
        from benchmarks.timing import machine

        print(machine())
        main(sys.argv[1:] or PEER)
