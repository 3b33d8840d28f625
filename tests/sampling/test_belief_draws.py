import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from scipy.special import softmax

import surprise_ppl as sp
from surprise_ppl.rules import Bayes, Delta, Leaky, SMiLe, VariationalSMiLe
from tests.engines.conjugate.test_kalman import coupled, vector, vector_case
from tests.sampling.cases import level

pytestmark = pytest.mark.filterwarnings("error::surprise_ppl.DrawsWarning")
X = np.array([3.0, 4.0, np.nan, 6.0, -20.0, -18.0, np.nan])
RULES = [Bayes(), Leaky(retention=0.8), Delta(rate=0.3), SMiLe(m=0.1), VariationalSMiLe(m=0.1)]


def assert_drawn_from(values, distribution):
    assert stats.kstest(np.ravel(values)[::5], distribution.cdf).pvalue > 1e-3


def assert_agrees(tree):
    table = sp.check_engine(tree)
    assert table["agrees"].all(), table


def gaussian_belief(x, rule, gammas, reference):
    """The rule applied by hand to (precision, precision × mean)."""
    belief = prior = np.array([1, 1.0]) / 9
    for value, gamma in zip(x, gammas, strict=True):
        if isinstance(rule, Leaky):
            belief = rule.retention * belief + (1 - rule.retention) * prior
        if np.isnan(value):
            continue
        likelihood = np.array([1, value]) / 4
        if isinstance(rule, VariationalSMiLe):
            belief = (1 - gamma) * belief + gamma * prior + likelihood
        elif isinstance(rule, SMiLe | Delta):
            belief = (1 - gamma) * belief + gamma * (likelihood + prior * (reference == "prior"))
        else:
            belief = belief + likelihood
    return stats.norm(belief[1] / belief[0], belief[0] ** -0.5)


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize(("reference", "trial"), [("flat", -1), ("prior", 4)])
def test_every_rule_against_its_closed_form(rule, reference, trial):
    x = X[: trial % len(X) + 1]
    gammas = sp.observe(level, x, rule=rule, reference=reference).get("gamma", x)
    tree = sp.belief_draws(level, X, rule=rule, reference=reference, trial=trial)
    assert_drawn_from(tree["posterior"]["mean"], gaussian_belief(x, rule, np.asarray(gammas), reference))
    assert_drawn_from(tree["prior"]["mean"], stats.norm(1, 3))
    np.testing.assert_array_equal(tree["observed_data"]["x"], x)
    assert_agrees(tree)


def test_the_powers_and_a_wrong_engine():
    tree = sp.belief_draws(level, X, rule=Delta(rate=0.5))
    np.testing.assert_allclose(tree["constant_data"]["x_power"], [1 / 32, 1 / 16, 0, 1 / 8, 1 / 4, 1 / 2, 0])
    assert tree["constant_data"]["prior_power"] == pytest.approx(1 / 32)
    tree["engine"]["mean_sd"] = tree["engine"]["mean_sd"] * 1.15
    assert sp.check_engine(tree)["agrees"].tolist() == [True, False]


def test_new_data_compile_nothing(compilations):
    sp.belief_draws(level, X, rule=SMiLe(m=0.1))
    compilations.clear()
    assert_agrees(sp.belief_draws(level, np.arange(20.0), rule=SMiLe(m=0.7)))
    assert not compilations


def test_data_far_from_the_prior():
    x = 1e9 + X
    tree = sp.belief_draws(level, np.tile(x, 30), rule=Delta(rate=0.5))
    assert_drawn_from(
        tree["posterior"]["mean"], gaussian_belief(np.tile(x, 30), Delta(0.5), [0.5] * 210, "flat")
    )


LABELS = np.array(["a", "b", "a", "a", None, "b", "b", "a", "c", "a", "b", "a"], object)


@pytest.mark.parametrize(
    "rule", [Delta(rate=0.4), pytest.param(Leaky(retention=0.9), marks=pytest.mark.slow)], ids=repr
)
@pytest.mark.costly
def test_a_trial_tempers_only_the_row_that_it_reads(rule):
    counts = np.full((3, 3), 6.0)
    for previous, label in zip([None, *LABELS], LABELS, strict=False):
        if isinstance(rule, Leaky):
            counts = 6 + 0.9 * (counts - 6)
        if previous and label:
            row, seen = "abc".index(previous), np.eye(3)["abc".index(label)]
            counts[row] = (
                counts[row] + seen if isinstance(rule, Leaky) else 0.6 * counts[row] + 0.4 * (1 + seen)
            )
    tree = sp.belief_draws(
        sp.observers.transitions, LABELS, rule=rule, params={"classes": 3, "concentration": 6.0}
    )
    for row, previous in enumerate("abc"):
        drawn = tree["posterior"]["p"].sel(previous=previous).sel({"class": "a"})
        assert_drawn_from(drawn, stats.beta(counts[row, 0], counts[row, 1:].sum()))
    assert_agrees(tree)
    assert ("p[a, b]", "mean") in sp.check_engine(tree).index


