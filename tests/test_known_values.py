"""Values computed elsewhere in 50-digit arithmetic."""

import json

import numpy as np
import pytest

import surprise_ppl as sp

OBSERVERS = {
    "normal": (sp.observers.gaussian, "mean_mean"),
    "beta": (sp.observers.bernoulli, "p_mean"),
    "dirichlet": (sp.observers.categorical, "p_mean"),
    "gamma_poisson": (sp.observers.poisson, "intensity_mean"),
}


@pytest.mark.parametrize("rule", ["Bayes", "Leaky", "Delta", "SMiLe", "VariationalSMiLe", "ChangePoint"])
@pytest.mark.parametrize("family", OBSERVERS)
def test_known_values(shared, family, rule):
    cases = json.loads((shared / "reference" / "known_values.json").read_text())
    cases = [case for case in cases if (case["family"], case["rule"]) == (family, rule)]
    assert cases
    model, mean = OBSERVERS[family]
    exact = {"components": None} if rule == "ChangePoint" else {}
    for case in cases:
        expected = {mean if name == "mean" else name: np.array(v) for name, v in case["expected"].items()}
        result = sp.observe(
            model,
            case["x"],
            rule=getattr(sp.rules, rule)(**case["rule_parameters"], **exact),
            params={name: sp.fixed(value) for name, value in case["observer"].items()},
            outputs=expected,
        )
        for name, truth in expected.items():
            values = result[name].values.reshape(len(truth), -1)[:, -1]
            allowance = 1e-14 * ((truth == 0) | (name == "log_bayes_factor"))
            assert np.all(np.abs(values - truth) <= 1e-8 * np.abs(truth) + allowance), (name, values, truth)
