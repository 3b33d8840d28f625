"""The Kalman filter against a separate one, and the models that it must leave alone."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

import surprise_ppl as sp
from surprise_ppl.drivers import observe as driver
from tests.oracle.filters import LinearTrial, Normal, filtered, mixture

RULES = {"Bayes": None, "Leaky": 0.8, "Delta": 0.3, "SMiLe": 0.2, "VariationalSMiLe": 0.2}
MEASURES = [
    *("shannon", "bayesian", "bayesian_reverse", "confidence_corrected", "log_bayes_factor", "belief_shift"),
    *("entropy", "entropy_before", "prediction"),
]


def rule_of(name):
    return getattr(sp.rules, name)(*filter(None, [RULES[name]]))


def assert_close(values, truth, name=""):
    np.testing.assert_allclose(
        np.reshape(np.asarray(values), np.shape(truth)), truth, 1e-9, 1e-13, err_msg=name
    )


def assert_agrees(result, truth, *sites):
    """The oracle's vector is the sites' elements in turn."""
    for name in result.keys() & truth.keys():
        assert_close(result[name], truth[name], name)
    for name in ("mean", "sd", "mean_before", "sd_before"):
        if f"{sites[0]}_{name}" in result:
            parts = [
                np.reshape(np.asarray(result[f"{site}_{name}"]), (len(truth[name]), -1)) for site in sites
            ]
            assert_close(np.hstack(parts), truth[name], name)


def vector(x=None, *, push, elapsed, start, width, slope, spread, design, noise):
    def step(last):
        return dist.MultivariateNormal(slope @ last + push, spread * elapsed)

    z = sp.state("z", dist.MultivariateNormal(start, width), step)
    numpyro.sample("x", dist.Normal(design @ z + 1.5, noise), obs=x)


def vector_case(seed, size, values, length, step=1.0):
    """Controls, irregular times with zeros among them, a singular step, and missing trials and elements."""
    rng = np.random.default_rng(seed)
    root, thin = rng.normal(size=(size, size)), step * rng.normal(size=(size, max(size - 1, 1)))
    params = {
        "start": rng.normal(size=size),
        "width": root @ root.T + np.eye(size),
        "slope": np.linalg.qr(rng.normal(size=(size, size)))[0] * rng.uniform(0.9, 1, size),
        "spread": thin @ thin.T + (step > 1) * step**2 * np.eye(size),
        "design": rng.normal(size=(values, size)) if step <= 1 else np.eye(size),
        "noise": rng.uniform(0.5, 2, values),
    }
    x = max(step, 2) * rng.normal(size=(length, values))
    x[rng.random(length) < 0.15] = np.nan
    if step <= 1:
        x[rng.random(x.shape) < 0.15] = np.nan
    data = {"x": x, "push": rng.normal(size=(length, size))}
    data["elapsed"] = rng.exponential(size=length) * (rng.random(length) > 0.2)
    fixed = params["design"], np.full(values, 1.5), np.diag(params["noise"] ** 2)
    trials = [
        LinearTrial(params["slope"], push, params["spread"] * elapsed, *fixed, x)
        for x, push, elapsed in zip(*data.values(), strict=True)
    ]
    dims = {"x": ("trial", "sensor"), "push": ("trial", "axis"), "elapsed": ("trial",)}
    dataset = xr.Dataset({name: (dims[name], values) for name, values in data.items()})
    held = {name: sp.fixed(value) for name, value in params.items()}
    return dataset, held, Normal(params["start"], params["width"]), trials


@pytest.mark.engines
@pytest.mark.parametrize("rule", RULES)
def test_every_measure_of_a_vector_state(rule):
    outputs = [*MEASURES, "z_mean", "z_sd", "z_mean_before", "z_sd_before", *["gamma"] * ("SMiLe" in rule)]
    for seed in range(3):
        data, params, prior, trials = vector_case(seed, 3, 2, 40)
        result = sp.observe(
            vector, data, params=params, rule=rule_of(rule), outputs=outputs, reference="prior"
        )
        assert "Kalman" in result.attrs["engine_reason"]
        assert_agrees(result, filtered(prior, trials, rule, RULES[rule]), "z")


@pytest.mark.parametrize(
    ("size", "values", "steps"),
    [
        (2, 2, [1e-7, 1.0, 1e4]),
        pytest.param(4, 1, [1e-7, 1.0], marks=pytest.mark.engines),
        pytest.param(10, 3, [1.0], marks=pytest.mark.slow),
    ],
)
def test_moments_under_narrow_and_wide_steps(size, values, steps):
    outputs = ["shannon", "prediction", "z_mean", "z_sd", "z_sd_before", *["bayesian"] * (values == 1)]
    for seed, step in enumerate(steps * 2):
        data, params, prior, trials = vector_case(seed, size, values, 60, step)
        assert_agrees(sp.observe(vector, data, params=params, outputs=outputs), filtered(prior, trials), "z")


@pytest.mark.engines
def test_change_point_steps_every_component():
    data, params, prior, trials = vector_case(0, 2, 2, 25)
    outputs = ["shannon", "gamma", "prediction", "z_mean", "z_sd"]
    result = sp.observe(vector, data, params=params, rule=sp.rules.ChangePoint(0.1, 30), outputs=outputs)
    assert_agrees(result, mixture(prior, trials, 0.1), "z")


def walk(x, elapsed, step, noise=1.0, start=0.0):
    one, zero = np.eye(1), np.zeros(1)
    trials = [
        LinearTrial(one, zero, one * step**2 * time, one, zero, one * noise**2, np.array([value]))
        for value, time in zip(x, elapsed, strict=True)
    ]
    return Normal(zero + start, 4 * one), trials


@pytest.mark.parametrize("outputs", [None, ["shannon", "bayesian", "mean_mean", "mean_sd"]])
def test_a_sweep_of_steps_far_from_zero(outputs):
    rng, steps, far = np.random.default_rng(0), [0.0, 1e-8, 0.3, 1e7], 1e6
    data = {"x": far + rng.normal(size=80), "elapsed": rng.exponential(size=80)}
    data["x"][[0, 7, 8]] = np.nan
    params = {"prior_mean": far, "prior_sd": 2.0, "noise": 1.0, "step": steps}
    result = sp.observe(sp.observers.random_walk, data, params=params, outputs=outputs)
    for step in steps:
        truth = filtered(*walk(*data.values(), step, start=far), reference="flat")
        assert_agrees(result.sel(step=step), truth, "mean")


@pytest.mark.engines
@pytest.mark.parametrize("size", [1, 2])
def test_a_long_sequence_runs_in_segments(size, monkeypatch):
    monkeypatch.setattr(driver.Run, "_run_into", None)
    data, params, prior, trials = vector_case(size, size, size, 5000)
    result = sp.observe(vector, data, params=params, outputs=["shannon", "z_mean", "z_sd"])
    assert_agrees(result, filtered(prior, trials), "z")


def coupled(x=None, y=None):
    drift = numpyro.sample("drift", dist.Normal(0.2, 0.5))
    kick = sp.local("kick", dist.Normal(0.1, 0.4))
    speed = sp.state(
        "speed", dist.Normal(drift, 1.0), lambda last: dist.Normal(0.9 * last + drift + kick, 0.3)
    )
    place = sp.state("place", dist.Normal(0.0, 3.0), lambda last: dist.Delta(last + speed - kick))
    shared = sp.local("shared", dist.Normal(0.5 * speed, 0.7))
    numpyro.sample("x", dist.Normal(place + shared, 0.5), obs=x)
    numpyro.sample("y", dist.Normal(2 * shared, 0.6), obs=y)


@pytest.mark.engines
def test_states_that_feed_each_other_beside_a_drift_and_locals():
    """In the oracle the locals are states that forget, which is the same under Bayes' rule."""
    rng = np.random.default_rng(0)
    xs = np.where(rng.random((30, 2)) < 0.2, np.nan, rng.normal(size=(30, 2)).cumsum(axis=0))
    result = sp.observe(coupled, {"x": xs[:, 0], "y": xs[:, 1]})

    # The order is drift, speed, place, kick and shared.
    slope = np.zeros((5, 5))
    slope[:, :3] = [[1, 0, 0], [1, 0.9, 0], [1, 0.9, 1], [0, 0, 0], [0.5, 0.45, 0]]
    loading = np.array([[0, 0, 0], [1, 1, 0], [0, 1, 0], [1, 0, 0], [0.5, 0.5, 1]])
    step = slope, 0.1 * loading[:, 0], loading @ np.diag([0.16, 0.09, 0.49]) @ loading.T
    design, noise = np.array([[0, 0, 1, 0, 1], [0, 0, 0, 0, 2.0]]), np.diag([0.25, 0.36])
    width = np.diag([0.25, 1.25, 9, 1, 1])
    width[0, 1] = width[1, 0] = 0.25
    truth = filtered(
        Normal([0.2, 0.2, 0, 0, 0], width), [LinearTrial(*step, design, np.zeros(2), noise, x) for x in xs]
    )
    for name in ("mean", "sd"):
        truth[name][np.isnan(xs).all(axis=1), 3:] = np.nan
    truth["prediction"] = truth["prediction"][:, 0]
    without_locals = filtered(
        Normal([0.2, 0.2, 0], width[:3, :3]),
        [
            LinearTrial(
                slope[:3, :3],
                step[1][:3],
                step[2][:3, :3],
                np.array([[0, 0.5, 1], [0, 1, 0]]),
                np.zeros(2),
                noise + 0.49 * np.outer([1, 2], [1, 2]),
                x,
            )
            for x in xs
        ],
    )
    assert_agrees(
        result, truth | {"bayesian": without_locals["bayesian"]}, "drift", "speed", "place", "kick", "shared"
    )


