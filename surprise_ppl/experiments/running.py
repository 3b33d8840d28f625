"""One job, from its settings to its folder."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from surprise_ppl.data import write_netcdf, write_table
from surprise_ppl.data.names import TRIAL
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.groups import GROUPS, call_target, keys_in, without_foreign_keys
from surprise_ppl.experiments.jobs import Outcome
from surprise_ppl.experiments.records import config_text, versions_text
from surprise_ppl.experiments.runs import CONFIG, RESULTS, Writer, require_free, write_run
from surprise_ppl.experiments.study import prepare


def run_job(settings: Any, swept_options: Mapping[str, list[str]], command: str) -> None:
    runtime = HydraConfig.get().runtime
    folder = Path(runtime.output_dir)
    if folder.is_relative_to(Path.cwd()):
        folder = folder.relative_to(Path.cwd())
    require_free(folder)
    _require_complete(settings)
    for group in swept_options.keys() & settings.keys():
        chosen = runtime.choices[group]
        settings[group] = without_foreign_keys(group, settings[group], chosen, swept_options[group])

    study = prepare(settings)
    terminal.show_study(study)
    outcome: Outcome = call_target("job", settings["job"], study)
    files = _files(outcome, settings["save"], versions_text(command, settings["seed"]))
    with terminal.working("Writing"):
        write_run(folder, config_text(study.settings), files)
    terminal.show_outcome(outcome)
    terminal.show_files(folder, [*files, CONFIG])


def _require_complete(settings: Mapping[str, Any]) -> None:
    """Hydra accepts any key after a `+`, and any YAML file as a config."""
    known = [*(group for group in GROUPS if group != "experiment"), *keys_in("main")]
    for key in settings:
        if key not in known:
            raise InputError(f"There is no setting {key!r}. {suggest(key, known)}")
    for key in known:
        if key not in settings:
            raise InputError(f"The config has no {key!r}, which every job needs.")
        if key in (*GROUPS, "save") and not isinstance(settings[key], dict):
            raise InputError(
                f"{key}={settings[key]} cannot be chosen here. Set its keys, as {key}.NAME=VALUE."
            )


def _files(outcome: Outcome, save: Mapping[str, bool], versions: str) -> dict[str, Writer]:
    """The results come first, so that nothing which fails later can lose them."""
    result = outcome.result
    per_trial = result.drop_vars([name for name in result.data_vars if TRIAL not in result[name].dims])
    write_summary = partial(outcome.summary.to_csv, sep="\t", index=False, na_rep="n/a")
    return {
        RESULTS: partial(write_netcdf, result),
        "versions.yaml": lambda path: path.write_text(versions, encoding="utf-8"),
        **({} if outcome.summary.empty else {"summary.tsv": write_summary}),
        **({"trials.tsv": partial(write_table, per_trial)} if save["trials"] else {}),
        **(outcome.figures if save["figures"] else {}),
    }
