"""Several models fitted to the same responses, and ranked by cross-validation."""

import math
import warnings
from typing import Any

import pandas as pd

from surprise_ppl import plot
from surprise_ppl.checks import JOB
from surprise_ppl.data.names import TRIAL
from surprise_ppl.errors import InputError
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.fits.arguments import fit_options, listed_candidates
from surprise_ppl.experiments.fits.progress import stages
from surprise_ppl.experiments.fits.simulations import Simulations
from surprise_ppl.experiments.fits.tables import estimates_of, summary_of, worst_diagnostics
from surprise_ppl.experiments.jobs import Outcome
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.fitting.compare import MODEL, ranked, scores
from surprise_ppl.fitting.fit import fit
from surprise_ppl.sampling.montecarlo.doubts import DrawsWarning, voiced

_PRINTED = ("elpd", "difference", "difference_se", "subjects_won", "pareto_k", "held_out_difference", "r_hat")


def run(
    study: Study,
    models: Any,
    priors: Any,
    leave_out: str,
    response: Any,
    sampler: Any,
    pooling: Any,
    by: str | None,
    spreads: Any,
    effects: Any,
    holdout: Any,
    change: str | None,
) -> Outcome:
    candidates = listed_candidates(study, models, priors, response)
    if len(candidates) < 2:
        raise InputError("job.models needs two or more models to compare.")
    JOB.one_of([TRIAL, *(dim for dim in study.sequence_dims if dim != by)], leave_out=leave_out)
    options = fit_options(
        study, sampler, pooling=pooling, by=by, spreads=spreads, effects=effects, holdout=holdout
    )
    simulations, doubts = Simulations(study, options, change), []
    scored, mixing, estimates, parameters = {}, {}, {}, {}
    for name, candidate in candidates.items():  # of each fit, which may be large, only summaries are kept
        with stages(f"{name}: ") as progress, warnings.catch_warnings(action="ignore", category=DrawsWarning):
            own = candidate.own_options(options, candidates.values())
            result = fit(data=study.data, **vars(candidate), **own, progress=progress)
        with terminal.working(f"{name}: Cross-validating"):
            scored[name], parameters[name] = scores(result, leave_out), summary_of(result)
        mixing[name], estimates[name] = worst_diagnostics(result), estimates_of(result)
        doubts += [f"{name}: {doubt}" for doubt in result.attrs["warnings"].splitlines()]
        simulations.add(name, candidate, result)
    comparison, more = ranked(scored)
    comparison.attrs["warnings"] = voiced([*doubts, *more])

    dim = comparison.attrs["by"]
    summary = comparison.drop_dims(dim).to_dataframe().join(pd.DataFrame.from_dict(mixing, orient="index"))
    subjects = comparison["subject_elpd"].to_pandas().T.assign(winner=comparison["winner"].values)
    shown = summary[[name for name in _PRINTED if name in summary]]
    shown["elpd"] = [round(elpd) if math.isfinite(elpd) else elpd for elpd in shown["elpd"]]
    figures, tables = simulations.files()
    tables["subjects.tsv"] = subjects.reset_index()
    for file, parts in (("estimates.tsv", estimates), ("parameters.tsv", parameters)):
        tables[file] = pd.concat(parts, names=[MODEL]).reset_index(MODEL)
    return Outcome(
        comparison,
        summary.reset_index(names=MODEL),
        shown.reset_index(names=MODEL),
        [],
        {"comparison.png": lambda path: plot.plot_comparison(comparison, path=path), **figures},
        tables,
    )
