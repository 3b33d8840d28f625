"""The belief after one trial drawn by NUTS, ArviZ's view of the draws, and the engine checked by them."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.errors import InputError, listed
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.jobs import Outcome
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.plot.fits import PLOTS, plot_draws
from surprise_ppl.plot.selection import first_sequence
from surprise_ppl.sampling.beliefs.check import check_engine
from surprise_ppl.sampling.beliefs.draws import belief_draws

_MOST_PRINTED = 12


def run(study: Study, trial: int, sequence: dict[str, Any] | None, draws: int, chains: int) -> Outcome:
    import arviz

    if not isinstance(sequence or {}, dict):
        raise InputError(
            f"job.sequence must give labels, as in job.sequence.subject=03, not be {sequence!r}."
        )
    data, place = _one_sequence(study, sequence or {})
    with terminal.working("NUTS"):
        tree = belief_draws(
            study.request.model, data, trial=trial, draws=draws, chains=chains, **study.options
        )
    check = check_engine(tree).reset_index()
    summary = arviz.summary(tree, round_to="none").rename_axis("element").reset_index()
    subject = f"the belief after {', '.join([*place, f'trial {tree.attrs["trial"]}'])}"
    verdict, passed = _verdict(check, tree, subject)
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


def _verdict(check: pd.DataFrame, tree: xr.DataTree, subject: str) -> tuple[str, bool]:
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
