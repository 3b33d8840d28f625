"""`fit` finds an observer's parameters from people's responses, and `fitted` hands them back to `observe`.

A fit is an ArviZ DataTree. Its responses lie along one dimension, `observation`, which omits missing ones.
With several variables, each has its own, and its labels have its name as a prefix: `rt_observation`.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl import __version__
from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data.cells import spell
from surprise_ppl.drivers.devices import require_memory
from surprise_ppl.drivers.request import fixed
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.fitting.behaviour import Behaviour
from surprise_ppl.fitting.design_matrix import Design, Effects, Layout, Pooling
from surprise_ppl.fitting.observer import Candidate, EngineChoice, Model, Options, Reference, Responses
from surprise_ppl.fitting.posterior import SAMPLE_DIMS, Posterior, Values, check_tuning, sample
from surprise_ppl.learner import Learner, find_class, options
from surprise_ppl.plan import LEARNER
from surprise_ppl.responses.base import RESPONSE, Kind
from surprise_ppl.rules import Bayes, Rule
from surprise_ppl.sampling.nuts import Effort, voiced
from surprise_ppl.sampling.threads import Progress, silent

OBSERVATION, VARIABLE = "observation", "response_name"
_PRIOR_DRAWS, _PREDICTIVE_DRAWS = 1000, 100
# Ties are broken by this share of a value, in float32 and float64, and in a log prior.
_JITTER, _PRIOR_JITTER = {4: 1e-4, 8: 1e-11}, 1e-8


def fit(
    model: Model | Learner,
    data: Any,
    *,
    rule: Rule = Bayes(),
    response: Responses,
    params: Mapping[str, Any] | None = None,
    pooling: Pooling | Mapping[str, Pooling] = "hierarchical",
    by: str | None = "subject",
    effects: Effects | None = None,
    covariates: Effects | None = None,
    spreads: Mapping[str, Any] | None = None,
    holdout: Mapping[str, Any] | None = None,
    method: Literal["nuts", "map"] = "nuts",
    draws: int = 1000,
    warmup: int = 300,
    chains: int = 4,
    target_accept: float = 0.85,
    max_tree_depth: int = 8,
    tabulate: bool | None = None,
    engine: EngineChoice = "auto",
    reference: Reference = "flat",
    seed: int = 0,
    progress: Progress | None = None,
    checkpoint: str | PathLike[str] | None = None,
) -> xr.DataTree:
    """The posterior of every parameter that has a prior, in the observer, its rule or the response model.

    Args:
        model: A NumPyro function that describes one trial, or an `sp.Learner`, as for `observe`.
        data: As for `observe`, with people's responses as `response`. A missing one drops out of the
            likelihood, and its trial still updates the belief.
        response: How beliefs become responses; see `sp.responses`. A mapping gives a model to each of
            several variables of the data, as in {"choice": Choice(), "rt": Linear()}.
        pooling: For all parameters, or by name. Under "hierarchical" the given prior is that of the
            population's median, and subjects are Normal around it on the unconstrained scale, with a
            fitted spread. Under "none" each subject has that prior. Under "complete" all share one value.
        by: The dimension whose sequences share parameters. None makes all the data one subject's.
        effects: For a parameter, the column or columns whose levels shift it: a group, or a condition,
            which may change from trial to trial. "group:condition" adds their interaction.
        covariates: Likewise for amounts, such as ages. Each gives a slope, and is centred on its mean.
        spreads: Priors for parameters' spreads, in place of half-normals.
        holdout: A column and its values, as in {"run": 4}, whose responses are scored but not fitted.
        method: "map" finds the peak alone, and draws from the Laplace approximation about it.
        draws: For each chain, after its `warmup`.
        tabulate: Whether to interpolate the observer's outputs in its one fitted parameter. By default
            that is done on the grid and particle engines. It is refined until it is within 0.1 nats.
        progress: Called with the stage, the steps done in it, and its steps in all.
        checkpoint: A folder in which NUTS saves its chains. The same call then resumes where they stopped.

    Returns:
        An ArviZ DataTree. Beside the usual groups it has `estimates`, `fixed`, `diagnostics` and perhaps
        `held_out` and `laplace`. Each cause for doubt is a `DrawsWarning`, and is kept in
        `attrs["warnings"]`.
    """
    ARGUMENT.one_of(("nuts", "map"), method=method)
    effort = Effort(draws, chains if method == "nuts" else 1, seed)
    check_tuning(warmup, target_accept, max_tree_depth)
    candidate, progress = (
        Candidate(model, rule, {} if params is None else params, response),
        progress or silent,
    )
    if folder := None if checkpoint is None or method == "map" else Path(checkpoint).expanduser():
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"`checkpoint` must be a folder, but {folder} can't be: {error.strerror}."
            ) from None
    with jax.enable_x64(True):
        dataset = candidate.read(data, by)
        for name in candidate.responses.keys() - dataset.keys():
            raise InputError(
                f"The data have no variable {name!r}. Name the column that holds the responses, as in "
                f'columns={{"{name}": ...}}. {suggest(name, dataset.data_vars)}'
            )
        behaviour = Behaviour(candidate, dataset, settings := Options(by, engine, reference, seed))
        counted, observer = _without_holdout(behaviour, holdout), behaviour.observer
        if not behaviour.priors:
            raise InputError(
                "There is nothing to fit. Give some parameter a prior, as in m=dist.LogNormal(-1.5, 1.5)."
            )
        size = 16 * effort.chains * effort.draws * int(behaviour.scored.sum())
        require_memory(size, "The pointwise log-likelihood with the predictive draws", "Take fewer draws.")
        design = Design.of(behaviour.terms(effects, covariates), pooling, behaviour.layout)
        if any(design.by_trial.values()):
            behaviour = Behaviour(behaviour.candidate, dataset, settings, by_trial=design.by_trial)
        design.refuse_channels(behaviour.layout, [observer.cells(name)[0] for name in observer.columns])
        posterior, groups = Posterior(behaviour, design, spreads, counted, tabulate, progress), {}
        while True:  # Draws are taken again if they lead to where a table was too coarse.
            if method == "nuts":
                sampled = sample(
                    posterior.target, effort, warmup, target_accept, max_tree_depth, progress, folder
                )
                points, stats = sampled.points.reshape(-1, posterior.size), sampled.stats
                groups["sample_stats"] = xr.Dataset({name: (SAMPLE_DIMS, v) for name, v in stats.items()})
            else:
                points = effort.rng("laplace").standard_normal((effort.draws, posterior.size))
            if posterior.verify(values := posterior.transform(points)):
                break
        groups["posterior"] = posterior.named(values, effort.chains)
        groups |= _response_groups(posterior, values, effort.chains, effort.rng("predictive"))
        if method == "map":
            groups["laplace"] = posterior.log_weights(
                points, observations(groups["log_likelihood"]).values[0]
            )
        central = values.coefficients if method == "nuts" else posterior.peak.coefficients[None]
        groups |= {"estimates": posterior.estimates(central), "fixed": _fixed_group(behaviour.candidate)}
        groups["diagnostics"], doubts = posterior.diagnose(groups["posterior"], groups.get("sample_stats"))
    doubts += [
        f"The distribution of {part.variable!r} has no `sample`, so the fit has no predictive draws of it."
        for part in behaviour.parts
        if not part.scorer.can_draw
    ]
    result = xr.DataTree.from_dict(
        {name: group for name, group in groups.items() if group or name == "fixed"}
    )
    result.attrs = {**_attributes(behaviour), "method": method, "seed": seed, "warnings": voiced(doubts)}
    return result


def _without_holdout(behaviour: Behaviour, holdout: Mapping[str, Any] | None) -> np.ndarray:
    """Flag the responses to fit."""
    layout, counted = behaviour.layout, behaviour.scored
    if (absent := layout.by_subject(counted) == 0).any():
        raise InputError(f"There are no responses to fit for {layout.named(absent)}. Leave them out.")
    for part in (part for part in behaviour.parts if not part.scored.any()):
        raise InputError(f"There are no responses to fit in {part.variable!r}. Leave it out.")
    if not isinstance(holdout, Mapping | None):
        raise InputError(f'`holdout` must map a column to values, as in {{"run": 4}}, not be {holdout!r}.')
    for name, wanted in (holdout or {}).items():
        cells = layout.cells(layout.column(name, "`holdout` names").variable)
        cells = np.broadcast_to(cells[..., None], counted.shape)
        for value in np.ravel(np.asarray(wanted, object)):
            if not (chosen := (cells.astype(object) == value) & behaviour.scored).any():
                present = listed(pd.unique(cells[behaviour.scored]).tolist())
                raise InputError(f"No response has {name} {value!r} to hold out. There are {present}.")
            counted = counted & ~chosen
    if (emptied := layout.by_subject(counted) == 0).any():
        raise InputError(f"`holdout` leaves no responses to fit for {layout.named(emptied)}.")
    return counted


def _response_groups(
    posterior: Posterior, values: Values, chains: int, rng: np.random.Generator
) -> dict[str, xr.Dataset]:
    """Make the prior, and the groups that run along `observation`."""
    behaviour, draws = posterior.behaviour, len(values.hyper) // chains
    cells = behaviour.layout.in_order(behaviour.scored)
    counted = np.asarray(posterior.likelihood.counted)[cells]
    observed = _observed_data(behaviour, cells, posterior.kinds()[cells])

    def group(array: np.ndarray, chains: int, chosen: np.ndarray = counted) -> xr.Dataset:
        array = (array if chosen.all() else array[:, chosen]).reshape(chains, len(array) // chains, -1)
        coords = {"chain": np.arange(chains), "draw": np.arange(array.shape[1]), **observed[chosen].coords}
        return _by_variable(xr.DataArray(array, coords, (*SAMPLE_DIMS, OBSERVATION)), behaviour)

    def predictive(values: Values, chains: int) -> xr.Dataset:
        drawn = _as_responses(group(posterior.at_cells(values, cells, rng), chains), behaviour)
        return drawn.drop_vars(
            [p.variable for p in behaviour.parts if not p.scorer.can_draw], errors="ignore"
        )

    prior = posterior.draw_from_prior(_PRIOR_DRAWS, rng)
    pointwise = _without_ties(posterior.at_cells(values, cells))
    log_priors = {
        name: (SAMPLE_DIMS, _without_ties(logs[:, None].copy(), _PRIOR_JITTER).reshape(chains, draws))
        for name, logs in posterior.log_priors(values).items()
    }
    groups = {
        "log_likelihood": group(pointwise, chains),
        "log_prior": xr.Dataset(log_priors, {"chain": np.arange(chains), "draw": np.arange(draws)}),
        "posterior_predictive": predictive(values, chains),
        "prior": posterior.named(prior, 1),
        "prior_predictive": predictive(Values(*(part[:_PREDICTIVE_DRAWS] for part in prior)), 1),
        "observed_data": _as_responses(_by_variable(observed[counted], behaviour), behaviour),
    }
    if not counted.all():
        groups["held_out"] = group(pointwise, chains, ~counted)
    return groups


def _without_ties(logs: np.ndarray, jitter: float | None = None) -> np.ndarray:
    """Break ties among the lowest draws in each column, in place, by an amount too small to matter.

    No parameter reaches a bandit's first choice, for instance, and ArviZ refuses to smooth a flat tail.
    """
    lowest = logs.min(axis=0)
    with np.errstate(invalid="ignore"):
        size = (jitter or _JITTER[logs.itemsize]) * np.maximum(np.abs(lowest), 1)
        tied = np.isfinite(lowest) & ((logs <= lowest + size).sum(axis=0) >= math.isqrt(len(logs)))
    offsets = np.random.default_rng(0).permutation(np.linspace(-0.5, 0.5, len(logs)))
    logs[:, tied] += offsets[:, None] * size[tied]
    return logs


def _observed_data(behaviour: Behaviour, cells: tuple[np.ndarray, ...], kinds: np.ndarray) -> xr.DataArray:
    """Observations are numbered among all responses, so that fits which score different ones line up."""
    layout, responses = behaviour.layout, behaviour.responses
    given, number = layout.in_order(~np.isnan(responses)), np.zeros(responses.shape, int)
    number[given] = np.arange(len(given[0]))
    positions = zip(
        layout.dims, (*np.unravel_index(cells[0], tuple(layout.sizes.values())), cells[1]), strict=True
    )
    coords = {dim: np.asarray(layout.dataset[dim].values.tolist())[position] for dim, position in positions}
    coords |= {"is_mass": kinds == Kind.MASS, OBSERVATION: number[cells]}
    if (spikes := kinds == Kind.SPIKE).any():
        coords["is_spike"] = spikes
    if len(behaviour.parts) > 1:
        coords[VARIABLE] = np.array([part.variable for part in behaviour.parts])[cells[2]]
    return xr.DataArray(responses[cells], {n: (OBSERVATION, v) for n, v in coords.items()}, OBSERVATION)


def _by_variable(values: xr.DataArray, behaviour: Behaviour) -> xr.Dataset:
    """Split values along `observation` among the variables of responses."""
    if VARIABLE not in values.coords:
        return values.to_dataset(name=behaviour.parts[0].variable)
    variables = {}
    for name in np.unique(values[VARIABLE]).tolist():
        own = values.isel({OBSERVATION: values[VARIABLE].values == name}).drop_vars(VARIABLE)
        variables[name] = own.rename({key: f"{name}_{key}" for key in own.coords if key not in SAMPLE_DIMS})
    return xr.Dataset(variables)


def observations(group: xr.Dataset) -> xr.DataArray:
    """Join the variables of one of a fit's groups along `observation`."""
    if OBSERVATION in group.dims:
        return next(iter(group.data_vars.values())).rename(RESPONSE)
    parts = []
    for name, values in group.data_vars.items():
        labels = {key: str(key).removeprefix(f"{name}_") for key in values.coords if key not in SAMPLE_DIMS}
        own = values.rename(labels)
        parts.append(own.assign_coords({VARIABLE: (OBSERVATION, np.full(own.sizes[OBSERVATION], name))}))
    return xr.concat(parts, OBSERVATION).sortby(OBSERVATION).rename(RESPONSE)


