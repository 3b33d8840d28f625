"""A tabulated likelihood against the direct one, at every draw."""

import arviz
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import surprise_ppl as sp
from surprise_ppl.responses import Estimate
from tests.fitting.cases import delta_rule, reports, tracker

pytestmark = pytest.mark.filterwarnings("ignore::surprise_ppl.DrawsWarning")
STUDENT = {"prior_mean": 0.0, "prior_sd": 15.0, "noise": 1.0, "degrees": 3.0}


def stepped(x=None, start=0.0):
    """The belief starts at a multiple of 4, so the likelihood jumps as `start` changes."""
    mean = numpyro.sample("mean", dist.Normal(4 * jnp.round(start / 4), 5.0))
    numpyro.sample("x", dist.Normal(mean, 5.0), obs=x)


def stepped_log_likelihood(data, start):
    """`start` is (…, subjects), and so is the result."""
    first = 4 * np.round(start / 4)[..., None, None]
    before = delta_rule(data.x.values - first, 0.3) + first
    return stats.norm.logpdf(data.response.values, before, 3.0).sum(axis=(-2, -1))


def by_subject(fit):
    return fit["log_likelihood"]["response"].groupby("subject").sum().transpose("chain", "draw", "subject")


def stepped_fit(data, **options):
    response = Estimate(noise=3.0, degrees=np.inf)
    params = {"start": dist.Normal(0.0, 5.0)}
    return sp.fit(
        stepped,
        data,
        rule=sp.rules.Delta(0.3),
        params=params,
        response=response,
        pooling="none",
        tabulate=True,
        **options,
    )


def test_a_likelihood_that_jumps_is_reported_exactly_at_every_draw():
    data = reports(np.full((3, 2), 0.3), trials=10)
    fit = stepped_fit(data, method="map")
    exact = stepped_log_likelihood(data, fit["posterior"]["start"].values)
    assert np.ptp(exact) > 5
    assert np.abs(by_subject(fit) - exact).max() < 0.1 and fit["diagnostics"]["table_error"].max() < 0.1


@pytest.mark.slow
def test_a_likelihood_that_jumps_is_sampled_within_monte_carlo_error():
    data = reports(np.full((3, 1), 0.3), trials=10)
    fit = stepped_fit(data, draws=500)
    draws = fit["posterior"]["start"]
    assert np.abs(by_subject(fit) - stepped_log_likelihood(data, draws.values)).max() < 0.1
    grid = np.linspace(-20, 20, 4000)
    density = stepped_log_likelihood(data, grid[:, None]) + stats.norm.logpdf(grid, 0, 5)[:, None]
    errors = draws.mean(["chain", "draw"]) - grid @ special.softmax(density, axis=0)
    assert (abs(errors) < 4 * arviz.mcse(fit)["start"]).all()


@pytest.mark.slow
def test_a_posterior_far_out_in_the_priors_tail_is_inside_the_table():
    data = reports([[0.85]], trials=400, noise=0.5)
    prior = dist.TransformedDistribution(dist.Normal(-1.0, 0.1), dist.transforms.SigmoidTransform())
    response = Estimate(noise=0.5, degrees=np.inf)
    fit = sp.fit(tracker, data, rule=sp.rules.Delta(prior), response=response, tabulate=True, method="map")
    logits = np.linspace(-1, 3, 4001)
    before = delta_rule(data.x.values[0], special.expit(logits))
    density = stats.norm.logpdf(data.response.values[0], before, 0.5).sum(axis=1)
    peak = logits[np.argmax(density + stats.norm.logpdf(logits, -1, 0.1))]
    assert peak > 1 and abs(special.logit(fit["estimates"]["rate"].item()) - peak) < 0.002


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_grid_fit_matches_direct_runs_where_the_belief_flips_between_peaks(seed):
    data = reports(np.full((4, 1), 0.6), trials=40, seed=seed)
    response = Estimate(readout="mode", noise=3.0, degrees=4.0)
    options = {"params": STUDENT, "response": response, "method": "map", "draws": 200}
    fit = sp.fit(sp.observers.student_t, data, rule=sp.rules.Leaky(dist.Beta(2.0, 2.0)), **options)
    assert fit.attrs["engine"] == "grid"
    draws = fit["posterior"]["retention"][0, ::10].reset_coords(drop=True).rename(draw="sample")
    direct = sp.observe(
        sp.observers.student_t, data, rule=sp.rules.Leaky(draws), params=STUDENT, outputs="mean_mode"
    )
    before = direct["mean_mode"].transpose("sample", "subject", "run", "trial").shift(trial=1, fill_value=0)
    exact = stats.t.logpdf(data["response"].values, 4, before, 3).sum(axis=(-2, -1))
    assert np.abs(by_subject(fit)[0, ::10] - exact).max() < 0.1
