"""Whether a fit can be trusted: mixing, divergences, and subjects whose data say little."""

import numpy as np
import xarray as xr

from surprise_ppl.fitting.naming import SAMPLE_DIMS
from surprise_ppl.fitting.posterior import Posterior
from surprise_ppl.fitting.table import TOLERANCE

GREATEST_R_HAT, FEWEST_EFFECTIVE = 1.01, 400
_APART = 1.05  # an R-hat that chance does not explain
_LEAST_INFORMATION = 0.5


def diagnose(
    posterior: Posterior, draws: xr.Dataset, stats: xr.Dataset | None
) -> tuple[xr.Dataset, list[str]]:
    """The figures, and a sentence for each that is a cause for doubt."""
    sheet, priors = posterior.behaviour.sheet, posterior.behaviour.priors
    information = posterior.peak.information[:, : len(priors)].T
    complete = np.array([[posterior.design.pooling[name] == "complete"] for name in priors])
    pooled = (information / (1 - information)).sum(axis=1, keepdims=True)
    information = np.where(complete, pooled / (1 + pooled), information)
    found = xr.Dataset(
        {"information": (("parameter", sheet.by), information)},
        {"parameter": list(priors), sheet.by: sheet.subjects},
    )
    found["information"].attrs["formula"] = (
        "the share of the prior's variance that the subject's own data remove"
    )
    found["identified"] = found["information"] >= _LEAST_INFORMATION
    doubts = []
    for name, weak in zip(priors, ~found["identified"].values, strict=True):
        learnt = posterior.behaviour.candidate.addresses[name].owner != "response"
        if learnt and weak.any():
            source = "population" if posterior.design.pooling[name] == "hierarchical" else "prior"
            doubts.append(
                f"The data of {sheet.named(weak)} don't identify {name}, so the values there come mostly "
                f"from the {source}."
            )
    if (errors := posterior.table_errors) is not None:
        found["table_error"] = sheet.by, errors, {"units": "nats"}
        if (noisy := errors > TOLERANCE).any():
            doubts.append(
                f"The particles' Monte Carlo error moves the log-likelihood of {sheet.named(noisy)} by up to "
                f"{errors.max():.2g} nats. Give the engine more particles."
            )
    if stats is None:
        if posterior.peak.moving.any():
            doubts.append(f'No peak was reached for {sheet.named(posterior.peak.moving)}. Use method="nuts".')
        return found, doubts
    mixing = _mixing(draws).assign(divergences=stats["diverging"].sum())
    return found.merge(mixing), [*_doubts_about(mixing), *doubts]


def _mixing(draws: xr.Dataset) -> xr.Dataset:
    """The worst element of each variable."""
    from arviz_stats.base import array_stats

    arrays = [variable.transpose(..., *SAMPLE_DIMS).values for variable in draws.data_vars.values()]
    several = draws.sizes["chain"] > 1
    figures = {
        "r_hat": [np.max(array_stats.rhat(array)) if several else np.nan for array in arrays],
        "ess_bulk": [np.min(array_stats.ess(array)) for array in arrays],
        "ess_tail": [np.min(array_stats.ess(array, method="tail", prob=(0.05, 0.95))) for array in arrays],
    }
    return xr.Dataset(
        {name: ("variable", values) for name, values in figures.items()}, {"variable": list(draws)}
    )


def _doubts_about(mixing: xr.Dataset) -> list[str]:
    doubts, r_hat, size = [], mixing["r_hat"].to_series(), mixing["ess_bulk"].to_series()
    if divergences := int(mixing["divergences"]):
        doubts.append(
            f"{divergences} draws diverged, so part of the posterior may be missed. Raise `target_accept`, "
            "or give firmer priors."
        )
    if r_hat.max() > GREATEST_R_HAT:
        cure = "Take more draws."
        if r_hat.max() > _APART:
            cure = (
                "The posterior may have several peaks. Give a firmer prior, or pool a parameter completely."
            )
        doubts.append(f"The chains disagree: R-hat is {r_hat.max():.3f} for {r_hat.idxmax()}. {cure}")
    if size.min() < FEWEST_EFFECTIVE:
        doubts.append(f"The effective sample size is {size.min():.0f} for {size.idxmin()}. Take more draws.")
    return doubts
