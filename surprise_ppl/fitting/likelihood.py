"""The likelihood of people's responses: checking a candidate against the data, and then scoring them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jax import Array
from jax.lax import optimization_barrier

from surprise_ppl.errors import InputError, listed
from surprise_ppl.fitting.design_matrix import SUBJECT
from surprise_ppl.fitting.observer import Candidate, Observer, Options, operations_on
from surprise_ppl.fitting.population import Population, Prior
from surprise_ppl.responses import Choice
from surprise_ppl.responses.base import RESPONSE, Pilot, RangeError, Scorer, outputs_behind
from surprise_ppl.responses.choice import Arm, find_arms

PREDICTS_OUTCOME = "predicts_outcome"  # `simulate` sets this attribute on choices that are not arms.


class Behaviour:
    """A candidate and people's data, checked against each other by one run at the priors' medians.

    `chooses` says that an environment makes what is observed from each response.
    """

    def __init__(
        self, candidate: Candidate, dataset: xr.Dataset, options: Options, chooses: bool = False
    ) -> None:
        candidate = candidate.for_data(dataset)
        priors = {name: Prior.of(name, prior) for name, prior in candidate.priors.items()}
        subjects = dataset[options.by or SUBJECT]
        medians = {name: xr.full_like(subjects, prior.natural(0.0), float) for name, prior in priors.items()}
        self.candidate, self.observer = candidate, Observer(candidate.with_values(medians), dataset, options)
        self.layout = self.observer.layout
        self.arms = self._find_arms()
        chosen = tuple(arm.argument for arm in self.arms)
        self.info = self.observer.info._replace(chosen=chosen, chooses=chooses or bool(chosen))

        names, addresses = candidate.response.inputs(self.info), candidate.addresses
        columns, input_labels = self._read_columns(names)
        learning = {addresses[n]: prior for n, prior in priors.items() if addresses[n].owner != "response"}
        outputs, self.scan = self.observer.run(names, learning)
        inputs = columns | outputs
        self.usable = ~self.layout.padding  # the cells in which the response model has all its inputs
        for values in inputs.values():
            self.usable = self.usable & np.isfinite(values).reshape(*self.usable.shape, -1).all(axis=-1)
        if (
            chooses
            and not self.usable.any()
            and np.isnan(self.observer.cells(self.observer.outcome)[0]).all()
        ):
            # What is read depends on outcomes that the environment has yet to make.
            self.usable, inputs = ~self.layout.padding, jax.tree.map(np.nan_to_num, inputs)
        if not self.usable.any():
            raise InputError(f"The response model reads {listed(names)}, which no trial has values for.")

        self.responses, labels = self._read_responses()
        self.scored = self.usable & ~np.isnan(self.responses)
        previous = pd.DataFrame(self.responses).ffill(axis=1).shift(axis=1).to_numpy()
        self.pilot = Pilot(inputs, np.where(self.usable, self.responses, np.nan), previous, labels)
        try:
            if np.isinf(self.responses).any():
                raise RangeError("A response must be finite", np.isinf(self.responses))
            response, self.scorer = candidate.response.resolve(self.info, self.pilot)
        except RangeError as error:
            first = self.responses[error.flags][0]
            raise InputError(f"{error}. Found {first:.12g} at {self.observer.place(error.flags)}.") from None

        self.candidate = replace(candidate, response=response)
        self.priors = {n: priors.get(n) or Prior.of(n, prior) for n, prior in self.candidate.priors.items()}
        fitted = {a.argument: n for n, a in self.candidate.addresses.items() if a.owner == "response"}
        self.response_priors = {arg: self.priors[n] for arg, n in fitted.items() if n in self.priors}
        self.fixed = self.observer.aligned(
            {name: value for name, value in response.parameters.items() if name not in self.response_priors}
        )
        # Missing responses get a valid placeholder, so that neither values nor gradients are NaN.
        placeholder = np.quantile(self.pilot.given, 0.5, method="lower") if self.scored.any() else 1.0
        self.prepared = self.scorer.prepare(np.where(self.scored, self.responses, placeholder), previous)
        for name, levels in input_labels.items():
            self._require_labels_as_codes(name, levels)
        if response.centre:
            self._refuse_between_subject_predictors(columns)

    @property
    def needs_environment(self) -> bool:
        response = self.candidate.response
        return self.info.chooses or (isinstance(response, Choice) and bool(response.arms))

    @property
    def answered(self) -> np.ndarray:
        """The cells that have a response or, in data with no responses, those that could have one."""
        return self.scored if self.scored.any() else self.usable

    def column_behind(self, name: str) -> str:
        """Name the column of which an input indicates one level. Any other input keeps its name."""
        return self.candidate.response.indicators.get(name, [name])[0]

    def _find_arms(self) -> list[Arm]:
        layout, response, columns = self.layout, self.candidate.response, self.observer.columns
        if RESPONSE not in layout.dataset:
            return []
        fed = [Arm(argument) for argument, column in columns.items() if column == RESPONSE]
        declared = response.arms if isinstance(response, Choice) else None
        if declared is False or (not declared and layout.dataset[RESPONSE].attrs.get(PREDICTS_OUTCOME)):
            return fed
        sources = {name: columns[name] for name in self.observer.info.covariates} | {RESPONSE: RESPONSE}
        cells = {
            name: layout.cells(layout.dataset[column].variable).ravel() for name, column in sources.items()
        }
        trials = pd.DataFrame(cells).astype(object)
        trials = trials.mask((trials == "") | layout.padding.reshape(-1, 1))
        subjects = np.repeat(layout.subject_of, layout.padding.shape[1])
        found = find_arms(response, self.observer.info, trials, subjects, self.observer.place)
        return list(dict.fromkeys(fed + found))

    def _read_columns(self, names: tuple[str, ...]) -> tuple[dict[str, np.ndarray], dict[str, list[Any]]]:
        """Return the inputs that come from the data, and the labels of those that hold codes."""
        inputs, labels, indicators = {}, {}, self.candidate.response.indicators
        for name in names:
            if name in indicators or not outputs_behind(name, self.info.outputs):
                inputs[name], levels = self.observer.cells(self.column_behind(name))
                if levels and name in indicators:
                    matches = inputs[name] == levels.index(indicators[name][1])
                    inputs[name] = np.where(np.isnan(inputs[name]), np.nan, matches)
                elif levels:
                    labels[name] = levels
        return inputs, labels

    def _read_responses(self) -> tuple[np.ndarray, list[Any] | None]:
        """Responses that name arms or outcomes are numbered as the observer numbers those."""
        layout, outcome_labels = self.layout, self.info.outcome_labels
        if RESPONSE not in layout.dataset:
            return np.full(layout.padding.shape, np.nan), None
        column = layout.dataset[RESPONSE]
        if self.arms and not self.arms[0].recoded:
            column = column.assign_attrs(categories=self.observer.labels.get(self.arms[0].argument))
        elif outcome_labels and not self.info.chooses:
            given = set(pd.Series(column.values.ravel()).dropna()) - {""}
            if given <= set(outcome_labels):
                column = column.assign_attrs(categories=outcome_labels)
        codes, labels = layout.encoded(column)
        return np.where(layout.padding, np.nan, codes), labels

    def _require_labels_as_codes(self, name: str, labels: list[Any]) -> None:
        """Labels reach a response model as 0, 1, …, which it may only compare or use as an index."""
        parameters = dict.fromkeys(self.candidate.response.parameters, np.ones((len(self.usable), 1)))
        uses = operations_on(
            name, lambda inputs: self.scorer.log_density(inputs, parameters, self.prepared), self.pilot.inputs
        )
        # JAX finds a number unequal to any text without tracing it, which leaves the input unused.
        if not uses or (len(labels) > 2 and uses - {"eq", "ne", "index"}):
            raise InputError(
                f"{name} holds the labels {listed(labels)}, which reach the response model as 0, 1 and so "
                f"on, in that order. They are neither amounts nor text there. Write `{name} == 0` to test "
                f"for {labels[0]!r}, or `values[{name}.astype(int)]` to look a value up."
            )

    def _refuse_between_subject_predictors(self, columns: Mapping[str, np.ndarray]) -> None:
        sequences, trials = np.nonzero(self.answered)
        for name, values in columns.items():
            cells, column = pd.Series(values[sequences, trials]), self.column_behind(name)
            if cells.groupby(self.layout.subject_of[sequences]).nunique().max() == 1 < cells.nunique():
                raise InputError(
                    f"The predictor {column!r} differs only between subjects, so nothing is left of it once "
                    f"it is centred on each subject's mean. For groups use effects={{'intercept': "
                    f"{column!r}}}, and otherwise centre=False with complete pooling of its slope."
                )


class Outputs(Protocol):
    """The observer's scan, or a table that interpolates it."""

    def outputs(self, standard: Array) -> dict[str, Array]:
        """Map standardised values, (parameter, sequence), to inputs, (sequence, trial, …)."""


