"""A rule against fixed delta rules, by the error of the belief's mean on a task whose truth is known."""

import math
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from surprise_ppl import plot
from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.totals import MSE
from surprise_ppl.errors import InputError
from surprise_ppl.experiments.jobs import Outcome
from surprise_ppl.experiments.jobs.observe import per_trial, trials_figure
from surprise_ppl.experiments.jobs.summarise import summarised
from surprise_ppl.experiments.results.summaries import scores_of, squared_error
from surprise_ppl.experiments.study.scoring import is_angle, true_site
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.rules import Delta, Rule

_RATE = "delta_rate"
_RATES_PRINTED = 5  # and as many of the rule's own settings
_BLOCKS = 20
_SHORTEST_BLOCK = 50  # trials; with fewer, neighbouring blocks are far from independent


def run(study: Study, rates: int) -> Outcome:
    if type(rates) is not int or rates < 1:
        raise InputError(f"job.rates must be a whole number, 1 or more, not {rates!r}.")
    if any(isinstance(value, list) for value in study.params.values()):
        raise InputError("job=against_delta compares rules under one observer, so it sweeps only the rule.")
    result, _ = per_trial(study, stream=False)
    site = true_site(study)
    if not site or is_angle(site) or (mean := f"{site.name}_mean") not in result:
        raise InputError(
            "job=against_delta needs a task with a truth, such as dataset=gaussian_jumps, and among the "
            "outputs the mean of the site that it is the truth of, which can't be an angle."
        )
    scores = scores_of(result, site.name)
    rmse = _rmse(study, scores)
    delta = Delta((np.arange(1, rates + 1) / rates).tolist())
    delta_rmse = _rmse(study, summarised(study, rule=delta, outputs="shannon"))
    delta_rmse = delta_rmse.rename({delta_rmse.dims[0]: _RATE})

    own, deltas = _scores(study.request.rule, rmse), _scores(delta, delta_rmse)
    best, best_delta = int(own.rmse.argmin()), int(deltas.rmse.argmin())
    best_setting = dict(zip(rmse.dims, np.unravel_index(best, rmse.shape), strict=True))
    best_errors = squared_error(result.isel(best_setting), site.name)
    # The interval needs each trial's error, but only under the best rate.
    rival_errors = squared_error(study.observe(rule=Delta(delta.rate[best_delta]), outputs=mean), site.name)
    verdict = _verdict(own.rule[best], best_errors, deltas.rule[best_delta], rival_errors, rates)

    steps = (math.ceil(rates * (step + 1) / _RATES_PRINTED) - 1 for step in range(_RATES_PRINTED))
    printed = deltas.loc[sorted({best_delta, *steps})].copy()
    printed.loc[best_delta, "rule"] += ", the best"
    title = f"{result.attrs.get('task', '')}, {best_errors.size:,} trials"
    levels = dict(zip(own.rule, own.rmse, strict=True))
    return Outcome(
        result.assign(rmse=rmse, delta_rmse=delta_rmse),
        pd.concat([own, deltas]),
        pd.concat([own.nsmallest(_RATES_PRINTED, "rmse"), printed]),
        verdict,
        {
            "trials.png": trials_figure(result),
            "error.png": lambda path: plot.plot_against_delta(delta_rmse, levels, title=title, path=path),
        },
        scores=scores,
    )


def _rmse(study: Study, scores: xr.Dataset) -> xr.DataArray:
    """A task's sequences are equally long."""
    return scores[MSE].reset_coords(drop=True).mean(study.sequence_dims, keep_attrs=False) ** 0.5


def _scores(rule: Rule, rmse: xr.DataArray) -> pd.DataFrame:
    """A row for each setting of the rule. Its swept dimensions are in the order of its parameters."""
    settings = product(
        *([f"{name}={one:g}" for one in np.ravel(value)] for name, value in rule.parameters.items())
    )
    names = [f"{type(rule).__name__}({', '.join(setting)})" for setting in settings]
    return pd.DataFrame({"rule": names, "rmse": rmse.values.ravel()})


def _verdict(name: str, own: xr.DataArray, rival: str, rivals: xr.DataArray, rates: int) -> list[str]:
    """From each trial's squared error. Neighbouring trials are correlated, so blocks give the interval."""
    rmse, rival_rmse = math.sqrt(own.mean()), math.sqrt(rivals.mean())
    gain, margin, interval = rival_rmse - rmse, math.inf, "too few trials for an interval"
    if own.size >= _BLOCKS * _SHORTEST_BLOCK:
        # Differences in squared error, scaled so that their mean is the gain in RMSE.
        gains = (rivals - own).transpose(..., TRIAL).values.ravel() / (rival_rmse + rmse)
        blocks = [block.mean() for block in np.array_split(gains, _BLOCKS)]
        margin = stdtrit(_BLOCKS - 1, 0.975) * np.std(blocks, ddof=1) / math.sqrt(_BLOCKS)
        interval = f"95% interval {gain - margin:.3g} to {gain + margin:.3g}"

    if gain > margin:
        claim = f"{name} beats all {rates} fixed delta rules."
    elif gain < -margin:
        claim = f"{name} loses to the best fixed delta rule."
    else:
        claim = f"These trials do not tell {name} from the best fixed delta rule."
    return [claim, f"RMSE of {rival} minus that of {name}: {gain:.3g} ({interval})."]
