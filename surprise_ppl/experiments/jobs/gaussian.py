"""The SMiLe poster's results on Gaussian beliefs."""

from functools import partial

import xarray as xr

from surprise_ppl.checks import JOB
from surprise_ppl.experiments import claims
from surprise_ppl.experiments.jobs import Outcome, Workplace
from surprise_ppl.experiments.poster import jumps, one_trial
from surprise_ppl.experiments.seeds import Seeds
from surprise_ppl.plot import replications as figures

_MOST_TRIALS = 10**7
_MOST_RATES = 10**4


def run(
    workplace: Workplace,
    trials: int,
    seeds: int,
    tuning_seeds: int,
    noise: float,
    hazard: float,
    m: float,
    hazards: list[float],
    ms: list[float],
    rates: int,
) -> Outcome:
    split = Seeds.of(workplace, seeds, tuning_seeds)
    JOB.whole(2, _MOST_TRIALS, trials=trials)
    JOB.whole(1, _MOST_RATES, rates=rates)
    JOB.positive(noise=noise, m=m)
    JOB.probability(hazard=hazard)
    JOB.each(JOB.probability, hazards=hazards)
    JOB.each(JOB.positive, ms=ms)

    single = one_trial.one_trial(noise, m)
    errors = jumps.compare(trials, noise, sorted({hazard, *hazards}), sorted({m, *ms}), rates, split)
    rate = float(errors.best_rate.sel(hazard=hazard))
    example = jumps.example(trials, noise, hazard, m, rate, split.scored[0])
    table = claims.table(one_trial.claims(single) | jumps.claims(errors, example, hazard, m))
    means = errors[["delta", "smile", "best_delta", "tuned", "change_point"]]
    ratio = claims.with_margin(errors.smile / errors.best_delta)
    return Outcome(
        xr.DataTree.from_dict({"one_trial": single, "errors": errors, "example": example}),
        table,
        table[["claim", "verdict"]],
        [f"summary.tsv has the figure behind each verdict. {split}"],
        {
            "surprise.png": partial(figures.plot_one_trial, single),
            "tracking.png": partial(figures.plot_tracking, example),
            "delta.png": partial(
                figures.plot_errors, means.sel(hazard=hazard).map(claims.with_margin), ratio
            ),
        },
        {"rules.tsv": jumps.rules_table(errors)},
    )
