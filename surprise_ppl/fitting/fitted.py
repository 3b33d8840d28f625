"""`fitted`: from a fit back to `observe`."""

import json
from typing import Any

import xarray as xr

from surprise_ppl.drivers.parameters import fixed
from surprise_ppl.errors import InputError
from surprise_ppl.rules.kinds import rules_by_name


def require_fit(fit: Any, name: str = "The fit") -> None:
    if not (isinstance(fit, xr.DataTree) and "responses_digest" in fit.attrs and "estimates" in fit.children):
        raise InputError(f"{name} must be a result of sp.fit, not a {type(fit).__name__} without its groups.")


def fitted(fit: xr.DataTree) -> dict[str, Any]:
    """The `rule`, `params` and `reference` of a fit, with each subject's estimates in place of the priors.

    Use it as in `sp.observe(model, trials, **sp.fitted(fit))`. An estimate that is for one subject, or is
    shared by all, is a plain number, and so applies to any data.
    """
    require_fit(fit)
    owned: dict[str, dict[str, Any]] = {"rule": {}, "observer": {}, "response": {}}
    for variable in (*fit["estimates"].data_vars.values(), *fit["fixed"].data_vars.values()):
        single = variable.size == 1
        owned[variable.attrs["owner"]][variable.attrs["argument"]] = (
            variable.item() if single else variable.squeeze(drop=True)
        )
    for name, entry in json.loads(fit["fixed"].attrs["values"]).items():
        value = entry["value"]
        if isinstance(value, dict) and entry["owner"] != "response":
            raise InputError(f"A fit can't keep {name}, which is not a number. Use fit['estimates'] instead.")
        owned[entry["owner"]][entry["argument"]] = fixed(value) if isinstance(value, list) else value
    kinds = rules_by_name()
    if fit.attrs["rule"] not in kinds:
        raise InputError(
            f"The fit used the rule {fit.attrs['rule']}. Import the module that defines it first."
        )
    rule = kinds[fit.attrs["rule"]](**owned["rule"])
    return {"rule": rule, "params": owned["observer"], "reference": fit.attrs["reference"]}
