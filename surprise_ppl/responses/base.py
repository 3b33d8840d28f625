"""The interface of a response model, and the readout that takes a value from the observer's belief.

Arrays have the axes (sequence, trial, …), and parameters (sequence, 1 or trial). A response model's inputs
are the data's columns, the observer's outputs, either as `<name>_lag<trials>`, and `<summary>_last`. That is
the belief as the last trial left it, before a rule forgets it or mixes it with the prior. On a first trial it
is the prior.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data import fold
from surprise_ppl.errors import InputError, listed
from surprise_ppl.learner import named_arguments
from surprise_ppl.measures import BELIEFS, MeasureFunction, name_of
from surprise_ppl.plan import AFTER

RESPONSE, PREDICTION, PREVIOUS, VALUES = "response", "prediction", "previous", "values"
BEFORE, LAST = "_before", "_last"
STATISTICS = ("mean", "mode")
OFFERED = "<offered>"  # This input has the options on offer along its last axis, and −1 in an empty place.

type Parameter = Any  # a number, a DataArray to align, or a prior
type Arrays = Mapping[str, Any]
type Timing = Literal["before", "after"]
type ReadoutChoice = str | Callable[..., Any]


class Lagged(str):
    """The name of an earlier trial's value, which keeps the user's measure behind it."""

    measure: MeasureFunction | None = None


def lagged(output: str | MeasureFunction, trials: int = 1) -> str:
    """An output, a column or your own measure, as it was that many trials earlier in the sequence.

    It stands wherever a predictor or a readout does. It is a name such as "shannon_lag1", which a function
    may also take as an argument. A trial on which it is undefined drops out of the likelihood.
    """
    ARGUMENT.whole(1, trials=trials)
    source, earlier = split_lag(name_of(output))
    name = Lagged(f"{source}_lag{earlier + trials}")
    name.measure = measure_behind(output)
    return name


def split_lag(name: str) -> tuple[str, int]:
    """Return what a name is a lag of, and by how many trials. Any other name has a lag of 0."""
    found = re.fullmatch(r"(.+)_lag([1-9]\d*)", name)
    return (found[1], int(found[2])) if found else (name, 0)


def measure_behind(choice: Any) -> MeasureFunction | None:
    return choice if callable(choice) else getattr(choice, "measure", None)


def delayed(values: Any, trials: int) -> Any:
    """Move (sequence, trial, …) values that many trials later, with NaN before them."""
    if not trials:
        return values
    arrays = values.__array_namespace__()
    return arrays.concat([arrays.full_like(values[:, :trials], np.nan), values[:, :-trials]], axis=1)


class ObserverInfo(NamedTuple):
    """All that a response model knows about the observer."""

    outputs: Collection[str]  # the outputs that it can compute
    before: Mapping[
        str, Collection[str]
    ]  # those known before the outcome, with the arguments that each reads
    measures: Collection[MeasureFunction]  # the user's functions that are among them
    columns: Collection[str]  # the data's columns, and the arguments that they feed
    latents: tuple[str, ...]  # the names of its latent sites, of which a learner has none
    by_previous: Collection[str]  # the latent sites that have a row for each previous outcome
    probabilities: Collection[str]  # the outputs that are probabilities
    periods: Mapping[str, float]  # a full turn, for each output that is an angle
    drifts: bool  # whether the belief changes between trials
    outcomes: Collection[str]  # the arguments that hold the outcome
    outcome_sd: float
    outcome_labels: list[Any] | None
    classes: int | None  # the number of possible outcomes, if they are classes
    covariates: tuple[str, ...]  # the other arguments that take one number from the data on each trial
    indices: Collection[str]  # the covariates that could select an element of a latent site
    unfed_index: str | None  # an argument that looks like an index, but that no column feeds
    variable: str = RESPONSE  # the variable of the data that holds the response
    chosen: tuple[str, ...] = ()  # the arguments that hold the response
    chooses: bool = False  # whether the response decides what is observed


class Levels(NamedTuple):
    """A column's labels in order: all of them, and those that occur on a trial with a response."""

    declared: list[Any]
    present: list[Any]


