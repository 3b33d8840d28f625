"""Responses simulated on the data's sequences and fitted again, to see what the design can tell."""

from typing import Any

from surprise_ppl import plot
from surprise_ppl.experiments.fits.arguments import fit_options, listed_candidates, own_candidate
from surprise_ppl.experiments.fits.progress import stages
from surprise_ppl.experiments.jobs import Outcome
from surprise_ppl.experiments.runs import load
from surprise_ppl.experiments.study.models import load_model
from surprise_ppl.experiments.study.priors import with_priors
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.fitting.model_checks import recover


def run(
    study: Study,
    models: Any,
    priors: Any,
    truth: Any,
    subjects: int | None,
    environment: str | None,
    interval: float,
    response: Any,
    sampler: Any,
    pooling: Any,
    by: str | None,
    spreads: Any,
) -> Outcome:
    if models is None:
        own = own_candidate(study, response)
        candidates = {type(own.rule).__name__: own}
    else:
        candidates = listed_candidates(study, models, priors, response)
    with stages() as progress:
        result = recover(
            study.request.model,
            study.data,
            rule={name: vars(candidate) for name, candidate in candidates.items()},
            response=next(iter(candidates.values())).response,
            truth=_truth(truth, candidates),
            subjects=subjects,
            environment=load_model(environment, "job.environment")[0] if environment else None,
            interval=interval,
            progress=progress,
            **fit_options(study, sampler, pooling=pooling, by=by, spreads=spreads),
        )
    figures = ["scale", "correlation", "bias", "rmse", "coverage"]
    summary = result[figures].to_dataframe().dropna(subset="coverage").reset_index()
    subject_values = result[["truth", "estimate", "lower", "upper"]].to_dataframe().dropna().reset_index()
    tables, notes = {"subjects.tsv": subject_values}, []
    if "confusion" in result:
        tables["confusion.tsv"] = result["confusion"].to_dataset("winner").to_dataframe().reset_index()
        own_optionss = (f"{name} {result['confusion'].loc[name, name].item():.0%}" for name in candidates)
        notes.append(f"Subjects best predicted by the model that made them: {', '.join(own_optionss)}.")
    drawn = {"recovery.png": lambda path: plot.plot_recovery(result, path=path)}
    return Outcome(result, summary, summary, notes, drawn, tables)


def _truth(truth: Any, candidates: Any) -> Any:
    """A finished fit's folder stands for its estimates."""
    if isinstance(truth, str):
        return load(truth)
    values = with_priors(truth, "job.truth")
    if not isinstance(values, dict):
        return values
    return {name: load(v) if name in candidates and isinstance(v, str) else v for name, v in values.items()}