def test_arviz_reads_the_tree(tmp_path):
    import arviz
    import matplotlib.pyplot as plt

    tree = sp.belief_draws(level, X, rule=SMiLe(m=0.1))
    summary = arviz.summary(tree, round_to="none")
    assert summary.loc["mean", "r_hat"] < 1.01
    assert summary.loc["mean", "ess_bulk"] > 800
    for plot in (arviz.plot_trace, arviz.plot_rank, arviz.plot_prior_posterior):
        plot(tree, backend="matplotlib")
    plt.close("all")
    tree.to_netcdf(tmp_path / "belief.nc", engine="h5netcdf")
    assert_agrees(xr.open_datatree(tmp_path / "belief.nc", engine="h5netcdf").load())


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (X, {"trial": 7}, "from -7 to 6"),
        (X, {"rule": SMiLe(m=[0.1, 1.0])}, "several along 'm'"),
        (xr.Dataset({"x": (("subject", "trial"), np.zeros((2, 3)))}), {}, "several along 'subject'"),
        (X, {"chains": 0}, "`chains` must be"),
        ([1.0, np.inf], {}, "trial 1"),
    ],
)
def test_bad_input(data, settings, message):
    with pytest.raises(sp.InputError, match=message):
        sp.belief_draws(level, data, **settings)


@pytest.mark.slow
def test_one_subject_of_a_ragged_table_ends_at_their_last_trial():
    table = pd.DataFrame({"subject": [1, 1, 2, 2, 2, 2], "x": [3.0, 9, 0, 0, 0, 0]})
    trials = sp.read_trials(table, groups=["subject"])
    for one in (trials.isel(subject=0), trials.isel(subject=[0])):
        tree = sp.belief_draws(level, one, rule=Leaky(retention=0.5))
        assert_drawn_from(tree["posterior"]["mean"], gaussian_belief([3.0, 9], Leaky(0.5), [0, 0], "flat"))


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_arms_with_their_own_noise(rule):
    def bandit(x, arm, noise):
        with numpyro.plate("arm", 3):
            value = numpyro.sample("value", dist.Normal(1.0, 3.0))
        numpyro.sample("x", dist.Normal(value[arm], noise), obs=x)

    data = {"x": X, "arm": [0, 1, np.nan, 0, 1, 0, 1], "noise": [2.0, 1, np.nan, 2, 1, 2, 1]}
    tree = sp.belief_draws(bandit, data, rule=rule)
    assert_drawn_from(tree["posterior"]["value"][..., 2], stats.norm(1, 3))
    assert_agrees(tree)


@pytest.mark.slow
def test_unknown_variance_under_the_prior_reference():
    params = {"prior_mean": 0.0, "prior_sd": 10.0, "prior_noise": 5.0, "noise_trials": 12.0}
    observer = sp.observers.gaussian_unknown_variance
    assert_agrees(sp.belief_draws(observer, X, rule=SMiLe(m=0.1), params=params, reference="prior"))


def tempered_on(grid, log_prior, log_likelihoods):
    """Under Delta(0.3), by hand."""
    logs = log_prior
    for log_likelihood in log_likelihoods:
        logs = 0.7 * logs + 0.3 * log_likelihood
    return stats.rv_histogram((softmax(logs), np.append(grid, 2 * grid[-1] - grid[-2])), density=False)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["grid", "particles"])
def test_a_two_peaked_student_t_belief(engine):
    x, grid = [0.0] * 12 + [30.0] * 2, np.linspace(-400, 400, 400_001)
    params = {"prior_mean": 0.0, "prior_sd": 20.0, "noise": 1.0, "degrees": 8.0}
    exact = tempered_on(grid, stats.norm(0, 20).logpdf(grid), [stats.t(8, grid).logpdf(one) for one in x])
    assert 0.1 < exact.cdf(15) < 0.9
    tree = sp.belief_draws(sp.observers.student_t, x, rule=Delta(rate=0.3), params=params, engine=engine)
    assert_drawn_from(tree["posterior"]["mean"], exact)
    assert_agrees(tree)