@pytest.mark.engines
@pytest.mark.parametrize("rule", ["VariationalSMiLe", "SMiLe"])
def test_a_gaussian_local_is_more_noise(rule):
    def model(x=None):
        mean = sp.state("mean", dist.Normal(0.0, 2.0), lambda last: dist.Normal(last, 0.3))
        numpyro.sample("x", dist.Normal(mean + sp.local("error", dist.Normal(0.0, 0.6)), 0.8), obs=x)

    x = np.array([0.3, np.nan, 1.2, -4.5, -3.0])
    result = sp.observe(model, x, rule=rule_of(rule), outputs=[*MEASURES, "mean_mean", "postdictive"])
    truth = filtered(*walk(x, np.ones(5), 0.3), rule, RULES[rule], "flat")
    before, after = ([truth[f"{one}{when}"][:, 0] for one in ("mean", "sd")] for when in ("_before", ""))
    ratio, gap = (before[1] ** 2 + 1) / (after[1] ** 2 + 1), (before[0] - after[0]) ** 2 / (after[1] ** 2 + 1)
    assert_agrees(result, truth, "mean")
    np.testing.assert_allclose(result.postdictive, (ratio - 1 - np.log(ratio) + gap) / 2 + 0 * x, rtol=1e-6)


def test_blocks_that_are_held_as_one_are_not_tempered_together():
    def model(x=None, arm=0):
        with numpyro.plate("arms", 2):
            initial, slope = dist.Normal(jnp.zeros(2), 1.0).to_event(1), jnp.array([[1, 0], [1, 1.0]])
            z = sp.state("z", initial, lambda last: dist.Normal(last @ slope, 0.3).to_event(1))
        numpyro.sample("x", dist.Normal(z[arm, 0], 1.0), obs=x)

    with pytest.raises(sp.InputError, match="reads one block of site 'z'"):
        sp.observe(model, {"x": [0.0, 1.0], "arm": [0, 1]}, rule=sp.rules.Delta(0.3), reference="prior")


