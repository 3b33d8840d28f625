"""The main job: every output for every trial."""

import shutil
from pathlib import Path

import xarray as xr

from surprise_ppl import plot
from surprise_ppl.data import read_netcdf
from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.batching.sinks import gigabytes, require_arrays_fit
from surprise_ppl.errors import InputError
from surprise_ppl.experiments.jobs import Outcome
from surprise_ppl.experiments.results.parts import run_in_parts
from surprise_ppl.experiments.results.summaries import headline, pooled, scores_of
from surprise_ppl.experiments.saving import Writer
from surprise_ppl.experiments.study.scoring import is_angle, true_site
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.plot.selection import WINDOW, outer_dims, period_of


def run(study: Study, stream: bool = False) -> Outcome:
    if not isinstance(stream, bool):
        raise InputError(f"job.stream must be true or false, not {stream!r}.")
    result, stored = per_trial(study, stream)
    scores = scores_of(result, scored_site(study, result))
    summary = pooled(scores, outer_dims(result)[0])
    figures: dict[str, Writer] = {"trials.png": trials_figure(result)}
    if result.sizes[TRIAL] > WINDOW:
        figures["sequence.png"] = lambda path: plot.plot_trials(result, path=path, trial=slice(None))
    shown, notes = headline(summary, result.attrs["units"])
    return Outcome(result, summary, shown, notes, figures, scores=scores, stored=stored)


def per_trial(study: Study, stream: bool) -> tuple[xr.Dataset, Path | None]:
    """The result, and the file that it is read from if it is not in memory."""
    # Vectors count as one value here. The drivers know their size, but only that of one part.
    size = 8 * len(study.plan.reported) * study.updates + study.data_bytes
    has_parts = len(study.parts()) > 1
    if not stream:
        require_arrays_fit(size)
        if not has_parts:
            return study.observe(), None
    _require_disk(study.scratch, size, copies=1 + has_parts)
    file = run_in_parts(study, lambda part, path: part.observe(store=path).close())
    return read_netcdf(file, lazy=True), file


def _require_disk(scratch: Path, size: int, copies: int) -> None:
    scratch.mkdir(parents=True, exist_ok=True)
    finished = sum(file.stat().st_size for file in scratch.glob("seeds-*.nc"))
    if copies * size - finished > (free := shutil.disk_usage(scratch).free):
        twice = ", twice that while its parts are joined" * (copies > 1)
        raise InputError(
            f"The result would take {gigabytes(size)}{twice}, and the disk has {gigabytes(free)} free. "
            "Ask for fewer outputs, or keep only summaries with job=summarise."
        )


def scored_site(study: Study, result: xr.Dataset) -> str | None:
    """The site whose error can be told. That of an angle needs its period."""
    site = true_site(study)
    return site.name if site and (not is_angle(site) or period_of(result) is not None) else None


def trials_figure(result: xr.Dataset) -> Writer:
    return lambda path: plot.plot_trials(result, path=path)