@pytest.mark.slow
def test_angles_across_the_cut():
    x, grid = [350.0, 5.0, 358.0, 10.0], np.arange(0, 360, 0.05)
    exact = tempered_on(grid, 0 * grid, [20 * np.cos(np.radians(grid - one)) for one in x])
    params = {"concentration": 20.0, "period": 360.0}
    tree = sp.belief_draws(sp.observers.von_mises, x, rule=Delta(rate=0.3), params=params)
    assert_drawn_from(tree["posterior"]["mean"], exact)
    assert_agrees(tree)


@pytest.mark.slow
def test_discrete_hypotheses():
    def coins(x):
        coin = numpyro.sample("coin", dist.Categorical(jnp.array([0.5, 0.3, 0.2])))
        numpyro.sample("x", dist.Bernoulli(jnp.array([0.5, 0.9, 0.2])[coin]), obs=x)

    tree, heads = sp.belief_draws(coins, [1, 1, 0]), np.array([0.5, 0.9, 0.2])
    exact = softmax(np.log([0.5, 0.3, 0.2] * heads**2 * (1 - heads)))
    assert stats.chisquare(np.bincount(tree["posterior"]["coin"].values.ravel()), 4000 * exact).pvalue > 1e-3
    assert_agrees(tree)


def test_heavy_tails_raise_no_false_alarm_about_the_sd():
    tree = sp.belief_draws(level, X)
    tree["engine"]["mean_mean"], tree["engine"]["mean_sd"] = 0.0, 2**0.5
    posterior = tree["posterior"]["mean"]
    for seed in range(300):
        # Exact draws from a Student-t with 4 degrees, each held for three steps as a sampler's might be.
        values = np.random.default_rng(seed).standard_t(4, (4, 334)).repeat(3, axis=1)[:, :1000]
        tree["posterior"]["mean"] = posterior.copy(data=values)
        assert_agrees(tree)


def switching(x=None, elapsed=1.0):
    bias = numpyro.sample("bias", dist.Bernoulli(0.4))
    regime = sp.state("regime", dist.Bernoulli(0.5), lambda last: dist.Bernoulli(0.2 + 0.6 * last))
    mean = sp.state("mean", dist.Normal(0.0, 1.0), lambda last: dist.Normal(last, 0.3 * elapsed**0.5))
    outlier = sp.local("outlier", dist.Bernoulli(0.1))
    numpyro.sample("x", dist.Normal(mean + regime + 0.5 * bias, 0.7 + 2 * outlier), obs=x)


MOVING = {
    "kalman": (sp.observers.random_walk, {"prior_mean": 0.0, "prior_sd": 2.0, "step": 0.4, "noise": 1.0}),
    "forward": (sp.observers.hidden_markov, {"switch": 0.1, "confusion": 0.3, "classes": 2}),
    "particles": (switching, {}),
}


@pytest.mark.engines
@pytest.mark.parametrize("engine", MOVING)
def test_a_moving_belief_agrees_with_its_path(engine):
    rng, (model, params) = np.random.default_rng(0), MOVING[engine]
    data = {"x": rng.integers(2, size=25) * 1.0} | (
        {} if engine == "forward" else {"elapsed": rng.integers(3, size=25)}
    )
    data["x"][[2, -1]] = np.nan
    options = {"params": params, "engine": "particles" if engine == "particles" else "auto"}
    draws = sp.belief_draws(model, data, chains=2, **options)
    assert sp.check_engine(draws).agrees.all()
    summary = next(name for name in reversed([*draws["engine"].data_vars]) if name.endswith("_mean"))
    draws["engine"][summary] = draws["engine"][summary] + 0.2
    assert not sp.check_engine(draws).agrees.all()


@pytest.mark.slow
def test_moving_vectors_and_steps_without_noise():
    data, params, *_ = vector_case(0, 3, 2, 20)
    assert_agrees(sp.belief_draws(vector, data, params=params, chains=2))
    assert_agrees(sp.belief_draws(coupled, {"x": X / 10, "y": X[::-1] / 10}, chains=2))


def test_a_moving_belief_that_is_no_posterior_is_refused():
    model, params = MOVING["kalman"]
    with pytest.raises(sp.InputError, match="not the posterior of any path"):
        sp.belief_draws(model, np.zeros(3), params=params, rule=sp.rules.Leaky(0.9))
