"""A candidate and people's responses, checked against each other by one run at the priors' medians."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import xarray as xr
from jax.experimental import checkify

from surprise_ppl.data import encode, fold
from surprise_ppl.data.names import TRIAL
from surprise_ppl.errors import InputError, listed
from surprise_ppl.fitting.design_matrix import SUBJECT, Effects, Term, require_fitted, terms_of
from surprise_ppl.fitting.observer import Address, Candidate, Observer, Options, operations_on
from surprise_ppl.fitting.population import Fitted, Prior
from surprise_ppl.responses import Choice, Response, base
from surprise_ppl.responses.base import OFFERED, RESPONSE, Pilot, RangeError, Scorer
from surprise_ppl.responses.choice import Arm, find_arms

PREDICTS_OUTCOME = "predicts_outcome"  # `simulate` sets this attribute on choices that are not arms.


class Behaviour:
    """The observer's scan, and each variable of responses. Cells are (sequence, trial, variable).

    `only` leaves out all variables but one, and `chooses` says that an environment makes what is observed
    from it. `by_trial` has the terms that make parameters change from trial to trial.
    """

    def __init__(
        self,
        candidate: Candidate,
        dataset: xr.Dataset,
        options: Options,
        only: str | None = None,
        chooses: bool = False,
        by_trial: Mapping[str, list[Term]] | None = None,
    ) -> None:
        self.candidate, self._by_trial = candidate.for_data(dataset), by_trial or {}
        self.priors = priors = {name: Prior.of(name, prior) for name, prior in self.candidate.priors.items()}
        subjects, medians = dataset[options.by or SUBJECT], {}
        for name, prior in priors.items():
            medians[name] = xr.full_like(subjects, prior.natural(0.0), float)
            if self._by_trial.get(name):  # It changes a little, so that the observer refuses if it can't.
                nudged = prior.natural(1e-3 * (np.arange(dataset.sizes[TRIAL]) > 0))
                medians[name] = xr.zeros_like(medians[name]) + xr.DataArray(np.asarray(nudged), dims=TRIAL)
        self.observer = Observer(self.candidate.with_values(medians), dataset, options)
        self.layout, models = self.observer.layout, self.candidate.responses
        variables = [only] if only else sorted(models)
        self.parts = [ResponseData(name, models[name], self.observer, chooses) for name in variables]

        sources = dict.fromkeys(source.name for part in self.parts for source in part.from_outputs.values())
        outputs, self.scan = self.observer.run(tuple(sources), *self.fitted(""))
        for part in self.parts:
            part.check(outputs, chooses)
        self.candidate = replace(self.candidate, response=models | {p.variable: p.model for p in self.parts})
        addresses = self.candidate.addresses
        self.priors = {
            name: priors.get(name) or Prior.of(name, prior)
            for name, prior in self.candidate.priors.items()
            if addresses[name].variable in ("", *variables)
        }
        self.responses = np.stack([part.responses for part in self.parts], axis=-1)
        self.scored = np.stack([part.scored for part in self.parts], axis=-1)

    def fitted(self, variable: str) -> tuple[Fitted, tuple[Address, ...]]:
        """Return the fitted parameters of one variable's response model or, given "", of the observer."""
        addresses = self.candidate.addresses
        own = {name: prior for name, prior in self.priors.items() if addresses[name].variable == variable}
        return Fitted.of(own, self._by_trial), tuple(addresses[name] for name in own)

    def terms(self, effects: Effects | None, covariates: Effects | None) -> dict[str, list[Term]]:
        """Return the terms of each fitted parameter, beside its baseline."""
        require_fitted(effects or {}, self.priors, "effects")
        require_fitted(covariates or {}, self.priors, "covariates")
        outcomes = self.observer.cells(self.observer.outcome)[0].reshape(*self.layout.padding.shape, -1)
        needed = {part.variable: part.scored if part.scored.any() else part.usable for part in self.parts}
        needed[""] = self.scored.any(axis=-1) | ~np.isnan(outcomes).all(axis=-1)
        variables = {name: address.variable for name, address in self.candidate.addresses.items()}
        return {
            name: terms_of(name, effects or {}, covariates or {}, self.layout, needed[variables[name]])
            for name in self.priors
        }


class Source(NamedTuple):
    """The output or the column from which an input is made."""

    name: str
    lag: int