def _as_responses(group: xr.Dataset, behaviour: Behaviour) -> xr.Dataset:
    """ArviZ tells discrete responses by their type."""
    for part in (part for part in behaviour.parts if part.variable in group):
        values = group[part.variable]
        if part.scorer.discrete and (np.abs(values) < 2**31).all():
            values = values.astype(np.int32)
        group[part.variable] = values.assign_attrs(
            {"categories": [*map(str, part.labels)]} if part.labels else {}
        )
    return group


def _fixed_group(candidate: Candidate) -> xr.Dataset:
    """Record the parameters that were not fitted. Those without dimensions are JSON in an attribute."""
    variables, plain = {}, {}
    for name, value in candidate.values.items():
        address = candidate.addresses[name]._asdict()
        if isinstance(value, xr.DataArray | pd.Series):
            array = value if isinstance(value, xr.DataArray) else value.to_xarray()
            variables[name] = array.reset_coords(drop=True).drop_attrs().assign_attrs(address)
        elif name not in candidate.priors:
            plain[name] = {**address, "value": value.value if isinstance(value, fixed) else value}
    for name, value in options(candidate.part).items():
        owner = candidate.owner
        plain[f"{owner}_{name}"] = {"owner": owner, "argument": name, "value": value, "is_option": True}
    text = json.dumps(plain, default=lambda v: v.tolist() if hasattr(v, "tolist") else {"unsaved": repr(v)})
    return xr.Dataset(variables, attrs={"values": text})


