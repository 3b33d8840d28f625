"""One job of a sweep, in whichever process the launcher gives it."""

import os
import shutil
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from uuid import uuid4

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from surprise_ppl.data import write_netcdf
from surprise_ppl.drivers.totals import COUNTED
from surprise_ppl.errors import InputError
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.mistakes import (
    Mistake,
    escape_unprintable,
    first_line,
    is_out_of_room,
    reporting_mistakes,
    warnings_at_the_end,
)
from surprise_ppl.experiments.report.scores import described
from surprise_ppl.experiments.running import perform
from surprise_ppl.experiments.saving import SCORES, finished_results
from surprise_ppl.experiments.study.preparing import prepare
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.experiments.sweeps.fingerprint import fingerprint
from surprise_ppl.experiments.sweeps.folder import SweepFolder
from surprise_ppl.experiments.sweeps.job import Failure, Job

FINDING = "failure.txt"  # of a job that finished, and found something wrong


@dataclass(frozen=True)
class Worker:
    """The launcher's task function."""

    sweep: SweepFolder
    jobs: Mapping[str, Job]  # by folder
    command: str
    parent: int = field(default_factory=os.getpid)

    def __call__(self, _: DictConfig) -> Failure | None:
        job = self.jobs[Path(HydraConfig.get().runtime.output_dir).name]
        escape_unprintable()
        terminal.shows_progress.set(os.getpid() == self.parent)  # several bars would garble each other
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
        if self.sweep.has(job):  # perhaps by another command, which then cleared this one's scratch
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
