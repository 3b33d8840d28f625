"""A sweep from start to end: plan the jobs, launch those that are missing, and report on all."""

import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig

from surprise_ppl.errors import InputError
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.arguments import as_override, typed_command
from surprise_ppl.experiments.mistakes import first_line, reporting_mistakes
from surprise_ppl.experiments.report.writing import write_report
from surprise_ppl.experiments.study.models import forget_local_modules
from surprise_ppl.experiments.sweeps.axes import read_axes
from surprise_ppl.experiments.sweeps.folder import UNFINISHED, SweepFolder
from surprise_ppl.experiments.sweeps.job import Failure, Job
from surprise_ppl.experiments.sweeps.planning import plan_jobs
from surprise_ppl.experiments.sweeps.variants import variants_of
from surprise_ppl.experiments.sweeps.worker import FINDING, Worker


@reporting_mistakes()
def run_sweep(context: HydraContext, config: DictConfig, params: Mapping[str, Any], words: list[str]) -> None:
    """`params` are the axes in the config, and `words` the overrides on the command line."""
    sweep, loader = SweepFolder(Path(config.hydra.sweep.dir)), context.config_loader
    sweep.require_own()
    forget_local_modules()
    axes = read_axes(
        [*(as_override(f"{key}={value}", in_sweep=True) for key, value in params.items()), *words], loader
    )
    jobs = plan_jobs(variants_of(axes, config, loader), axes.numbers)
    failures = {job.name: Failure(job.error) for job in jobs if job.error}
    if len(failures) == len(jobs):
        raise _summary_of(failures, jobs)

    edition = sweep.enter(jobs, typed_command.get())
    missing = {job.folder: job for job in jobs if not (job.error or sweep.has(job))}
    finished = sum(map(sweep.has, jobs))
    count = f"{len(jobs)} job{'s' * (len(jobs) > 1)}"
    terminal.say(f"sweep     {count} in {sweep.path}" + f", {finished} finished before" * bool(finished))
    if missing:
        worker = Worker(SweepFolder(sweep.path.absolute()), missing, typed_command.get())
        launcher = Plugins.instance().instantiate_launcher(context, worker, config)
        # A job that has been begun before may be one that kills its process, so it goes last.
        by_folder = _launch(
            launcher, sweep, sorted(missing.values(), key=lambda job: sweep.scratch_of(job).exists())
        )
        failures |= {job.name: by_folder[job.folder] for job in jobs if job.folder in by_folder}
    for job in filter(sweep.has, jobs):
        sweep.clear_scratch(job)
        if (finding := sweep.of(job) / FINDING).exists():
            failures[job.name] = Failure(finding.read_text(encoding="utf-8"))
    with suppress(OSError):
        (sweep.path / UNFINISHED).rmdir()

    try:
        write_report(sweep, edition, failures)
    except OSError:
        if not failures:  # a full disk has been named already
            raise
    if failures:
        raise _summary_of(failures, jobs)


def _launch(launcher: Launcher, sweep: SweepFolder, jobs: Sequence[Job]) -> dict[str, Failure]:
    """The failures, by the job's folder."""
    # Paths in the settings are relative to where the command was typed.
    overrides = [
        [*job.overrides, f"hydra.sweep.subdir='{UNFINISHED}/{job.folder}'", "hydra.job.chdir=false"]
        for job in jobs
    ]
    try:
        returns = launcher.launch(overrides, initial_job_idx=0)
        failures = {job.folder: returned.return_value for job, returned in zip(jobs, returns, strict=True)}
    except Exception as error:  # each launcher has its own, for a process that died
        left = [job for job in jobs if not sweep.has(job)]
        if (
            isinstance(error, BrokenExecutor) and len(jobs) > 1
        ):  # one took down the pool; alone, it harms no other
            return {
                folder: failure for job in left for folder, failure in _launch(launcher, sweep, [job]).items()
            }
        cause = first_line(error)
        return {
            job.folder: Failure(f"The launcher stopped before this job finished. {cause}") for job in left
        }
    return {folder: failure for folder, failure in failures.items() if failure}


def _summary_of(failures: Mapping[str, Failure], jobs: Sequence[Job]) -> InputError:
    """One line if all have the same cause. Otherwise each job has a line before it."""
    causes = {failure.message for failure in failures.values()}
    if len(failures) == len(jobs) and len(causes) == 1:
        return InputError(causes.pop())
    for name, failure in failures.items():
        print(f"error: {name}: {failure.message}", file=sys.stderr)
    return InputError(
        f"{len(failures)} of {len(jobs)} jobs failed. The same command runs only what is missing."
    )
