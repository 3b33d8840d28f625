"""Only each sequence's means over trials, in memory that does not grow with the sweep."""

import xarray as xr

from surprise_ppl.data import read_netcdf, write_netcdf
from surprise_ppl.drivers.totals import COUNTED
from surprise_ppl.experiments.jobs import Outcome
from surprise_ppl.experiments.results.parts import run_in_parts
from surprise_ppl.experiments.results.summaries import headline, pooled
from surprise_ppl.experiments.study.scoring import is_angle, true_site
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.tasks import truths


def run(study: Study) -> Outcome:
    scores = summarised(study)
    summary = pooled(scores, study.swept_dims(scores[COUNTED]))
    return Outcome(scores, summary, *headline(summary, scores.attrs["units"]), scores=scores)


def summarised(study: Study, **changes: object) -> xr.Dataset:
    site = true_site(study)
    if site and not is_angle(site):  # the scan knows only straight-line errors
        changes["truth"] = {f"{site.name}_mean": truths(study.sample.dataset)[site.name].name}
    if len(study.parts()) == 1:
        return study.summarise(**changes)
    return read_netcdf(run_in_parts(study, lambda part, path: write_netcdf(part.summarise(**changes), path)))
