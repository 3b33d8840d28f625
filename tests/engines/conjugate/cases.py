"""Seeded random cases, and running many of them in one call."""

import zlib

import numpy as np
import pytest
import xarray as xr

import surprise_ppl as sp
from tests.engines.conjugate.problems import PROBLEMS
from tests.engines.conjugate.problems.base import Case, log_uniform

PARAMETER = {"Bayes": None, "Leaky": "retention", "Delta": "rate", "SMiLe": "m", "VariationalSMiLe": "m"}
DIVERGENCES = ("bayesian", "bayesian_reverse", "confidence_corrected", "belief_shift")


def generator(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def crossing(quick, rules=tuple(PARAMETER), both_references=()):
    """Each problem under each rule, as (problem, rule, reference), and those named in `quick`.

    Compiling one takes seconds, so all but the `quick` ones are marked slow.
    """
    every = [
        f"{name}-{rule}-{reference}"
        for name, problem in PROBLEMS.items()
        for rule in rules
        for reference in problem.references[: None if rule in both_references else 1]
    ]
    return [combination(name, slow=name not in quick) for name in dict.fromkeys([*quick, *every])]


def combination(name, slow=False):
    problem, rule, reference = name.split("-")
    return pytest.param(PROBLEMS[problem], rule, reference, id=name, marks=[pytest.mark.slow] * slow)


def make_rule(rule, parameter):
    if callable(rule):
        return rule(parameter)
    return getattr(sp.rules, rule)(**({PARAMETER[rule]: parameter} if PARAMETER[rule] else {}))


def output_names(problem, rule):
    summaries = [f"{site}_{statistic}" for site in problem.sites for statistic in ("mean", "sd", "mode")]
    return (
        *DIVERGENCES,
        "shannon",
        "log_bayes_factor",
        "prediction",
        "prediction_error",
        "learning_rate",
        *["gamma"] * (rule not in ("Bayes", "Leaky")),
        *(name + suffix for name in ("entropy", *summaries) for suffix in ("", "_before")),
    )


def ordinary_parameter(rng, rule):
    return log_uniform(rng, 0.01, 1) if rule.endswith("SMiLe") else rng.uniform(0.1, 0.9)


def extreme_parameter(rng, rule):
    if rule.endswith("SMiLe"):
        return rng.choice([0, np.inf, 1e-6, 1e6, log_uniform(rng, 1e-6, 1e6)], p=[0.05, 0.05, 0.1, 0.1, 0.7])
    small = log_uniform(rng, 1e-6, 1)
    return rng.choice([0, 1, small, 1 - small], p=[0.05, 0.05, 0.45, 0.45])


def draw_case(problem, rng, scales, length, missing=()):
    params, trials = problem.draw(rng, scales, length)
    trials = {name: np.array(values, float) for name, values in trials.items()}
    trials["x"][list(missing)] = np.nan
    return Case(params, trials)


def observe_cases(problem, cases, rule, parameters, reference, outputs):
    """Each output as (case, trial, component)."""
    dims = dict(problem.dims)

    def stacked(part, *leading):
        parts = [getattr(case, part) for case in cases]
        return {
            name: xr.DataArray(np.array([p[name] for p in parts]), dims=(*leading, *dims.get(name, ())))
            for name in parts[0]
        }

    params = stacked("params", "case")
    # All of a parameter's dimensions would be sequences, so vectors travel with the data.
    vectors = {name: params.pop(name) for name in list(params) if name in dims}
    result = sp.observe(
        problem.model,
        xr.Dataset(stacked("trials", "case", "trial") | vectors),
        rule=make_rule(rule, xr.DataArray(np.array(parameters), dims="case")),
        params=params,
        outputs=outputs,
        reference=reference,
    )
    assert result.attrs["engine"] == "conjugate"
    return {name: result[name].values.reshape(len(cases), result.sizes["trial"], -1) for name in outputs}
