"""Users' rules, against a dense quadrature that applies the same powers in NumPy."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import surprise_ppl as sp
from tests import copied_rules as copies

slow = pytest.mark.slow
NODES, STEP = np.linspace(-30, 30, 6001, retstep=True)
TOLERANCE = {"conjugate": 1e-8, "grid": 1e-6, "particles": 0.04, "auto": 1e-6}


def gaussian(x=None):
    numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal(0.5, 3)), 1), obs=x)


def outcomes(seed, trials=10):
    rng = np.random.default_rng(seed)
    x = np.repeat(rng.normal(0, 3, 2), trials // 2) + rng.normal(size=trials)
    x[rng.integers(1, trials, 2)] = np.nan
    return x


def brute_force(x, powers, forgetting=lambda t, state: (1, 0), state=None):
    """`powers(t, shannon, sd, state)` gives the powers of belief, prior and likelihood, and a state."""

    def normalised(log_density):
        return log_density - special.logsumexp(log_density) - np.log(STEP)

    def moments(log_density):
        mean = np.exp(log_density) @ NODES * STEP
        return mean, np.sqrt(np.exp(log_density) @ (NODES - mean) ** 2 * STEP)

    prior = belief = stats.norm.logpdf(NODES, 0.5, 3)
    rows = []
    for t, value in enumerate(x):
        retention, hazard = forgetting(t, state)
        belief = normalised(retention * belief + (1 - retention) * prior)
        belief = special.logsumexp([belief, prior], axis=0, b=[[1 - hazard], [hazard]])
        shannon = shift = np.nan
        if not np.isnan(value):
            fit = stats.norm.logpdf(value, NODES)
            shannon = -special.logsumexp(belief + fit) - np.log(STEP)
            (a, b, c), state = powers(t, shannon, moments(belief)[1], state)
            belief, before = normalised(a * belief + b * prior + c * fit), belief
            shift = np.exp(belief) @ (belief - before) * STEP
        rows.append((shannon, shift, *moments(belief)))
    return dict(zip(("shannon", "belief_shift", "mean_mean", "mean_sd"), np.transpose(rows), strict=True))


@dataclass(frozen=True)
class Gated(sp.Rule):
    threshold: sp.Parameter = sp.between(0, math.inf)

    def learn(self, trial):
        gamma = jax.nn.sigmoid(trial.shannon - self.threshold)
        return sp.Blend(belief=1 - gamma, prior=gamma, likelihood=1), gamma


def gated(x, threshold=3.0):
    def powers(t, shannon, sd, state):
        return (1 - (gamma := special.expit(shannon - threshold)), gamma, 1), None

    return brute_force(x, powers)


@dataclass(frozen=True)
class Habituating(sp.Rule):
    """It keeps a running mean of surprise, reads a summary and a column, and uses all four powers."""

    speed: sp.Parameter = sp.between(0, 1, default=0.3)

    def init(self):
        return {"usual": 2, "count": 0}

    def forget(self, state):
        return sp.Forgetting(retention=1 - 0.2 / (1 + state["count"]))

    def learn(self, trial, state, attention):
        gamma = jax.lax.cond(
            trial.shannon > state["usual"], lambda: 0.4 / (1 + trial.mean_sd_before), lambda: 0.1
        )
        usual = state["usual"] + self.speed * (trial.shannon - state["usual"])
        blend = sp.Blend(belief=1 - gamma, prior=gamma / 4, reference=3 * gamma / 4, likelihood=attention)
        return blend, gamma, {"usual": usual, "count": state["count"] + 1}


ATTENTION = np.linspace(0.5, 1.5, 10)


def habituating(x):
    def powers(t, shannon, sd, state):
        gamma = 0.4 / (1 + sd) if shannon > state[0] else 0.1
        return (1 - gamma, gamma / 4, ATTENTION[t]), (state[0] + 0.3 * (shannon - state[0]), state[1] + 1)

    return brute_force(x, powers, lambda t, state: (1 - 0.2 / (1 + state[1]), 0), (2, 0))


@dataclass(frozen=True)
class Cautious(sp.rules.ChangePoint):
    def learn(self, trial):
        return sp.Blend(belief=1, likelihood=1 / (1 + 0.1 * trial.shannon)), None


def cautious(x):
    return brute_force(
        x, lambda t, shannon, sd, _: ((1, 0, 1 / (1 + 0.1 * shannon)), None), lambda *_: (1, 0.1)
    )


@dataclass(frozen=True)
class LeakAndHazard(sp.rules.ChangePoint, sp.rules.Leaky):
    pass


def leak_and_hazard(x):
    return brute_force(x, lambda *_: ((1, 0, 1), None), lambda *_: (0.7, 0.1))


RULES = {
    "gated": (Gated(3.0), gated),
    "habituating": (Habituating(), habituating),
    "cautious": (Cautious(0.1, components=None), cautious),
    "leak_and_hazard": (LeakAndHazard(hazard=0.1, retention=0.7), leak_and_hazard),
}


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *((name, "conjugate") for name in ("gated", "habituating", "cautious")),
        ("leak_and_hazard", "auto"),
        *(
            pytest.param(name, "grid", marks=pytest.mark.engines)
            for name in ("gated", "habituating", "cautious")
        ),
        *(pytest.param(name, "particles", marks=pytest.mark.engines) for name in RULES),
    ],
)
def test_a_rule_runs_on_every_engine(name, engine):
    rule, oracle = RULES[name]
    for seed in range(1 if engine == "particles" else 3):
        data = {"x": outcomes(seed)} | ({"attention": ATTENTION} if name == "habituating" else {})
        exact = oracle(data["x"])
        result = sp.observe(gaussian, data, rule=rule, engine=engine, outputs=[*exact])
        for output, values in exact.items():
            assert_allclose(
                result[output], values, atol=TOLERANCE[engine], rtol=TOLERANCE[engine], err_msg=output
            )


def test_an_engine_that_cannot_run_a_rule_refuses():
    with pytest.raises(sp.InputError, match="LeakAndHazard can't run on the conjugate engine: a hazard"):
        sp.observe(gaussian, [1.0], rule=RULES["leak_and_hazard"][0], engine="conjugate")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Bayes", ()),
        ("Leaky", (0.8,)),
        ("Delta", (0.3,)),
        ("SMiLe", (0.2,)),
        ("VariationalSMiLe", (0.2,)),
        ("ChangePoint", (0.1,)),
        ("ReducedBayes", (0.1,)),
    ],
)
def test_a_copy_of_a_built_in_rule_gives_the_same_numbers_for_the_same_work(name, values):
    tones = np.random.default_rng(0).integers(3, size=40)

    def run(rules, x):
        return sp.trajectory(
            sp.observers.transitions, x, rule=getattr(rules, name)(*values), params={"classes": 3}
        )

    own, built_in = run(copies, tones), run(sp.rules, tones)
    assert own.keys() == built_in.keys()
    for output in own:
        assert_allclose(own[output], built_in[output], rtol=1e-6, err_msg=output)
    with jax.enable_x64(True):
        costs = [
            jax.jit(run, static_argnums=0).lower(rules, tones).cost_analysis() for rules in (copies, sp.rules)
        ]
    assert costs[0]["flops"] < 1.05 * costs[1]["flops"]


def test_a_rule_is_swept_summarised_and_differentiated():
    x = outcomes(5)
    summary = sp.summarise(gaussian, x, rule=Gated(threshold=[2.0, 4.0]))
    exact = [np.nanmean(gated(x, threshold)["shannon"]) for threshold in (2.0, 4.0)]
    assert_allclose(summary["shannon"].sel(threshold=[2.0, 4.0]), exact, rtol=1e-8)
    slope = jax.grad(
        lambda at: jnp.nansum(sp.trajectory(gaussian, x, rule=Gated(at), outputs="shannon")["shannon"])
    )
    above, below = (np.nansum(gated(x, 3 + step)["shannon"]) for step in (1e-4, -1e-4))
    assert_allclose(slope(3.0), (above - below) / 2e-4, rtol=1e-4)


@pytest.mark.parametrize("engine", ["conjugate", pytest.param("grid", marks=slow)])
def test_a_rule_and_its_state_are_saved_and_resumed(engine, tmp_path):
    x, found = outcomes(1), []
    stream = sp.Stream(gaussian, Habituating(), outputs="mean_mean", engine=engine)
    for trial, (value, attention) in enumerate(zip(x, ATTENTION, strict=True)):
        found.append(stream.update(value, attention=attention)["mean_mean"])
        if trial == 5:
            stream.save(tmp_path / "stream.json")
            stream = sp.Stream.load(tmp_path / "stream.json", gaussian)
    assert_allclose(found, habituating(x)["mean_mean"], atol=1e-6)


def test_a_saved_built_in_rule_is_not_taken_for_its_namesake(tmp_path):
    sp.Stream(gaussian, sp.rules.SMiLe(0.1)).save(tmp_path / "stream.json")
    assert type(sp.Stream.load(tmp_path / "stream.json", gaussian)._request.rule) is sp.rules.SMiLe


def rule_of(learn):
    return type("Own", (sp.Rule,), {"learn": lambda self, trial: learn(trial)})()


def test_a_rule_is_written_for_one_sequence():
    """A sum over the classes must not run over the sequences too."""

    def learn(trial):
        gamma = jnp.abs(trial.prediction_error).sum() / 4
        return sp.Blend(belief=1 - gamma, prior=gamma, likelihood=1), gamma

    tones = xr.Dataset({"x": (("run", "trial"), [[0, 1], [2, 2]])})
    result = sp.observe(sp.observers.categorical, tones, rule=rule_of(learn), params={"classes": 3})
    assert_allclose(result["gamma"], [[1 / 3, 3 / 8], [1 / 3, 1 / 4]])


def test_a_changed_global_is_not_served_stale():
    settings = {"power": 0.3}
    rule = rule_of(lambda trial: sp.Blend(belief=1, likelihood=settings["power"] + 0 * trial.shannon))
    for settings["power"] in (0.3, 0.7):
        assert_allclose(
            sp.observe(gaussian, [1.0], rule=rule)["mean_sd"], (1 / 9 + settings["power"]) ** -0.5
        )


@pytest.mark.parametrize(
    ("learn", "message"),
    [
        (lambda trial: (sp.Blend(belief=0.9, likelihood=1), None), "must sum to 1.*trial 0"),
        (lambda trial: sp.Blend(belief=1, likelihood=2.5 - trial.shannon), "0 or more.*trial 1"),
        (lambda trial: sp.Blend(belief=1, likelihood=trial.belief_shift), "depends on what the rule does"),
        (lambda trial: sp.Blend(belief=1, likelihood=trial.shanon), "Did you mean 'shannon'"),
        (lambda trial: sp.Blend(belief=1, likelihood=jnp.ones(2)), r"shape \(2,\)"),
        (lambda trial: sp.Blend(belief=1, likelihood=int(trial.shannon > 2)), "jnp.where"),
        (lambda trial: 0.5, "must return an sp.Blend"),
    ],
)
def test_a_mistaken_rule_is_refused_with_its_cause(learn, message):
    with pytest.raises(sp.InputError, match=message):
        sp.observe(gaussian, [0.5, 9.0], rule=rule_of(learn))


def test_parameters_are_checked():
    class Undecorated(sp.Rule):
        rate: sp.Parameter = sp.between(0, 1)

    with pytest.raises(sp.InputError, match="@dataclass"):
        sp.observe(gaussian, [1.0], rule=Undecorated())
    with pytest.raises(sp.InputError, match="Gated's threshold must be a number, 0 or more, not -1"):
        Gated([1, -1])
