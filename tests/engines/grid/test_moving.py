"""The grid on beliefs that move, and locals beside latents that stand still."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import surprise_ppl as sp
from tests.engines.brute_force import (
    FAMILIES,
    World,
    behrens,
    behrens_world,
    brute_force,
    even,
    hgf_world,
    student,
    student_world,
    unit,
)

slow, engines = pytest.mark.slow, pytest.mark.engines
BASIC = ["shannon", "bayesian", "prediction", "level_mean", "level_sd"]


def assert_matches(result, expected, tolerance, engine="grid"):
    assert result.attrs["engine"] == engine
    for name in result.data_vars.keys() & expected.keys():
        np.testing.assert_allclose(result[name], expected[name], tolerance, tolerance, err_msg=name)


def drawn(make_world, seed, trials=60):
    rng = np.random.default_rng(seed)
    params = {"step": rng.uniform(0.08, 0.5), "noise": rng.uniform(0.2, 0.8)}
    world, xs = make_world(rng, trials, **params)
    return world, np.where(rng.random(trials) < 0.08, np.nan, xs), params


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=engines if name == "outliers" else slow) for name in FAMILIES]
)
def test_one_state_matches_brute_force(name):
    model, make_world = FAMILIES[name]
    outputs = (
        ["shannon", "bayesian", "entropy"] if name == "angle" else BASIC + ["wild_mean"] * (name == "regimes")
    )
    for seed, trials in enumerate([64, 64, 1024 if name in ("student", "outliers") else 64]):
        world, xs, params = drawn(make_world, seed, trials)
        assert_matches(sp.observe(model, xs, params=params, outputs=outputs), brute_force(world, xs), 1e-4)


RULES = {
    "leaky": (sp.rules.Leaky(0.8), {"retention": 0.8}),
    "change_point": (sp.rules.ChangePoint(0.05), {"hazard": 0.05}),
    "smile": (sp.rules.SMiLe(0.2), {"smile": 0.2}),
    "variational": (sp.rules.VariationalSMiLe(0.1), {"variational": 0.1}),
}


@slow
@pytest.mark.parametrize("name", RULES)
def test_rules_and_measures_match_brute_force(name):
    rule, settings = RULES[name]
    outputs = [
        *BASIC,
        "confidence_corrected",
        "log_bayes_factor",
        "bayesian_reverse",
        "belief_shift",
        "entropy",
    ]
    outputs += ["gamma"] * ("SMiLe" in repr(rule))
    for seed in range(3):
        world, xs, params = drawn(student_world, seed)
        result = sp.observe(student, xs, params=params, rule=rule, outputs=outputs, reference="prior")
        assert_matches(result, brute_force(world, xs, **settings, reference="prior"), 1e-4)


def linear(x=None, elapsed=1.0, step=1.0, noise=1.0, start=0.0, spread=1.0, pull=1.0, drift=0.0):
    def move(last):
        return dist.Normal(pull * last + drift, step * jnp.sqrt(elapsed))

    numpyro.sample("x", dist.Normal(sp.state("level", dist.Normal(start, spread), move), noise), obs=x)


def kalman(xs, elapsed, step, noise, start, spread, pull, drift):
    mean, variance, rows = start, spread**2, []
    for x, time in zip(xs, elapsed, strict=True):
        mean, variance = pull * mean + drift, pull**2 * variance + step**2 * time
        shannon = -stats.norm.logpdf(x, mean, np.sqrt(variance + noise**2))
        corrected = ((variance + (x - mean) ** 2) / noise**2 - 1 - np.log(variance / noise**2)) / 2
        gain = variance / (variance + noise**2)
        mean, variance = mean + gain * (x - mean), gain * noise**2
        rows.append((shannon, corrected, mean, mean, np.sqrt(variance)))
    names = ["shannon", "confidence_corrected", "level_mean", "level_mode", "level_sd"]
    return dict(zip(names, np.transpose(rows), strict=True))


@engines
def test_any_scale_of_step_noise_drift_and_jump():
    rng = np.random.default_rng(0)
    for step, noise, trials in [(1e-7, 1, 1024), (1e-3, 1, 64), (1e3, 1, 64), (1, 1e-4, 64), (0.1, 1, 1024)]:
        params = {
            "step": step,
            "noise": noise,
            "start": rng.normal(0, 1e3),
            "spread": 10 ** rng.uniform(-2, 3),
        }
        params |= {"pull": rng.choice([1, 1, 0.7]), "drift": rng.choice([0, 25.0])}
        elapsed, level, xs = rng.choice([0, 1, 1, 9.0], trials), params["start"], []
        for trial, time in enumerate(elapsed):
            level = rng.normal(params["pull"] * level + params["drift"], step * time**0.5)
            xs.append(rng.normal(level, noise) + 60 * max(step, noise) * (trial > 40))
        expected = kalman(xs, elapsed, **params)
        result = sp.observe(
            linear, {"x": xs, "elapsed": elapsed}, params=params, outputs=[*expected], engine="grid"
        )
        assert_matches(result, expected, 1e-5)
        assert (np.abs(result["level_mean"] - expected["level_mean"]) < 1e-3 * expected["level_sd"]).all()


@slow
@pytest.mark.parametrize("name", ["student", "outliers"])
def test_a_peak_that_grows_far_from_a_nearly_still_belief(name):
    """The new level wins only when it has had about as many trials as the old, which comes back at times."""
    rng, (u, spacing) = np.random.default_rng(1), even(-10, 14, 240_000)
    noise = 0.3 if name == "student" else 0.02
    xs = rng.normal(np.append(np.zeros(30), np.resize([6, 6, 6, 0], 98)), noise)
    logs = stats.t.logpdf(xs[:, None], 4, u, noise)
    if name == "outliers":
        logs = np.log(0.9 * stats.norm.pdf(xs[:, None], u, noise) + 0.1 * stats.norm.pdf(xs[:, None], 1, 8))
    evidence = special.logsumexp(stats.norm.logpdf(u, 0, 2) + logs.cumsum(axis=0), axis=1) + np.log(spacing)
    result = sp.observe(FAMILIES[name][0], xs, params={"step": 1e-9, "noise": noise}, outputs=BASIC)
    assert_matches(result, {"shannon": -np.diff(evidence, prepend=0)}, 1e-4)


@slow
def test_too_few_nodes_are_an_error_that_names_the_trial():
    xs = np.random.default_rng(0).normal(0, 3, 64)
    with pytest.raises(sp.InputError, match=r"can't follow this moving belief.*trial \d+"):
        sp.observe(
            student,
            xs,
            params={"step": 1e-3, "noise": 0.01},
            outputs="shannon",
            engine=sp.engines.Grid(boxes=32),
        )


@slow
def test_an_improper_scaled_likelihood_is_left_out_or_refused():
    model, xs = FAMILIES["counts"][0], [2.0, 0.0, 5.0]
    surprise = sp.observe(model, xs, outputs="shannon", rule=sp.rules.Bayes())["shannon"]
    assert np.isfinite(surprise).all()
    assert list(np.isnan(sp.observe(model, xs)["confidence_corrected"])) == [False, True, False]
    with pytest.raises(sp.InputError, match=r'reference="prior".*trial 1'):
        sp.observe(model, xs, rule=sp.rules.Delta(0.3), outputs="shannon")


@slow
def test_a_scale_that_a_latent_makes_negative_is_an_error():
    def model(x=None):
        scale = sp.state("scale", dist.Normal(0.1, 1.0), lambda last: dist.Normal(last, 0.1))
        level = sp.state("level", dist.Normal(0.0, 1.0), lambda last: dist.Normal(last, scale))
        numpyro.sample("x", dist.Normal(level, 1.0), obs=x)

    with pytest.raises(sp.InputError, match=r"scale of the step of site 'level'.*trial 0"):
        sp.observe(model, [0.3, 0.1], outputs="shannon")


HGF_OUTPUTS = ["shannon", "bayesian", "prediction", "tendency_mean", "volatility_mean", "volatility_sd"]


@pytest.mark.parametrize("noise", [pytest.param(None, marks=engines), pytest.param(0.5, marks=slow)])
def test_the_hgf_matches_brute_force(noise):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        params = {"omega2": rng.uniform(-5, -2), "omega3": rng.uniform(-7, -3), "kappa": rng.uniform(0.5, 1)}
        level = np.repeat(rng.normal(0, 1.5, 8), 16)
        xs = (rng.logistic(level) > 0) * 1.0 if noise is None else rng.normal(level, noise)
        given = params | ({"noise": noise} if noise else {})
        result = sp.observe(sp.observers.volatility, xs, params=given, outputs=HGF_OUTPUTS)
        assert_matches(result, brute_force(hgf_world(**given), xs), 1e-3)


@pytest.mark.data
def test_the_reference_values():
    path = Path(os.environ.get("SURPRISE_PPL_SHARED", "../shared")) / "reference" / "moving_worlds.json"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    for case in json.loads(path.read_text()):
        if case["case"] == "hgf generative model, exact":
            params = {name: float(value) for name, value in case["settings"].items()}
            result = sp.observe(
                sp.observers.volatility, np.array(case["x"], float), params=params, outputs=HGF_OUTPUTS
            )
            assert_matches(result, case["outputs"], 1e-4)


@slow
@pytest.mark.parametrize("k", [-1.5, None])
def test_behrens_matches_brute_force(k):
    xs = (np.random.default_rng(0).random(48) < np.repeat([0.8, 0.2, 0.8], 16)) * 1.0
    outputs = ["shannon", "bayesian", "rate_mean", "volatility_mean"]
    result = sp.observe(behrens, xs, params={} if k is None else {"k": k}, outputs=outputs)
    assert_matches(result, brute_force(behrens_world(k), xs), 1e-3)


@slow
@pytest.mark.parametrize("name", ["counts", "positive"])
def test_gradients_match_differences_of_brute_force(name):
    model, make_world = FAMILIES[name]
    _, xs, params = drawn(make_world, 0, 32)

    def total(values):
        rule, own = sp.rules.Leaky(values["retention"]), {key: values[key] for key in params}
        return sum(
            map(
                jnp.nansum,
                sp.trajectory(model, xs, params=own, rule=rule, outputs=["shannon", "prediction"]).values(),
            )
        )

    def exact(retention, **own):
        found = brute_force(make_world(np.random.default_rng(0), 1, **own)[0], xs, retention)
        return np.nansum(found["shannon"]) + found["prediction"].sum()

    values = params | {"retention": 0.9}
    with jax.enable_x64(True):
        slopes = jax.grad(total)(values)
    for key, value in values.items():
        expected = (exact(**values | {key: value + 1e-5}) - exact(**values | {key: value - 1e-5})) / 2e-5
        assert slopes[key] == pytest.approx(expected, rel=1e-3, abs=1e-3)


@slow
def test_an_angle_has_circular_summaries():
    model, make_world = FAMILIES["angle"]
    world, xs = make_world(np.random.default_rng(0), 32, 0.1, 0.4)
    angles = world.sites["level"]
    found = brute_force(world._replace(sites={"cosine": np.cos(angles), "sine": np.sin(angles)}), xs)
    resultant = found["cosine_mean"] + 1j * found["sine_mean"]
    result = sp.observe(model, xs, params={"step": 0.1, "noise": 0.4})
    assert np.abs(np.angle(np.exp(1j * result["level_mean"].values) / resultant)).max() < 1e-4
    sd = np.sqrt(-2 * np.log(np.abs(resultant)))
    assert_matches(result, {"level_sd": sd, "confidence_corrected": found["confidence_corrected"]}, 1e-4)


@slow
def test_a_fit_recovers_the_step():
    world, xs = student_world(np.random.default_rng(0), 64, 0.3, 0.5)
    reports = brute_force(world, xs)["prediction"] + np.random.default_rng(1).normal(0, 0.05, 64)
    fit = sp.fit(
        student,
        {"x": xs, "response": reports},
        params={"step": dist.LogNormal(-1.0, 1.0)},
        by=None,
        method="map",
        response=sp.responses.Estimate(timing="before"),
    )
    assert float(fit["posterior"]["step"].mean()) == pytest.approx(0.3, abs=0.02)


@slow
def test_a_stream_is_saved_and_goes_on(tmp_path):
    world, xs, params = drawn(student_world, 0, 12)
    stream = sp.Stream(student, params=params, outputs=["shannon"])
    found = [stream.update(x)["shannon"] for x in xs[:6]]
    stream.save(tmp_path / "stream.json")
    stream = sp.Stream.load(tmp_path / "stream.json", student)
    found += [stream.update(x)["shannon"] for x in xs[6:]]
    np.testing.assert_allclose(found, brute_force(world, xs)["shannon"], atol=1e-4)


def still(x=None):
    level, kind = (
        numpyro.sample("level", dist.Normal(0.0, 2.0)),
        sp.local("kind", dist.Categorical(jnp.array([0.7, 0.2, 0.1]))),
    )
    numpyro.sample(
        "x", dist.Normal(level * jnp.array([1.0, -1.0, 0.0])[kind], jnp.array([0.05, 0.3, 5.0])[kind]), obs=x
    )


@pytest.mark.parametrize(
    ("engine", "tolerance"),
    [pytest.param("grid", 1e-6, marks=engines), pytest.param("particles", 0.03, marks=slow)],
)
def test_a_local_is_summed_out_beside_a_latent_that_stands_still(engine, tolerance):
    xs, (u, spacing) = np.array([1.5, -1.4, np.nan, 7.0, 1.55, 1.48, -1.9]), even(-16, 16, 20000)

    def parts(x):
        return np.array([[0.7], [0.2], [0.1]]) * stats.norm.pdf(
            x, np.outer([1, -1, 0], u), [[0.05], [0.3], [5]]
        )

    world = World(
        {"level": u},
        spacing,
        stats.norm.pdf(u, 0, 2),
        lambda mass: mass,
        lambda x: parts(x).sum(axis=0),
        u / 2,
    )
    expected, belief, shares = brute_force(world, xs), world.prior, []
    for x in xs:
        shares.append(unit(parts(x) @ belief))
        belief = belief if np.isnan(x) else belief * world.likelihood(x)
    expected |= {"kind_probabilities": shares, "kind_mean": np.array(shares) @ np.arange(3)}
    result = sp.observe(
        still,
        xs,
        outputs=[*BASIC, "kind_probabilities", "kind_mean"],
        engine="auto" if engine == "grid" else engine,
    )
    assert_matches(result, expected, tolerance, engine)
