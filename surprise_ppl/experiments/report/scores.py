"""A job's scores, with all that is needed to tell which other scores they can be compared with."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from surprise_ppl.drivers.totals import COUNTED
from surprise_ppl.experiments.digests import digest
from surprise_ppl.experiments.study.datasets import SEED, is_generated
from surprise_ppl.experiments.study.scoring import scored_outcome
from surprise_ppl.experiments.study.study import Study


def described(scores: xr.Dataset, study: Study) -> xr.Dataset:
    dataset = study.settings["dataset"]
    if study.seeds and not is_generated(dataset):  # the same trials again, with other particles
        scores = scores.mean(SEED, keep_attrs=True)
    return scores.assign_attrs(
        data=digest(dataset),
        data_name=scores.attrs.get("task") or Path(scores.attrs.get("source", "data")).name,
        scored=scored_outcome(study),
        swept=study.swept_dims(scores[COUNTED]),
    )


@dataclass(frozen=True)
class Scored:
    """A finished job, as the report names it."""

    name: str
    labels: Mapping[str, Any]
    scores: xr.Dataset

    @property
    def swept(self) -> list[str]:
        return self.scores.attrs["swept"]

    @property
    def dataset(self) -> str:
        name = self.scores.attrs["data_name"]
        return _qualified(name, [label for label in self._labels_of("dataset") if label not in name])

    @property
    def observer(self) -> str:
        return _qualified(self.scores.attrs["model"], self._labels_of("observer"))

    @property
    def rule(self) -> str:
        """With the swept settings that are neither the observer's nor the data's."""
        others = [
            f"{key}={value}"
            for key, value in self.labels.items()
            if key.partition(".")[0] not in ("observer", "dataset", "rule")
        ]
        name = self.scores.attrs["rule"].partition("(")[0]
        return _qualified(name, others)

    @property
    def held(self) -> list[str]:
        """The rule's parameters that have one value, such as "m=0.1"."""
        return re.findall(r"\w+=[-+.\w]+", self.scores.attrs["rule"])

    @property
    def legend(self) -> str:
        return ", ".join([self.observer, self.rule, *self.held])

    def _labels_of(self, group: str) -> list[str]:
        prefix = f"{group}."
        return [f"{key.removeprefix(prefix)}={v}" for key, v in self.labels.items() if key.startswith(prefix)]


def _qualified(name: str, details: list[str]) -> str:
    return f"{name} ({', '.join(details)})" if details else name
