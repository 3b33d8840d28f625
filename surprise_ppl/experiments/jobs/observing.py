"""The jobs that run an observer over data: observe, summarise, against_delta and diagnose."""

import math
import shutil
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from surprise_ppl import plot
from surprise_ppl.data import read_netcdf, write_netcdf
from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.devices import gigabytes, require_arrays_fit
from surprise_ppl.drivers.scan import COUNTED, MSE
from surprise_ppl.errors import InputError, listed
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.folders import Writer
from surprise_ppl.experiments.run import Outcome
from surprise_ppl.experiments.scores import headline, pooled, scores_of, squared_error
from surprise_ppl.experiments.study import Study, run_in_parts
from surprise_ppl.learner import Learner, parameters
from surprise_ppl.plot.fits import PLOTS, plot_draws
from surprise_ppl.plot.selection import WINDOW, first_sequence, outer_dims, period_of
from surprise_ppl.rules import Delta, Rule
from surprise_ppl.sampling.beliefs import belief_draws, check_engine
from surprise_ppl.tasks import truths

_RATE = "delta_rate"
_RATES_PRINTED = 5  # As many of the rule's own settings are printed.
_BLOCKS = 20
_SHORTEST_BLOCK = 50  # With fewer trials, neighbouring blocks are far from independent.
_MOST_PRINTED = 12


def run_observe(study: Study, stream: bool = False) -> Outcome:
    """Compute every output for every trial."""
    if not isinstance(stream, bool):
        raise InputError(f"job.stream must be true or false, not {stream!r}.")
    result, stored = per_trial(study, stream)
    scores = scores_of(result, scored_site(study, result))
    summary = pooled(scores, outer_dims(result)[0])
    figures: dict[str, Writer] = {"trials.png": trials_figure(result)}
    if result.sizes[TRIAL] > WINDOW:
        figures["sequence.png"] = lambda path: plot.plot_trials(result, path=path, trial=slice(None))
    shown, notes = headline(summary, result.attrs["units"])
    return Outcome(result, summary, shown, notes, figures, scores=scores, stored=stored)


def per_trial(study: Study, stream: bool) -> tuple[xr.Dataset, Path | None]:
    """Return the result, and the file that it is read from if it is not in memory."""
    # Vectors count as one value here. The drivers know their size, but only that of one part.
    size = 8 * study.traced.output_count * study.updates + study.data_bytes
    has_parts = len(study.parts()) > 1
    if not stream:
        require_arrays_fit(size)
        if not has_parts:
            return study.observe(), None
    _require_disk(study.scratch, size, copies=1 + has_parts)
    file = run_in_parts(study, lambda part, path: part.observe(store=path).close())
    return read_netcdf(file, lazy=True), file


def _require_disk(scratch: Path, size: int, copies: int) -> None:
    scratch.mkdir(parents=True, exist_ok=True)
    finished = sum(file.stat().st_size for file in scratch.glob("seeds-*.nc"))
    if copies * size - finished > (free := shutil.disk_usage(scratch).free):
        twice = ", twice that while its parts are joined" * (copies > 1)
        raise InputError(
            f"The result would take {gigabytes(size)}{twice}, and the disk has {gigabytes(free)} free. "
            "Ask for fewer outputs, or keep only summaries with job=summarise."
        )


def scored_site(study: Study, result: xr.Dataset) -> str | None:
    """Name the site whose error from the truth can be computed. That of an angle needs its period."""
    site = study.traced.true_site
    return site.name if site and (not site.is_angle or period_of(result) is not None) else None


def trials_figure(result: xr.Dataset) -> Writer:
    return lambda path: plot.plot_trials(result, path=path)


def run_summarise(study: Study) -> Outcome:
    """Compute only each sequence's means over trials, in memory that does not grow with the sweep."""
    scores = summarised(study)
    summary = pooled(scores, study.swept_dims(scores[COUNTED]))
    return Outcome(scores, summary, *headline(summary, scores.attrs["units"]), scores=scores)


def summarised(study: Study, **changes: object) -> xr.Dataset:
    site = study.traced.true_site
    if site and not site.is_angle:  # `summarise` does not compute errors on a circle.
        changes["truth"] = {f"{site.name}_mean": truths(study.traced.data)[site.name].name}
    if len(study.parts()) == 1:
        return study.summarise(**changes)
    return read_netcdf(run_in_parts(study, lambda part, path: write_netcdf(part.summarise(**changes), path)))


