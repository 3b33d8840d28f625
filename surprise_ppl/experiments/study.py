"""What a job is given: a study, which is an observer with its rule and data, or else a workplace.

A study over many seeds runs in parts. Each finished part is a file, which a later attempt reuses.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, product
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import h5netcdf
import numpy as np
import xarray as xr

from surprise_ppl.data.names import TRIAL
from surprise_ppl.data.netcdf import replacing_netcdf
from surprise_ppl.drivers.devices import require_memory
from surprise_ppl.drivers.observe import observe, summarise
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.config import TARGET, digest
from surprise_ppl.experiments.folders import RESULTS
from surprise_ppl.experiments.loading import call_target, is_built_in
from surprise_ppl.experiments.tracing import Model, Traced
from surprise_ppl.learner import Learner

STANDALONE = "standalone"
# These limit one part, which is all that is in memory at once and all that a kill can lose.
PART_BYTES = 2**26
PART_UPDATES = 2**28
PART_SEEDS_ON_A_GRID = 16
SEED = "seed"
_BYTES_PER_GENERATED_TRIAL = 64  # This is a lower bound, with temporary copies.
_COPIES = 2
BLOCK_VALUES = 2**21


@dataclass(frozen=True)
class Workplace:
    """What a job gets whose config says `standalone: true`, since it uses no observer, dataset or rule."""

    settings: Mapping[str, Any]  # This is the whole config.
    scratch: Path = Path()  # The job creates this folder for unfinished files, if it needs to.


class Filled(NamedTuple):
    """A value that the command chose for a setting that was left out."""

    value: Any
    reason: str


@dataclass(frozen=True)
class Study:
    """An observer with its rule and its data, checked and ready to run."""

    model: Model | Learner
    options: Mapping[str, Any]  # These are the keywords of `sp.observe`.
    traced: Traced  # It has all the data, or with `seeds` those of the lowest seed.
    seeds: list[int]  # They label the result's `seed` dimension, if it has one.
    filled: Mapping[str, Filled]  # The key is the setting that was left out.
    settings: Mapping[str, Any]  # They give the same study again, with nothing left to fill.
    scratch: Path = Path()  # Unfinished files go here.
    caption: str = ""

    @cached_property
    def data(self) -> xr.Dataset:
        sample, dataset = self.traced.data, self.settings["dataset"]
        if not self.seeds:
            return sample
        if not is_generated(dataset):  # Only the engine's draws differ between seeds.
            return sample.expand_dims({SEED: self.seeds})
        require_memory(2 * self.data_bytes, "The data", "Use fewer seeds, or job=summarise.")
        return as_observed(read_dataset({**dataset, SEED: self.seeds}), self.options["params"])

    @property
    def data_bytes(self) -> int:
        return self.traced.data.nbytes * max(len(self.seeds), 1)

    @property
    def updates(self) -> int:
        """The number of trials that the observer goes through, over all sequences and swept values."""
        sequences = math.prod(self.traced.sequence_sizes.values()) * max(len(self.seeds), 1)
        return self.traced.swept_size * sequences * self.traced.data.sizes[TRIAL]

    @property
    def sequence_dims(self) -> list[str]:
        return list(dict.fromkeys([*[SEED] * bool(self.seeds), *self.traced.sequence_sizes]))

    def swept_dims(self, score: xr.DataArray) -> list[str]:
        return [str(dim) for dim in score.dims if dim not in self.sequence_dims]

    def parts(self) -> list[Study]:
        """Split the study into groups of seeds, each small enough to generate and to run at once."""
        size = int(min(PART_BYTES / self.data_bytes, PART_UPDATES / self.updates) * len(self.seeds))
        if not self.traced.is_vectorised:
            size = min(size, PART_SEEDS_ON_A_GRID)
        groups = [*batched(self.seeds, 1 if self.traced.is_random else max(size, 1), strict=False)]
        if len(groups) < 2:
            return [self]
        # Particles draw with each sequence's own seed, as they would in a run of that seed alone.
        has_own_seed = self.traced.is_random and isinstance(self.settings[SEED], list)
        return [
            replace(
                self,
                seeds=list(seeds),
                options={**self.options, SEED: seeds[0]} if has_own_seed else self.options,
                caption=f", part {number} of {len(groups)}",
            )
            for number, seeds in enumerate(groups, 1)
        ]

    def keywords(self, *names: str) -> dict[str, Any]:
        """Return the options that fitting and sampling take too, and the named ones."""
        return {name: self.options[name] for name in ("engine", "reference", "seed", *names)}

    def observe(self, **changes: Any) -> xr.Dataset:
        return self._run(observe, changes)

    def summarise(self, **changes: Any) -> xr.Dataset:
        return self._run(summarise, changes)

    def _run(self, driver: Callable[..., xr.Dataset], changes: Mapping[str, Any]) -> xr.Dataset:
        """Call the driver with the study's options, of which `changes` replace some."""
        options = {**self.options, "device": self.settings["device"], **changes}
        part = self.model if isinstance(self.model, Learner) else options["rule"]
        with terminal.working(type(part).__name__ + self.caption) as progress:
            return driver(self.model, self.data, progress=progress, **options)


