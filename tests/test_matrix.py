"""Every rule × engine × built-in observer, through every driver, with and without missing trials.

A cell agrees with the most exact engine that takes the model, or gives a refusal that docs/engines.md lists.
"""

import functools
import inspect

import jax
import numpy as np
import pytest
import xarray as xr

import surprise_ppl as sp
from surprise_ppl import rules

TRIALS, MISSING = 6, [0, 3]
RULES = {
    "Bayes": rules.Bayes(),
    "Leaky": rules.Leaky(0.8),
    "Delta": rules.Delta(0.3),
    "SMiLe": rules.SMiLe(0.2),
    "VariationalSMiLe": rules.VariationalSMiLe(0.2),
    "ChangePoint": rules.ChangePoint(0.1, components=TRIALS + 1),
    "ReducedBayes": rules.ReducedBayes(0.1),
}
TOLERANCES = {"conjugate": 1e-9, "grid": 1e-6, "particles": 0.04}
# The sd of a variance converges slowly, so this observer gets the default number of draws.
DRAWS = {"gaussian_unknown_variance": 2**14}
DRAWS |= dict.fromkeys(
    ("random_walk", "restless_bandit", "hidden_markov", "volatility"), 2**17
)  # These draws are not aimed.

_rng = np.random.default_rng(0)
_JUMP = {"x": _rng.normal([0, 0, 0, 0, 5, 5], 1.0)}
_LOCATION = {"prior_mean": 1.0, "prior_sd": 3.0}
# The data, the parameters and the reference.
OBSERVERS = {
    "gaussian": (_JUMP, {**_LOCATION, "noise": 1.0}, "flat"),
    "gaussian_unknown_variance": (_JUMP, {**_LOCATION, "prior_noise": 1.0, "noise_trials": 8.0}, "prior"),
    "student_t": (_JUMP, {**_LOCATION, "noise": 1.0, "degrees": 5.0}, "flat"),
    "von_mises": ({"x": (30 * _JUMP["x"]) % 360}, {"concentration": 4.0, "period": 360.0}, "flat"),
    "bernoulli": ({"x": _rng.integers(2, size=TRIALS)}, {}, "flat"),
    "logistic": (
        {"x": _rng.integers(2, size=TRIALS), "features": _rng.normal(size=(TRIALS, 2))},
        {},
        "prior",
    ),
    "categorical": ({"x": _rng.integers(3, size=TRIALS)}, {"classes": 3}, "flat"),
    "transitions": ({"x": _rng.integers(2, size=TRIALS)}, {"classes": 2}, "flat"),
    "maze": (
        {"x": _rng.integers(2, size=TRIALS), "room": _rng.integers(3, size=TRIALS)},
        {"rooms": 3},
        "flat",
    ),
    "poisson": ({"x": _rng.poisson([2, 2, 2, 2, 15, 15])}, {"shape": 2.0, "rate": 0.3}, "flat"),
    "random_walk": ({"x": _JUMP["x"] / 2}, {**_LOCATION, "step": 0.7, "noise": 1.0}, "flat"),
    "restless_bandit": (
        {"x": _JUMP["x"] / 2, "arm": np.arange(TRIALS) % 2},
        {**_LOCATION, "arms": 2, "step": 0.7, "noise": 1.5, "decay": 0.1},
        "flat",
    ),
    "hidden_markov": (
        {"x": np.array([0, 0, 2, 1, 1, 1])},
        {"switch": 0.2, "confusion": 0.3, "classes": 3},
        "flat",
    ),
    "volatility": ({"x": np.array([1, 1, 0, 1, 0, 0])}, {"omega2": -2.0, "omega3": -4.0}, "prior"),
}
MOVING = {
    "random_walk": "conjugate",
    "restless_bandit": "conjugate",
    "hidden_markov": "grid",
    "volatility": "grid",
}  # the exact engine
NOT_CONJUGATE, IN_BLOCKS = {"student_t", "von_mises", "logistic"}, {"transitions", "maze"}
QUICK = {"transitions-ChangePoint-conjugate"}
# For each engine, the observer that `-m engines` runs under each rule in turn.
REPRESENTATIVES = {
    "conjugate": (
        "poisson",
        "maze",
        "bernoulli",
        "categorical",
        "gaussian_unknown_variance",
        "gaussian",
        "poisson",
    ),
    "grid": ("von_mises", "bernoulli", "gaussian", "student_t", "poisson", "gaussian"),
    "particles": ("logistic", "gaussian", "bernoulli", "gaussian", "poisson", "gaussian"),
}


