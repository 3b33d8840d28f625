"""`recover`: whether fits find the parameters, and the model, that made simulated data."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl.engines.model.reading import Model
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.fitting.behaviour import Options, read_data
from surprise_ppl.fitting.candidate import Candidate
from surprise_ppl.fitting.compare import MODEL, ranked, scores
from surprise_ppl.fitting.environment import Environment
from surprise_ppl.fitting.fit import fit
from surprise_ppl.fitting.naming import SAMPLE_DIMS
from surprise_ppl.fitting.sheet import SUBJECT
from surprise_ppl.fitting.simulate import TRUE, Truth, simulate, true_values
from surprise_ppl.fitting.threads import Progress, silent
from surprise_ppl.responses import Response
from surprise_ppl.rules import Rule
from surprise_ppl.sampling.montecarlo.doubts import DrawsWarning, voiced

_PARTS = ("model", "rule", "params", "response")
_SHARED_WITH_SIMULATE = ("by", "engine", "reference")


def recover(
    model: Model,
    data: Any,
    *,
    rule: Rule | Mapping[str, Rule | Mapping[str, Any]],
    response: Response,
    params: Mapping[str, Any] | None = None,
    truth: Truth | None = None,
    subjects: int | None = None,
    environment: Environment | None = None,
    interval: float = 0.9,
    seed: int = 0,
    progress: Progress | None = None,
    **fitting: Any,
) -> xr.Dataset:
    """Simulates each candidate on the data's sequences, and fits every candidate to each simulation.

    Args:
        rule: A rule with priors, or several by name. In place of a rule, a mapping may give a candidate its
            own `rule`, `model`, `params` or `response`.
        truth: As for `simulate`, or such values by candidate. By default subjects are drawn from the priors.
        interval: The probability of the central intervals whose coverage is found.
        fitting: Passed to `fit`.

    Returns:
        Each subject's `truth`, `estimate`, `lower` and `upper`; each parameter's `correlation`, `bias`,
        `rmse` and `coverage`, on its unconstrained `scale`; and with several candidates the `confusion`: the
        share of each model's subjects that each `winner` predicts best.
    """
    if not (isinstance(interval, float) and 0 < interval < 1):
        raise InputError(f"`interval` must be between 0 and 1, such as 0.9, not {interval!r}.")
    if "effects" in fitting:
        raise InputError(
            "`recover` takes no `effects`. Simulate them with DataArrays in sp.simulate, and fit that."
        )
    candidates, report = _candidates(model, rule, params, response), progress or silent
    options = Options(fitting.get("by", SUBJECT), "auto", "flat", seed)
    candidates = {name: c.for_data(read_data(c, data, options)) for name, c in candidates.items()}
    truths = _truths(truth, candidates)
    shared = {name: value for name, value in fitting.items() if name in _SHARED_WITH_SIMULATE}
    shared |= {"subjects": subjects, "environment": environment}
    found, wins, doubts = [], [], []
    for number, (source, candidate) in enumerate(candidates.items()):
        own_seed = int(np.random.default_rng([seed, number]).integers(2**32))
        simulated = simulate(data=data, **vars(candidate), **shared, truth=truths[source], seed=own_seed)
        scored = {}
        for name, other in candidates.items():
            title = f"{name} on {source}'s responses"
            with warnings.catch_warnings(action="ignore", category=DrawsWarning):
                result = fit(
                    data=simulated,
                    **vars(other),
                    **other.own_share(fitting, candidates.values()),
                    seed=seed,
                    progress=lambda stage, *steps, title=title: report(f"{title}: {stage.lower()}", *steps),
                )
            if name == source:
                found.append(_parameters(result, simulated, interval))
                doubts += [f"{title}: {doubt}" for doubt in result.attrs["warnings"].splitlines()]
            if len(candidates) > 1:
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
    return recovery.assign_attrs(
        interval=interval, by=fitting.get("by") or "subject", warnings=voiced(doubts)
    )


def _candidates(model: Model, rule: Any, params: Any, response: Response) -> dict[str, Candidate]:
    common = {"model": model, "params": {} if params is None else params, "response": response}
    candidates = {}
    for name, own in (rule if isinstance(rule, Mapping) and rule else {type(rule).__name__: rule}).items():
        parts = own if isinstance(own, Mapping) else {"rule": own}
        for part in parts.keys() - set(_PARTS):
            raise InputError(f"The candidate {name!r} can't have {part!r}. {suggest(part, _PARTS)}")
        candidates[str(name)] = Candidate(**{"rule": None, **common, **parts})
    return candidates


def _truths(truth: Truth | None, candidates: Mapping[str, Candidate]) -> dict[str, dict[str, Any]]:
    given = true_values(truth)
    common = {name: value for name, value in given.items() if name not in candidates}
    known = {name for candidate in candidates.values() for name in candidate.addresses}
    for name in set() if isinstance(truth, xr.DataTree) else common.keys() - known:
        raise InputError(f"`truth` has {name!r}, which is not a parameter. {suggest(name, sorted(known))}")
    truths = {}
    for name, candidate in candidates.items():
        own = true_values(given.get(name))
        if isinstance(given.get(name), xr.DataTree):
            own = {parameter: value for parameter, value in own.items() if parameter in candidate.addresses}
        truths[name] = {p: value for p, value in common.items() if p in candidate.addresses} | own
    return truths


def _parameters(result: xr.DataTree, simulated: xr.Dataset, interval: float) -> xr.Dataset:
    by, parts = result.attrs["by"], {}
    for name, estimate in result["estimates"].data_vars.items():
        if f"{TRUE}{name}" not in simulated:
            continue
        lower, upper = result["posterior"][str(name)].quantile(
            [0.5 - interval / 2, 0.5 + interval / 2], SAMPLE_DIMS
        )
        values = {"truth": simulated[f"{TRUE}{name}"], "estimate": estimate, "lower": lower, "upper": upper}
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


def _unconstrained(values: xr.DataArray, described: Mapping[str, Any]) -> np.ndarray:
    if described["scale"] == "plain":
        return values.values
    low, high = described["limits"]
    with np.errstate(divide="ignore", invalid="ignore"):
        above, below = np.log(values.values - low), np.log(high - values.values)
    return np.where(np.isfinite(low), above, 0) - np.where(np.isfinite(high), below, 0)
