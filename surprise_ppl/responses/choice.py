"""Softmax choices, and the test of whether people choose among a bandit's arms or predict the outcome.

An argument that indexes a latent site may be the chosen arm, or a cue after which people predict the outcome.
It is the arm if it equals the response, and a cue if it is unrelated to the response. In between, the data
can't tell the two apart, so `Choice` must be told.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy.optimize import linear_sum_assignment

from surprise_ppl.data.names import as_list
from surprise_ppl.drivers.request import fixed
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.responses import base
from surprise_ppl.responses.base import RESPONSE, Arrays, ObserverInfo, Parameter, Pilot, Readout, Response
from surprise_ppl.responses.custom import Custom

_NEARLY_ALL = 0.9  # a share of the responses
_CLEAR_KAPPA, _CLEAR_Z = 0.4, 5.0  # Agreement is clear if Cohen's kappa, or its z-score, exceeds these.


@dataclass(frozen=True, kw_only=True)
class Choice(Response):
    """P(option k) = (1 − lapse)·softmax(logits)ₖ + lapse/options.

    The logit of k is inverse_temperature·valueₖ + biasₖ, plus `perseveration` if k was the last choice.
    The values come from the belief before the trial's outcome: each outcome's probability, or each arm's
    expected reward. Options count from 0, or are the outcome's own labels.

    Args:
        readout: The belief's "mean" or "mode"; any output's name; or a function of one trial, whose
            arguments are named after outputs and columns. A summary such as `p_mean` is that of the belief
            before the outcome. One number is the probability of option 1 of two. A learner's "mean" is its
            `values` for a choice among arms, and otherwise its `prediction`.
        arms: Whether the options are the arms of a bandit, each with its own element of the latent site.
            By default they are if the response feeds, or equals, one of the observer's arguments.
        perseveration: Added to the logit of the latest choice in the sequence. Missed trials are passed over.
        bias: A list with an entry for each option, or a mapping from some of them, reported as
            `bias_<option>`. One value is the bias to the second of two options. With more, one prior holds
            for each option after the first.
        offered: The columns that name the options on offer, if those change. A cell may be empty. The
            response is the option, not its place.
    """

    readout: base.ReadoutChoice = "mean"
    inverse_temperature: Parameter = None
    lapse: Parameter = None
    arms: bool | None = None
    perseveration: Parameter = None
    bias: Parameter | Sequence[Parameter] | Mapping[Any, Parameter] = None
    offered: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        base.require_readout(self.readout)
        self._require_within(0, math.inf, "inverse_temperature")
        self._require_within(0, 1, "lapse")
        if isinstance(self.bias, fixed | np.ndarray | jax.Array):
            vars(self)["bias"] = np.asarray(getattr(self.bias, "value", self.bias)).tolist()
        if not all(isinstance(name, str) for name in self.offers):
            raise InputError(f"`offered` must name columns, not be {self.offered!r}.")

    @property
    def parameters(self) -> dict[str, Parameter]:
        usual = {"inverse_temperature": self.inverse_temperature, "lapse": self.lapse}
        biases = {name: bias for name, (_, bias) in self._biases.items()}
        return usual | base.those_given(self, "perseveration") | biases

    @property
    def _biases(self) -> dict[str, tuple[Any, Parameter]]:
        """Each bias by its name, with the key or the position under which it was given."""
        if not isinstance(self.bias, Mapping | list | tuple):
            return {} if self.bias is None else {"bias": (1, self.bias)}
        pairs = self.bias.items() if isinstance(self.bias, Mapping) else enumerate(self.bias)
        # A slash would split the name into groups when the fit is saved.
        return {f"bias_{key}".replace("/", "_"): (key, bias) for key, bias in pairs}

    @property
    def offers(self) -> tuple[str, ...]:
        return tuple(as_list(() if self.offered is None else self.offered))

    def with_parameters(self, values: Mapping[str, Parameter]) -> Self:
        others = dict(values)
        biases = {key: others.pop(name, bias) for name, (key, bias) in self._biases.items()}
        if isinstance(self.bias, list | tuple):
            return replace(self, bias=[*biases.values()], **others)
        return replace(self, bias=biases if isinstance(self.bias, Mapping) else biases.get(1), **others)

    def _with_biases(self, options: Sequence[Any]) -> tuple[Self, tuple[tuple[str, int], ...]]:
        """Return the model with a parameter for each bias, and the position of each one's option."""
        model, names = self, list(map(str, options))
        if isinstance(self.bias, dist.Distribution) and len(options) > 2:
            model = replace(self, bias=dict.fromkeys(options[1:], self.bias))
        keys = {name: key for name, (key, _) in model._biases.items()}
        if isinstance(model.bias, Mapping):
            for key in set(map(str, keys.values())) - set(names):
                raise InputError(f"`bias` has {key!r}, which is not an option. {suggest(key, names)}")
            return model, tuple((name, names.index(str(key))) for name, key in keys.items())
        if "bias" in keys:
            suits = len(options) == 2 or not np.any(np.asarray(self.bias))
        else:
            suits = len(keys) in (0, len(options))
        if not suits:
            raise InputError(
                f"The options are {listed(options)}, so `bias` needs a list of {len(options)}, or a mapping "
                f"such as {{{options[-1]!r}: ...}}."
            )
        return model, tuple(keys.items())

    def _has_arms(self, observer: ObserverInfo) -> bool:
        return observer.chooses if self.arms is None else self.arms

    def _readout(self, observer: ObserverInfo) -> Readout:
        arms = self._has_arms(observer)
        if self.readout in base.STATISTICS and not arms:
            if observer.classes is None:
                raise InputError(
                    "The observer's outcomes are not classes, so there is nothing to choose among. For a "
                    "bandit give arms=True, and otherwise a `readout` that returns each option's value."
                )
            if self.readout == "mean" and observer.latents:
                return Readout((base.PREDICTION,))
        if self.readout == "mean" and not observer.latents and "mean" + base.BEFORE not in observer.before:
            usual = (base.VALUES, base.PREDICTION) if arms else (base.PREDICTION, base.VALUES)
            return Readout.of(base.learners_output(observer, *usual, "mean"), base.BEFORE, observer)
        return Readout.of(self.readout, base.BEFORE, observer)

    def inputs(self, observer: ObserverInfo) -> tuple[str, ...]:
        return self._readout(observer).inputs

    def resolve(self, observer: ObserverInfo, pilot: Pilot) -> tuple[Self, base.Scorer]:
        readout, arms = self._readout(observer), self._has_arms(observer)
        shape = readout.shape(pilot)
        if len(shape) > 1 or (arms and not shape and not callable(self.readout)):
            raise InputError(
                f"A choice needs one value for each option, but {readout.inputs[0]} has shape {shape}. "
                "Give a `readout` that returns them."
            )
        if not (arms or callable(self.readout)) and pilot.labels not in (None, observer.outcome_labels):
            raise InputError(
                f"The choices are {listed(pilot.labels or ())}, but the outcomes are "
                f"{listed(observer.outcome_labels or ()) or 'numbers'}. Make them match with `recode`."
            )
        options = shape[0] if shape else 2
        _require_options(pilot, options, observer.variable, arms)
        labels = pilot.labels or (None if arms else observer.outcome_labels)
        model, biases = self._with_biases(labels if labels and len(labels) == options else range(options))
        unit = 1.0 if not arms or readout.is_probability(observer) else 2 * observer.outcome_sd
        priors = {"inverse_temperature": base.log_normal(5 / unit, 1.25), "lapse": base.logit_normal(0.03, 1)}
        defaults = {name: priors[name] for name, value in self.parameters.items() if value is None}
        return replace(model, arms=arms).with_parameters(defaults), _Softmax(readout, biases)


