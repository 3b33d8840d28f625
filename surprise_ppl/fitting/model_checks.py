"""Checks of a model by simulation.

`recover` tests whether fits find the parameters, and the model, that made simulated data. `learning_rates`
is a posterior predictive check: it measures how far people, and simulated models, move towards each outcome.
"""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data import encode
from surprise_ppl.data.names import TRIAL
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.fitting.compare import MODEL, ranked, scores
from surprise_ppl.fitting.design_matrix import SUBJECT
from surprise_ppl.fitting.fit import fit
from surprise_ppl.fitting.observer import Candidate, Model, Responses
from surprise_ppl.fitting.posterior import SAMPLE_DIMS
from surprise_ppl.fitting.simulate import (
    BASELINE,
    TRUE,
    Environment,
    Truth,
    require_parameters,
    simulate,
    true_values,
)
from surprise_ppl.learner import Learner
from surprise_ppl.responses.base import RESPONSE, Timing
from surprise_ppl.rules import Bayes, Rule
from surprise_ppl.sampling.nuts import DrawsWarning, voiced
from surprise_ppl.sampling.threads import Progress, silent

EFFECT_FIGURES = ("effect_truth", "effect_estimate", "effect_lower", "effect_upper")
_PARTS = ("model", "rule", "params", "response")
_ERROR_QUANTILES = (0, 0.2, 0.4, 0.6, 0.75, 0.85, 0.92, 0.97, 1)
_MOST_TRIALS_SINCE_CHANGE = 10


def recover(
    model: Model | Learner | Mapping[str, Learner | Mapping[str, Any]],
    data: Any,
    *,
    rule: Rule | Mapping[str, Rule | Learner | Mapping[str, Any]] = Bayes(),
    response: Responses,
    params: Mapping[str, Any] | None = None,
    truth: Truth | None = None,
    subjects: int | None = None,
    studies: int = 1,
    environment: Environment | None = None,
    interval: float = 0.9,
    seed: int = 0,
    progress: Progress | None = None,
    **fitting: Any,
) -> xr.Dataset:
    """Simulates each candidate on the data's sequences, and fits every candidate to each simulation.

    Args:
        model: A model, a learner with priors, or several learners by name.
        rule: A rule with priors, or several rules and learners by name. In place of one, a mapping may give a
            candidate its own `rule`, `model`, `params` or `response`.
        truth: As for `simulate`, or such values by candidate. By default subjects are drawn from the priors.
        studies: How many times each candidate is simulated and fitted, to find the `power`.
        interval: The probability of the central intervals whose coverage is found.
        fitting: Passed to `fit`. `effects` and `covariates` are simulated too, at the sizes in `truth`.

    Returns:
        Each subject's `truth`, `estimate`, `lower` and `upper`; each parameter's `correlation`, `bias`,
        `rmse` and `coverage`, on its unconstrained `scale`; and with several candidates the `confusion`: the
        share of each model's subjects that each `winner` predicts best. All these are of the first study.
        Each effect and slope has its `effect_truth`, `effect_estimate`, `effect_lower` and `effect_upper` in
        every `study`, and its `power`: the share of studies whose interval excludes 0.
    """
    if not (isinstance(interval, float) and 0 < interval < 1):
        raise InputError(f"`interval` must be between 0 and 1, such as 0.9, not {interval!r}.")
    ARGUMENT.whole(1, studies=studies)
    by, report = fitting.get("by", SUBJECT), progress or silent
    candidates = {
        n: c.for_data(c.read(data, by)) for n, c in _candidates(model, rule, params, response).items()
    }
    truths = _truths(truth, candidates)
    for_both = ("by", "engine", "reference", "effects", "covariates")
    shared = {name: value for name, value in fitting.items() if name in for_both}
    shared |= {"subjects": subjects, "environment": environment}
    found, wins, doubts, effects = [], [], [], dict[tuple[str, str, int], list[float]]()
    for (number, (source, candidate)), study in itertools.product(
        enumerate(candidates.items()), range(studies)
    ):
        own_seed = int(np.random.default_rng([seed, number, *[study] * bool(study)]).integers(2**32))
        own = candidate.own_options(shared, candidates.values())
        simulated = simulate(data=data, **candidate.keywords, **own, truth=truths[source], seed=own_seed)
        scored = {}
        for name, other in [(source, candidate)] if study else candidates.items():
            title = f"{name} on {source}'s responses" + f", study {study}" * bool(study)
            with warnings.catch_warnings(action="ignore", category=DrawsWarning):
                result = fit(
                    data=simulated,
                    **other.keywords,
                    **other.own_options(fitting, candidates.values()),
                    seed=seed,
                    progress=lambda stage, *steps, title=title: report(f"{title}: {stage.lower()}", *steps),
                )
            if name == source:
                found += [] if study else [_accuracy(result, simulated, interval)]
                effects |= {
                    (source, e, study): row for e, row in _effects(result, simulated, interval).items()
                }
                doubts += [f"{title}: {doubt}" for doubt in result.attrs["warnings"].splitlines()]
            if len(candidates) > 1 and not study:
                scored[name] = scores(result)
        if scored:
            won = ranked(scored)[0]["subjects_won"].sel({MODEL: list(candidates)}).values
            wins.append(won / won.sum())
    names = list(dict.fromkeys(name for part in found for name in part["parameter"].values.tolist()))
    recovery = xr.concat([part.reindex(parameter=names) for part in found], MODEL)
    recovery[MODEL] = list(candidates)
    recovery["scale"] = recovery["scale"].fillna("").astype(str)
    if wins:
        recovery["confusion"] = xr.DataArray(wins, {MODEL: list(candidates), "winner": list(candidates)})
    if effects:
        index = pd.MultiIndex.from_tuples(effects, names=[MODEL, "effect", "study"])
        sizes = pd.DataFrame([*effects.values()], index, list(EFFECT_FIGURES)).to_xarray()
        sizes = sizes.reindex({MODEL: list(candidates)})
        detected = (sizes["effect_lower"] > 0) | (sizes["effect_upper"] < 0)
        recovery = recovery.assign(sizes).assign(
            power=detected.where(sizes["effect_lower"].notnull()).mean("study")
        )
    return recovery.assign_attrs(interval=interval, by=by or SUBJECT, warnings=voiced(doubts))