class _Centring(NamedTuple):
    weights: Any  # each cell's weight in its subject's mean
    subject_of: Any

    def __call__(self, values: Array) -> Array:
        sums = optimization_barrier(jnp.where(self.weights > 0, self.weights * values, 0)).sum(axis=1)
        return values - jax.ops.segment_sum(sums, self.subject_of, len(sums))[self.subject_of, None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Likelihood:
    """The log-likelihood of standardised values, (parameter, sequence), with the response model's last.

    The optimisation barriers stop XLA from fusing, and so repeating, work that many trials share.
    """

    observer: Outputs
    pilot_inputs: Mapping[str, Any]  # These hold a finite placeholder wherever a cell is not usable.
    usable: Any
    counted: Any  # the responses that are fitted
    centring: _Centring | None
    prepared: Any
    previous: Any
    fixed: Mapping[str, Any]
    priors: tuple[Prior, ...]  # those of the response model
    arguments: tuple[str, ...] = jax.tree.static()
    scorer: Scorer = jax.tree.static()

    @classmethod
    def of(cls, behaviour: Behaviour, counted: np.ndarray) -> Likelihood:
        layout, usable, pilot = behaviour.layout, behaviour.usable, behaviour.pilot
        counts = np.maximum(layout.by_subject(behaviour.answered), 1)
        centring = _Centring(behaviour.answered / counts[layout.subject_of, None], layout.subject_of)
        likelihood = cls(
            behaviour.scan,
            {name: np.where(_expanded(usable, v), v, v[usable][0]) for name, v in pilot.inputs.items()},
            usable,
            counted,
            centring if behaviour.candidate.response.centre else None,
            behaviour.prepared,
            pilot.previous,
            behaviour.fixed,
            tuple(behaviour.response_priors.values()),
            tuple(behaviour.response_priors),
            behaviour.scorer,
        )
        return jax.device_put(likelihood)

    def inputs(self, standard: Array, outputs: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Return what the response model reads. The observer is run, unless its `outputs` are given."""
        learning, masking = standard[: len(standard) - len(self.priors)], (self.pilot_inputs, self.usable)
        if outputs is not None:
            outputs = _masked(outputs, *masking)
        elif len(learning):
            outputs = _outputs(self.observer, *masking, learning)
        inputs = {**self.pilot_inputs, **(outputs or {})}
        return {name: self.centring(values) for name, values in inputs.items()} if self.centring else inputs

    def parameters(self, standard: Array) -> dict[str, Array]:
        """Return the response model's parameters on their own scales."""
        fitted = zip(self.arguments, self.priors, standard[len(standard) - len(self.priors) :], strict=True)
        natural = {name: prior.natural(values)[:, None] for name, prior, values in fitted}
        return {**self.fixed, **optimization_barrier(natural)}

    def pointwise(self, standard: Array, outputs: Mapping[str, Array] | None = None) -> Array:
        return self.scorer.log_density(
            self.inputs(standard, outputs), self.parameters(standard), self.prepared
        )

    def pointwise_or_draw(self, standard: Array, draw: Array, key: Array) -> Array:
        """Score each response or, if `draw`, draw it given the real ones before it."""
        given = self.inputs(standard), self.parameters(standard)
        return jax.lax.cond(
            draw,
            lambda: self.scorer.draw(key, *given, self.previous),
            lambda: self.scorer.log_density(*given, self.prepared),
        )


def by_subject(likelihood: Likelihood, population: Population, coefficients: Array) -> Array:
    """Return each subject's log-likelihood, plus the part of their log prior that is not Gaussian."""
    cells = likelihood.pointwise(population.by_sequence(coefficients))
    sequences = optimization_barrier(jnp.where(likelihood.counted, cells, 0)).sum(axis=1)
    subjects = jax.ops.segment_sum(sequences, population.subject_of, len(coefficients))
    return subjects + population.log_prior_ratio(coefficients)


def _expanded(values: Any, like: Any) -> Any:
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def _masked(outputs: Mapping[str, Array], placeholders: Mapping[str, Array], usable: Array) -> Any:
    return {name: jnp.where(_expanded(usable, v), v, placeholders[name]) for name, v in outputs.items()}


@jax.custom_jvp
def _outputs(observer: Outputs, placeholders: Mapping[str, Array], usable: Array, standard: Array) -> Any:
    return _masked(observer.outputs(standard), placeholders, usable)


@_outputs.defjvp
def _outputs_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """A sequence depends only on its own few parameters, so a forward pass for each gives the Jacobian.

    That stores no history, and costs a fraction of reverse mode through the scan.
    """
    observer, placeholders, usable, standard = primals

    def along(direction: Array) -> Any:
        seed = jnp.broadcast_to(direction[:, None], standard.shape)
        return jax.jvp(lambda v: _masked(observer.outputs(v), placeholders, usable), (standard,), (seed,))

    if len(standard) == 1:
        outputs, slopes = jax.tree.map(lambda values: values[None], along(jnp.ones(1)))
    else:
        outputs, slopes = jax.lax.map(along, jnp.eye(len(standard)))
    changes = jax.tree.map(lambda slope: (slope * _expanded(tangents[-1], slope)).sum(axis=0), slopes)
    return jax.tree.map(lambda values: values[0], outputs), changes