def test_each_arm_of_a_restless_bandit_is_a_block():
    task = sp.tasks.restless_bandit(40, arms=3, seed=1)
    params = {"arms": 3, "prior_mean": 50.0, "prior_sd": 15.0}
    outputs = ["shannon", "confidence_corrected", "gamma", "mean_mean", "mean_sd"]
    result = sp.observe(
        sp.observers.restless_bandit, task, params=params, rule=sp.rules.SMiLe(0.2), outputs=outputs
    )
    one = np.eye(1)
    for arm in range(3):
        chosen = task.arm.values == arm
        step = one * (1 - 0.0164), np.array([50 * 0.0164]), one * 2.8**2
        trials = [
            LinearTrial(*step, one, np.zeros(1), 16 * one, x[None]) for x in np.where(chosen, task.x, np.nan)
        ]
        truth = filtered(Normal([50], 225 * one), trials, "SMiLe", 0.2, "flat")
        for name in outputs[:3]:
            assert_close(result[name][chosen], truth[name][chosen], name)
        assert_close(result.mean_mean[:, arm], truth["mean"])
        assert_close(result.mean_sd[:, arm], truth["sd"])


@pytest.mark.parametrize(
    "outputs", [["shannon"], pytest.param(["shannon", "entropy"], marks=pytest.mark.engines)]
)
def test_gradients_are_finite_where_no_time_elapses(outputs):
    def model(x=None, variance=1.0, elapsed=1.0):
        drift = numpyro.sample("drift", dist.Normal(0.0, 1.0))
        mean = sp.state(
            "mean",
            dist.Normal(0.0, 2.0),
            lambda last: dist.Normal(last + drift, jnp.sqrt(variance * elapsed)),
        )
        numpyro.sample("x", dist.Normal(mean, 1.0), obs=x)

    data = {"x": np.array([0.3, np.nan, 1.0, 2.5, 2.0]), "elapsed": np.array([1.0, 2.0, 0.0, 0.5, 0.0])}

    def exact(variance):
        step, seen = (
            (np.array([[1, 0], [1, 1.0]]), np.zeros(2)),
            (np.array([[0, 1.0]]), np.zeros(1), np.eye(1)),
        )
        trials = [
            LinearTrial(*step, np.diag([0, variance * t]), *seen, x[None])
            for x, t in zip(*data.values(), strict=True)
        ]
        return np.nansum(filtered(Normal([0, 0], np.diag([1, 4])), trials)["shannon"])

    def ours(variance):
        return jnp.nansum(
            sp.trajectory(model, data, params={"variance": variance}, outputs=outputs)["shannon"]
        )

    with jax.enable_x64(True):
        assert jax.jit(jax.grad(ours))(0.7) == pytest.approx(
            (exact(0.70001) - exact(0.69999)) / 2e-5, rel=1e-7
        )


