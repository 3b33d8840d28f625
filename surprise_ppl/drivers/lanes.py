"""Laying sequences and swept parameters out as lanes, the axis over which the scan is vectorised."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from surprise_ppl.drivers.parameters import Parameters, Varying
from surprise_ppl.drivers.plan import Plan
from surprise_ppl.drivers.scan import PADDING_FLAG, Setup
from surprise_ppl.model.trial import PREVIOUS
from surprise_ppl.rules import Rule


class Rows(NamedTuple):
    """Distinct values on the first axis, and the one that each lane takes."""

    values: Any
    of_lane: np.ndarray

    def for_lanes(self, lanes: Any) -> Any:
        values = self.values[self.of_lane[lanes]]
        return values.transpose(*range(1, values.ndim), 0).astype(float)


@dataclass(frozen=True)
class Lanes:
    """Arrays may be NumPy's or traced."""

    count: int
    constants: Sequence[Any]
    rule: Rule  # for its kind and options; `rule_parameters` has the rest
    rule_parameters: Mapping[str, Rows]
    settings: Mapping[str, Rows]  # every argument, as it is at the start of a sequence
    trials: Mapping[str, Rows]
    seed: int = 0

    @classmethod
    def of(
        cls,
        plan: Plan,
        constants: Sequence[Any],
        rule: Rule,
        parameters: Parameters,
        data: Mapping[str, Varying],
        sizes: Mapping[str, int],
        seed: int = 0,
    ) -> Lanes:
        trials = {name: Rows(*varying.rows(sizes)) for name, varying in data.items()}
        if plan.previous_of:
            values, of_lane = trials[plan.previous_of]
            trials[PREVIOUS] = Rows(_delayed(values), of_lane)
        settings = {
            name: Rows(
                _first_known(values) if name in plan.program.prior_arguments else values[:, 0], of_lane
            )
            for name, (values, of_lane) in trials.items()
            if name in plan.program.arguments
        }
        settings |= {
            name: Rows(*varying.rows(sizes))
            for name, varying in parameters.observer.items()
            if name in plan.program.arguments
        }
        of_rule = {name: Rows(*varying.rows(sizes)) for name, varying in parameters.rule.items()}
        return cls(math.prod(sizes.values()), constants, rule, of_rule, settings, trials, seed)

    @property
    def length(self) -> int:
        return next(iter(self.trials.values())).values.shape[1]

    def vacant(self, lanes: np.ndarray) -> np.ndarray:
        """Which of these lanes are all padding, so that their settings don't matter."""
        padding = self.trials.get(PADDING_FLAG)
        return padding.values[padding.of_lane[lanes]].all(axis=1) if padding else np.zeros(len(lanes), bool)

    def setup(self, lanes: Any = slice(None)) -> Setup:
        rule = self.rule.unchecked(
            {name: rows.for_lanes(lanes) for name, rows in self.rule_parameters.items()}, self.rule.options
        )
        arguments = {name: rows.for_lanes(lanes) for name, rows in self.settings.items()}
        return Setup(self.constants, arguments, rule, np.uint32(self.seed))  # type: ignore[arg-type]

    def values_at(self, lane: int, trial: int | None) -> dict[str, Any]:
        """Each argument's value on a trial, or at the start."""
        values = {name: rows.values[rows.of_lane[lane]] for name, rows in self.settings.items()}
        if trial is not None:
            values |= {name: rows.values[rows.of_lane[lane], trial] for name, rows in self.trials.items()}
        return values


def _namespace(values: Any) -> Any:
    return jax.numpy if isinstance(values, jax.Array) else np


def _delayed(values: Any) -> Any:
    return _namespace(values).concatenate([np.full(values[:, :1].shape, np.nan), values[:, :-1]], axis=1)


def _first_known(values: Any) -> Any:
    arrays = _namespace(values)
    first = arrays.isnan(values).argmin(axis=1, keepdims=True)
    return arrays.take_along_axis(values, first, axis=1)[:, 0]
