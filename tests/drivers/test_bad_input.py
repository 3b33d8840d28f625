"""Bad input names its cause and its place."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro import sample

import surprise_ppl as sp
from surprise_ppl.observers import (
    bernoulli,
    categorical,
    gaussian,
    gaussian_unknown_variance,
    poisson,
    transitions,
)
from surprise_ppl.rules import Delta, Leaky, SMiLe

PRIOR = {"prior_mean": 0.0, "prior_sd": 2.0}
NORMAL = {"params": {**PRIOR, "noise": 1.0}}
RATE = {"params": {"shape": 2.0, "rate": 1.0}}
THREE = {"params": {"classes": 3}}
UNKNOWN = {"params": {**PRIOR, "prior_noise": 1.0}}


def no_latent(x=None):
    sample("x", dist.Normal(), obs=x)


def no_observed(x=None):
    sample("x", dist.Normal(sample("mean", dist.Normal())))


def branching(x=None):
    mean = sample("mean", dist.Normal())
    sample("x", dist.Normal(mean, 1 if x > 0 else 2), obs=x)


def broken(x=None):
    return undefined_name  # noqa: F821


def arms(x=None, arm=0):
    sample("x", dist.Bernoulli(sample("p", dist.Beta(1, 1).expand([2]))[arm]), obs=x)


def waiting(x=None):
    sample("x", dist.Exponential(sample("rate", dist.Gamma(2, 1))), obs=x)


def position(x=None):
    mean = sample("mean", dist.Normal().expand([2]))
    sample("x", dist.MultivariateNormal(mean, np.eye(2)), obs=x)


CASES = {
    "coded 1/2": (bernoulli, [1, 1, 2], {}, "must be 0 or 1. Found x = 2 at trial 2"),
    "negative count": (poisson, [1, -1], RATE, "whole number.*x = -1.*trial 1"),
    "fractional count": (poisson, [1.5], RATE, "whole number.*x = 1.5.*trial 0"),
    "infinite count": (poisson, [np.inf], RATE, "x = inf.*trial 0"),
    "event without exposure": (poisson, {"x": [1], "exposure": [0]}, RATE, "x = 1, exposure = 0"),
    "negative exposure": (poisson, {"x": [1], "exposure": [-1]}, RATE, "rate of site 'x'.*exposure = -1"),
    "infinity": (gaussian, [0, -np.inf], NORMAL, "finite.*x = -inf at trial 1"),
    "class too high": (categorical, [0, 3], THREE, "from 0 to 2. Found x = 3 at trial 1"),
    "first class too high": (transitions, [3, 0], THREE, "x = 3 at trial 0"),
    "zero noise": (gaussian, [0], {"params": {**PRIOR, "noise": 0}}, "positive.*noise = 0"),
    "negative noise": (gaussian, {"x": [0, 1], "noise": [1, -1]}, {"params": PRIOR}, "noise = -1 at trial 1"),
    "NaN noise": (gaussian, {"x": [0, 1], "noise": [1, np.nan]}, {"params": PRIOR}, "NaN.*noise.*trial 1"),
    "bad prior": (bernoulli, [0], {"params": {"concentration1": [1, -1]}}, "site 'p'.*concentration1 = -1"),
    "changing prior": (bernoulli, {"x": [0, 1], "concentration1": [1, 2]}, {}, "reaches the prior.*trial 1"),
    "arm too high": (arms, {"x": [0, 1], "arm": [1, 2]}, {}, "range, 0 to 1. Found arm = 2 at trial 1"),
    "negative arm": (arms, {"x": [0, 1], "arm": [1, -1]}, {}, "range.*arm = -1 at trial 1"),
    "fractional arm": (arms, {"x": [0], "arm": [0.5]}, {}, "whole.*arm = 0.5"),
    "half an event": (position, [[0, np.nan]], {}, "NaN as a whole.*trial 0"),
    "overflow": (gaussian_unknown_variance, [1e200], UNKNOWN, "floating point.*trial 0"),
    "empty": (bernoulli, [], {}, "empty"),
    "empty table": (bernoulli, pd.DataFrame({"x": []}), {}, "empty"),
    "one number": (bernoulli, 1, {}, "at least one trial"),
    "a path": (bernoulli, "trials.csv", {}, "read_trials"),
    "no trial dimension": (bernoulli, xr.DataArray([0, 1], dims="time"), {}, "named 'trial'.*'time'"),
    "unequal": (poisson, {"x": [1, 2], "exposure": [1]}, RATE, "x has 2, exposure has 1"),
    "ragged": (bernoulli, [[0, 1], [1]], {}, "unequal shapes"),
    "unnamed sequences": (bernoulli, np.ones((4, 2)), {}, "named dimensions"),
    "misspelt key": (poisson, {"x": [1], "exposur": [1]}, RATE, "'exposur'.*Did you mean 'exposure'"),
    "no such column": (bernoulli, pd.DataFrame({"outcome": [1]}), {}, "no column 'x'.*'outcome'"),
    "misspelt column": (gaussian, pd.DataFrame({"x": [1], "nosie": [1]}), {"params": PRIOR}, "mean 'nosie'"),
    "misspelt output": (bernoulli, [1], {"outputs": ["shanon"]}, "Did you mean 'shannon'"),
    "misspelt parameter": (poisson, [1], {"params": {"shap": 1}}, "Did you mean 'shape'"),
    "missing parameter": (gaussian, [1], {"params": PRIOR}, "needs 'noise'"),
    "given twice": (gaussian, {"x": [1], "noise": [1]}, NORMAL, "'noise' is given by both"),
    "text parameter": (bernoulli, [1], {"params": {"concentration1": ["a"]}}, "only numbers"),
    "no classes": (categorical, [1], {}, "`classes`"),
    "swept classes": (categorical, [1], {"params": {"classes": [2, 3]}}, "can't be swept"),
    "no gamma": (bernoulli, [1], {"outputs": "gamma"}, "Bayes has no output 'gamma'"),
    "units": (bernoulli, [1], {"units": "bit"}, "Did you mean 'bits'"),
    "reference": (bernoulli, [1], {"reference": "priors"}, "Did you mean 'prior'"),
    "engine": (bernoulli, [1], {"engine": "conjugat"}, "Did you mean 'conjugate'"),
    "rule's class": (bernoulli, [1], {"rule": SMiLe}, "must be a rule"),
    "prior on m": (bernoulli, [1], {"rule": SMiLe(dist.LogNormal())}, "m is a distribution"),
    "empty sweep": (bernoulli, [1], {"rule": SMiLe([])}, "empty list"),
    "labels as amounts": (gaussian, ["1 cm", "2 cm"], NORMAL, "labels '1 cm', '2 cm'.*needs numbers"),
    "too many labels": (bernoulli, ["a", "b", "c"], {}, "has 2 classes"),
    "no latent": (no_latent, [1], {}, "no latent site"),
    "no observed": (no_observed, [1], {}, "no observed site"),
    "Python branch": (branching, [1], {}, "jnp.where"),
    "bug in the model": (broken, [1], {}, "broken.*NameError.*undefined_name"),
    "improper": (gaussian_unknown_variance, [1], {**UNKNOWN, "rule": SMiLe(1)}, 'reference="prior".*trial 0'),
    "improper once": (waiting, [1, 0], {"rule": Delta(0.5)}, 'reference="prior".*x = 0 at trial 1'),
    "improper output": (waiting, [1, 0], {"outputs": "confidence_corrected"}, 'reference="prior".*trial 1'),
}


@pytest.mark.parametrize("name", CASES)
def test_the_message_names_the_cause(name):
    model, data, settings, message = CASES[name]
    with pytest.raises(sp.InputError, match=message):
        sp.observe(model, data, **settings)


@pytest.mark.parametrize(
    ("rule", "value"),
    [
        (SMiLe, -0.1),
        (SMiLe, [0.1, np.nan]),
        (SMiLe, "0.1"),
        (SMiLe, None),
        (Delta, 1.1),
        (Leaky, np.array([-1])),
    ],
)
def test_rule_parameters_are_checked_at_once(rule, value):
    with pytest.raises(ValueError, match=f"{rule.__name__}'s .* must be a number"):
        rule(value)


def test_the_place_is_in_the_users_own_terms(tmp_path):
    path = tmp_path / "choices.csv"
    path.write_text("subject,x\nann,1\nbo,0\nbo,2\n")
    with pytest.raises(ValueError, match=r"x = 2 at subject bo, trial 1 \(row 4 of .*choices.csv\)"):
        sp.observe(bernoulli, sp.read_trials(path, groups=["subject"]))


def test_a_late_fault_in_a_long_sequence_is_placed():
    x = np.zeros(50_000)
    x[[31_234, 45_000]] = 2
    with pytest.raises(ValueError, match="trial 31234"):
        sp.observe(bernoulli, x, rule=SMiLe(0.1))


def test_a_column_that_nearly_names_a_defaulted_argument_is_pointed_out():
    with pytest.warns(UserWarning, match="'exposur'.*'exposure'"):
        sp.observe(poisson, pd.DataFrame({"x": [1], "exposur": [2.0]}), **RATE)