def is_generated(dataset: Mapping[str, Any]) -> bool:
    return SEED in dataset


def read_dataset(dataset: Mapping[str, Any]) -> xr.Dataset:
    if is_generated(dataset) and type(trials := dataset.get("trials")) is int:
        cure = "Spread the trials over more seeds, with job=summarise."
        require_memory(trials * _bytes_per_trial(dataset), f"A sequence of {trials:,} trials", cure)
    with terminal.working("Reading"):
        return call_target("dataset", dataset)


def _bytes_per_trial(dataset: Mapping[str, Any]) -> int:
    """Estimate the memory for each generated trial. A task's truth may be a whole matrix for each."""
    if not is_built_in(dataset.get(TARGET)):
        return _BYTES_PER_GENERATED_TRIAL
    one, two = (call_target("dataset", {**dataset, "trials": n, SEED: 0}).nbytes for n in (1, 2))
    return max(_COPIES * (two - one), _BYTES_PER_GENERATED_TRIAL)


def as_observed(data: xr.Dataset, params: Collection[str]) -> xr.Dataset:
    """Rename a task's variables that the observer's settings replace, as `noise` to `true_noise`."""
    if "task" not in data.attrs:
        return data
    return data.rename({name: f"true_{name}" for name in params if name in data.data_vars})


def run_in_parts(study: Study, run_into: Callable[[Study, Path], object]) -> Path:
    """Return the file of the whole result. `run_into` writes the result of one part to a path."""
    study.scratch.mkdir(parents=True, exist_ok=True)
    whole, parts = _unused_name(study, RESULTS), study.parts()
    if len(parts) == 1:
        run_into(study, whole)
    else:
        _join(list(_finished(parts, run_into)), SEED, len(study.seeds), whole)
    return whole


def _finished(parts: list[Study], run_into: Callable[[Study, Path], object]) -> Iterator[Path]:
    while parts:
        part = parts.pop(0)  # It will cache its data, so the list must not keep it.
        file = part.scratch / f"seeds-{digest(part.seeds)}.nc"
        if not file.exists():
            run_into(part, written := _unused_name(part, "part.nc"))
            with suppress(FileExistsError):  # On Windows, another command was first.
                written.rename(file)
        yield file


def _unused_name(study: Study, ending: str) -> Path:
    """Return a random name in the scratch folder, which another command may be using too."""
    return study.scratch / f"{uuid4().hex}-{ending}"


def _join(files: Sequence[Path], dim: str, length: int, path: Path) -> None:
    """Concatenate the files along `dim`, whose whole `length` is given, a block at a time."""
    size = sum(file.stat().st_size for file in files)
    with replacing_netcdf(path, size) as temporary, h5netcdf.File(temporary, "w") as whole:
        start = 0
        for file in files:
            with h5netcdf.File(file) as part:
                # A grid that gave way to particles leaves more variables, and says so in its attributes.
                if len(part.variables) > len(whole.variables):
                    whole.attrs.update(part.attrs)
                for name, dimension in part.dimensions.items():
                    if name not in whole.dimensions:
                        whole.dimensions[name] = length if name == dim else dimension.size
                for name, variable in part.variables.items():
                    if dim in variable.dimensions or name not in whole.variables:
                        _copy(variable, _counterpart(whole, name, variable), {dim: start})
                start += part.dimensions[dim].size


def _counterpart(whole: h5netcdf.File, name: str, variable: h5netcdf.Variable) -> h5netcdf.Variable:
    if name not in whole.variables:
        blank = np.nan if variable.dtype == float else None
        made = whole.create_variable(name, variable.dimensions, variable.dtype, fillvalue=blank)
        made.attrs.update({key: value for key, value in variable.attrs.items() if key != "_FillValue"})
    return whole.variables[name]


def _copy(source: h5netcdf.Variable, target: h5netcdf.Variable, offsets: dict[str, int]) -> None:
    shifts = [offsets.get(dim, 0) for dim in source.dimensions]
    for block in blocks(source.shape):
        moved = tuple(slice(s.start + by, s.stop + by) for s, by in zip(block, shifts, strict=True))
        target[moved] = source[block]


def blocks(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Return indices that cover an array in contiguous blocks, each small enough for memory."""
    steps, room = [], BLOCK_VALUES
    for size in reversed(shape):
        steps.append(max(min(size, room), 1))
        room //= max(size, 1)
    along = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, reversed(steps), strict=True)
    ]
    return product(*along)
