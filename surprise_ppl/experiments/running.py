"""One job, from its study to its folder."""

import math
import re
import shutil
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd
import xarray as xr
from hydra.core.hydra_config import HydraConfig

from surprise_ppl.data import write_netcdf, write_table
from surprise_ppl.data.atomic import replacing
from surprise_ppl.data.names import TRIAL
from surprise_ppl.data.netcdf import write_tree
from surprise_ppl.data.writing import guard_formulas
from surprise_ppl.drivers.batching.sinks import require_memory
from surprise_ppl.errors import InputError
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.groups import call_target
from surprise_ppl.experiments.jobs import STANDALONE, Outcome, Workplace
from surprise_ppl.experiments.records import config_text, versions_text
from surprise_ppl.experiments.saving import (
    CONFIG,
    RESULTS,
    SUMMARY,
    Writer,
    finished_results,
    require_free,
    taken_names,
)
from surprise_ppl.experiments.study.preparing import prepare
from surprise_ppl.experiments.study.study import Study

_MOST_ROWS_UNASKED = 2**20 - 1  # what a spreadsheet opens
_COPIES_FOR_A_TABLE = 4
_OF_A_STUDY = ("observer", "dataset", "rule", "engine", "outputs", "reference")


def run_single(settings: Any, folder: Path, command: str) -> None:
    if folder.is_relative_to(Path.cwd()):
        folder = folder.relative_to(Path.cwd())
    require_free(folder)
    study = replace(prepare(settings), scratch=folder / f".unfinished-{uuid4().hex}")
    if isinstance(study, Study):
        terminal.show_study(study)
    try:
        outcome, names = perform(study, folder, command)
    except BaseException:
        if kept := (folder / RESULTS if (folder / RESULTS).exists() else finished_results(study.scratch)):
            terminal.say(f"The finished results are kept in {kept}")
        raise
    finally:
        if not finished_results(study.scratch) or (folder / RESULTS).exists():
            shutil.rmtree(study.scratch, ignore_errors=True)
    terminal.show_outcome(outcome)
    terminal.show_files(folder, names)
    if outcome.failure:
        raise InputError(outcome.failure)


def perform(study: Study | Workplace, folder: Path, command: str) -> tuple[Outcome, list[str]]:
    """Runs the job and saves it. Returns its outcome and the names of its files."""
    settings = study.settings
    if isinstance(study, Workplace):
        _refuse_unread(HydraConfig.get().overrides.task)
    own = {key: value for key, value in settings["job"].items() if key != STANDALONE}
    outcome: Outcome = call_target("job", own, study)
    files = _other_files(outcome, settings, command)
    names = [RESULTS, *files, CONFIG]
    with terminal.working("Writing"):
        if taken := taken_names(folder, names):
            _save(outcome, elsewhere := folder / f"run-{uuid4().hex[:8]}", config_text(settings), files)
            raise InputError(
                f"{folder} already holds {taken[0]}, and a run overwrites nothing. "
                f"This one is saved in {elsewhere} instead."
            )
        _save(outcome, folder, config_text(settings), files)
    return outcome, names


def _save(outcome: Outcome, folder: Path, config: str, files: Mapping[str, Writer]) -> None:
    """Saves the results in the folder, whichever of the other files fails."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).touch(exist_ok=False)  # Of two runs that get this far at once, only one can.
    try:
        with ExitStack() as at_the_end:
            if outcome.stored:
                # The other files are made from this one, and Windows moves no file that is open.
                at_the_end.callback(outcome.stored.rename, folder / RESULTS)
                at_the_end.callback(outcome.result.close)
            elif isinstance(outcome.result, xr.Dataset):
                write_netcdf(outcome.result, folder / RESULTS)
            else:
                write_tree(outcome.result, folder / RESULTS)
            (folder / CONFIG).write_text(config, encoding="utf-8")
            for name, write in files.items():
                write(folder / name)
    finally:
        if not (folder / RESULTS).exists():  # The same command can then use the folder again.
            for name in (*files, CONFIG):
                (folder / name).unlink(missing_ok=True)


def _refuse_unread(overrides: Iterable[str]) -> None:
    for override in overrides:
        if re.split(r"[.=]", override.lstrip("+~"))[0] in _OF_A_STUDY:
            raise InputError(
                f"{override} has no effect on this job, whose settings are job.NAME. See --cfg job."
            )


def _other_files(outcome: Outcome, settings: Mapping[str, Any], command: str) -> dict[str, Writer]:
    def write_versions(path: Path) -> None:
        path.write_text(versions_text(command, settings["seed"], settings["device"]), encoding="utf-8")

    tables = {SUMMARY: outcome.summary, **outcome.tables}
    figures = outcome.figures if settings["save"]["figures"] else {}
    return {
        "versions.yaml": write_versions,
        **{name: partial(_write_frame, table) for name, table in tables.items() if not table.empty},
        **_trials_table(outcome.result, settings["save"]["trials"]),
        **{name: partial(_draw, figure) for name, figure in figures.items()},
    }


def _write_frame(table: pd.DataFrame, path: Path) -> None:
    with replacing(path) as temporary:
        guard_formulas(table).to_csv(temporary, sep="\t", index=False, na_rep="n/a", encoding="utf-8")


def _trials_table(result: xr.Dataset | xr.DataTree, wanted: bool | None) -> dict[str, Writer]:
    if wanted is False or isinstance(result, xr.DataTree) or TRIAL not in result.dims:
        return {}
    per_trial = result.drop_vars([name for name in result.data_vars if TRIAL not in result[name].dims])
    output = next(iter(per_trial.data_vars.values()))
    if not wanted and math.prod(output.shape[: output.dims.index(TRIAL) + 1]) > _MOST_ROWS_UNASKED:
        return {}

    def write(path: Path) -> None:
        require_memory(
            _COPIES_FOR_A_TABLE * per_trial.nbytes, f"Writing {path.name}", "Set save.trials=false."
        )
        write_table(per_trial, path)

    return {"trials.tsv": write}


def _draw(figure: Writer, path: Path) -> None:
    try:
        figure(path)
    except OSError:
        raise
    except Exception as error:  # no figure is worth a job's results
        warnings.warn(f"{path.name} could not be drawn: {type(error).__name__}: {error}", stacklevel=1)