def _candidates(model: Any, rule: Any, params: Any, response: Responses) -> dict[str, Candidate]:
    common = {"model": model, "rule": rule, "params": {} if params is None else params, "response": response}
    entries: Mapping[str, Any] = {type(model if isinstance(model, Learner) else rule).__name__: {}}
    if isinstance(rule, Mapping) and rule:
        entries, common["rule"] = rule, Bayes()
    elif isinstance(model, Mapping) and model:
        entries = model
    candidates = {}
    for name, own in entries.items():
        kind = "model" if isinstance(own, Learner) or entries is model else "rule"
        parts = dict(own) if isinstance(own, Mapping) else {kind: own}
        if isinstance(parts.get("model"), Learner) and callable(model):  # `params` are meant for the model.
            parts.setdefault("params", {})
        for part in parts.keys() - set(_PARTS):
            raise InputError(f"The candidate {name!r} can't have {part!r}. {suggest(part, _PARTS)}")
        candidates[str(name)] = Candidate(**common | parts)
    return candidates


def _truths(truth: Truth | None, candidates: Mapping[str, Candidate]) -> dict[str, dict[str, Any]]:
    """Return each candidate's true values: those given for all candidates, and then its own."""
    given = true_values(truth)
    common = {name: value for name, value in given.items() if name not in candidates}
    if not isinstance(truth, xr.DataTree):
        require_parameters(common, candidates.values())
    truths = {}
    for name, candidate in candidates.items():
        own = true_values(given.get(name))
        if isinstance(given.get(name), xr.DataTree):
            own = {parameter: value for parameter, value in own.items() if candidate.has(parameter)}
        truths[name] = {p: value for p, value in common.items() if candidate.has(p)} | own
    return truths