class RangeError(InputError):
    """Some responses are impossible under the model. The caller adds the place of the first."""

    def __init__(self, requirement: str, flags: np.ndarray, cure: str = "") -> None:
        super().__init__(requirement)
        self.flags, self.cure = flags, cure


class Pilot(NamedTuple):
    """The responses, and the inputs from one run at the priors' medians. Defaults are scaled to these."""

    inputs: Arrays
    responses: np.ndarray  # NaN wherever the response or an input is missing
    previous: np.ndarray  # the latest earlier response of the sequence, or NaN
    labels: list[Any] | None  # the labels for which the responses 0, 1, … stand

    @property
    def given(self) -> np.ndarray:
        return self.responses[~np.isnan(self.responses)]

    def require_numbers(self, owner: str) -> None:
        if self.labels is not None:
            raise InputError(f"{owner} needs numbers, but the responses are {listed(self.labels)}.")

    def require_responses(self, name: str) -> None:
        if not self.given.size:
            raise InputError(f"There are no responses to take the scale of `{name}` from. Give it a value.")

    def require_range(self, allowed: np.ndarray, requirement: str, cure: str = "") -> None:
        if (outside := ~allowed & ~np.isnan(self.responses)).any():
            raise RangeError(requirement, outside, cure)


class Kind(IntEnum):
    """The kind of a response's likelihood. Only likelihoods of one kind can be compared."""

    DENSITY = 0
    MASS = 1
    SPIKE = 2  # a density narrower than the responses' precision, whose height is therefore arbitrary


class Past(NamedTuple):
    """What a response may depend on, of those before it in its sequence."""

    response: Any  # the latest one, or NaN
    error: Any  # the noise in the latest one that was not a repeat
    gap: Any  # the trials since that one, or 0 if there is none

    @classmethod
    def of(cls, previous: Any) -> Past:
        return cls(previous, jnp.zeros(previous.shape), jnp.zeros(previous.shape, int))


class Scorer:
    """A response model's likelihood and sampler. A subclass is hashable, so that it is compiled once."""

    discrete = False
    can_draw = True

    def prepare(self, responses: np.ndarray, previous: np.ndarray, scored: np.ndarray) -> Any:
        """Compute once what `log_density` needs of the responses, which hold no NaN."""
        raise NotImplementedError

    def log_density(self, inputs: Arrays, parameters: Arrays, prepared: Any) -> Array:
        raise NotImplementedError

    def draw(self, key: Array, inputs: Arrays, parameters: Arrays, past: Past) -> Array:
        raise NotImplementedError

    def past(self, inputs: Arrays, parameters: Arrays, prepared: Any, previous: Array) -> Past:
        """Return each trial's past, as the real responses made it."""
        return Past.of(previous)

    def after(self, past: Past, inputs: Arrays, parameters: Arrays, responses: Array) -> Past:
        """Return the next trial's past, given one trial's simulated responses, which are NaN if missing."""
        return past._replace(response=jnp.where(jnp.isnan(responses), past.response, responses))

    def kinds(self, pilot: Pilot, inputs: Arrays, parameters: Arrays) -> np.ndarray:
        """Return the `Kind` of likelihood that each response has."""
        return np.full(pilot.responses.shape, Kind.MASS if self.discrete else Kind.DENSITY)


