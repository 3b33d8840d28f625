import warnings

import numpy as np
import numpyro.distributions as dist
import pytest

import surprise_ppl as sp
from tests.fitting.cases import reports, tracker


@pytest.fixture(scope="session")
def people():
    """The last subject has one response, on a first trial, which says nothing of its rate."""
    data = reports(np.repeat([[0.2], [0.35], [0.5], [0.7], [0.4]], 2, axis=1))
    data["response"][0, 0, 3:6] = np.nan
    data["response"][4] = np.nan
    data["response"][4, 0, 0] = 1.0
    data["x"][1, 1, 7] = np.nan
    return data


@pytest.fixture(scope="session")
def settings():
    gaussian = sp.responses.Estimate(noise=3.0, degrees=np.inf)
    return {"rule": sp.rules.Delta(dist.Beta(2.0, 3.0)), "response": gaussian}


@pytest.fixture(scope="session")
def sampled(people, settings):
    with warnings.catch_warnings(action="ignore", category=sp.DrawsWarning):
        return sp.fit(tracker, people, **settings, spreads={"rate": dist.HalfNormal(1.0)})