def _accuracy(result: xr.DataTree, simulated: xr.Dataset, interval: float) -> xr.Dataset:
    """Compare each parameter's estimates and intervals with its true values.

    One that varies within subjects is compared at its baseline: the first levels, and the covariates' means.
    """
    by, parts = result.attrs["by"], {}
    for name, estimate in result["estimates"].data_vars.items():
        if f"{TRUE}{name}" not in simulated:
            continue
        draws, truth = result["posterior"][str(name)], simulated[f"{TRUE}{name}"]
        if f"{TRUE}{name}{BASELINE}" in simulated:
            draws = draws.isel({dim: 0 for dim in draws.dims if dim not in (*SAMPLE_DIMS, by)}, drop=True)
            truth = simulated[f"{TRUE}{name}{BASELINE}"]
            estimate = draws.median(SAMPLE_DIMS).assign_attrs(estimate.attrs)
        elif others := set(truth.dims) - {by}:
            raise InputError(f"The true {name} varies along {listed(others)}. Fit that with `effects`.")
        lower, upper = draws.quantile([0.5 - interval / 2, 0.5 + interval / 2], SAMPLE_DIMS)
        values = {"truth": truth, "estimate": estimate, "lower": lower, "upper": upper}
        part = xr.Dataset({key: value.reset_coords(drop=True) for key, value in values.items()})
        part = part.broadcast_like(simulated[by].reset_coords(drop=True))
        true, found = (_unconstrained(part[key], estimate.attrs) for key in ("truth", "estimate"))
        varies = true.std() > 1e-12 and found.std() > 1e-12
        parts[name] = part.assign(
            correlation=np.corrcoef(true, found)[0, 1] if varies else np.nan,
            bias=np.mean(found - true),
            rmse=np.sqrt(np.mean((found - true) ** 2)),
            coverage=((part["lower"] <= part["truth"]) & (part["truth"] <= part["upper"])).mean(),
            scale=np.asarray(estimate.attrs["scale"], object),
        )
    return xr.concat(parts.values(), "parameter").assign_coords(parameter=list(parts)).drop_attrs()


def _effects(result: xr.DataTree, simulated: xr.Dataset, interval: float) -> dict[str, list[float]]:
    """Return the `EFFECT_FIGURES` of each contrast and slope. Unpooled ones are averaged over subjects."""
    by, rows = result.attrs["by"], {}
    for name, draws in result["posterior"].data_vars.items():
        if name in result["estimates"] or f"{TRUE}{name}" not in simulated:
            continue
        draws, truth = draws.mean(by) if by in draws.dims else draws, simulated[f"{TRUE}{name}"]
        figures = draws.quantile([0.5, 0.5 - interval / 2, 0.5 + interval / 2], SAMPLE_DIMS)
        for at in np.ndindex(truth.shape):
            levels = ", ".join(str(truth[dim].values[i]) for dim, i in zip(truth.dims, at, strict=True))
            rows[f"{name}[{levels}]" if truth.size > 1 else str(name)] = [
                truth.values[at],
                *figures.values[:, *at],
            ]
    return rows


def _unconstrained(values: xr.DataArray, attrs: Mapping[str, Any]) -> np.ndarray:
    if attrs["scale"] == "plain":
        return values.values
    low, high = attrs["limits"]
    with np.errstate(divide="ignore", invalid="ignore"):
        above, below = np.log(values.values - low), np.log(high - values.values)
    return np.where(np.isfinite(low), above, 0) - np.where(np.isfinite(high), below, 0)