class Response:
    """The base class of response models, each of which is a frozen dataclass."""

    centre = False  # whether each input has its mean over the subject's responses subtracted
    optional: tuple[str, ...] = ()  # the parameters that `resolve` may drop

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The parameters by name. None stands for a default that `resolve` fills in."""
        raise NotImplementedError

    @property
    def offers(self) -> tuple[str, ...]:
        """The columns from which the input `OFFERED` is made."""
        return ()

    @property
    def indicators(self) -> Mapping[str, tuple[str, Any]]:
        """The column and the label of each input that is 1 where that column has that label, and else 0."""
        return {}

    def measures(self, parameters: Collection[str]) -> list[MeasureFunction]:
        """The functions that the observer must compute as outputs.

        A readout is one if it takes the `beliefs`, or one of the observer's `parameters`.
        """
        if not callable(readout := getattr(self, "readout", None)):
            return [measure] if (measure := measure_behind(readout)) else []
        needed = {name for name, one in named_arguments(readout).items() if one.default is one.empty}
        return [readout] if needed & {BELIEFS, *parameters} else []

    def with_parameters(self, values: Mapping[str, Parameter]) -> Self:
        return replace(self, **values)  # type: ignore[type-var]

    def with_levels(self, levels_of: Callable[[str], Levels | None]) -> Self:
        """Add the parameters that columns of labels need. `levels_of` gives None for any other name."""
        return self

    def inputs(self, observer: ObserverInfo) -> tuple[str, ...]:
        """Name the outputs and columns that the model reads."""
        raise NotImplementedError

    def resolve(self, observer: ObserverInfo, pilot: Pilot) -> tuple[Self, Scorer]:
        """Check the responses, and return the model with its defaults filled in, and its scorer."""
        raise NotImplementedError

    def _require_within(self, low: float, high: float, *names: str) -> None:
        """Check fixed values and priors' supports. A parameter with no upper limit must exceed the lower."""
        span = f"above {low:g}" if np.isinf(high) else f"from {low:g} to {high:g}"
        for name in names:
            value, must = getattr(self, name), f"{type(self).__name__}'s {name} must be"
            if isinstance(value, dist.Distribution):
                if limits(value)[0] < low or limits(value)[1] > high:
                    kind = type(value).__name__
                    raise InputError(f"{must} {span}, but its prior, a {kind}, allows other values.")
            elif value is not None:
                values, above = np.asarray(value), np.greater if np.isinf(high) else np.greater_equal
                if values.dtype.kind not in "iuf" or not np.all(above(values, low) & (values <= high)):
                    raise InputError(f"{must} a prior or a number {span}, not {value!r}.")


def is_prior(value: Parameter) -> bool:
    return isinstance(value, dist.Distribution)


def those_given(model: Response, *names: str) -> dict[str, Parameter]:
    """Return those of a model's optional parameters that are not None."""
    return {name: getattr(model, name) for name in names if getattr(model, name) is not None}


def logit_normal(median: float, sd: float) -> dist.Distribution:
    centre = float(np.log(median / (1 - median)))
    return dist.TransformedDistribution(dist.Normal(centre, sd), dist.transforms.SigmoidTransform())


def log_normal(median: float, sd: float) -> dist.Distribution:
    return dist.LogNormal(float(np.log(median)), sd)


def limits(prior: dist.Distribution) -> tuple[float, float]:
    low, high = getattr(prior.support, "lower_bound", -np.inf), getattr(prior.support, "upper_bound", np.inf)
    return float(np.min(low)), float(np.max(high))


def outputs_behind(name: str, available: Collection[str]) -> tuple[str, ...]:
    """Name the outputs from which an input is made. A column has none."""
    if name in available:
        return (name,)
    stem = name.removesuffix(LAST)
    return (stem, stem + BEFORE) if name.endswith(LAST) and stem + BEFORE in available else ()


def inputs_from(outputs: Arrays, names: Iterable[str]) -> dict[str, Any]:
    """Make those of the named inputs that come from the observer's outputs."""
    inputs = {}
    for name in names:
        match [outputs[source] for source in outputs_behind(name, outputs)]:
            case [values]:
                inputs[name] = values
            case [after, before]:
                inputs[name] = after.__array_namespace__().concat([before[:, :1], after[:, :-1]], axis=1)
    return inputs


def arguments_to_fill(function: Callable[..., Any], observer: ObserverInfo) -> tuple[str, ...]:
    """Name the arguments to fill by name. One keeps its default only if no output or column has its name."""
    columns, bound = set(map(fold, observer.columns)), getattr(function, "keywords", {})

    def exists(name: str) -> bool:
        return bool(outputs_behind(name, observer.outputs)) or fold(name) in columns

    return tuple(
        name
        for name, p in inspect.signature(function).parameters.items()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        and name not in bound
        and (p.default is p.empty or exists(name) or exists(split_lag(name)[0]))
    )