class ResponseData:
    """One variable of responses, with its model and that model's inputs. `check` completes it."""

    def __init__(self, variable: str, model: Response, observer: Observer, chooses: bool) -> None:
        self.variable, self.model, self.observer, self.layout = variable, model, observer, observer.layout
        self.arms = self._find_arms()
        chosen = tuple(arm.argument for arm in self.arms)
        self.info = observer.info._replace(variable=variable, chosen=chosen, chooses=chooses or bool(chosen))
        self.sources = {str(name): self._source(name) for name in model.inputs(self.info)}
        self.from_outputs = {
            name: source
            for name, source in self.sources.items()
            if name not in model.indicators and base.outputs_behind(source.name, self.info.outputs)
        }
        self.responses, self.labels = self._read_responses()
        self.columns, self._input_labels = self._read_columns()

    def check(self, outputs: Mapping[str, np.ndarray], chooses: bool) -> None:
        inputs = self.columns | {
            n: base.delayed(outputs[s.name], s.lag) for n, s in self.from_outputs.items()
        }
        self.usable = ~self.layout.padding  # the cells in which the response model has all its inputs
        for values in inputs.values():
            self.usable = self.usable & np.isfinite(values).reshape(*self.usable.shape, -1).all(axis=-1)
        outcomes = self.observer.cells(self.observer.outcome)[0]
        if chooses and not self.usable.any() and np.isnan(outcomes).all():
            # What is read depends on outcomes that the environment has yet to make.
            self.usable, inputs = ~self.layout.padding, jax.tree.map(np.nan_to_num, inputs)
        if not self.usable.any():
            raise InputError(f"The response model reads {listed(inputs)}, which no trial has values for.")

        self.scored = self.usable & ~np.isnan(self.responses)
        previous = pd.DataFrame(self.responses).ffill(axis=1).shift(axis=1).to_numpy()
        self.pilot = Pilot(inputs, np.where(self.usable, self.responses, np.nan), previous, self.labels)
        try:
            if np.isinf(self.responses).any():
                raise RangeError("A response must be finite", np.isinf(self.responses))
            self.model, self.scorer = self._resolve()
        except RangeError as error:
            first, place = self.responses[error.flags][0], self.observer.place(error.flags)
            shown = repr(self.labels[int(first)]) if self.labels else f"{first:.12g}"
            where = "" if self.variable == RESPONSE else f" in {self.variable!r}"
            raise InputError(f"{error}. Found {shown}{where} at {place}.{error.cure}") from None

        self.fixed = self.observer.aligned(
            {name: value for name, value in self.model.parameters.items() if not base.is_prior(value)}
        )
        # Missing responses get a valid placeholder, so that neither values nor gradients are NaN.
        placeholder = np.quantile(self.pilot.given, 0.5, method="lower") if self.scored.any() else 1.0
        filled = np.where(self.scored, self.responses, placeholder)
        self.prepared = self.scorer.prepare(filled, previous, self.scored)
        self._require_indices_in_range()
        for name in self._input_labels.keys() - set(self.indices):
            self._require_labels_as_codes(name, self._input_labels[name])
        if self.model.centre:
            self._refuse_between_subject_predictors()

    @property
    def needs_environment(self) -> bool:
        return self.info.chooses or (isinstance(self.model, Choice) and bool(self.model.arms))

    @property
    def answered(self) -> np.ndarray:
        """The cells that have a response or, in data with no responses, those that could have one."""
        return self.scored if self.scored.any() else self.usable

    @property
    def filled_inputs(self) -> dict[str, np.ndarray]:
        """The pilot's inputs, with those of the first usable cell wherever a cell is not usable."""
        return {
            n: np.where(self.usable.T, v.T, v[self.usable][0].T[..., None, None]).T
            for n, v in self.pilot.inputs.items()
        }

    def _source(self, name: str) -> Source:
        """A column that is really named like a lag is taken as it is."""
        name = str(self.model.indicators.get(name, [name])[0])
        exists = name in self.info.outputs or fold(name) in map(fold, self.info.columns)
        return Source(name, 0) if exists else Source(*base.split_lag(name))

    def _resolve(self) -> tuple[Response, Scorer]:
        """Columns are real numbers, except the fewest that the model needs as integers, to index with."""
        pilot, errors = self.pilot, []
        numbers = {name: np.nan_to_num(pilot.inputs[name]) for name in self.columns}
        whole = [name for name, values in numbers.items() if (values == np.floor(values)).all()]
        for size in range(len(whole) + 1):
            for self.indices in itertools.combinations(whole, size):
                integers = {name: numbers[name].astype(int) for name in self.indices}
                self.pilot = pilot._replace(inputs={**pilot.inputs, **integers})
                try:
                    return self.model.resolve(self.info, self.pilot)
                except (TypeError, IndexError) as error:
                    errors.append(error)
        raise errors[0]

    def _find_arms(self) -> list[Arm]:
        layout, response, columns = self.layout, self.model, self.observer.columns
        if self.variable not in layout.dataset:
            return []
        fed = [Arm(argument) for argument, column in columns.items() if column == self.variable]
        declared = response.arms if isinstance(response, Choice) else None
        if declared is False or (not declared and layout.dataset[self.variable].attrs.get(PREDICTS_OUTCOME)):
            return fed
        sources = {name: columns[name] for name in self.observer.info.covariates} | {RESPONSE: self.variable}
        cells = {
            name: layout.cells(layout.dataset[column].variable).ravel() for name, column in sources.items()
        }
        trials = pd.DataFrame(cells).astype(object)
        trials = trials.mask((trials == "") | layout.padding.reshape(-1, 1))
        subjects = np.repeat(layout.subject_of, layout.padding.shape[1])
        found = find_arms(response, self.observer.info, trials, subjects, self.observer.place)
        return list(dict.fromkeys(fed + found))

    def _read_responses(self) -> tuple[np.ndarray, list[Any] | None]:
        """Responses that name arms or outcomes are numbered as the observer numbers those."""
        layout, outcome_labels = self.layout, self.info.outcome_labels
        if self.variable not in layout.dataset:
            return np.full(layout.padding.shape, np.nan), self._offered_labels()
        column = layout.dataset[self.variable]
        if self.arms and not self.arms[0].recoded:
            column = column.assign_attrs(categories=self.observer.labels.get(self.arms[0].argument))
        elif outcome_labels and not self.info.chooses:
            given = set(pd.Series(column.values.ravel()).dropna()) - {""}
            if given <= set(outcome_labels):
                column = column.assign_attrs(categories=outcome_labels)
        codes, labels = layout.encoded(column)
        return np.where(layout.padding, np.nan, codes), labels

    def _offered_labels(self) -> list[Any] | None:
        """With no responses to say what the options are, the columns that offer them do."""
        found = [encode(self.layout.column(name, "`offered` names"))[1] or [] for name in self.model.offers]
        if not (options := {label for labels in found for label in labels}):
            return None
        known = [*self.observer.labels.values(), *found, sorted(options, key=str)]
        return next(labels for labels in known if options <= set(labels))

    def _read_columns(self) -> tuple[dict[str, np.ndarray], dict[str, list[Any]]]:
        """Return the inputs that come from the data, and the labels of those that hold codes."""
        inputs, labels, indicators = {}, {}, self.model.indicators
        for name, (column, lag) in self.sources.items():
            if name not in self.from_outputs:
                is_own = lag and fold(column) == fold(self.variable)
                values, levels = (self.responses, self.labels) if is_own else self.observer.cells(column)
                if levels and name in indicators:
                    values = np.where(np.isnan(values), np.nan, values == levels.index(indicators[name][1]))
                elif levels:
                    labels[name] = levels
                inputs[name] = base.delayed(values, lag)
        return inputs | ({OFFERED: self._read_offers()} if self.model.offers else {}), labels

    def _read_offers(self) -> np.ndarray:
        places = []
        for name in self.model.offers:
            column = self.layout.column(name, "`offered` names").assign_attrs(categories=self.labels)
            codes, labels = self.layout.encoded(column)
            if labels != self.labels:
                raise InputError(f"{name!r} offers {listed(labels or ())}, but the choices are numbers.")
            places.append(codes.reshape(*codes.shape[:2], -1))
        empty = np.isnan(offered := np.concatenate(places, axis=-1))
        return np.where(empty & ~empty.all(axis=-1, keepdims=True), -1, offered)

    def _log_density(self, inputs: Mapping[str, Any]) -> Any:
        """The log-likelihood at arbitrary parameters, for seeing what the model does with its inputs."""
        parameters = dict.fromkeys(self.model.parameters, np.full((len(self.usable), 1), 0.5))
        return self.scorer.log_density(inputs, parameters, self.prepared)

    def _require_indices_in_range(self) -> None:
        """JAX would silently take the nearest element."""
        checked = checkify.checkify(self._log_density, checkify.index_checks)
        if self.indices and jax.jit(checked)(self.filled_inputs)[0].get():
            raise InputError(
                f"The response model uses {listed(self.indices)} as an index, but some value is out of "
                "range. Indices count from 0. Number other codes with `categories` in sp.read_trials."
            )

    def _require_labels_as_codes(self, name: str, labels: list[Any]) -> None:
        """Labels reach a response model as 0, 1, …, which it may only compare or use as an index."""
        uses, inputs = operations_on(name, self._log_density, self.pilot.inputs), self.filled_inputs
        holds = f"{name} holds the labels {listed(labels)}, which reach the response model as 0, 1 and so on"
        # JAX finds a number unequal to any text without tracing it, which leaves the input unused.
        if not uses or (len(labels) > 2 and uses - {"eq", "ne", "index"}):
            raise InputError(
                f"{holds}, in that order. They are neither amounts nor text there. Write `{name} == 0` to "
                f"test for {labels[0]!r}, or `values[{name}]` to look a value up."
            )

        def at(value: float) -> np.ndarray:
            return jax.jit(self._log_density)({**inputs, name: np.full(inputs[name].shape, float(value))})

        for code, label in enumerate(labels if uses <= {"eq", "ne"} else ()):
            if (
                isinstance(label, int | float)
                and label != code
                and not np.array_equal(at(label), at(np.inf), True)
            ):
                raise InputError(
                    f"{holds}, so `{name} == {label}` does not test for the label {label}. Write "
                    f"`jnp.array({labels})[{name}] == {label}`."
                )

    def _refuse_between_subject_predictors(self) -> None:
        sequences, trials = np.nonzero(self.answered)
        for name, values in self.columns.items():
            cells, column = pd.Series(values[sequences, trials]), self.sources[name].name
            if cells.groupby(self.layout.subject_of[sequences]).nunique().max() == 1 < cells.nunique():
                raise InputError(
                    f"The predictor {column!r} differs only between subjects, so nothing is left of it once "
                    f"it is centred on each subject's mean. For groups use effects={{'intercept': "
                    f"{column!r}}}, and otherwise centre=False with complete pooling of its slope."
                )