NEAR_MISSES = {
    "a step whose scale reads the state": lambda last: dist.Normal(last, jnp.exp(last)),
    "a clipped step": lambda last: dist.Normal(jnp.clip(last, -50, 50), 1.0),
    "a root of a square": lambda last: dist.Normal(jnp.sqrt(last**2), 1.0),
    "a threshold": lambda last: dist.Normal(jnp.where(last > 0, last, 0.5 * last), 1.0),
    "heavy tails": lambda last: dist.StudentT(1000.0, last, 1.0),
}


@pytest.mark.parametrize("step", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_is_not_taken(step):
    def model(x=None):
        numpyro.sample("x", dist.Normal(sp.state("mean", dist.Normal(0.0, 1.0), step), 1.0), obs=x)

    with pytest.raises(sp.InputError, match=r"Kalman filter can't run the model: .*'mean'"):
        sp.observe(model, np.zeros(3), engine="conjugate")


def test_a_root_of_a_square_is_not_conjugate_when_it_stands_still():
    def model(x=None):
        numpyro.sample(
            "x", dist.Normal(jnp.sqrt(numpyro.sample("mean", dist.Normal(0.0, 1.0)) ** 2), 1.0), obs=x
        )

    with pytest.raises(sp.InputError, match="not linear"):
        sp.observe(model, np.zeros(3), engine="conjugate")


@pytest.mark.engines
@pytest.mark.parametrize("outputs", [["shannon"], ["entropy"]])
def test_a_belief_that_floating_point_cannot_hold_is_refused(outputs):
    def model(x=None):
        speed = sp.state("speed", dist.Normal(0.0, 1e7), lambda last: dist.Normal(last, 0.1))
        place = sp.state("place", dist.Normal(0.0, 1e7), lambda last: dist.Normal(last + speed, 0.1))
        numpyro.sample("x", dist.Normal(place, 1.0), obs=x)

    with pytest.raises(sp.InputError, match=r"less vague prior.* trial 1"):
        sp.observe(model, np.arange(5.0), outputs=outputs)


@pytest.mark.engines
@pytest.mark.filterwarnings("ignore::surprise_ppl.DrawsWarning")
def test_a_fit_finds_the_peak_of_the_exact_likelihood():
    """The second subject has fewer trials, so the step meets padding."""
    rng, tables, steps = np.random.default_rng(0), [], np.geomspace(0.2, 1.0, 81)
    for subject, length in enumerate([60, 40]):
        x, elapsed = rng.normal(size=length).cumsum(), rng.exponential(size=length)
        response = filtered(*walk(x, elapsed, 0.5))["mean"][:, 0] + rng.normal(0, 0.1, length)
        tables.append(pd.DataFrame({"subject": subject, "x": x, "elapsed": elapsed, "response": response}))
    fit = sp.fit(
        sp.observers.random_walk,
        sp.read_trials(pd.concat(tables), groups=["subject"]),
        params={"prior_mean": 0.0, "prior_sd": 2.0, "noise": 1.0, "step": dist.LogNormal(0.0, 10.0)},
        response=sp.responses.Estimate(timing="after", noise=0.1, degrees=np.inf),
        pooling="none",
        method="map",
    )
    for subject, table in enumerate(tables):
        means = np.array([filtered(*walk(table.x, table.elapsed, step))["mean"][:, 0] for step in steps])
        best = steps[np.square(means - table.response.values).sum(axis=1).argmin()]
        assert float(fit["posterior"]["step"].sel(subject=subject).median()) == pytest.approx(best, rel=0.02)


@pytest.mark.engines
def test_a_saved_stream_carries_on(tmp_path):
    data, params, prior, trials = vector_case(0, 2, 2, 6)
    stream, rows = sp.Stream(vector, params=params, outputs=["shannon", "z_mean"]), []
    for trial in range(6):
        rows.append(stream.update(**{name: one.values[trial] for name, one in data.items()}))
        if trial == 2:
            stream.save(tmp_path / "stream.json")
            stream = sp.Stream.load(tmp_path / "stream.json", vector)
    assert_agrees(jax.tree.map(lambda *values: np.array(values), *rows), filtered(prior, trials), "z")
