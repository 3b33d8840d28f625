"""`check_engine`: the running engine's belief against NUTS's draws of it."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from surprise_ppl.errors import InputError
from surprise_ppl.sampling.beliefs.tree import SAMPLE_DIMS
from surprise_ppl.sampling.montecarlo.estimates import effective_size, standard_error

_FALSE_ALARMS = 1e-4  # for the whole table, if the errors are Gaussian
_ROUNDING = 1e-12


def check_engine(draws: xr.DataTree) -> pd.DataFrame:
    """Compare the mean and sd that the engine holds for each latent element with those of NUTS's draws.

    Args:
        draws: What `belief_draws` returned.

    Returns:
        A row for each element and statistic, with the columns `engine`, `nuts`, `se` (of their
        difference), `z`, and `agrees`, which allows for the number of rows. A moment that the belief
        does not have is left out.
    """
    if not (isinstance(draws, xr.DataTree) and {"engine", "posterior"} <= set(draws.children)):
        raise InputError("`check_engine` takes the DataTree that `belief_draws` returns.")
    engine, parts = draws["engine"].to_dataset(), []
    for site, values in draws["posterior"].to_dataset().items():
        period = values.attrs.get("period")
        flat = values.transpose(*SAMPLE_DIMS, ...).values.reshape(*(values.sizes[d] for d in SAMPLE_DIMS), -1)
        centre = engine[f"{site}_mean"].values.ravel()
        moments = _linear(flat) if period is None else _circular(flat, period, centre)
        for statistic, (nuts, influences) in moments.items():
            name = f"{site}_{statistic}"
            held = engine[name].values.ravel()
            se = np.hypot(standard_error(influences), np.ravel(engine.get(f"{name}_se", 0.0)))
            if statistic == "sd":
                se = np.hypot(se, np.where(held > nuts, _unseen_tail(influences), 0))
            if values.dtype.kind in "iu":  # a value too rare to have been drawn leaves no scatter
                se = np.hypot(se, (1 / flat[..., 0].size) ** (1 if statistic == "mean" else 0.5))
            with np.errstate(all="ignore"):
                z = (held - nuts) / np.hypot(se, _ROUNDING * np.abs(nuts))
            columns = {"engine": held, "nuts": nuts, "se": se, "z": z}
            part = pd.DataFrame(
                {"element": _elements(str(site), engine[name]), "statistic": statistic, **columns}
            )
            parts.append(part[np.isfinite(held)])
    table = pd.concat(parts).set_index(["element", "statistic"])
    return table.assign(agrees=table["z"].abs() < -ndtri(_FALSE_ALARMS / (2 * max(len(table), 1))))


type _Moments = dict[str, tuple[np.ndarray, np.ndarray]]  # each statistic, and each draw's influence on it


def _unseen_tail(influences: np.ndarray) -> np.ndarray:
    """Draws that missed a heavy tail understate both the sd and its error, by a few like their farthest."""
    return np.nan_to_num(2 * np.abs(influences).max(axis=(0, 1)) / effective_size(influences))


def _linear(values: np.ndarray) -> _Moments:
    mean, sd = values.mean(axis=(0, 1)), values.std(axis=(0, 1))
    return {"mean": (mean, values - mean), "sd": (sd, np.square(values - mean) / (2 * np.where(sd, sd, 1)))}


def _circular(values: np.ndarray, period: np.ndarray, centre: np.ndarray) -> _Moments:
    """The mean is given within half a turn of `centre`."""
    radian = period / (2 * np.pi)
    angles = (values - centre) / radian
    resultant = np.exp(1j * angles).mean(axis=(0, 1))
    mean, length = np.angle(resultant), np.abs(resultant)
    sd = np.sqrt(-2 * np.log(length))
    return {
        "mean": (centre + radian * mean, radian * np.sin(angles - mean) / length),
        "sd": (radian * sd, radian * np.cos(angles - mean) / (length * sd)),
    }


def _elements(site: str, summary: xr.DataArray) -> list[str]:
    """Names such as p[a, b], as in `arviz.summary`."""
    if not summary.dims:
        return [site]
    labels = pd.MultiIndex.from_product([summary[dim].values for dim in summary.dims])
    return [f"{site}[{', '.join(map(str, label))}]" for label in labels]
