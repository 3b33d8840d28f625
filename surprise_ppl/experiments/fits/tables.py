"""A fit as the tables that a job saves."""

from typing import Any

import pandas as pd
import xarray as xr


def summary_of(fit: xr.DataTree) -> pd.DataFrame:
    """A row for each element of each variable. Those of single subjects come last."""
    import arviz

    table = arviz.summary(fit, ci_prob=0.9, ci_kind="eti", round_to="none", kind=_kind(fit))
    table = table.rename(columns={"eti90_lb": "5%", "eti90_ub": "95%"}).rename_axis("parameter").reset_index()
    own = [name for name, values in fit["posterior"].data_vars.items() if fit.attrs["by"] in values.dims]
    table["of_a_subject"] = table["parameter"].str.partition("[")[0].isin(own)
    return table.sort_values("of_a_subject", kind="stable")


def _kind(fit: xr.DataTree) -> Any:
    return "all" if fit.attrs["method"] == "nuts" and fit["posterior"].sizes["chain"] > 1 else "stats"


def estimates_of(fit: xr.DataTree) -> pd.DataFrame:
    """A row for each subject, or for each sequence if a parameter varies within subjects."""
    identified = fit["diagnostics"].to_dataset()["identified"].to_dataset("parameter")
    flags = identified.rename({name: f"{name}_identified" for name in identified})
    return fit["estimates"].to_dataset().merge(flags).to_dataframe().reset_index()


def worst_diagnostics(fit: xr.DataTree) -> dict[str, Any]:
    """The worst of each diagnostic that the fit has."""
    found, checks = fit["diagnostics"], dict[str, Any]()
    if "r_hat" in found:
        checks["r_hat"] = float(found["r_hat"].max())
        checks["ess_bulk"] = int(found["ess_bulk"].min().fillna(0))
        checks["divergences"] = int(found["divergences"])
    if "table_error" in found:
        checks["table_error"] = float(found["table_error"].max())
    return checks
