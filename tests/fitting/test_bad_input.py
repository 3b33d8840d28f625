import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import surprise_ppl as sp
from surprise_ppl.responses import Choice, Custom, Estimate, Linear
from tests.fitting.cases import reports, tracker

GOOD = reports(np.full((5, 2), 0.4))
SILENT = GOOD.assign(response=GOOD.response.where(GOOD.subject != "s3"))
COIN = {"model": sp.observers.bernoulli, "rule": sp.rules.Leaky(dist.Uniform())}
ROWS = pd.DataFrame({"subject": [1, 1, 2, 2], "x": 1.0, "response": 0.5})


def coins(*responses):
    return {**COIN, "data": {"x": [1, 0, 1], "response": list(responses)}}


FITS = {
    "a silent subject": ({"data": SILENT}, "no responses to fit for subject 's3'"),
    "no responses": ({"data": GOOD.rename(response="respons")}, "no variable 'response'.*mean 'respons'"),
    "percentages": (coins(0.5, 60, 70), r"from 0 to 1.*Found 60 at subject 0, trial 1, and 1 more"),
    "keys": ({**coins(1, 2, 1), "response": Choice()}, "whole number from 0 to 1. Found 2 at.*1: 0, 2: 1"),
    "other labels": ({**coins("l", "r", "l"), "response": Choice()}, "choices are 'l', 'r'"),
    "labelled estimates": (coins("l", "r", "l"), "Estimate needs numbers"),
    "infinite": (coins(0.5, np.inf, 0.5), "must be finite"),
    "degrees as radians": ({"response": Estimate(period=2 * np.pi)}, "within a turn.*subject s0, run 1"),
    "radians as degrees": ({"data": GOOD / 20, "response": Estimate(period=360)}, "look like radians"),
    "negative times": ({"response": Linear(log=True)}, "must be above 0"),
    "outside a support": ({"response": Custom(lambda shannon: dist.Exponential(shannon))}, "support"),
    "no distribution": ({"response": Custom(lambda shannon: shannon)}, "must return a NumPyro distribution"),
    "a misspelt predictor": ({"response": Linear("shanon")}, "Did you mean 'shannon'"),
    "nothing to choose": ({"response": Choice()}, "not classes"),
    "a sweep": ({"rule": sp.rules.Delta([0.1, 0.2])}, "rate can't be swept"),
    "a prior out of range": ({"rule": sp.rules.SMiLe(dist.Normal())}, "allows other values. Try LogNormal"),
    "a vector prior": ({"rule": sp.rules.SMiLe(dist.LogNormal(np.zeros(2)))}, "one continuous number"),
    "no prior": ({"rule": sp.rules.Delta(0.3)}, "nothing to fit"),
    "pooling": ({"pooling": "partial"}, "`pooling` can't be 'partial'"),
    "pooling by name": ({"pooling": {"m": "none"}}, "'m', which is not fitted"),
    "an effect of amounts": ({"effects": {"rate": "x"}}, "holds amounts.*`covariates`"),
    "a covariate of labels": ({"covariates": {"rate": "subject"}}, "holds labels.*`effects`"),
    "a gap in a covariate": (
        {"data": GOOD.assign(age=("subject", [20, 30, np.nan, 25, 40])), "covariates": {"rate": "age"}},
        "'age' is missing for subject 's2'",
    ),
    "a group without pooling": ({"effects": {"rate": "subject"}, "pooling": "none"}, "only between subjects"),
    "confounded effects": (
        {"data": GOOD.assign(day=GOOD.run + 1), "effects": {"rate": ["run", "day"]}},
        "confounded",
    ),
    "a signed spread": ({"spreads": {"rate": dist.Normal()}}, "over positive numbers"),
    "an absent run": ({"holdout": {"run": 3}}, "No response has run 3"),
    "all held out": ({"holdout": {"run": [1, 2]}}, "leaves no responses"),
    "subjects in one sequence": ({"data": ROWS}, "several values of 'subject'.*groups="),
    "another name for subjects": ({"data": GOOD.rename(subject="rat")}, "no dimension 'subject'"),
    "method": ({"method": "mle"}, "`method` can't be"),
}


@pytest.mark.parametrize(("changes", "message"), FITS.values(), ids=FITS)
def test_a_fit_is_refused(settings, changes, message):
    with pytest.raises(sp.InputError, match=message):
        sp.fit(**{"model": tracker, "data": GOOD, **settings, **changes})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Estimate("befor"), "Did you mean 'before'"),
        (lambda: Estimate(noise=0), "noise must be a prior or a number above 0"),
        (lambda: Estimate(repeat=dist.LogNormal()), "repeat must be from 0 to 1"),
        (lambda: Estimate(period=360, bounds=(0, 360)), "not both"),
        (lambda: Linear(slopes={"bayesian": 1}), "not a predictor"),
        (lambda: Custom(lambda gain: None, gian=1), "Did you mean 'gain'"),
        (lambda: sp.learning_rates({"a": GOOD}, timing="before", by="subjct"), "Did you mean 'subject'"),
        (lambda: sp.compare([1, 2]), "by name"),
        (lambda: sp.compare({"a": GOOD, "b": GOOD}), "must be a result of sp.fit"),
        (
            lambda: sp.simulate(tracker, GOOD[["x"]], rule=sp.rules.Bayes(), response=Estimate()),
            "scale of `noise`",
        ),
        (
            lambda: sp.simulate(tracker, GOOD, rule=sp.rules.Bayes(), response=Estimate(), truth={"m": 1}),
            "'m'",
        ),
    ],
)
def test_other_mistakes(call, message):
    with pytest.raises(sp.InputError, match=message):
        call()
