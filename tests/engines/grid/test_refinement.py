"""The grid against closed forms and independent quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import sample
from scipy import special, stats

import surprise_ppl as sp
from surprise_ppl.observers import bernoulli, gaussian, student_t, von_mises
from surprise_ppl.rules import Bayes, Delta, Leaky, SMiLe
from tests.engines import quadrature
from tests.engines.cases import RULES, all_outputs, case, jumping

slow = pytest.mark.slow
NORMAL = {"prior_mean": 0.0, "prior_sd": 5.0, "noise": 1.0}


def assert_close(actual, truth, name=""):
    """To 1e-6·max(1, |truth|)."""
    scale = np.maximum(1, np.abs(np.nan_to_num(np.asarray(truth), posinf=1)))
    assert_allclose(np.asarray(actual) / scale, np.asarray(truth) / scale, rtol=0, atol=1e-6, err_msg=name)


def assert_matches_closed_form(model, data, **settings):
    truth = sp.observe(model, data, engine="conjugate", **settings)
    result = sp.observe(model, data, engine="grid", **settings)
    assert result.attrs["engine"] == "grid"
    assert list(result.data_vars) == list(truth.data_vars)
    for name in truth.data_vars:
        assert result[name].dims == truth[name].dims
        assert_close(result[name], truth[name], name)


def crossed(names, quick):
    return [
        pytest.param(name, rule, id=f"{name}-{rule}", marks=[] if (name, type(rule)) in quick else slow)
        for name in names
        for rule in RULES
    ]


@pytest.mark.parametrize(
    ("name", "rule"),
    crossed(
        ["normal", "beta", "poisson", "variance", "regression", "dirichlet 3"],
        quick={("normal", SMiLe), ("beta", Leaky), ("poisson", Delta)},
    ),
)
@pytest.mark.costly
def test_a_thousand_trials_with_jumps(name, rule):
    model, data, settings = case(name, 1000)
    assert_matches_closed_form(
        model, data, rule=rule, outputs=all_outputs(model, data, rule, settings), **settings
    )


@pytest.mark.parametrize(
    "name", ["variance", pytest.param("normal 3", marks=slow), pytest.param("dirichlet 4", marks=slow)]
)
@pytest.mark.costly
def test_several_dimensions(name):
    model, data, settings = case(name, 40, seed=3)
    assert_matches_closed_form(model, data, rule=SMiLe(0.1), **settings)


@slow
def test_bayes_over_a_hundred_thousand_trials():
    assert_matches_closed_form(gaussian, jumping(np.random.default_rng(0), 10**5), params=NORMAL)


@pytest.mark.costly
def test_any_scale_far_jumps_and_missing_trials():
    x = jumping(np.random.default_rng(1), 60)
    x[[0, 7, 8]], x[30:] = np.nan, x[30:] + 1e4
    outputs = ["shannon", "confidence_corrected", "gamma", "learning_rate", "mean_mode", "mean_sd_before"]
    for scale, offset in ((1.0, 0.0), (1e-9, 0.0), (1e9, 0.0), (1.0, 1e6)):
        params = {"prior_mean": scale, "prior_sd": 5 * scale, "noise": scale}
        assert_matches_closed_form(
            gaussian, x * scale + offset, rule=SMiLe(0.1), params=params, outputs=outputs
        )


@pytest.mark.engines
def test_small_concentrations_match_or_are_refused():
    outcomes = []
    for concentration in (0.5, 0.49, 0.48, 0.45, 0.3, 0.1, 1e-3):
        params = {"concentration1": concentration, "concentration0": concentration}
        try:
            assert_matches_closed_form(bernoulli, [1, 1, 0, 1], params=params)
            outcomes.append("matched")
        except sp.InputError as error:
            assert "trial 0" in str(error)
            outcomes.append("refused")
    assert (outcomes[0], outcomes[-1]) == ("matched", "refused")


def assert_matches_quadrature(result, truth, site):
    assert result.attrs["engine"] == "grid"
    for name in ("shannon", "bayesian", "confidence_corrected", "gamma"):
        if name in result:
            assert_close(result[name], truth[name], name)
    if site:
        assert_close(result[f"{site}_mean"], truth["mean"], "mean")
        assert_close(result[f"{site}_sd"], truth["sd"], "sd")


@pytest.mark.parametrize(
    ("name", "rule"), crossed(["student"], quick={("student", SMiLe), ("student", Bayes)})
)
@pytest.mark.costly
def test_student_t_with_two_peaks(name, rule):
    x = np.concatenate(
        [jumping(np.random.default_rng(2), 12), jumping(np.random.default_rng(3), 25) + 20, [-300, 20]]
    )
    nodes, weights = quadrature.real_line(50, 1e12, 100_001)
    likelihoods = [stats.t.logpdf(one, 3, nodes) for one in x]
    truth = quadrature.run(nodes, weights, stats.norm.logpdf(nodes, 0, 30), likelihoods, rule)
    result = sp.observe(student_t, x, rule=rule, params={**NORMAL, "prior_sd": 30.0, "degrees": 3.0})
    assert_matches_quadrature(result, truth, "mean")


def test_a_lapse_rate():
    def lapsing(x=None):
        sample("x", dist.Bernoulli(0.05 + 0.9 * sample("p", dist.Beta(2, 2))), obs=x)

    x = np.repeat([1, 0, 1], 15)
    even, step = np.linspace(-30, 30, 6001, retstep=True)
    nodes = special.expit(even)
    likelihoods = [stats.bernoulli.logpmf(one, 0.05 + 0.9 * nodes) for one in x]
    weights = nodes * special.expit(-even) * step
    truth = quadrature.run(nodes, weights, stats.beta.logpdf(nodes, 2, 2), likelihoods, SMiLe(0.5))
    result = sp.observe(lapsing, x, rule=SMiLe(0.5))
    assert_matches_quadrature(result, truth, "p")
    assert_close(result["prediction"][1:], 0.05 + 0.9 * truth["mean"][:-1])
    assert "not simply elements of 'p'" in result.attrs["engine_reason"]


@pytest.mark.parametrize(
    ("rule", "reference"), [(SMiLe(0.2), "prior"), pytest.param(Bayes(), "prior", marks=slow)], ids=str
)
@pytest.mark.costly
def test_noise_that_grows_with_the_mean(rule, reference):
    def growing(x=None):
        level = sample("level", dist.Normal(0, 1))
        sample("x", dist.Normal(level, jnp.exp(level)), obs=x)

    x = [0.3, -0.5, 0.1, 9.0, -14.0, 3.0, -0.8, -1.1]
    nodes, step = np.linspace(-12, 12, 24_001, retstep=True)
    likelihoods = [stats.norm.logpdf(one, nodes, np.exp(nodes)) for one in x]
    truth = quadrature.run(
        nodes, np.full(nodes.shape, step), stats.norm.logpdf(nodes), likelihoods, rule, reference
    )
    assert_matches_quadrature(sp.observe(growing, x, rule=rule, reference=reference), truth, "level")


def assert_matches_on_the_circle(degrees, concentration):
    nodes = np.arange(2880) / 8
    likelihoods = [
        stats.vonmises.logpdf(np.radians(one - nodes), kappa) + np.log(np.pi / 180)
        for one, kappa in zip(degrees, concentration, strict=True)
    ]
    truth = quadrature.run(nodes, np.full(nodes.shape, 1 / 8), np.zeros(nodes.shape), likelihoods, SMiLe(0.3))
    outputs = [
        "shannon",
        "bayesian",
        "confidence_corrected",
        "gamma",
        "mean_mean",
        "mean_sd",
        "prediction_error",
    ]
    data = {"x": degrees, "concentration": concentration}
    result = sp.observe(von_mises, data, rule=SMiLe(0.3), params={"period": 360}, outputs=outputs)
    assert_matches_quadrature(result, truth, None)
    resultant = truth["mass"] @ np.exp(1j * np.radians(nodes))
    assert_close(np.exp(1j * np.radians(result["mean_mean"].values)).imag, (resultant / abs(resultant)).imag)
    assert_close(result["mean_sd"], np.degrees(np.sqrt(-2 * np.log(abs(resultant)))))
    error = np.angle(np.exp(1j * np.radians(degrees[1:])) / resultant[:-1], deg=True)
    assert_close(result["prediction_error"][1:], error)
    assert ((result["mean_mean"] >= 0) & (result["mean_mean"] < 360)).all()


@pytest.mark.engines
def test_angles_across_the_cut():
    assert_matches_on_the_circle(
        np.array([350.0, 5, 359, -3, 170, 185, 725]), np.array([8.0, 8, 400, 400, 16, 16, 16])
    )


@pytest.mark.engines
def test_angles_of_the_cannon_task(shared):
    trials = sp.read_trials(shared / "data" / "bruckner_cannon_circular").isel(subject=0)
    assert_matches_on_the_circle(trials["x_t"].values, trials["kappa_t"].values)


def test_discrete_hypotheses_are_enumerated_exactly():
    table = np.array([[0.5, 0.5, 0.0], [0.2, 0.2, 0.6], [0.1, 0.8, 0.1]])

    def channels(x=None):
        channel = sample("channel", dist.Categorical(jnp.array([0.5, 0.3, 0.2])))
        sample("x", dist.Categorical(jnp.asarray(table)[channel]), obs=x)

    x, belief = [1, 0, 2], np.array([0.5, 0.3, 0.2])
    result = sp.observe(channels, x)
    for trial, outcome in enumerate(x):
        assert_allclose(result["prediction"][trial], belief @ table, rtol=1e-13)
        posterior = belief * table[:, outcome] / (belief @ table[:, outcome])
        assert_allclose(result["bayesian"][trial], stats.entropy(posterior, belief), rtol=1e-12)
        assert_allclose(
            result["confidence_corrected"][trial], stats.entropy(belief, table[:, outcome]), rtol=1e-12
        )
        assert_allclose(result["channel_probabilities"][trial], belief := posterior, atol=1e-15)
    learnt = sp.observe(channels, [2, 0], rule=SMiLe(0.1))
    assert (learnt["gamma"] == 1).all()  # a hypothesis is ruled out, and then ruled in again
    assert_allclose(learnt["channel_probabilities"][1], table[:, 0] / 0.8)


@slow
def test_hypotheses_beside_a_continuous_site():
    def either(x=None):
        noisy = sample("noisy", dist.Bernoulli(0.3))
        sample("x", dist.Normal(sample("mean", dist.Normal(0, 2)), 1 + 2 * noisy), obs=x)

    x = np.array([0.5, 4.0, -2.0])
    evidence = [
        p * stats.multivariate_normal.pdf(x, cov=4 + sd**2 * np.eye(3)) for p, sd in ((0.7, 1), (0.3, 3))
    ]
    result = sp.observe(either, x)
    assert_close(result["shannon"].sum(), -np.log(sum(evidence)))
    assert_close(result["noisy_mean"][-1], evidence[1] / sum(evidence))


@slow
def test_a_likelihood_written_as_a_factor_with_a_kink():
    def laplace(x=None):
        numpyro.factor("x", -jnp.abs(x - sample("mean", dist.Normal(0, 3))) - np.log(2))

    x = [1.0, np.nan, -2.0, 7.0]
    nodes, step = np.linspace(-40, 40, 800_001, retstep=True)
    likelihoods = [stats.laplace.logpdf(one, nodes) for one in x if not np.isnan(one)]
    truth = quadrature.run(
        nodes, np.full(nodes.shape, step), stats.norm.logpdf(nodes, 0, 3), likelihoods, SMiLe(1.0)
    )
    assert_matches_quadrature(sp.observe(laplace, x, rule=SMiLe(1.0)).isel(trial=[0, 2, 3]), truth, "mean")


@pytest.mark.costly
def test_gradients_match_finite_differences():
    x = np.array([1.0, np.nan, -0.5, 12.0, 11.0])

    def loss(values):
        m, noise, prior_sd = values
        params = {"prior_mean": 0.0, "prior_sd": prior_sd, "noise": noise}
        outputs = sp.trajectory(student_t, x, rule=SMiLe(m), params=params)
        return sum(jnp.nansum(output) for output in outputs.values())

    with jax.enable_x64(True):
        at, both = np.array([0.2, 1.5, 4.0]), jax.jit(jax.value_and_grad(loss))
        differences = [(both(at + step)[0] - both(at - step)[0]) / 2e-4 for step in 1e-4 * np.eye(3)]
        assert_allclose(both(at)[1], differences, rtol=1e-5)


@slow
@pytest.mark.parametrize("x64", [False, True])
def test_trajectory_and_stream_agree_with_observe(tmp_path, x64):
    x, settings = [1.0, np.nan, -0.5, 12.0, 11.0], {"rule": SMiLe([0.1, 1.0]), "params": NORMAL}
    result = sp.observe(student_t, x, **settings)
    with jax.enable_x64(x64):
        traced = sp.trajectory(student_t, x, **settings)
    stream = sp.Stream(student_t, engine=sp.engines.Grid(boxes=80), **settings)
    rows = [stream.update(one) for one in x[:3]]
    stream.save(tmp_path / "stream.json")
    stream = sp.Stream.load(tmp_path / "stream.json", student_t)
    rows += [stream.update(one) for one in x[3:]]
    for name in result.data_vars:
        assert_allclose(traced[name], result[name], rtol=1e-7 if x64 else 3e-3, atol=1e-6, err_msg=name)
        assert_allclose(
            np.transpose([row[name] for row in rows]), result[name], rtol=1e-7, atol=1e-9, err_msg=name
        )


@slow
def test_a_stream_outgrows_its_first_memory():
    x = np.random.default_rng(0).normal(size=4200)
    stream = sp.Stream(gaussian, params=NORMAL, engine="grid", outputs="mean_mean")
    rows = [stream.update(one) for one in np.append(x, 500.0)]
    assert_close(rows[-1]["mean_mean"], (x.sum() + 500) / (4201 + 1 / 25))


def test_noise_keeps_its_shannon_surprise_and_loses_its_bayesian_surprise():
    """Itti & Baldi's television snow."""

    def screen(x=None):
        snow = sample("snow", dist.Bernoulli(0.01))
        sample(
            "x", dist.Categorical(jnp.where(snow, jnp.full(8, 1 / 8), 0.65 * jnp.eye(8)[0] + 0.35 / 8)), obs=x
        )

    result = sp.observe(screen, np.random.default_rng(0).integers(8, size=200), units="bits")
    assert result["bayesian"][:20].sum() > 0.3
    assert result["bayesian"][100:].max() < 1e-9
    assert_allclose(result["shannon"][100:], 3, atol=1e-9)