def run_against_delta(study: Study, rates: int) -> Outcome:
    """Compare the rule with fixed delta rules, by the error of the belief's mean from a task's truth."""
    _require_belief(study, "against_delta")
    if type(rates) is not int or rates < 1:
        raise InputError(f"job.rates must be a whole number, 1 or more, not {rates!r}.")
    if any(isinstance(value, list) for value in study.options["params"].values()):
        raise InputError("job=against_delta compares rules under one observer, so it sweeps only the rule.")
    result, _ = per_trial(study, stream=False)
    site = study.traced.true_site
    if not site or site.is_angle or (mean := f"{site.name}_mean") not in result:
        raise InputError(
            "job=against_delta needs a task with a truth, such as dataset=gaussian_jumps, and among the "
            "outputs the mean of the site that it is the truth of, which can't be an angle."
        )
    scores = scores_of(result, site.name)
    rmse = _rmse(study, scores)
    delta = Delta((np.arange(1, rates + 1) / rates).tolist())
    delta_rmse = _rmse(study, summarised(study, rule=delta, outputs="shannon"))
    delta_rmse = delta_rmse.rename({delta_rmse.dims[0]: _RATE})

    own, deltas = _rmse_table(study.options["rule"], rmse), _rmse_table(delta, delta_rmse)
    best, best_delta = int(own.rmse.argmin()), int(deltas.rmse.argmin())
    best_setting = dict(zip(rmse.dims, np.unravel_index(best, rmse.shape), strict=True))
    best_errors = squared_error(result.isel(best_setting), site.name)
    # The interval needs each trial's error, but only under the best rate.
    rival_errors = squared_error(study.observe(rule=Delta(delta.rate[best_delta]), outputs=mean), site.name)
    verdict = _verdict_on_delta(own.rule[best], best_errors, deltas.rule[best_delta], rival_errors, rates)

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


def _require_belief(study: Study, job: str) -> Any:
    if isinstance(study.model, Learner):
        raise InputError(f"job={job} needs a NumPyro observer's belief, and a learner holds none.")
    return study.model


def _rmse(study: Study, scores: xr.Dataset) -> xr.DataArray:
    """Pool the sequences' errors with equal weights, since a task's sequences are equally long."""
    return scores[MSE].reset_coords(drop=True).mean(study.sequence_dims, keep_attrs=False) ** 0.5


def _rmse_table(rule: Rule, rmse: xr.DataArray) -> pd.DataFrame:
    """Tabulate the RMSE for each setting of the rule, whose parameters are in the order of its dimensions."""
    settings = product(
        *([f"{name}={one:g}" for one in np.ravel(value)] for name, value in parameters(rule).items())
    )
    names = [f"{type(rule).__name__}({', '.join(setting)})" for setting in settings]
    return pd.DataFrame({"rule": names, "rmse": rmse.values.ravel()})


def _verdict_on_delta(
    name: str, own: xr.DataArray, rival: str, rivals: xr.DataArray, rates: int
) -> list[str]:
    """Compare each trial's squared errors. Neighbours are correlated, so blocks give the interval."""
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


def run_diagnose(
    study: Study, trial: int, sequence: dict[str, Any] | None, draws: int, chains: int
) -> Outcome:
    """Draw the belief after one trial by NUTS, and check the engine against those draws."""
    import arviz

    model = _require_belief(study, "diagnose")
    if not isinstance(sequence or {}, dict):
        raise InputError(
            f"job.sequence must give labels, as in job.sequence.subject=03, not be {sequence!r}."
        )
    data, place = _one_sequence(study, sequence or {})
    with terminal.working("NUTS"):
        tree = belief_draws(
            model, data, trial=trial, draws=draws, chains=chains, **study.keywords("rule", "params")
        )
    check = check_engine(tree).reset_index()
    summary = arviz.summary(tree, round_to="none").rename_axis("element").reset_index()
    subject = f"the belief after {', '.join([*place, f'trial {tree.attrs["trial"]}'])}"
    verdict, passed = _verdict_on_engine(check, tree, subject)
    figures = {
        f"{kind}.png": partial(plot_draws, tree, kind)
        for kind in PLOTS
        if "prior" not in kind or "prior" in tree
    }
    worst = check.loc[check["z"].abs().fillna(np.inf).nlargest(_MOST_PRINTED).index].sort_index()
    notes, failure = ([verdict], "") if passed else ([], verdict)
    return Outcome(tree, summary, worst, notes, figures, {"check.tsv": check}, failure=failure)


def _one_sequence(study: Study, chosen: dict[str, Any]) -> tuple[xr.Dataset, list[str]]:
    data = study.data
    # On the command line, the label "03" is the number 3.
    spelt = {
        dim: next(
            (own for own in data[dim].values.tolist() if str(own).lstrip("0") == str(label).lstrip("0")),
            label,
        )
        if dim in data.dims and label not in data[dim].values.tolist()
        else label
        for dim, label in chosen.items()
    }
    position = first_sequence(data, study.sequence_dims, spelt)
    return data.isel(position), [f"{dim} {data[dim].values[at]}" for dim, at in position.items()]


def _verdict_on_engine(check: pd.DataFrame, tree: xr.DataTree, subject: str) -> tuple[str, bool]:
    engine = f"the {tree.attrs['engine']} engine"
    if doubts := tree.attrs["warnings"]:
        return f"NUTS's draws of {subject} are too doubtful to check {engine}. {doubts}", False
    if check.empty:
        return f"Nothing checks {engine}: {subject} has no finite mean or sd.", False
    if not (wrong := check[~check["agrees"]]).empty:
        names = listed(f"{row.statistic} of {row.element}" for row in wrong.itertuples())
        return f"NUTS disagrees with {engine} on {subject}: {names}. See check.tsv.", False
    return (
        f"NUTS agrees with {engine} on {subject}, within {check['z'].abs().max():.1f} standard errors.",
        True,
    )
