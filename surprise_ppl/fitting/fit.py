"""`fit`: an observer's parameters from people's responses."""

from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.drivers.batching.sinks import require_memory
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import Reference
from surprise_ppl.engines.model.reading import Model
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.fitting import tree
from surprise_ppl.fitting.behaviour import Behaviour, Options, column_cells, read_data
from surprise_ppl.fitting.candidate import Candidate
from surprise_ppl.fitting.chains import Tuning, sample
from surprise_ppl.fitting.design import Design, Effects, Pooling, require_separate_runs
from surprise_ppl.fitting.diagnostics import diagnose
from surprise_ppl.fitting.naming import SAMPLE_DIMS, estimates, labelled
from surprise_ppl.fitting.posterior import Posterior
from surprise_ppl.fitting.threads import Progress, silent
from surprise_ppl.responses import Response
from surprise_ppl.responses.base import RESPONSE
from surprise_ppl.rules import Rule
from surprise_ppl.sampling.montecarlo.doubts import voiced
from surprise_ppl.sampling.montecarlo.nuts import Effort

_METHODS = ("nuts", "map")


def fit(
    model: Model,
    data: Any,
    *,
    rule: Rule,
    response: Response,
    params: Mapping[str, Any] | None = None,
    pooling: Pooling | Mapping[str, Pooling] = "hierarchical",
    by: str | None = "subject",
    effects: Effects | None = None,
    spreads: Mapping[str, Any] | None = None,
    holdout: Mapping[str, Any] | None = None,
    method: Literal["nuts", "map"] = "nuts",
    draws: int = 1000,
    warmup: int = 300,
    chains: int = 4,
    target_accept: float = 0.85,
    tabulate: bool | None = None,
    engine: EngineChoice = "auto",
    reference: Reference = "flat",
    seed: int = 0,
    progress: Progress | None = None,
) -> xr.DataTree:
    """The posterior of every parameter of the rule, the observer or the response model that is given a prior.

    Args:
        model: A NumPyro function that describes one trial, as for `observe`.
        data: As for `observe`, with people's responses as `response`. A missing one drops out of the
            likelihood, and its trial still updates the belief.
        response: How beliefs become responses; see `sp.responses`.
        pooling: For all parameters, or by name. Under "hierarchical" the given prior is that of the
            population's median, and subjects are Normal around it on the unconstrained scale, with a
            fitted spread. Under "none" each subject has that prior. Under "complete" all share one value.
        by: The dimension whose sequences share parameters. None makes all the data one subject's.
        effects: For a parameter, the column or columns whose levels shift it: a group or a condition.
            Amounts, such as ages, are refused.
        spreads: Priors for parameters' spreads, in place of half-normals.
        holdout: A column and its values, as in {"run": 4}, whose responses are scored but not fitted.
        method: "map" finds the peak alone, and draws from the Laplace approximation about it.
        draws: For each chain, after its `warmup`.
        tabulate: Whether to interpolate the observer's outputs in its one fitted parameter. By default
            that is done on the grid and particle engines. It is refined until it is within 0.1 nats.
        progress: Called with the stage, the steps done in it, and its steps in all.

    Returns:
        An ArviZ DataTree. Beside the usual groups it has `estimates`, `fixed`, `diagnostics` and perhaps
        `held_out`. Each cause for doubt is a `DrawsWarning`, and is kept in `attrs["warnings"]`.
    """
    ARGUMENT.one_of(_METHODS, method=method)
    effort, tuning = Effort(draws, chains if method == "nuts" else 1, seed), Tuning(warmup, target_accept)
    candidate = Candidate(model, rule, {} if params is None else params, response)
    progress = progress or silent
    with jax.enable_x64(True):
        options = Options(by, engine, reference, seed)
        dataset = read_data(candidate, data, options)
        if RESPONSE not in dataset:
            raise InputError(
                f"The data have no variable {RESPONSE!r}. Name the column that holds the responses, as in "
                f'columns={{"response": ...}}. {suggest(RESPONSE, dataset.data_vars)}'
            )
        behaviour = Behaviour.of(candidate, dataset, options)
        counted = _counted(behaviour, holdout)
        if not behaviour.priors:
            raise InputError(
                "There is nothing to fit. Give some parameter a prior, as in m=dist.LogNormal(-1.5, 1.5)."
            )
        size = 8 * effort.chains * effort.draws * int(behaviour.scored.sum())
        require_memory(size, "The pointwise log-likelihood", "Take fewer draws.")
        design = Design.of(behaviour.priors, pooling, effects, behaviour.sheet)
        batch, sheet = behaviour.batch, behaviour.sheet
        require_separate_runs(sheet, [column_cells(batch, sheet, n) for n in batch.sequences.columns], design)
        posterior = Posterior.of(behaviour, design, spreads, counted, tabulate, progress)

        groups, valid = {}, False
        while not valid:  # draws are taken again if they lead to where the table was too coarse
            if method == "nuts":
                sampled = sample(posterior.target, effort, tuning, progress)
                points, stats = sampled.points.reshape(-1, posterior.size), sampled.stats
                groups["sample_stats"] = xr.Dataset({name: (SAMPLE_DIMS, v) for name, v in stats.items()})
            else:
                points = effort.rng("laplace").standard_normal((effort.draws, posterior.size))
            values = posterior.placed(points)
            posterior, valid = posterior.verified(values, progress)
        groups["posterior"] = labelled(posterior, values, effort.chains)
        groups |= tree.response_groups(posterior, values, effort.chains, effort.rng("predictive"), progress)
        central = values.coefficients if method == "nuts" else posterior.peak.coefficients[None]
        groups |= {"estimates": estimates(posterior, central), "fixed": tree.fixed_group(behaviour)}
        groups["diagnostics"], doubts = diagnose(posterior, groups["posterior"], groups.get("sample_stats"))
    result = xr.DataTree.from_dict(groups)
    result.attrs = {**tree.attributes(behaviour), "method": method, "seed": seed, "warnings": voiced(doubts)}
    return result


def _counted(behaviour: Behaviour, holdout: Mapping[str, Any] | None) -> np.ndarray:
    """The responses to fit."""
    sheet, counted = behaviour.sheet, behaviour.scored
    if (silent_subjects := sheet.by_subject(counted) == 0).any():
        raise InputError(f"There are no responses to fit for {sheet.named(silent_subjects)}. Leave them out.")
    if not isinstance(holdout, Mapping | None):
        raise InputError(f'`holdout` must map a column to values, as in {{"run": 4}}, not be {holdout!r}.')
    for name, wanted in (holdout or {}).items():
        cells = sheet.cells(sheet.column(name, "`holdout` names").variable)
        for value in np.ravel(np.asarray(wanted, object)):
            if not (chosen := (cells.astype(object) == value) & behaviour.scored).any():
                present = listed(pd.unique(cells[behaviour.scored]).tolist())
                raise InputError(f"No response has {name} {value!r} to hold out. There are {present}.")
            counted = counted & ~chosen
    if (emptied := sheet.by_subject(counted) == 0).any():
        raise InputError(f"`holdout` leaves no responses to fit for {sheet.named(emptied)}.")
    return counted
