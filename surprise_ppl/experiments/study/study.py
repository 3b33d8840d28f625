"""A study, and the drivers run on it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xarray as xr

from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.batching.sinks import require_memory
from surprise_ppl.drivers.observe import observe
from surprise_ppl.drivers.plan import Plan, Request
from surprise_ppl.drivers.sequences import Sequences
from surprise_ppl.drivers.summarise import summarise
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.study.datasets import SEED, as_observed, is_generated, read_dataset
from surprise_ppl.experiments.study.scales import Filled

# Limits of one part, which is what is in memory at once and what a kill can lose.
PART_BYTES = 2**26
PART_UPDATES = 2**28
PART_SEEDS_ON_A_GRID = 16


@dataclass(frozen=True)
class Study:
    request: Request
    params: Mapping[str, Any]
    sample: Sequences  # all the data, or with `seeds` those of one seed
    plan: Plan
    constants: list[Any]  # the numbers that the traced observer closes over
    seeds: list[int]  # along the result's `seed` dimension, if it has one
    filled: Mapping[str, Filled]  # by the key that would have set each
    settings: Mapping[str, Any]  # which give the same study again, with nothing to fill
    scratch: Path = Path()  # for unfinished work
    caption: str = ""

    @cached_property
    def data(self) -> xr.Dataset:
        sample, dataset = self.sample.dataset, self.settings["dataset"]
        if not self.seeds:
            return sample
        if not is_generated(dataset):  # only the engine's draws differ
            return sample.expand_dims({SEED: self.seeds})
        require_memory(2 * self.data_bytes, "The data", "Use fewer seeds, or job=summarise.")
        return as_observed(read_dataset({**dataset, SEED: self.seeds}), self.params)

    @property
    def data_bytes(self) -> int:
        return self.sample.dataset.nbytes * max(len(self.seeds), 1)

    @property
    def updates(self) -> int:
        """How many trials the observer goes through, over all sequences and swept values."""
        parameters = self.request.parameters
        swept = [v.values.size for v in (*parameters.rule.values(), *parameters.observer.values()) if v.swept]
        sizes = (*swept, *self.sample.sizes.values(), self.sample.dataset.sizes[TRIAL])
        return math.prod(sizes) * max(len(self.seeds), 1)

    @property
    def sequence_dims(self) -> list[str]:
        return list(dict.fromkeys([*[SEED] * bool(self.seeds), *self.sample.sizes]))

    def swept_dims(self, score: xr.DataArray) -> list[str]:
        return [str(dim) for dim in score.dims if dim not in self.sequence_dims]

    def parts(self) -> list[Study]:
        """The same study in groups of seeds, each small enough to generate and to run at once."""
        if not self.seeds:
            return [self]
        if self.plan.engine.islands:
            return self._in_groups_of(1)
        share = min(PART_BYTES / self.data_bytes, PART_UPDATES / self.updates)
        size = max(int(share * len(self.seeds)), 1)
        return self._in_groups_of(size if self.plan.engine.vectorised else min(size, PART_SEEDS_ON_A_GRID))

    def _in_groups_of(self, size: int) -> list[Study]:
        groups = [self.seeds[start : start + size] for start in range(0, len(self.seeds), size)]
        if len(groups) == 1:
            return [self]
        # Particles draw with each sequence's own seed, as they would in a run of that seed alone.
        follows = self.plan.engine.islands and isinstance(self.settings[SEED], list)
        return [
            replace(
                self,
                seeds=seeds,
                request=replace(self.request, seed=seeds[0]) if follows else self.request,
                caption=f", part {number} of {len(groups)}",
            )
            for number, seeds in enumerate(groups, 1)
        ]

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that all drivers take."""
        shared = {name: getattr(self.request, name) for name in ("rule", "engine", "reference", "seed")}
        return {**shared, "params": self.params}

    def observe(self, **changes: Any) -> xr.Dataset:
        return self._run(observe, changes)

    def summarise(self, **changes: Any) -> xr.Dataset:
        return self._run(summarise, changes)

    def _run(self, driver: Callable[..., xr.Dataset], changes: Mapping[str, Any]) -> xr.Dataset:
        """`changes` replace the driver's keyword arguments."""
        options = self.options | {key: self.settings[key] for key in ("outputs", "units", "device")}
        options |= changes
        with terminal.working(type(options["rule"]).__name__ + self.caption) as progress:
            return driver(self.request.model, self.data, progress=progress, **options)
