"""The main job: every output for every trial."""

import xarray as xr

from surprise_ppl.data.names import TRIAL
from surprise_ppl.experiments.jobs import Outcome
from surprise_ppl.experiments.runs import Writer
from surprise_ppl.experiments.study import Study
from surprise_ppl.experiments.summaries import summarise
from surprise_ppl.plot import plot_trials
from surprise_ppl.plot.view import WINDOW


def run(study: Study) -> Outcome:
    result = study.observe()
    summary = summarise(result)
    figures: dict[str, Writer] = {"trials.png": trials_figure(result)}
    if result.sizes[TRIAL] > WINDOW:
        figures["sequence.png"] = lambda path: plot_trials(result, path=path, trial=slice(None))
    notes = [f"Means over trials, with surprise in {result.attrs['units']}."] * (not summary.empty)
    return Outcome(result, summary, summary, notes, figures)


def trials_figure(result: xr.Dataset) -> Writer:
    return lambda path: plot_trials(result, path=path)