class Readout(NamedTuple):
    """The value that a response expresses: a single input, or a function of one trial's inputs."""

    inputs: tuple[str, ...]
    function: Callable[..., Any] | None = None
    arguments: tuple[str, ...] = ()  # the function's name for each input

    @classmethod
    def of(cls, choice: ReadoutChoice, suffix: str, observer: ObserverInfo) -> Readout:
        """The `suffix` of the belief to read is `BEFORE`, `LAST`, or empty for that after the outcome."""
        if choice in observer.measures:
            choice = name_of(choice)
        if callable(choice):
            arguments = arguments_to_fill(choice, observer)
            inputs = tuple(_timed(name, suffix, observer) for name in arguments)
            for argument, name in zip(arguments, inputs, strict=True):
                if name != argument and argument + BEFORE in arguments:
                    raise _needs_outcome(f"{argument!r} as well as {argument + BEFORE!r}")
            return cls(inputs, choice, arguments)
        if choice == PREDICTION and not suffix:
            raise InputError(
                'readout="prediction" is made before the trial\'s outcome, but timing="after" follows it. '
                'Use readout="mean" for the belief after the outcome, or timing="before".'
            )
        if choice in STATISTICS and not observer.latents and choice not in observer.outputs:
            name = learners_output(observer, *[PREDICTION] * (choice == "mean"))
            return cls((_timed(name, suffix, observer) if suffix else name + AFTER,))
        if choice not in STATISTICS or not observer.latents:
            return cls((_timed(choice, suffix, observer),))
        if len(observer.latents) > 1 and "mean" not in observer.latents:
            raise InputError(
                f"The observer learns about {listed(observer.latents)}. Say which one is reported, "
                f'as in readout="{observer.latents[0]}_mean".'
            )
        site = "mean" if "mean" in observer.latents else observer.latents[0]
        name = f"{site}_{choice}{suffix}"
        if site in observer.by_previous and suffix:
            return cls((name, PREVIOUS), _row, ("table", PREVIOUS))
        return cls((name,))

    def __call__(self, inputs: Arrays) -> Array:
        values, function = [inputs[name] for name in self.inputs], self.function
        if function is None:
            return jnp.asarray(values[0])
        by_name = dict(zip(self.arguments, values, strict=True))
        return jax.vmap(jax.vmap(lambda trial: jnp.asarray(function(**trial), float)))(by_name)

    def shape(self, pilot: Pilot) -> tuple[int, ...]:
        """Return the shape of one trial's value."""
        return jax.eval_shape(lambda inputs: self(inputs), dict(pilot.inputs)).shape[2:]

    def is_probability(self, observer: ObserverInfo) -> bool:
        stem = split_lag(self.inputs[0])[0].removesuffix(BEFORE).removesuffix(LAST).removesuffix(AFTER)
        return self.function in (None, _row) and stem in observer.probabilities


def require_readout(choice: object) -> None:
    if not (isinstance(choice, str) or callable(choice)):
        raise InputError(
            f'`readout` must be "mean", "mode", an output, or a function of outputs, not {choice!r}.'
        )


def learners_output(observer: ObserverInfo, *usual: str) -> str:
    """The first of the usual readouts that a learner gives before the outcome."""
    for name in usual:
        if name in observer.before:
            return name
    wanted = f"{' or '.join(map(repr, usual))} before the outcome" if usual else "mode"
    raise InputError(
        f"The learner gives no {wanted}. Say what the response expresses, with `readout`. Its `predict` "
        f"gives {listed(observer.before) or 'no outputs'}."
    )


def _timed(name: str, suffix: str, observer: ObserverInfo) -> str:
    """Name the input that `name` means at the time of the response. It may use nothing that comes later."""
    predicts_choice = set(observer.chosen) & set(observer.before.get(name, ()))
    if predicts_choice or fold(name) in map(fold, (observer.variable, *observer.chosen)):
        raise InputError(f"The readout can't use {name!r}, which depends on the response that it explains.")
    if not suffix:
        return name + AFTER if name != PREDICTION and name + AFTER in observer.outputs else name
    if name in observer.before:
        return name
    if name + BEFORE in observer.before:
        return name + suffix
    if name in observer.outputs or fold(name) in map(fold, observer.outcomes):
        raise _needs_outcome(repr(name))
    return name


def _needs_outcome(names: str) -> InputError:
    return InputError(
        f"The response comes before its trial's outcome, so its readout can't use {names}, which needs that "
        'outcome. If the response follows the outcome, use Estimate(timing="after") or Custom.'
    )


def _row(table: Array, previous: Array) -> Array:
    return table[previous.astype(int)]