def refusal(observer, rule, engine):
    if observer in MOVING:
        if engine == "particles" and rule != "Bayes":
            return {"ChangePoint": None, "ReducedBayes": "needs the conjugate engine"}.get(rule, "density")
        if engine == "grid" and observer in ("random_walk", "volatility"):
            return "needs a closed form" if rule == "ReducedBayes" else None
        return None if engine in ("particles", MOVING[observer]) else "can't run the model"
    if engine == "conjugate":
        return "not conjugate" if observer in NOT_CONJUGATE else None
    if rule == "ReducedBayes":
        return "needs the conjugate engine"
    return (
        "reads one block"
        if observer in IN_BLOCKS and rule in ("Delta", "SMiLe", "VariationalSMiLe")
        else None
    )


def sequences(observer):
    data = OBSERVERS[observer][0]
    return [
        {**data, "x": np.where(np.isin(np.arange(TRIALS), gaps), np.nan, data["x"])} for gaps in ([], MISSING)
    ]


def settings(observer, rule, engine):
    _, params, reference = OBSERVERS[observer]
    if engine == "particles":
        engine = sp.engines.Particles(DRAWS.get(observer, 2**12))
    return {"rule": RULES[rule], "params": params, "reference": reference, "engine": engine}


@functools.cache
def observed(observer, rule, engine):
    whole, gappy = sequences(observer)
    dims = ("sequence", "trial", "feature")
    data = xr.Dataset({k: (dims[: v.ndim + 1], np.stack([v, gappy[k]])) for k, v in whole.items()})
    result = sp.observe(getattr(sp.observers, observer), data, **settings(observer, rule, engine))
    return {name: values.values for name, values in result.items()}


def traced(observer, rule, engine):
    run = functools.partial(
        sp.trajectory, getattr(sp.observers, observer), **settings(observer, rule, engine)
    )
    with jax.enable_x64(True):
        return jax.tree.map(lambda *both: np.stack(both), *map(jax.jit(run), sequences(observer)))


def streamed(observer, rule, engine):
    rows = []
    for data in sequences(observer):
        stream = sp.Stream(getattr(sp.observers, observer), **settings(observer, rule, engine))
        rows += [stream.update(**{name: values[t] for name, values in data.items()}) for t in range(TRIALS)]
    return jax.tree.map(lambda *values: np.reshape(values, (2, TRIALS, *np.shape(values[0]))), *rows)


def cells():
    for engine in TOLERANCES:
        for observer in OBSERVERS:
            for rule in RULES:
                name = f"{observer}-{rule}-{engine}"
                quick = name in QUICK or refusal(observer, rule, engine)
                chosen = (rule, observer) in zip(RULES, REPRESENTATIVES[engine], strict=False)
                chosen |= rule == "Bayes" and MOVING.get(observer) == engine
                marks = [] if quick else pytest.mark.engines if chosen else pytest.mark.slow
                yield pytest.param(observer, rule, engine, id=name, marks=marks)


def test_the_matrix_leaves_nothing_out():
    functions = inspect.getmembers(sp.observers, inspect.isfunction)
    own = {name for name, one in functions if one.__module__ == sp.observers.__name__ and name[0] != "_"}
    assert own == set(OBSERVERS)
    assert set(rules.__all__) == {*RULES, "Rule"}
    for engine, observers in REPRESENTATIVES.items():
        run = {
            rule
            for rule, observer in zip(RULES, observers, strict=False)
            if not refusal(observer, rule, engine)
        }
        assert run == {rule for rule in RULES if not refusal("gaussian", rule, engine)}


@pytest.mark.filterwarnings("ignore:invalid value")  # of a uniform angle's infinite sd
@pytest.mark.parametrize(("observer", "rule", "engine"), list(cells()))
def test_cell(observer, rule, engine):
    drivers = observed, traced, streamed
    if message := refusal(observer, rule, engine):
        for driver in drivers:
            with pytest.raises(sp.InputError, match=message):
                driver(observer, rule, engine)
        return
    truth = observed(
        observer, rule, MOVING.get(observer, "grid" if observer in NOT_CONJUGATE else "conjugate")
    )
    for driver in drivers:
        result = driver(observer, rule, engine)
        shared = truth.keys() & result.keys()
        assert shared >= truth.keys() - {"confidence_corrected"}
        for name in shared:
            gap, scale = result[name] - truth[name], np.maximum(1, np.abs(truth[name]))
            if observer == "von_mises" and name in ("prediction", "mean_mean"):
                gap, scale, sd = (gap + 180) % 360 - 180, 180, truth["mean_sd"]
                if name == "prediction":  # it comes from the belief before the trial
                    sd = np.insert(sd[:, :-1], 0, np.inf, axis=1)
                gap = np.where(np.isinf(sd), 0 * gap, gap)  # a uniform belief has no direction
            assert (np.isnan(result[name]) == np.isnan(truth[name])).all(), (driver.__name__, name)
            worst = np.nanmax(np.abs(np.where(result[name] == truth[name], 0, gap / scale)))
            assert worst <= TOLERANCES[engine], (driver.__name__, name)
