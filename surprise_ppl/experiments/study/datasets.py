"""The `dataset` group: a table that is read, or a task that is generated from seeds."""

from collections.abc import Collection, Mapping
from typing import Any

import xarray as xr

from surprise_ppl import tasks
from surprise_ppl.drivers.batching.sinks import require_memory
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.groups import TARGET, call_target

SEED = "seed"
_BYTES_PER_GENERATED_TRIAL = 64  # at least, with the copies that are made on the way
_COPIES = 2


def is_generated(dataset: Mapping[str, Any]) -> bool:
    return SEED in dataset


def read_dataset(dataset: Mapping[str, Any]) -> xr.Dataset:
    if is_generated(dataset) and type(trials := dataset.get("trials")) is int:
        cure = "Spread the trials over more seeds, with job=summarise."
        require_memory(trials * _bytes_per_trial(dataset), f"A sequence of {trials:,} trials", cure)
    with terminal.working("Reading"):
        return call_target("dataset", dataset)


def _bytes_per_trial(dataset: Mapping[str, Any]) -> int:
    """A built-in task's truth may be a whole matrix for each trial."""
    if not str(dataset.get(TARGET)).startswith(f"{tasks.__name__}."):
        return _BYTES_PER_GENERATED_TRIAL
    one, two = (call_target("dataset", {**dataset, "trials": n, SEED: 0}).nbytes for n in (1, 2))
    return max(_COPIES * (two - one), _BYTES_PER_GENERATED_TRIAL)


def as_observed(data: xr.Dataset, params: Collection[str]) -> xr.Dataset:
    """An observer may believe other than what is true of a task, so its settings displace the task's."""
    if "task" not in data.attrs:
        return data
    return data.rename({name: f"true_{name}" for name in params if name in data.data_vars})
