"""`Stream`: one trial at a time, for live experiments."""

import math
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Self

import jax
import numpy as np

from surprise_ppl.drivers.plan import Request, Units
from surprise_ppl.drivers.running import RunningBelief
from surprise_ppl.drivers.stream_file import Saved, read_stream, write_stream
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.model.program import Model
from surprise_ppl.model.trial import PREVIOUS
from surprise_ppl.rules import Bayes, Rule


class Stream:
    """An observer that is shown one trial at a time, and gives what `observe` would.

    The settings are those of `observe`. `categories` maps an argument to its labels, in order. The first
    update compiles, which takes about a second; `warm_up` does that ahead of the experiment.
    """

    def __init__(
        self,
        model: Model,
        rule: Rule = Bayes(),
        *,
        params: Mapping[str, Any] | None = None,
        outputs: str | Iterable[str] | None = None,
        engine: EngineChoice = "auto",
        reference: Reference = "flat",
        units: Units = "nats",
        seed: int = 0,
        categories: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        self._request = Request.of(model, rule, params, outputs, engine, reference, units, seed)
        self._categories = {name: list(labels) for name, labels in (categories or {}).items()}
        self._request.require_arguments(self._categories, "`categories`")
        self._params = dict(params or {})
        self._running: RunningBelief | None = None
        self.trials = 0
        """How many trials have been seen."""

    def update(self, *observation: Any, **values: Any) -> dict[str, Any]:
        """One trial's outputs. NaN or None means nothing was observed. An error changes nothing."""
        data = self._numbers(observation, values)
        with jax.enable_x64(True):
            running = self._running or RunningBelief(self._request, self._categories, data)
            outputs = running.update(data, self.trials)
        self._running = running
        self.trials += 1
        return outputs

    def warm_up(self, *observation: Any, **values: Any) -> None:
        """Compile for trials like this one, without learning from it."""
        data = self._numbers(observation, values)
        with jax.enable_x64(True):
            RunningBelief(self._request, self._categories, data).update(data, self.trials)

    def _numbers(self, observation: Sequence[Any], values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if len(observation) > 1:
            raise InputError("Only the observation can be given by position. Name the other values.")
        if observation:
            values = {self._request.first_argument: observation[0], **values}
        self._request.require_arguments(values, "This update")
        return {name: self._number(name, value) for name, value in values.items()}

    def _number(self, name: str, value: Any) -> np.ndarray:
        labels = self._categories.get(name)
        if name == PREVIOUS and labels is None:
            labels = self._categories.get("x", self._categories.get(self._request.first_argument))
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return np.asarray(np.nan)
        if labels is not None:
            if value not in labels:
                raise InputError(
                    f"At trial {self.trials}, {name} = {value!r} is not a category. {suggest(value, labels)}"
                )
            return np.asarray(float(labels.index(value)))
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"At trial {self.trials}, {name} = {value!r} is not a number. "
                f"For labels, give the Stream categories={{{name!r}: [...]}}."
            )
        return array

    def save(self, path: str | PathLike[str]) -> None:
        """Write the settings and the belief to a JSON file. The model itself is not stored."""
        request, running = self._request, self._running
        options = {
            name: getattr(request, name) for name in ("outputs", "engine", "reference", "units", "seed")
        }
        state = running.state() if running else None
        write_stream(
            path,
            Saved(
                request.rule, self._params, {**options, "categories": self._categories}, self.trials, state
            ),
        )

    @classmethod
    def load(cls, path: str | PathLike[str], model: Model) -> Self:
        """Resume a saved stream with the model that it was running."""
        saved = read_stream(path)
        stream = cls(model, saved.rule, params=saved.params, **saved.options)
        stream.trials = saved.trials
        stream._resume(saved.state)
        return stream

    def _resume(self, state: Mapping[str, Any] | None) -> None:
        self._running = None
        if state:
            with jax.enable_x64(True):
                self._running = RunningBelief(self._request, self._categories, state["first"], self.trials)
                self._running.restore(state)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": self._running and self._running.state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._resume(state["_running"])
