"""Full-size fits of the public data sets, at the default settings."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import surprise_ppl as sp

pytestmark = pytest.mark.slow
SMILE = sp.rules.SMiLe(m=dist.LogNormal(-1.5, 1.5))


def helicopter(x=None, noise=10.0):
    mean = numpyro.sample("mean", dist.Normal(150.0, 100.0))
    numpyro.sample("x", dist.Normal(mean, noise), obs=x)


def assert_converged(fit):
    found = fit["diagnostics"].to_dataset()
    print(found[["r_hat", "ess_bulk"]].to_dataframe())
    assert found["r_hat"].max() <= 1.01 and found["ess_bulk"].min() >= 400 and found["divergences"] == 0


def test_the_helicopter_fit_converges_and_m_is_recovered(shared):
    columns = {"x": "current outcome", "noise": "outcome noise", "response": "current prediction"}
    trials = sp.read_trials(shared / "data/mcguire2014_helicopter", columns=columns)
    options = {"rule": SMILE, "response": sp.responses.Estimate(timing="before")}
    fit = sp.fit(helicopter, trials, **options)
    assert_converged(fit)

    truth = {**fit["estimates"], "m": dist.LogNormal(-1.5, 1.0)}
    found = sp.recover(helicopter, trials, **options, truth=truth, subjects=100, chains=2, draws=500)
    print(found[["correlation", "bias", "rmse", "coverage"]].to_dataframe())
    m = found.sel(model="SMiLe", parameter="m")
    assert m["correlation"] >= 0.95 and 0.82 <= m["coverage"] <= 0.97


def test_a_von_mises_observer_in_radians_fits_reports_in_degrees(shared):
    def cannon(x=None, kappa=8.0):
        aim = numpyro.sample("aim", dist.VonMises(0.0, 1e-3))
        numpyro.sample("x", dist.VonMises(aim, kappa), obs=None if x is None else jnp.deg2rad(x))

    columns = {"x": "x_t", "kappa": "kappa_t", "response": "b_t"}
    trials = sp.read_trials(shared / "data/bruckner_cannon_circular", columns=columns)
    fit = sp.fit(cannon, trials, rule=SMILE, response=sp.responses.Estimate(period=360))
    assert fit.attrs["engine"] == "grid"
    assert_converged(fit)

    # The tabulated likelihood is that of the exact trajectory, and the units agree.
    draw = fit["posterior"].to_dataset().isel(chain=0, draw=0, drop=True)
    aim = np.degrees(sp.observe(cannon, trials, rule=sp.rules.SMiLe(draw["m"]))["prediction"].values)
    noise = stats.t(draw["degrees"].values[:, None], 0, draw["noise"].values[:, None])
    error = (trials["response"].values - aim + 180) % 360 - 180
    exact = (noise.logpdf(error) - np.log(1 - 2 * noise.sf(180))).sum(axis=1)
    tabulated = fit["log_likelihood"]["response"][0, 0].groupby("subject").sum()
    assert np.median(np.abs(tabulated - exact)) < 0.05
    assert np.median(np.abs(error)) < 15


def test_reaction_times_to_oddballs_fit(shared):
    merged = {f"{tone}_with_reponse": tone for tone in ["noise", "oddball", "standard"]}
    columns = {"x": "value", "response": "response_time"}
    root = shared / "data/delorme2020_oddball"
    trials = sp.read_trials(root, columns, where={"trial_type": "stimulus"}, recode={"x": merged})
    trials["response"] = trials["response"].where(trials["x"] == "oddball")
    fit = sp.fit(
        sp.observers.categorical,
        trials,
        rule=sp.rules.Leaky(dist.Beta(4.0, 1.0)),
        params={"classes": 3},
        response=sp.responses.Linear("shannon", log=True),
        pooling={"retention": "complete"},
        tabulate=True,
    )
    assert_converged(fit)
    typical = np.log(trials["response"]).mean(["run", "trial"])
    assert np.abs(fit["estimates"]["intercept"] - typical).max() < 0.05
