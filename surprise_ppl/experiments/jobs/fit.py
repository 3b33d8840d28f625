"""The parameters that have priors, fitted to the data's responses."""

from typing import Any

from surprise_ppl import plot
from surprise_ppl.experiments.fits.arguments import fit_options, own_candidate
from surprise_ppl.experiments.fits.progress import stages
from surprise_ppl.experiments.fits.simulations import Simulations
from surprise_ppl.experiments.fits.tables import estimates_of, summary_of, worst_diagnostics
from surprise_ppl.experiments.jobs import Outcome
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.fitting.fit import fit


def run(
    study: Study,
    response: Any,
    sampler: Any,
    pooling: Any,
    by: str | None,
    spreads: Any,
    effects: Any,
    holdout: Any,
    change: str | None,
) -> Outcome:
    candidate = own_candidate(study, response)
    options = fit_options(
        study, sampler, pooling=pooling, by=by, spreads=spreads, effects=effects, holdout=holdout
    )
    simulations = Simulations(study, options, change)
    with stages() as progress:
        result = fit(data=study.data, **vars(candidate), **options, progress=progress)
    simulations.add(result.attrs["rule"], candidate, result)
    figures, tables = simulations.files()

    summary = summary_of(result)
    shared = summary[~summary["of_a_subject"]]
    columns = [name for name in ("parameter", "mean", "sd", "5%", "95%", "r_hat") if name in summary]
    notes = [
        f"{name} is fixed at {value}. To fit it, give it a prior in quotes, as in 'rule.{name}={example}'."
        for name, value in candidate.rule.parameters.items()
        if isinstance(value, int | float)
        for example in ["Beta(2,2)" if candidate.rule.ranges()[name][1] == 1 else "LogNormal(-1.5,1.5)"]
    ]
    if "r_hat" in (mixing := worst_diagnostics(result)):
        notes.append(
            "Greatest R-hat {r_hat:.3f}, least bulk ESS {ess_bulk:,}, {divergences} divergences.".format(
                **mixing
            )
        )
    return Outcome(
        result,
        summary,
        (summary if shared.empty else shared)[columns],
        notes,
        {"parameters.png": lambda path: plot.plot_fit(result, path=path), **figures},
        {"estimates.tsv": estimates_of(result), **tables},
    )