def _attributes(behaviour: Behaviour) -> dict[str, Any]:
    """The digests let `compare` check that two fits are of the same data."""
    layout, observer = behaviour.layout, behaviour.observer
    given = layout.in_order(~np.isnan(behaviour.responses))
    outcomes = observer.cells(observer.outcome)[0]
    return {
        **observer.attributes,
        "response": " ".join(type(part.model).__name__ for part in behaviour.parts),
        "response_reads": " ".join(name for part in behaviour.parts for name in part.sources),
        "response_decides_outcome": int(any(part.needs_environment for part in behaviour.parts)),
        "by": layout.by,
        "responses_digest": _digest(behaviour.responses[given], layout.subject_of[given[0]]),
        "outcomes_digest": _digest(outcomes[layout.in_order(~layout.padding)]),
        "responses_digest_by_id": _digest_by_id(layout, behaviour.responses, ~np.isnan(behaviour.responses)),
        "outcomes_digest_by_id": _digest_by_id(layout, outcomes, ~layout.padding),
        "surprise_ppl_version": __version__,
    }


def _digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(np.nan_to_num(a, nan=np.inf).tobytes() for a in arrays)).hexdigest()


def _digest_by_id(layout: Layout, cells: np.ndarray, chosen: np.ndarray) -> str:
    """A digest that knows each sequence by its labels, and so does not depend on their order."""
    labels = ([(dim, spell(label)) for label in layout.dataset[dim].values.tolist()] for dim in layout.sizes)
    sequences = sorted(
        (sorted(label), _digest(own[flags], np.flatnonzero(flags)))
        for label, own, flags in zip(itertools.product(*labels), cells, chosen, strict=True)
        if flags.any()
    )
    return hashlib.sha256(json.dumps(sequences).encode()).hexdigest()


