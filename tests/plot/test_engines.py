"""Figures of what only the grid and the particles give."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import surprise_ppl as sp


def panel(figure, label):
    return next(axes for axes in figure.axes if axes.get_ylabel().replace("\n", " ").startswith(label))


def test_a_belief_about_an_angle_wraps_and_never_crosses_the_panel(tmp_path):
    params = {"concentration": 20.0, "period": 360.0}
    outputs = ["mean_mean", "mean_sd"]
    result = sp.observe(sp.observers.von_mises, [-20.0, 40, 30, -80, -70], params=params, outputs=outputs)
    assert np.abs(np.diff(result.mean_mean)).max() > 300
    (axes,) = sp.plot(result, path=tmp_path / "a.png").axes
    outcomes, *lines = (line.get_ydata() for line in axes.lines if len(line.get_ydata()))
    assert axes.get_ylim() == (0, 360) and outcomes.tolist() == [340, 40, 30, 280, 290]
    lines = np.array(lines)
    assert np.abs(np.diff(lines)).max() < 60
    assert_allclose(lines.sum(axis=0, where=(lines >= 0) & (lines < 360)), result.mean_mean)


def test_a_discrete_site_shows_its_probabilities(tmp_path):
    def coins(x=None):
        coin = numpyro.sample("coin", dist.Categorical(jnp.array([0.5, 0.5])))
        numpyro.sample("x", dist.Bernoulli(jnp.array([0.2, 0.8])[coin]), obs=x)

    result = sp.observe(coins, [1, 1, 0], outputs=["coin_mean", "coin_sd", "coin_probabilities"])
    figure = sp.plot(result, path=tmp_path / "a.png")
    assert len(figure.axes) == 2
    assert_allclose(panel(figure, "coin probabilities").lines[1].get_ydata(), [4 / 5, 16 / 17, 4 / 5])


def test_monte_carlo_errors_are_bands(tmp_path):
    params = {"prior_mean": 0.0, "prior_sd": 1.0, "noise": 1.0}
    exact = sp.observe(sp.observers.gaussian, [0.0, 3.0], params=params, outputs="shannon")
    result = exact.assign(shannon_se=exact.shannon * 0 + 0.25, ess=("trial", [900.0, 500.0]))
    figure = sp.plot(result, path=tmp_path / "a.png")
    (band,) = panel(figure, "Shannon").collections
    assert len(figure.axes) == 3 and panel(figure, "effective sample size").get_ylim()[0] == 0
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(exact.shannon.max() + 0.5)
