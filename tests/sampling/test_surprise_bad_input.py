import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import surprise_ppl as sp
from tests.sampling.cases import level

X = [3.0, 4.0, 6.0]


def grouped(x, group):
    means = numpyro.sample("means", dist.Normal(0, 1).expand([3]))
    numpyro.sample("x", dist.Normal(means[group], 1), obs=x)


def own_effects(x):
    effects = numpyro.sample("effects", dist.Normal(0, 1).expand([len(x)]))
    numpyro.sample("x", dist.Normal(effects, 1), obs=x)


def assignments(x):
    source = numpyro.sample("source", dist.Bernoulli(0.5).expand([len(x)]))
    numpyro.sample("x", dist.Normal(source, 1), obs=x)


@pytest.mark.parametrize(
    ("model", "data", "settings", "message"),
    [
        (
            sp.observers.bernoulli,
            [1, 0, 2],
            {},
            r"'x' \(Bernoulli\) must be 0 or 1. Found 2 at element \[2\]",
        ),
        (level, X, {"given": [0.0, np.inf]}, r"finite number. Found inf at element \[1\] with `given`"),
        (level, {"x": X, "noise": [1.0, -1.0, 1.0]}, {}, r"scale of site 'x'.*Found -1. at element \[1\]"),
        (level, {"x": X, "noise": [[1.0], [1.0], [1.0]]}, {}, "counted more than once"),
        (
            level,
            {"x": X, "noise": [1.0, 1.0]},
            {},
            r"fails on `data` \(x of shape \(3,\), noise of shape \(2,\)\)",
        ),
        (level, [np.nan], {}, "Nothing in `data` was observed"),
        (level, [], {}, "x in `data` is empty"),
        (level, ["a", "b"], {}, "array of numbers"),
        (level, {"x": X, "nois": 1.0}, {}, "Did you mean 'noise'"),
        (level, {"noise": 1.0}, {}, "no observed site"),
        (level, {"x": X, "noise": 1.0}, {"params": {"noise": 1.0}}, "both `data` and `params`"),
        (level, {"x": X, "noise": X}, {"given": X}, "'noise', which `given` lacks"),
        (level, X, {"given": {"x": X, "centre": 7.0}}, "one prior with `data` and another"),
        (level, X, {"sites": "men"}, "Did you mean 'mean'"),
        (level, X, {"outputs": "gamma"}, "no output 'gamma'"),
        (level, X, {"engine": "grid"}, "no engine 'grid'"),
        (level, X, {"draws": 3}, "`draws` must be"),
        (level, X, {"given": X, "prior": {}}, "Keep one"),
        (level, X, {"posterior": {"mu": np.zeros(50)}}, "no draws of the latent 'mean'"),
        (level, X, {"posterior": {"mean": np.zeros((2, 50, 3))}}, r"not \(2, 50, 3\)"),
        (level, X, {"prior": {"mean": np.r_[np.zeros(50), np.nan]}}, "Draw 50 of chain 0"),
        (level, X, {"prior": np.zeros(50)}, "dict of draws"),
        (
            sp.observers.bernoulli,
            [1],
            {"posterior": {"p": np.linspace(0.5, 2, 50)}},
            "outside the support of site 'p'",
        ),
        (grouped, {"x": X, "group": [0, 3, 1]}, {}, r"0 to 2. Found group = 3 at element \[1\]"),
        (grouped, {"x": X}, {}, "needs 'group'"),
        (own_effects, X, {"given": [1.0]}, "'effects' has shape"),
        (assignments, np.zeros(20), {}, "too many to enumerate"),
    ],
)
def test_the_message_names_the_cause(model, data, settings, message):
    with pytest.raises(sp.InputError, match=message):
        sp.surprise(model, data, **settings)
