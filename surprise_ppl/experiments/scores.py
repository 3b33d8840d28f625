"""Scores, which are each sequence's means over trials as `sp.summarise` gives them, and their tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.scan import COUNTED, MSE
from surprise_ppl.experiments.config import digest
from surprise_ppl.experiments.study import SEED, Study, blocks, is_generated
from surprise_ppl.plan import ERROR_SUFFIX, LEARNER, SAMPLE_SIZE
from surprise_ppl.plot.selection import outer_dims, period_of
from surprise_ppl.tasks import truths

LOG_SCORE = "log_score"
_PREDICTION_ERRORS = ("absolute_error", "squared_error")


def squared_error(result: xr.Dataset, site: str) -> xr.DataArray:
    """Return the squared error of the belief's mean after each trial, summed over the site's elements.

    The error of an angle is the shorter way round the circle.
    """
    error = (result[f"{site}_mean"] - truths(result)[site]).reset_coords(drop=True)
    if (period := period_of(result)) is not None:
        error = (error + period / 2) % period - period / 2
    return (error**2).sum(error.dims[error.dims.index(TRIAL) + 1 :], skipna=False)


def scores_of(result: xr.Dataset, true_site: str | None) -> xr.Dataset:
    """Average per-trial outputs, which may be in a file, over the trials where they are defined."""
    dims = [dim for group in outer_dims(result) for dim in group]
    shape = [result.sizes[dim] for dim in dims]
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(shape))
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(shape, int))
    for block in blocks([*shape, result.sizes[TRIAL]]):
        for name, values in _averaged(
            result.isel(dict(zip([*dims, TRIAL], block, strict=True))), dims, true_site
        ):
            defined = ~np.isnan(values)
            sums[name][block[:-1]] += values.sum(axis=-1, where=defined)
            counts[name][block[:-1]] += defined.sum(axis=-1)
    with np.errstate(invalid="ignore"):
        means = {name: sums[name] / counts[name] for name in sums}
    if "shannon" in means:
        means = {COUNTED: counts["shannon"], LOG_SCORE: -means["shannon"], **means}
    elif means:
        means = {COUNTED: np.max(list(counts.values()), axis=0), **means}
    coordinates = {dim: result[dim].variable for dim in dims if dim in result.coords}
    return xr.Dataset({name: (dims, values) for name, values in means.items()}, coordinates, result.attrs)


def _averaged(result: xr.Dataset, dims: list[str], true_site: str | None) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each output that is a scalar surprise, rate or error, and the squared error from the truth.

    A learner that gives no surprise has each of its single numbers averaged, as in `sp.summarise`.
    """
    takes_all = result.attrs.get("engine") == LEARNER and "shannon" not in result
    for name, output in result.data_vars.items():
        has_scale = output.attrs["units"].startswith("as ")
        if output.ndim == len(dims) + 1 and (takes_all or name in _PREDICTION_ERRORS or not has_scale):
            yield str(name), output.values
    if true_site and f"{true_site}_mean" in result:
        yield MSE, squared_error(result, true_site).transpose(*dims, TRIAL).values


def pooled(scores: xr.Dataset, swept: Sequence[str]) -> pd.DataFrame:
    """Pool the sequences into a row for each swept setting, weighting each by its observed trials."""
    if COUNTED not in scores:
        return pd.DataFrame()
    weights = scores[COUNTED].transpose(*swept, ...)
    rows = (int(np.prod(weights.shape[: len(swept)])), -1)
    columns: dict[str, np.ndarray] = {}
    for name, score in scores.drop_vars(COUNTED).items():
        values = score.transpose(*weights.dims).values.reshape(rows)
        own = np.where(np.isnan(values), 0, weights.values.reshape(rows))
        with np.errstate(invalid="ignore"):
            mean = (values * own).sum(axis=1, where=own > 0) / own.sum(axis=1)
        columns |= {"rmse": mean**0.5} if name == MSE else {str(name): mean}
    if not swept:
        return pd.DataFrame(columns)
    grid = pd.MultiIndex.from_product([scores[dim].values for dim in swept], names=swept)
    return pd.DataFrame(columns, grid).reset_index()


def headline(summary: pd.DataFrame, units: str) -> tuple[pd.DataFrame, list[str]]:
    """Return the columns to print, and the lines that go below them."""
    errors = [name for name in summary if name.endswith(ERROR_SUFFIX)]
    notes = [f"Means over trials, with surprise in {units}."] * (not summary.empty)
    if errors:
        each = ", ".join(f"{name.removesuffix(ERROR_SUFFIX)} {summary[name].max():.2g}" for name in errors)
        notes.append(f"Monte Carlo standard error of a trial, on average at most: {each}.")
    if SAMPLE_SIZE in summary:
        summary = summary.assign(**{SAMPLE_SIZE: summary[SAMPLE_SIZE].fillna(0).round().astype(int)})
    repeated = [LOG_SCORE] * ("shannon" in summary)
    return summary.drop(columns=[*errors, *repeated]), notes


def described(scores: xr.Dataset, study: Study) -> xr.Dataset:
    """Add the attributes by which a sweep's report tells which scores can be compared."""
    dataset = study.settings["dataset"]
    if study.seeds and not is_generated(dataset):  # Each seed has the same trials, with other particles.
        scores = scores.mean(SEED, keep_attrs=True)
    return scores.assign_attrs(
        data=digest(dataset),
        data_name=scores.attrs.get("task") or Path(scores.attrs.get("source", "data")).name,
        scored=study.traced.scored_outcome,
        swept=study.swept_dims(scores[COUNTED]),
    )