def _require_options(pilot: Pilot, options: int, variable: str, arms: bool) -> None:
    codes, cure = list(range(1, options + 1)), ""
    if np.isin(pilot.given, codes).all():
        recoding = {variable: {code: code - 1 for code in codes}}
        setting = f"categories={ {variable: codes} }" if arms else f"recode={recoding}"
        cure = f" If the options count from 1, give sp.read_trials {setting}."
    whole = f"a whole number from 0 to {options - 1}"
    allowed = np.isin(pilot.responses, np.arange(options))
    pilot.require_range(allowed, f"A choice among {options} options must be {whole}", cure)
    if (offered := pilot.inputs.get(base.OFFERED)) is not None:
        if not (known := np.isin(offered, np.arange(-1, options)) | np.isnan(offered)).all():
            raise InputError(f"An option in `offered` must be {whole}, not {offered[~known][0]:g}.")
        pilot.require_range(
            (offered == pilot.responses[..., None]).any(axis=-1),
            "A choice must be one of the options that `offered` names on its trial",
        )


@dataclass(frozen=True)
class _Softmax(base.Scorer):
    readout: Readout
    biases: tuple[tuple[str, int], ...]  # each parameter, with its option
    discrete = True

    def _probabilities(self, inputs: Arrays, parameters: Arrays, previous: Array) -> Array:
        """Return each option's probability, with the options on the first axis."""
        values, lapse = self.readout(inputs), parameters["lapse"]
        values = jnp.stack([1 - values, values]) if values.ndim == 2 else jnp.moveaxis(values, -1, 0)
        logits, options = parameters["inverse_temperature"] * values, np.arange(len(values))[:, None, None]
        if "perseveration" in parameters:
            logits += parameters["perseveration"] * (previous == options)
        for name, option in self.biases:
            logits += parameters[name] * (options == option)
        if base.OFFERED in inputs:
            offered = (inputs[base.OFFERED] == options[..., None]).any(axis=-1)
            shares, lapses = jax.nn.softmax(logits, 0, offered), lapse * offered / offered.sum(axis=0)
        else:
            shares, lapses = jax.nn.softmax(logits, axis=0), lapse / len(values)
        return jnp.maximum((1 - lapse) * shares + lapses, jnp.finfo(shares.dtype).tiny)

    def prepare(self, responses: np.ndarray, previous: np.ndarray, scored: np.ndarray) -> Any:
        return responses, previous

    def log_density(self, inputs: Arrays, parameters: Arrays, prepared: Any) -> Array:
        responses, previous = prepared
        options = enumerate(self._probabilities(inputs, parameters, previous))
        return jnp.log(sum(jnp.where(responses == option, share, 0) for option, share in options))

    def draw(self, key: Array, inputs: Arrays, parameters: Arrays, past: base.Past) -> Array:
        # With no values, it guesses.
        logs = jnp.nan_to_num(jnp.log(self._probabilities(inputs, parameters, past.response)))
        return jax.random.categorical(key, logs, 0).astype(float)


