"""A candidate and people's data, checked against each other by one run at typical values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data import encode
from surprise_ppl.drivers.batching.batch import Batch
from surprise_ppl.drivers.batching.sinks import Arrays
from surprise_ppl.drivers.labelling import place_of
from surprise_ppl.drivers.parameters import Parameters
from surprise_ppl.drivers.plan import Request
from surprise_ppl.drivers.sequences import Sequences, read_sequences
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import Reference
from surprise_ppl.engines.model.trial import PREVIOUS, Trial
from surprise_ppl.errors import InputError, listed
from surprise_ppl.fitting.arms import Link, find_links
from surprise_ppl.fitting.candidate import Candidate
from surprise_ppl.fitting.priors import Prior
from surprise_ppl.fitting.sheet import SUBJECT, Sheet, with_every_sequence, with_subjects
from surprise_ppl.measures import available_measures
from surprise_ppl.responses import Choice, Response
from surprise_ppl.responses.base import RESPONSE, Observer, Pilot, RangeError, Scorer
from surprise_ppl.responses.readouts import BEFORE, LAST, read, sources
from surprise_ppl.rules import Bayes, Rule


class Options(NamedTuple):
    by: str | None
    engine: EngineChoice
    reference: Reference
    seed: int

    def request(self, candidate: Candidate) -> Request:
        model, rule, params = candidate.model, candidate.rule, candidate.params
        return Request.of(model, rule, params, None, self.engine, self.reference, "nats", self.seed)


@dataclass(frozen=True)
class Behaviour:
    candidate: Candidate  # with the response model's defaults filled in
    priors: Mapping[str, Prior]
    batch: Batch  # at the priors' medians
    sheet: Sheet
    observer: Observer
    links: list[Link]
    pilot: Pilot
    responses: np.ndarray
    usable: np.ndarray  # where the response model has all that it reads
    scorer: Scorer
    fixed: Mapping[str, np.ndarray]  # the response model's other parameters, by sequence

    @classmethod
    def of(
        cls, candidate: Candidate, dataset: xr.Dataset, options: Options, chooses: bool = False
    ) -> Behaviour:
        by, candidate = options.by or SUBJECT, candidate.for_data(dataset)
        priors = {name: Prior.of(name, prior) for name, prior in candidate.priors.items()}
        medians = {
            name: xr.full_like(dataset[by], prior.natural(0.0), float) for name, prior in priors.items()
        }
        request = options.request(candidate.with_values(medians))
        _refuse_sweeps(request.parameters)
        sequences, plan, constants = read_sequences(request, with_every_sequence(dataset, by))
        batch = Batch.of(request, (sequences, plan, constants), "auto", None)
        _refuse_sweeps(batch.request.parameters, sequences)
        sheet = Sheet(sequences.dataset, batch.sizes, by)
        links = find_links(batch, sheet, candidate.response)
        observer = _observer(batch, sheet, links, chooses)

        inputs, input_labels, usable = _inputs(batch, sheet, candidate.response, observer)
        responses, labels = _responses(batch, sheet, observer, links)
        previous = pd.DataFrame(responses).ffill(axis=1).shift(axis=1).to_numpy()
        pilot = Pilot(inputs, input_labels, np.where(usable, responses, np.nan), previous, labels)
        try:
            if np.isinf(responses).any():
                raise RangeError("A response must be finite", np.isinf(responses))
            candidate = replace(candidate, response=candidate.response.settled(observer, pilot))
        except RangeError as error:
            raise _placed(error, batch, responses) from None
        priors = {name: priors.get(name) or Prior.of(name, prior) for name, prior in candidate.priors.items()}
        scorer = candidate.response.scorer(observer, pilot)
        behaviour = cls(
            candidate,
            priors,
            batch,
            sheet,
            observer,
            links,
            pilot,
            responses,
            usable,
            scorer,
            _fixed(candidate, batch),
        )
        if candidate.response.centres_inputs:
            _refuse_constant_columns(behaviour)
        return behaviour

    @property
    def needs_environment(self) -> bool:
        response = self.candidate.response
        return self.observer.chooses or (isinstance(response, Choice) and bool(response.arms))

    @property
    def answered(self) -> np.ndarray:
        """Where there is a response or, in data that have none, where there could be one."""
        return self.scored if self.scored.any() else self.usable

    @property
    def scored(self) -> np.ndarray:
        return ~np.isnan(self.pilot.responses)


def read_data(candidate: Candidate, data: Any, options: Options) -> xr.Dataset:
    request = Request.of(
        candidate.model, Bayes(), None, None, "auto", options.reference, "nats", options.seed
    )
    return with_subjects(request, data, options.by)


def _inputs(
    batch: Batch, sheet: Sheet, response: Response, observer: Observer
) -> tuple[dict[str, np.ndarray], dict[str, list[Any]], np.ndarray]:
    """Their values and labels, and the cells that have them all. The batch is left computing just those."""
    names, inputs, labels = response.inputs(observer), {}, dict[str, list[Any]]()
    for name in names:
        if name in response.indicators:
            column, level = response.indicators[name]
            codes, levels = labelled_cells(batch, sheet, column)
            inputs[name] = np.where(np.isnan(codes), np.nan, codes == levels.index(level))
        elif not sources(name, observer.outputs):
            inputs[name], levels = labelled_cells(batch, sheet, name)
            labels |= {name: levels} if levels else {}
    outputs = [output for name in names for output in sources(name, observer.outputs)]
    batch.plan = batch.request.with_outputs(batch.plan, outputs or ["shannon"])
    inputs |= read(names, batch.collect(Arrays))
    usable = ~sheet.padding
    for values in inputs.values():
        usable = usable & np.isfinite(values).reshape(*usable.shape, -1).all(axis=-1)
    if not usable.any():
        raise InputError(f"The response model reads {listed(names)}, which no trial has values for.")
    return inputs, labels, usable


def _refuse_constant_columns(behaviour: Behaviour) -> None:
    """Centring leaves nothing of a column that differs only between subjects, so its slope is its prior."""
    sequences, trials = np.nonzero(behaviour.answered)
    for name, values in behaviour.pilot.inputs.items():
        cells = pd.Series(values[sequences, trials])
        within = cells.groupby(behaviour.sheet.subject_of[sequences]).nunique().max()
        if within == 1 < cells.nunique() and not sources(name, behaviour.observer.outputs):
            column = behaviour.candidate.response.indicators.get(name, [name])[0]
            raise InputError(
                f"The predictor {column!r} differs only between subjects, so nothing is left of it once "
                f'it is centred on each subject\'s mean. For groups use effects={{"intercept": {column!r}}}, '
                "and otherwise centre=False with complete pooling of its slope."
            )


def _refuse_sweeps(parameters: Parameters, sequences: Sequences | None = None) -> None:
    for name, varying in (*parameters.rule.items(), *parameters.observer.items()):
        if varying.swept or (sequences and set(varying.dims) - set(sequences.sizes)):
            raise InputError(
                f"{name} can't be swept here. Give a number, a prior, a DataArray over the data's own "
                "dimensions, or a vector in sp.fixed."
            )


def _fixed(candidate: Candidate, batch: Batch) -> dict[str, np.ndarray]:
    addresses = candidate.addresses
    fitted = {addresses[name].argument for name in candidate.priors if addresses[name].owner == "response"}
    values = {name: value for name, value in candidate.response.parameters.items() if name not in fitted}
    parameters = Parameters.of(Bayes(), values).aligned(batch.sequences.coordinates(), ())
    if parameters.static:
        raise InputError(f"The response's {listed(parameters.static)} must be a number or a prior.")
    _refuse_sweeps(parameters, batch.sequences)
    rows = {name: varying.rows(batch.sizes) for name, varying in parameters.observer.items()}
    return {name: values[of_lane, None].astype(float) for name, (values, of_lane) in rows.items()}


def _observer(batch: Batch, sheet: Sheet, links: list[Link], chooses: bool) -> Observer:
    plan, sequences, periods = batch.plan, batch.sequences, {}
    if plan.periods:
        setup = batch.lanes.setup(np.flatnonzero(~sheet.padding.all(axis=1))[:1])
        model = Trial(plan.program, setup.constants, setup.arguments).model
        periods = {name: float(model.value(slot).ravel()[0]) for name, slot in plan.periods.items()}
        periods |= {name.removesuffix(BEFORE) + LAST: turn for name, turn in periods.items()}
    observation = next(name for name in plan.program.observation_arguments if name in sequences.columns)
    outcomes = pd.Series(sequences.trials[observation].values.ravel(), dtype=float)
    return Observer(
        plan,
        tuple(available_measures(plan.program.latents)),
        tuple(map(str, (*sheet.dataset.variables, *sheet.dataset.dims, *batch.lanes.trials))),
        tuple(link.argument for link in links),
        chooses or bool(links),
        type(batch.request.rule).prepare is not Rule.prepare,
        periods,
        float(np.nan_to_num(outcomes.std())) or 1.0,
        sequences.categories.get(observation),
    )


def labelled_cells(batch: Batch, sheet: Sheet, name: str) -> tuple[np.ndarray, list[Any]]:
    """An argument or a column as numbers, and the labels that they stand for, if any."""
    if rows := batch.lanes.trials.get(name):
        source = batch.plan.previous_of or name if name == PREVIOUS else name
        return rows.values[rows.of_lane].astype(float), batch.sequences.categories.get(source, [])
    column = sheet.column(name, "The response model reads", available_measures(batch.plan.program.latents))
    codes, labels = encode(column)
    return sheet.cells(xr.Variable(column.dims, codes)).astype(float), labels or []


def column_cells(batch: Batch, sheet: Sheet, name: str) -> np.ndarray:
    return labelled_cells(batch, sheet, name)[0]


def _responses(
    batch: Batch, sheet: Sheet, observer: Observer, links: list[Link]
) -> tuple[np.ndarray, list[Any] | None]:
    """Responses that name arms or outcomes are numbered as the observer numbers those."""
    if RESPONSE not in sheet.dataset:
        return np.full(sheet.padding.shape, np.nan), None
    column = sheet.dataset[RESPONSE]
    if links and not links[0].recoded:
        column = column.assign_attrs(categories=batch.sequences.categories.get(links[0].argument))
    elif observer.outcome_labels and not observer.chooses:
        given = set(pd.Series(column.values.ravel()).dropna()) - {""}
        if given <= set(observer.outcome_labels):
            column = column.assign_attrs(categories=observer.outcome_labels)
    codes, labels = encode(column)
    return np.where(sheet.padding, np.nan, sheet.cells(xr.Variable(column.dims, codes))), labels


def _placed(error: RangeError, batch: Batch, responses: np.ndarray) -> InputError:
    lane, trial = np.argwhere(error.flags)[0]
    position = dict(zip(batch.sizes, np.unravel_index(lane, tuple(batch.sizes.values())), strict=True))
    place = ", ".join(place_of(batch.request, batch.sequences, position, int(trial)))
    others = f", and {more:,} more like it" if (more := error.flags.sum() - 1) else ""
    return InputError(f"{error}. Found {responses[lane, trial]:.12g} at {place}{others}.")
