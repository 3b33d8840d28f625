"""Running one job and saving its folder. Results that are finished are kept, whatever fails afterwards."""

import math
import platform
import shutil
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd
import xarray as xr
import yaml
from hydra.core.hydra_config import HydraConfig

from surprise_ppl import __version__
from surprise_ppl.data import write_netcdf, write_table
from surprise_ppl.data.atomic import replacing
from surprise_ppl.data.names import PADDING, TRIAL
from surprise_ppl.data.netcdf import write_tree
from surprise_ppl.data.writing import guard_formulas
from surprise_ppl.drivers.devices import Device, Devices, require_memory
from surprise_ppl.errors import InputError
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.config import OF_A_LEARNER, config_text, refuse_overrides
from surprise_ppl.experiments.folders import (
    CONFIG,
    RESULTS,
    SUMMARY,
    Writer,
    finished_results,
    require_free,
    taken_names,
)
from surprise_ppl.experiments.loading import call_target
from surprise_ppl.experiments.prepare import prepare
from surprise_ppl.experiments.study import STANDALONE, Study, Workplace
from surprise_ppl.experiments.tracing import model_name
from surprise_ppl.learner import Learner
from surprise_ppl.plan import LEARNER

_MOST_ROWS_UNASKED = 2**20 - 1  # A spreadsheet opens no more.
_COPIES_FOR_A_TABLE = 4
_OF_A_STUDY = ("observer", "dataset", "rule", "engine", "outputs", "reference")
_PACKAGES = ("jax", "jaxlib", "numpyro", "numpy", "scipy", "pandas", "xarray", "hydra-core")


@dataclass(frozen=True)
class Outcome:
    """What a job returns, to be saved and printed."""

    result: xr.Dataset | xr.DataTree
    summary: pd.DataFrame  # It is saved as summary.tsv.
    headline: pd.DataFrame  # It is printed.
    notes: list[str]  # They are printed below the headline.
    figures: Mapping[str, Writer] = field(default_factory=dict)  # The keys are file names.
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    scores: xr.Dataset | None = None  # A sweep's report compares these.
    stored: Path | None = None  # This file already holds the result. `result.close()` closes it.
    failure: str = ""  # The command fails with this message once everything is saved.


def run_single(settings: Any, folder: Path, command: str) -> None:
    if folder.is_relative_to(Path.cwd()):
        folder = folder.relative_to(Path.cwd())
    require_free(folder)
    study = replace(prepare(settings), scratch=folder / f".unfinished-{uuid4().hex}")
    if isinstance(study, Study):
        if isinstance(study.model, Learner):
            refuse_overrides(HydraConfig.get().overrides.task, OF_A_LEARNER, "a learner. Leave it out")
        _show_study(study)
    try:
        outcome, names = perform(study, folder, command)
    except BaseException:
        if kept := (folder / RESULTS if (folder / RESULTS).exists() else finished_results(study.scratch)):
            terminal.say(f"The finished results are kept in {kept}")
        raise
    finally:
        if not finished_results(study.scratch) or (folder / RESULTS).exists():
            shutil.rmtree(study.scratch, ignore_errors=True)
    _show_outcome(outcome)
    terminal.show_files(folder, names)
    if outcome.failure:
        raise InputError(outcome.failure)


def perform(study: Study | Workplace, folder: Path, command: str) -> tuple[Outcome, list[str]]:
    """Run the job and save it. Return its outcome and the names of its files."""
    settings = study.settings
    if isinstance(study, Workplace):
        owner = "this job, whose settings are job.NAME. See --cfg job"
        refuse_overrides(HydraConfig.get().overrides.task, _OF_A_STUDY, owner)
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
    """Save the results in the folder, even if one of the other files fails."""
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
    except Exception as error:  # A failed figure must not cost the job its results.
        warnings.warn(f"{path.name} could not be drawn: {type(error).__name__}: {error}", stacklevel=1)


def versions_text(command: str, seed: Any, device: Device) -> str:
    record = {
        "command": command,
        "finished": datetime.now().astimezone().isoformat(timespec="seconds"),
        "seed": seed,
        "surprise-ppl": __version__,
        "python": platform.python_version(),
        **{package: version(package) for package in _PACKAGES},
        "platform": platform.platform(),
        "device": str(Devices.of(device)),
    }
    return yaml.safe_dump(record, sort_keys=False, allow_unicode=True, width=float("inf"))


def _show_study(study: Study) -> None:
    data = study.traced.data
    sizes = {**study.traced.sequence_sizes, TRIAL: data.sizes[TRIAL]}
    sizes = {dim: len(study.seeds) or size if dim == "seed" else size for dim, size in sizes.items()}
    trials = int((~data[PADDING]).sum()) if PADDING in data.coords else math.prod(sizes.values())
    groups = " × ".join(f"{size:,} {dim}" for dim, size in sizes.items() if dim != TRIAL)
    source = data.attrs.get("source") or data.attrs.get("task")
    terminal.say(f"data      {source}: {trials:,} trials" + (f" in {groups}" if groups else ""))
    terminal.say(f"observer  {model_name(study.model)}")
    for key, filled in study.filled.items():
        terminal.say(f"          {key}={filled.value}  ({filled.reason})")


def _show_outcome(outcome: Outcome) -> None:
    attrs = outcome.result.attrs
    if {"rule", "reference", "engine"} <= attrs.keys():
        terminal.say(f"rule      {attrs['rule']}, {attrs['reference']} reference, {attrs['engine']} engine")
    elif attrs.get("engine") == LEARNER:
        terminal.say(f"learner   {attrs['rule']}")
    if not outcome.headline.empty:
        terminal.show_table(outcome.headline)
    for note in outcome.notes:
        terminal.say(note)