def learning_rates(
    sources: Mapping[str, xr.Dataset],
    *,
    timing: Timing,
    outcome: str = "x",
    change: str | None = None,
    period: float | None = None,
    by: str = "subject",
    group: str | None = None,
    response: str = RESPONSE,
) -> xr.Dataset:
    """The slope of a report's change on its error, by the error's size and by trials since a change.

    Slopes pass through the origin, and are found for each subject and then averaged. Noise in a report raises
    them, so set people beside `simulate`'s responses, which have that noise too.

    Args:
        sources: Data sets with a `response`, by name. The first sets the bins of the error's size.
        timing: Whether reports are made "before" or "after" their trial's outcome.
        change: A column that is true on the first trial after each change.
        period: A full turn, if outcomes and reports are angles.
        group: A column whose levels get a curve each: a group, or the condition of the outcome's trial.
        response: The variable that holds the reports.
    """
    ARGUMENT.one_of(("before", "after"), timing=timing)
    if not (
        isinstance(sources, Mapping) and sources and all(isinstance(s, xr.Dataset) for s in sources.values())
    ):
        raise InputError('Give Datasets by name, as in {"people": trials, "SMiLe": simulated}.')
    columns = response, outcome, change, group
    steps = {name: _updates(data, timing, columns, period, by) for name, data in sources.items()}
    sizes = next(iter(steps.values()))["error"].abs()
    edges = np.unique(sizes.quantile(_ERROR_QUANTILES))[1:-1]
    middles = sizes.groupby(np.digitize(sizes, edges)).median()
    found = []
    for table in steps.values():
        errors = pd.Series(np.digitize(table["error"].abs(), edges), table.index).map(middles)
        curves = [_curve(table, errors, "error", "by_error", group)]
        if change:
            since = table["since"].where(table["since"] <= _MOST_TRIALS_SINCE_CHANGE)
            curves.append(_curve(table, since, "since_change", "by_change", group))
        found.append(xr.merge(curves, join="outer"))
    return xr.concat(found, "source", join="outer").assign_coords(source=list(map(str, sources)))


def _updates(
    data: xr.Dataset, timing: Timing, columns: tuple[Any, ...], period: Any, by: str
) -> pd.DataFrame:
    """Tabulate each prediction error, the change of report that followed, and trials since a change."""
    response, outcome, change, group = columns
    for name in set(columns) - {None, *data.variables, *data.dims}:
        raise InputError(f"The data have no column {name!r}. {suggest(name, data.data_vars)}")
    if by not in (None, SUBJECT, *data.dims, *data.variables):
        raise InputError(f"The data have no dimension {by!r}. {suggest(by, set(data.dims) - {TRIAL})}")
    reports, outcomes = (data[n].copy(data=encode(data[n])[0].astype(float)) for n in (response, outcome))
    before, after = (
        (reports, reports.shift({TRIAL: -1})) if timing == "before" else (reports.shift({TRIAL: 1}), reports)
    )
    steps = xr.Dataset({"error": outcomes - before, "update": after - before})
    if period:
        steps = (steps + period / 2) % period - period / 2
    if change:
        flags = (data[change] == 1).transpose(..., TRIAL)
        trial = np.arange(flags.sizes[TRIAL])
        steps["since"] = flags.copy(data=trial - np.fmax.accumulate(np.where(flags, trial, np.nan), axis=-1))
    if group:
        codes, labels = encode(data[group])
        steps["<level>"] = data[group].dims, codes
    frame = steps.reset_coords(drop=True).to_dataframe().reset_index().dropna(subset=["error", "update"])
    if frame.empty:
        raise InputError("No two trials in a row have a response, so there is no change to measure.")
    if group and labels:
        frame["<level>"] = frame["<level>"].map(dict(enumerate(labels)))
    return frame.assign(subject=frame.get(by, 0))


def _curve(steps: pd.DataFrame, bins: pd.Series, dim: str, name: str, group: str | None) -> xr.Dataset:
    """In each bin, average over subjects the slope Σ error·update / Σ error²."""
    terms = pd.DataFrame({"product": steps["error"] * steps["update"], "square": steps["error"] ** 2})
    keys = [*([steps["<level>"].rename(group)] if group else []), bins.rename(dim)]
    sums = terms.groupby([*keys, steps["subject"]]).sum()
    slopes = (sums["product"] / sums["square"]).groupby(level=list(range(len(keys))))
    return pd.DataFrame({name: slopes.mean(), f"{name}_se": slopes.sem()}).to_xarray()
