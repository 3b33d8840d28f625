import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.text import Text
from numpy.testing import assert_allclose, assert_array_equal

import surprise_ppl as sp

PRIOR = {"prior_mean": 0.0, "prior_sd": 4.0}


@pytest.fixture(autouse=True)
def _closed_figures():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def ragged():
    """Subject 01 has no run 1, and the run that it has is short and lacks a trial."""
    rows = [("01", 2, x) for x in (1.0, np.nan, 3.0, 9.0)] + [
        ("02", run, x) for run in (1, 2) for x in range(6)
    ]
    trials = sp.read_trials(pd.DataFrame(rows, columns=["subject", "run", "x"]), groups=["subject", "run"])
    rule = sp.rules.SMiLe([0.01, 0.03, 0.1, 0.3, 1.0])
    return sp.observe(sp.observers.gaussian, trials, rule=rule, params={**PRIOR, "noise": 2.0}, units="bits")


def title(figure):
    return figure.axes[0].get_title("left")


def labels(figure):
    return [axes.get_ylabel().replace("\n", " ") for axes in figure.axes]


def lines(axes):
    return {line.get_label(): line.get_ydata() for line in axes.lines}


def test_the_first_sequence_with_trials_and_a_few_swept_values(ragged):
    figure = sp.plot(ragged)
    assert "subject 01 (of 2), run 2 (of 2), 3 of 5 values of m" in title(figure)
    assert labels(figure)[1] == "Shannon surprise (bits)" and labels(figure)[-1] == "adaptation rate γ"
    shown = ragged.sel(subject="01", run=2, trial=slice(3))
    top = lines(figure.axes[0])
    assert_array_equal(top["outcome"], [1, np.nan, 3, 9])
    assert "missing" in top
    for m in (0.01, 0.1, 1):
        assert_array_equal(top[f"m = {m}"], shown.mean_mean.sel(m=m))
        assert_array_equal(lines(figure.axes[-1])[f"m = {m}"], shown.gamma.sel(m=m))


def test_selecting_and_saving(ragged, tmp_path):
    figure = sp.plot.plot_trials(ragged, subject="02", run=2, m=0.1 + 0.2, path=tmp_path / "one.png")
    assert "subject 02, run 2, m 0.3" in title(figure)
    shown = ragged.sel(subject="02", run=2, m=0.3)
    assert_array_equal(figure.axes[1].lines[0].get_ydata(), shown.shannon)
    band = figure.axes[0].collections[0].get_paths()[0].vertices
    at_three = band[band[:, 0] == 3, 1]
    assert_allclose(sorted(at_three), shown.mean_mean.values[3] + np.array([-1, 1]) * shown.mean_sd.values[3])
    assert (tmp_path / "one.png").read_bytes().startswith(b"\x89PNG") and not pyplot.get_fignums()
    assert all(part in title(sp.plot(shown)) for part in ("subject 02", "run 2", "m 0.3"))


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"subjet": "01"}, "Did you mean 'subject'"),
        ({"subject": 1}, "It has '01', '02'"),
        ({"subject": ["01", "02"]}, "choose one subject"),
        ({"subject": "01", "run": 1}, "no trials for subject 01, run 1"),
        ({"trial": slice(50, 60)}, "holds none"),
        ({"trial": 3}, "must be a slice"),
        ({"path": "absent/figure.png"}, "does not exist"),
    ],
)
def test_bad_selections(ragged, selection, message):
    with pytest.raises(sp.InputError, match=message):
        sp.plot(ragged, **selection)


def test_long_runs_say_what_is_left_out():
    task = sp.tasks.gaussian_jumps(12_000)
    result = sp.observe(sp.observers.gaussian, task, params=PRIOR, outputs=["mean_mean", "entropy"])
    figure = sp.plot(result)
    assert "trials 0–299 of 12,000" in title(figure) and labels(figure) == ["x", "entropy (nats)"]
    assert_array_equal(lines(figure.axes[0])["true mean"], task.true_mean[:300])
    assert "thinned to one trial in 3" in title(sp.plot(result, trial=slice(None)))


def test_a_fitted_parameter_is_rounded_in_the_title():
    result = sp.observe(sp.observers.bernoulli, [0, 1, 1], rule=sp.rules.Leaky(2 / 3))
    assert "Leaky(retention=0.666667)" in title(sp.plot(result))


def test_an_infinite_band_fills_the_panel_without_stretching_it():
    params = {**PRIOR, "prior_noise": 1.0, "noise_trials": 0.5}
    result = sp.observe(sp.observers.gaussian_unknown_variance, [1.0, 2, 0, 1, 3, 2], params=params)
    assert np.isinf(result.mean_sd[0])
    top = sp.plot(result).axes[0]
    band = top.collections[0].get_paths()[0].vertices
    low, high = top.get_ylim()
    assert -5 < low < 0 and 3 < high < 8
    assert {low, high} == set(band[band[:, 0] == 0, 1])


def test_labels_stay_text():
    tones = ["$\\nothing$", "_low", "high"]
    result = sp.observe(sp.observers.transitions, tones * 3, params={"classes": 3})
    figure = sp.plot(result)
    figure.canvas.draw()  # as mathematics, the first label would fail here
    assert [text.get_text() for text in figure.axes[1].get_legend().texts] == [
        "\\$\\nothing\\$",
        " _low",
        "high",
    ]
    assert labels(figure)[3] == "p, previous: high"
    assert_array_equal(
        lines(figure.axes[3])["high"], result.p_mean.sel({"previous": "high", "class": "high"})
    )


def regression(x=None, covariates=None):
    weights = numpyro.sample("weights", dist.Normal(0, 5).expand([8]).to_event(1))
    numpyro.sample("x", dist.Normal(covariates @ weights, 1), obs=x)


@pytest.mark.parametrize(
    ("model", "data", "params", "second", "legend"),
    [
        (sp.observers.bernoulli, ["no", "yes", "yes"], {}, "Shannon surprise (nats)", "belief about p"),
        (sp.observers.categorical, [2], {"classes": 3}, "p", "belief about p"),
        (
            sp.observers.poisson,
            {"x": [1, 9], "exposure": [1, 3]},
            {"shape": 1, "rate": 1},
            "intensity",
            "prediction",
        ),
        (regression, {"x": np.ones(8), "covariates": np.eye(8)}, {}, "weights_dim_0", "weights_mean"),
    ],
)
def test_a_belief_shares_the_top_panel_only_if_it_is_on_that_scale(model, data, params, second, legend):
    figure = sp.plot(sp.observe(model, data, params=params))
    figure.canvas.draw()
    assert labels(figure)[1] == second and "adaptation rate γ" not in labels(figure)
    assert any(text.get_text().startswith(legend) for text in figure.findobj(Text))


def test_long_names_of_outputs_are_spelt_in_words(ragged):
    renamed = ragged[["shannon", "bayesian"]].rename(
        shannon="log_bayes_factor", bayesian="state_prediction_error"
    )
    assert labels(sp.plot(renamed))[1:] == ["log Bayes factor (bits)", "state prediction error (bits)"]


def test_other_results_are_pointed_to_their_own_figures(ragged):
    with pytest.raises(sp.InputError, match=r"one job's Dataset.*plot_fit"):
        sp.plot(ragged.drop_attrs())


def panel(figure, label):
    return next(axes for axes in figure.axes if axes.get_ylabel().replace("\n", " ").startswith(label))


@pytest.mark.costly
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
