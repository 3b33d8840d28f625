"""What all response models share. Arrays have the axes (sequence, trial, …), and parameters (sequence, 1)."""

from collections.abc import Callable, Collection, Mapping
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import numpyro.distributions as dist
from jax import Array

from surprise_ppl.drivers.plan import Plan
from surprise_ppl.errors import InputError, listed

RESPONSE = "response"
type Parameter = Any  # a number, a DataArray to align, or a prior
type Arrays = Mapping[str, Any]


class Observer(NamedTuple):
    """What a response model may know of the observer."""

    plan: Plan
    outputs: Collection[str]  # all that it could compute
    columns: Collection[str]  # of the data, and the arguments that they feed
    chosen: tuple[str, ...]  # the arguments that hold the response
    chooses: bool  # the response decides what is observed
    drifts: bool  # the belief changes between trials
    periods: Mapping[str, float]  # a full turn, for each output that is an angle
    outcome_sd: float
    outcome_labels: list[Any] | None


class Levels(NamedTuple):
    """The labels of a column, in order."""

    declared: list[Any]
    present: list[Any]  # on the trials that have a response


class Pilot(NamedTuple):
    """One run at typical values, from which defaults take their scale."""

    inputs: Arrays
    input_labels: Mapping[str, list[Any]]  # of the inputs whose values 0, 1, … stand for labels
    responses: np.ndarray  # NaN wherever the response or an input is missing
    previous: np.ndarray  # the latest earlier response of the sequence, or NaN
    labels: list[Any] | None  # what the responses 0, 1, … stand for

    @property
    def given(self) -> np.ndarray:
        return self.responses[~np.isnan(self.responses)]

    def require_numbers(self, owner: object) -> None:
        if self.labels is not None:
            raise InputError(
                f"{type(owner).__name__} needs numbers, but the responses are {listed(self.labels)}."
            )

    def require_responses(self, name: str) -> None:
        if not self.given.size:
            raise InputError(f"There are no responses to take the scale of `{name}` from. Give it a value.")


class RangeError(InputError):
    """Responses that the model can't have made. The caller adds the place of the first."""

    def __init__(self, requirement: str, flags: np.ndarray) -> None:
        super().__init__(requirement)
        self.flags = flags


def require_range(pilot: Pilot, allowed: np.ndarray, requirement: str) -> None:
    if (outside := ~allowed & ~np.isnan(pilot.responses)).any():
        raise RangeError(requirement, outside)


class Score(IntEnum):
    """What a response's likelihood is. Only likelihoods of one kind can be compared."""

    DENSITY = 0
    MASS = 1
    SPIKE = 2  # a density that is narrower than the responses are precise, so its height is arbitrary


class Scorer(Protocol):
    """A response model's arithmetic. It is hashable, and holds no arrays."""

    @property
    def discrete(self) -> bool:
        """Whether responses are whole numbers."""

    def prepared(self, responses: np.ndarray, previous: np.ndarray) -> Any:
        """What `log_density` needs of the responses, which hold no NaN."""

    def kinds(self, pilot: Pilot, inputs: Arrays, parameters: Arrays) -> np.ndarray:
        """The `Score` that `log_density` gives each of the pilot's responses."""

    def log_density(self, inputs: Arrays, parameters: Arrays, prepared: Any) -> Array: ...

    def draw(self, key: Array, inputs: Arrays, parameters: Arrays, previous: Array) -> Array: ...


class Response:
    """A subclass is a frozen dataclass."""

    @property
    def centres_inputs(self) -> bool:
        """Whether it is given each input less the mean over the subject's responses."""
        return False

    def with_levels(self, levels_of: Callable[[str], Levels | None]) -> Self:
        """With the parameters that columns of labels call for. `levels_of` gives None for other names."""
        return self

    @property
    def indicators(self) -> Mapping[str, tuple[str, Any]]:
        """The inputs that are 1 where a column has a certain label and 0 elsewhere, with those two."""
        return {}

    def inputs(self, observer: Observer) -> tuple[str, ...]:
        """The observer's outputs and the data's columns that it reads."""
        raise NotImplementedError

    def settled(self, observer: Observer, pilot: Pilot) -> Self:
        """With every default filled in, once the responses are found to be in range."""
        raise NotImplementedError

    @property
    def parameters(self) -> dict[str, Parameter]:
        """None stands for a default that is yet to be filled in."""
        raise NotImplementedError

    def with_parameters(self, values: Mapping[str, Parameter]) -> Self:
        raise NotImplementedError

    def scorer(self, observer: Observer, pilot: Pilot) -> Scorer:
        """Only a settled model is asked."""
        raise NotImplementedError


def logit_normal(median: float, sd: float) -> dist.Distribution:
    centre = float(np.log(median / (1 - median)))
    return dist.TransformedDistribution(dist.Normal(centre, sd), dist.transforms.SigmoidTransform())


def log_normal(median: float, sd: float) -> dist.Distribution:
    return dist.LogNormal(float(np.log(median)), sd)


def limits(prior: dist.Distribution) -> tuple[float, float]:
    low, high = getattr(prior.support, "lower_bound", -np.inf), getattr(prior.support, "upper_bound", np.inf)
    return float(np.min(low)), float(np.max(high))


def require_within(owner: object, name: str, value: Parameter, low: float, high: float) -> None:
    """For a fixed value, or a prior's support. A parameter with no upper limit must exceed the lower."""
    if value is None:
        return
    span = f"above {low:g}" if np.isinf(high) else f"from {low:g} to {high:g}"
    if isinstance(value, dist.Distribution):
        if limits(value)[0] < low or limits(value)[1] > high:
            raise InputError(
                f"{type(owner).__name__}'s {name} must be {span}, but its prior, a {type(value).__name__}, "
                "allows other values."
            )
        return
    values = np.asarray(value)
    if values.dtype.kind not in "iuf" or not np.all(
        (values > low if np.isinf(high) else values >= low) & (values <= high)
    ):
        raise InputError(
            f"{type(owner).__name__}'s {name} must be a prior or a number {span}, not {value!r}."
        )
