"""Running a sweep: plan the jobs, launch those that are missing, and report on all of them."""

import os
import shutil
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig

from surprise_ppl.data import write_netcdf
from surprise_ppl.drivers.scan import COUNTED
from surprise_ppl.errors import InputError
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.config import as_override, typed_command
from surprise_ppl.experiments.fingerprint import fingerprint
from surprise_ppl.experiments.folders import SCORES, finished_results
from surprise_ppl.experiments.loading import forget_local_modules
from surprise_ppl.experiments.mistakes import (
    Mistake,
    escape_unprintable,
    first_line,
    is_out_of_room,
    reporting_mistakes,
    warnings_at_the_end,
)
from surprise_ppl.experiments.planning import plan_jobs, read_axes, variants_of
from surprise_ppl.experiments.prepare import prepare
from surprise_ppl.experiments.report import write_report
from surprise_ppl.experiments.results import UNFINISHED, Failure, Job, SweepFolder
from surprise_ppl.experiments.run import perform
from surprise_ppl.experiments.scores import described
from surprise_ppl.experiments.study import Study

FINDING = "failure.txt"  # It holds the `Outcome.failure` of a job that finished.


@reporting_mistakes()
def run_sweep(context: HydraContext, config: DictConfig, params: Mapping[str, Any], words: list[str]) -> None:
    """Run the sweep whose axes are `params` in the config and `words` on the command line."""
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
        if not failures:  # Otherwise a job has already reported the full disk.
            raise
    if failures:
        raise _summary_of(failures, jobs)


def _launch(launcher: Launcher, sweep: SweepFolder, jobs: Sequence[Job]) -> dict[str, Failure]:
    """Launch the jobs, and return the failures by the job's folder."""
    # Paths in the settings are relative to where the command was typed.
    overrides = [
        [*job.overrides, f"hydra.sweep.subdir='{UNFINISHED}/{job.folder}'", "hydra.job.chdir=false"]
        for job in jobs
    ]
    try:
        returns = launcher.launch(overrides, initial_job_idx=0)
        failures = {job.folder: returned.return_value for job, returned in zip(jobs, returns, strict=True)}
    except Exception as error:  # Each launcher raises its own error when a process dies.
        left = [job for job in jobs if not sweep.has(job)]
        if isinstance(error, BrokenExecutor) and len(jobs) > 1:
            # One job took down the pool. Launched alone, it cannot harm the others.
            return {
                folder: failure for job in left for folder, failure in _launch(launcher, sweep, [job]).items()
            }
        cause = first_line(error)
        return {
            job.folder: Failure(f"The launcher stopped before this job finished. {cause}") for job in left
        }
    return {folder: failure for folder, failure in failures.items() if failure}


def _summary_of(failures: Mapping[str, Failure], jobs: Sequence[Job]) -> InputError:
    """Return one error for all failures. Unless they have the same cause, each is printed first."""
    causes = {failure.message for failure in failures.values()}
    if len(failures) == len(jobs) and len(causes) == 1:
        return InputError(causes.pop())
    for name, failure in failures.items():
        print(f"error: {name}: {failure.message}", file=sys.stderr)
    return InputError(
        f"{len(failures)} of {len(jobs)} jobs failed. The same command runs only what is missing."
    )


@dataclass(frozen=True)
class Worker:
    """The launcher's task function, which runs one job in whichever process it is given."""

    sweep: SweepFolder
    jobs: Mapping[str, Job]  # The keys are their folders.
    command: str
    parent: int = field(default_factory=os.getpid)

    def __call__(self, _: DictConfig) -> Failure | None:
        job = self.jobs[Path(HydraConfig.get().runtime.output_dir).name]
        escape_unprintable()
        terminal.shows_progress.set(os.getpid() == self.parent)  # Several bars would garble each other.
        written, start, failure = self.sweep.scratch_of(job) / uuid4().hex, time.perf_counter(), None
        try:
            if not self.sweep.has(job):
                with reporting_mistakes(), warnings_at_the_end(f"{job.name}: "):
                    self._run(job, written)
        except Mistake as mistake:
            failure = Failure(str(mistake))
            if is_out_of_room(mistake.__cause__):  # The other jobs need the room.
                shutil.rmtree(written, ignore_errors=True)
        except Exception as error:
            failure = Failure(first_line(error), traceback.format_exc())
        if self.sweep.has(job):  # Another command may have finished it, and cleared this one's scratch.
            self.sweep.clear_scratch(job)
            failure = None
        elif kept := finished_results(written) or finished_results(written.parent):
            terminal.say(f"The finished results of {job.name} are kept in {kept}")
        else:
            shutil.rmtree(written, ignore_errors=True)
        terminal.say(
            f"{'failed' if failure else 'done':8}  {job.name}  ({time.perf_counter() - start:.1f} s)"
        )
        return failure

    def _run(self, job: Job, written: Path) -> None:
        study = replace(prepare(job.settings), scratch=self.sweep.scratch_of(job))
        if not job.folder.endswith(fingerprint(study)):
            raise InputError(
                "The data, the observer or the package changed after the sweep began. Run it again. "
                "If the observer draws random constants, give them a seed."
            )
        outcome, _ = perform(study, written, self.command)
        if isinstance(study, Study) and outcome.scores is not None and COUNTED in outcome.scores:
            write_netcdf(described(outcome.scores, study), written / SCORES)
        if outcome.failure:
            (written / FINDING).write_text(outcome.failure, encoding="utf-8")
        self.sweep.publish(job, written)