def require_fit(fit: Any, name: str = "The fit") -> None:
    if not (isinstance(fit, xr.DataTree) and "responses_digest" in fit.attrs and "estimates" in fit.children):
        raise InputError(f"{name} must be a result of sp.fit, not a {type(fit).__name__} without its groups.")


def fitted(fit: xr.DataTree) -> dict[str, Any]:
    """The `rule`, `params` and `reference` of a fit, with each subject's estimates in place of the priors.

    Use it as in `sp.observe(model, trials, **sp.fitted(fit))`. An estimate that is for one subject, or is
    shared by all, is a plain number, and so applies to any data. For a learner there is only `params`, whose
    entries replace the learner's fields. Your own rule is found by its name, so it must be defined by now.
    """
    require_fit(fit)
    owned: dict[str, dict[str, Any]] = {"rule": {}, "learner": {}, "observer": {}, "response": {}}
    for variable in (*fit["estimates"].data_vars.values(), *fit["fixed"].data_vars.values()):
        value = variable.item() if variable.size == 1 else variable.squeeze(drop=True)
        owned[variable.attrs["owner"]][variable.attrs["argument"]] = value
    for name, entry in json.loads(fit["fixed"].attrs["values"]).items():
        value, is_option = entry["value"], entry.get("is_option")
        if is_option and entry["owner"] == "learner" and isinstance(value, dict | list):
            continue  # The learner that is given to `observe` has it.
        if isinstance(value, dict) and entry["owner"] != "response":
            raise InputError(f"A fit can't keep {name}, which is not a number. Use fit['estimates'] instead.")
        if isinstance(value, list):
            value = tuple(value) if is_option else fixed(value)
        owned[entry["owner"]][entry["argument"]] = value
    if fit.attrs["engine"] == LEARNER:
        return {"params": owned["learner"] | owned["observer"]}
    rule = find_class(Rule, fit.attrs.get("rule_address", fit.attrs["rule"]))(**owned["rule"])
    return {"rule": rule, "params": owned["observer"], "reference": fit.attrs["reference"]}