class Arm(NamedTuple):
    """An argument of the observer that follows the response, as a bandit's arm does."""

    argument: str
    agreement: float = 1.0  # the share of responses that it equals
    recoded: bool = False  # whether it follows them only after the options are renamed


def find_arms(
    response: Response,
    observer: ObserverInfo,
    trials: pd.DataFrame,
    subjects: np.ndarray,
    place: Callable[[np.ndarray], str],
) -> list[Arm]:
    """Find the covariates that hold the response, and refuse a `Choice` that could mean two things.

    `trials` has the response and each covariate, as they were given. `subjects` numbers each row's subject,
    and `place` describes where flagged rows are.
    """
    found = [arm for name in observer.covariates if (arm := _arm(name, response, observer, trials, subjects))]
    if exact := [arm for arm in found if arm.agreement == 1]:
        return exact
    undecided = isinstance(response, Choice) and response.arms is None
    if not found:
        if undecided and observer.unfed_index:
            raise _not_linked(observer.unfed_index, "is 0 on every trial, since no column feeds it")
        return []
    arm = max(found, key=lambda arm: (not arm.recoded, arm.agreement))
    name, responses = arm.argument, trials[RESPONSE]
    if isinstance(response, Choice) and arm.recoded:
        raise _not_linked(name, "follows the response, but is coded differently")
    if undecided and set(responses.dropna()) <= set(observer.outcome_labels or range(observer.classes or 0)):
        differs = (trials[name] != responses) & trials[name].notna() & responses.notna()
        raise InputError(
            f"The observer's argument {name!r} follows the response, but differs from it at "
            f"{place(differs.to_numpy())}. If people choose among arms, give Choice(arms=True): the response "
            f"is scored, and {name!r} is learnt about. If {name!r} is a cue and people predict the outcome, "
            "give Choice(arms=False)."
        )
    return [arm]


def _arm(
    name: str, response: Response, observer: ObserverInfo, trials: pd.DataFrame, subjects: np.ndarray
) -> Arm | None:
    """Test whether one covariate agrees with the responses, exactly or beyond chance."""
    both = (trials[name].notna() & trials[RESPONSE].notna()).to_numpy()
    if not both.any():
        return None
    values, responses = trials[name][both], trials[RESPONSE][both]
    agreement, options, given = float((values == responses).mean()), set(values), set(responses)
    arm, is_index = Arm(name, agreement), name in observer.indices
    if agreement == 1 or (agreement >= _NEARLY_ALL and (is_index or len(options) > 1)):
        return arm
    # The responses may take one more value than the covariate, since it may be the code of a missed trial.
    if not (is_index and isinstance(response, Choice | Custom)) or len(given) > len(options) + 1:
        return None
    declared = isinstance(response, Choice) and response.arms
    if not declared and given <= set(observer.outcome_labels or ()) and not given <= options:
        return None
    chance = values.value_counts(normalize=True).mul(responses.value_counts(normalize=True)).sum()
    if agreement - chance > (1 - chance) * min(_CLEAR_KAPPA, _CLEAR_Z / math.sqrt(len(values))):
        return arm
    if _agrees_when_recoded(subjects[both], pd.factorize(values)[0], pd.factorize(responses)[0]):
        return arm._replace(recoded=True)
    return arm if declared and given <= options else None


def _agrees_when_recoded(subjects: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
    """Test Cohen's kappa under each subject's best pairing of the two sets of codes."""
    tables = np.zeros((subjects.max() + 1, first.max() + 1, second.max() + 1))
    np.add.at(tables, (subjects, first, second), 1)
    agreed = expected = 0.0
    for table in tables[np.unique(subjects)]:
        rows, columns = linear_sum_assignment(table, maximize=True)
        agreed += table[rows, columns].sum()
        expected += table.sum(axis=1)[rows] @ table.sum(axis=0)[columns] / table.sum()
    return agreed - expected > _CLEAR_KAPPA * (len(subjects) - expected)


def _not_linked(argument: str, cause: str) -> InputError:
    return InputError(
        f"The observer's argument {argument!r} {cause}. For a bandit, map both it and {RESPONSE!r} to the "
        "column of choices. If people predict the outcome, give Choice(arms=False)."
    )
