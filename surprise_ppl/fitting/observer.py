"""The observer inside a fit: its parameters, its run on the data, and its scan as a function of parameters.

This is the only part of fitting that knows how the drivers, rules and engines work.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import xarray as xr
from jax import Array

from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers import scan
from surprise_ppl.drivers.observe import Run
from surprise_ppl.drivers.request import Parameters, Request
from surprise_ppl.drivers.results import place_of
from surprise_ppl.drivers.sequences import as_dataset, from_mapping, read_sequences
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import LEAK, MIX, Reference
from surprise_ppl.errors import InputError, listed
from surprise_ppl.fitting.design_matrix import SUBJECT, Layout, levels_of, with_every_sequence, with_subjects
from surprise_ppl.fitting.population import Prior
from surprise_ppl.learner import find_class, parameters, ranges, requirement
from surprise_ppl.measures import MEASURES, available_measures
from surprise_ppl.model.graph import Graph
from surprise_ppl.model.program import Model, model_name, parameters_of
from surprise_ppl.plan import Plan, Setup
from surprise_ppl.responses import Response, base
from surprise_ppl.responses.base import BEFORE, LAST, PREVIOUS, RESPONSE, ObserverInfo
from surprise_ppl.rules import Bayes, Rule

type Owner = Literal["rule", "observer", "response"]
_RESERVED = (TRIAL, RESPONSE, "chain", "draw")


class Address(NamedTuple):
    owner: Owner
    argument: str


@dataclass(frozen=True)
class Candidate:
    """An observer, a rule and a response model, with one name for each of their parameters."""

    model: Model
    rule: Rule
    params: Mapping[str, Any]
    response: Response

    def __post_init__(self) -> None:
        if not isinstance(self.rule, Rule):
            raise InputError(f"`rule` must be a rule such as sp.rules.SMiLe(m=...), not {self.rule!r}.")
        if not isinstance(self.response, Response):
            raise InputError(
                f"`response` must be a response model such as sp.responses.Estimate(), not {self.response!r}."
            )
        if not isinstance(self.params, Mapping):
            raise InputError(f"`params` must map the model's arguments to values, not be {self.params!r}.")
        for name, prior in parameters(self.rule).items():
            if isinstance(prior, dist.Distribution):
                low, high = ranges(self.rule)[name]
                if base.limits(prior)[0] < low or base.limits(prior)[1] > high:
                    raise InputError(
                        f"{requirement(self.rule, name)}, but its prior, a {type(prior).__name__}, allows "
                        f"other values. Try {'LogNormal' if np.isinf(high) else 'Beta'}."
                    )

    @property
    def _groups(self) -> dict[Owner, Mapping[str, Any]]:
        return {"rule": parameters(self.rule), "observer": self.params, "response": self.response.parameters}

    @property
    def arguments(self) -> Mapping[str, Any]:
        """The arguments of the observer's function."""
        return parameters_of(self.model, self.params)

    @property
    def addresses(self) -> dict[str, Address]:
        """Each parameter by its name, which has its owner as a prefix where it would clash."""
        taken = [*parameters(self.rule), *self.arguments, *self.response.parameters]
        return {
            f"{owner}_{name}" if taken.count(name) > 1 or name in _RESERVED else name: Address(owner, name)
            for owner, group in self._groups.items()
            for name in group
        }

    @property
    def values(self) -> dict[str, Any]:
        groups = self._groups
        return {name: groups[owner][argument] for name, (owner, argument) in self.addresses.items()}

    @property
    def priors(self) -> dict[str, dist.Distribution]:
        return {name: value for name, value in self.values.items() if isinstance(value, dist.Distribution)}

    def with_values(self, values: Mapping[str, Any]) -> Candidate:
        new: dict[Owner, dict[str, Any]] = {owner: {} for owner in self._groups}
        for name, (owner, argument) in self.addresses.items():
            if name in values:
                new[owner][argument] = values[name]
        rule, response = replace(self.rule, **new["rule"]), self.response.with_parameters(new["response"])
        return Candidate(self.model, rule, {**self.params, **new["observer"]}, response)

    def read(self, data: Any, by: str | None) -> xr.Dataset:
        """Convert anything that `observe` takes to a Dataset with a dimension for subjects."""
        request = Request.of(self.model, Bayes(), None, None, "auto", "flat", "nats")
        dataset = from_mapping(data) if isinstance(data, Mapping) else as_dataset(request, data)
        return with_subjects(as_dataset(request, dataset), by)

    def for_data(self, dataset: xr.Dataset) -> Candidate:
        """Add the parameters that the data's labels need, such as a slope for each level."""
        response = self.response.with_levels(lambda n: None if n in MEASURES else levels_of(dataset, n))
        return replace(self, response=response)

    def own_options(self, options: Mapping[str, Any], rivals: Iterable[Candidate]) -> dict[str, Any]:
        """Remove from the options of `fit` any parameters that only this candidate's rivals have."""
        foreign = {name for rival in rivals for name in rival.addresses} - self.addresses.keys()
        return {
            key: {name: setting for name, setting in value.items() if name not in foreign}
            if key in ("pooling", "effects", "spreads") and isinstance(value, Mapping)
            else value
            for key, value in options.items()
        }


def rule_named(name: str) -> type[Rule]:
    return find_class(Rule, name)


class Options(NamedTuple):
    by: str | None = SUBJECT
    engine: EngineChoice = "auto"
    reference: Reference = "flat"
    seed: int = 0


class Observer:
    """A candidate's observer, with a value for every parameter, set up to run on the data."""

    def __init__(self, candidate: Candidate, dataset: xr.Dataset, options: Options) -> None:
        by, (_, engine, reference, seed) = options.by or SUBJECT, options
        request = Request.of(
            candidate.model, candidate.rule, candidate.params, None, engine, reference, "nats", seed
        )
        _refuse_sweeps(request.parameters)
        run = Run(request, read_sequences(request, with_every_sequence(dataset, by)))
        _refuse_sweeps(run.request.parameters, run.sequences.sizes)
        self._run, sequences, program = run, run.sequences, run.plan.program
        self.layout = Layout(sequences.dataset, run.sizes, by)
        self.columns = sequences.columns  # the column that feeds each argument
        self.labels = sequences.categories  # the labels of each argument that takes them
        self.outcome = next(name for name in program.observation_arguments if name in self.columns)
        others = [name for name in self.columns if name not in (*program.observation_arguments, PREVIOUS)]
        self._covariates = tuple(name for name in others if not sequences.event_dims[name])
        self.integer_covariates = [n for n in self._covariates if program.arguments[n].kind == "integer"]
        self.info = self._info()

    def _info(self) -> ObserverInfo:
        run, plan, program, dataset = (
            self._run,
            self._run.plan,
            self._run.plan.program,
            self.layout.dataset,
        )
        probabilities = [
            f"{site.name}_{statistic}"
            for site in program.latents
            for statistic in base.STATISTICS
            if site.kind in (dist.Beta, dist.Dirichlet)
        ]
        binary = program.observed[0].kind in (dist.BernoulliProbs, dist.BernoulliLogits)
        through = {site.name: program.observed_through(site) for site in program.observed}
        outcomes = pd.Series(run.sequences.trials[self.outcome].values.ravel(), dtype=float)
        return ObserverInfo(
            outputs=tuple(available_measures(program.latents)),
            columns=tuple(map(str, (*dataset.variables, *dataset.dims, *run.batch.trials))),
            latents=tuple(site.name for site in program.latents),
            by_previous=[s.name for s in program.latents if s.batch_shape and PREVIOUS in plan.data],
            probabilities=probabilities + [base.PREDICTION] * binary,
            periods=self._periods(),
            drifts=plan.needs.asks(LEAK, MIX),
            outcomes=[site if site in names else names[0] for site, names in through.items() if names],
            outcome_sd=float(np.nan_to_num(outcomes.std())) or 1.0,
            outcome_labels=self.labels.get(self.outcome),
            classes=program.classes,
            conditions=program.arguments_of(program.observed),
            covariates=self._covariates,
            indices=[name for name in self._covariates if self._could_index(name)],
            unfed_index=self._unfed_index(),
        )

    def _periods(self) -> dict[str, float]:
        setup = self._run.batch.setup(np.flatnonzero(~self.layout.padding.all(axis=1))[:1])
        periods = {name: float(turn.ravel()[0]) for name, turn in self._run.plan.periods(setup).items()}
        return periods | {name.removesuffix(BEFORE) + LAST: turn for name, turn in periods.items()}

    def _could_index(self, name: str) -> bool:
        program, values = self._run.plan.program, self.cells(name)[0]
        coded = program.arguments[name].kind != "real" or name in self.labels
        is_flag = set(np.unique(values[~np.isnan(values)])) == {0, 1}
        return (coded or is_flag) and sum(math.prod(site.shape) for site in program.latents) > 1

    def _unfed_index(self) -> str | None:
        """A bandit whose arm keeps its default of 0 would pass for a task of predicting the outcome."""
        program, request = self._run.plan.program, self._run.request
        indexed = self.integer_covariates or PREVIOUS in program.arguments
        if indexed or not any(site.batch_shape for site in program.latents):
            return None
        given = {*program.arguments, *request.parameters.observer, *request.parameters.static}
        defaults = {name: p.default for name, p in request.signature.items() if name not in given}
        return next((name for name, value in defaults.items() if type(value) is int and value == 0), None)

    @property
    def attributes(self) -> dict[str, str]:
        request, engine = self._run.request, self._run.plan.engine
        names = {"model": model_name(request.model), "rule": type(request.rule).__name__}
        return names | {"engine": engine.name, "reference": request.reference}

    def cells(self, name: str) -> tuple[np.ndarray, list[Any] | None]:
        """Return an argument or a column as (sequence, trial, …) numbers, and any labels they stand for."""
        if rows := self._run.batch.trials.get(name):
            source = self._run.plan.previous_of or name if name == PREVIOUS else name
            return rows.values[rows.rows].astype(float), self.labels.get(source)
        return self.layout.encoded(self.layout.column(name, "The response model reads", self.info.outputs))

    def place(self, flags: np.ndarray) -> str:
        """Say where the first of the flagged cells is, and how many more there are."""
        dims = self.layout.dims
        position = dict(
            zip(dims, map(int, np.unravel_index(flags.argmax(), tuple(dims.values()))), strict=True)
        )
        trial, more = position.pop(TRIAL), flags.sum() - 1
        steps = place_of(self._run.request, self._run.sequences, position, trial)
        return ", ".join(steps) + (f", and {more:,} more like it" if more else "")

    def aligned(self, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Broadcast numbers and DataArrays to (sequence, 1), as the observer's own parameters are."""
        parameters = Parameters.of(Bayes(), values).aligned(self._run.sequences.coordinates(), ())
        if parameters.static:
            raise InputError(f"The response's {listed(parameters.static)} must be a number or a prior.")
        _refuse_sweeps(parameters, self.layout.sizes)
        rows = {name: varying.rows(self.layout.sizes) for name, varying in parameters.observer.items()}
        return {name: values[index, None].astype(float) for name, (values, index) in rows.items()}

    def run(self, inputs: tuple[str, ...], fitted: Mapping[Address, Prior]) -> tuple[dict[str, Any], Scan]:
        """Compute those `inputs` that come from outputs. Also return a scan that does so at other values."""
        run = self._run
        outputs = [output for name in inputs for output in base.outputs_behind(name, self.info.outputs)]
        run.plan = run.sequences.plan(run.request, outputs or ["shannon"])
        values = base.inputs_from(run.collect(), inputs)
        plan = run.plan.differentiable()
        trials = {n: r.take() for n, r in run.batch.trials.items() if n != scan.PADDING_FLAG}
        return values, Scan(run.batch.setup(), trials, tuple(fitted.values()), tuple(fitted), plan, inputs)


def _refuse_sweeps(parameters: Parameters, dims: Iterable[str] | None = None) -> None:
    for name, varying in (*parameters.rule.items(), *parameters.observer.items()):
        if varying.swept or (dims is not None and set(varying.dims) - set(dims)):
            raise InputError(
                f"{name} can't be swept here. Give a number, a prior, a DataArray over the data's own "
                "dimensions, or a vector in sp.fixed."
            )


class State(NamedTuple):
    """What the observer carries from one trial to the next, when it is run a trial at a time."""

    setup: Setup
    belief: Any
    previous: Mapping[str, Array]  # the last outcome, if the model takes `previous`
    last: Mapping[str, Array]  # the inputs that summarise the belief as the last trial left it


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scan:
    """The response model's inputs, as a differentiable function of the observer's fitted parameters.

    Those parameters are standardised values with the axes (parameter, sequence).
    """

    setup: Setup
    trials: Mapping[str, Array]  # (trial, …, sequence)
    priors: tuple[Prior, ...]
    addresses: tuple[Address, ...] = jax.tree.static()
    plan: Plan = jax.tree.static()
    inputs: tuple[str, ...] = jax.tree.static()

    def outputs(self, standard: Array) -> dict[str, Array]:
        return base.inputs_from(
            scan.run_whole(self.plan, self._setup_at(standard), self.trials)[0], self.inputs
        )

    def _setup_at(self, standard: Array) -> Setup:
        of_rule, arguments = dict[str, Array](), dict(self.setup.arguments)
        for (owner, name), prior, values in zip(self.addresses, self.priors, standard, strict=True):
            (of_rule if owner == "rule" else arguments)[name] = prior.natural(values)
        return self.setup._replace(parameters={**self.setup.parameters, **of_rule}, arguments=arguments)

    @property
    def is_fast(self) -> bool:
        """Whether the engine has closed forms, and so runs all sequences at once."""
        return self.plan.cost.batched

    @property
    def is_stochastic(self) -> bool:
        return self.plan.is_sampled

    def select(self, sequences: Array, reseed: Array) -> Scan:
        """Keep some of the sequences, and add `reseed` to the engine's seed."""
        parts = self.setup.arguments, self.setup.parameters, self.trials
        arguments, rule, trials = jax.tree.map(lambda leaf: leaf[..., sequences], parts)
        setup = self.setup._replace(arguments=arguments, parameters=rule, seed=self.setup.seed + reseed)
        return replace(self, setup=setup, trials=trials)

    def stronger(self) -> Scan | None:
        """Return the scan with more resources for the same kind of engine, if there can be more."""
        plan = self.plan.stronger()
        return (
            replace(self, plan=plan)
            if plan and plan.attributes["engine"] == self.plan.attributes["engine"]
            else None
        )

    # The next methods run one trial at a time. `data` is that trial's slice of `trials`, and `generated`
    # names the arguments whose values come from an environment instead.

    def init(self, standard: Array, generated: Iterable[str]) -> State:
        setup, first = self._setup_at(standard), {name: values[0] for name, values in self.trials.items()}
        previous = {PREVIOUS: first[PREVIOUS]} if self.plan.previous_of else {}
        state = State(setup, scan.init(self.plan, setup)[0], previous, {})
        lagged = [name for name in self.inputs if len(base.outputs_behind(name, self.plan.outputs)) > 1]
        return state._replace(last=base.inputs_from(self.predict(state, first, generated), lagged))

    def predict(self, state: State, data: Mapping[str, Array], generated: Iterable[str]) -> dict[str, Array]:
        """Return what is known before the outcome, as (sequence, 1, …)."""
        unknown = {name: jnp.full_like(data[name], jnp.nan) for name in generated}
        previous = {name: jnp.moveaxis(values, -1, 0)[:, None] for name, values in state.previous.items()}
        return {**previous, **self._advance(state, {**data, **state.previous, **unknown})[1], **state.last}

    def update(self, state: State, data: Mapping[str, Array], generated: Mapping[str, Array]) -> State:
        """Learn from a trial whose generated values are (sequence, …)."""
        data = {**data, **state.previous, **{name: jnp.moveaxis(v, 0, -1) for name, v in generated.items()}}
        belief, outputs = self._advance(state, data)
        previous = {PREVIOUS: data[self.plan.previous_of]} if self.plan.previous_of else {}
        return State(state.setup, belief, previous, {n: outputs[n.removesuffix(LAST)] for n in state.last})

    def _advance(self, state: State, data: Mapping[str, Array]) -> tuple[Any, dict[str, Array]]:
        trials = {name: values[None] for name, values in data.items()}
        belief, (outputs, _) = scan.advance(self.plan, state.setup, state.belief, trials)
        return belief, {name: jnp.moveaxis(values, -1, 0) for name, values in outputs.items()}


def operations_on(
    name: str, function: Callable[[Mapping[str, Any]], Any], inputs: Mapping[str, Any]
) -> set[str]:
    """Name the JAX primitives that a function applies to one of its inputs. "index" is a cast to integers."""
    graph, _ = Graph.of(jax.make_jaxpr(lambda values: function({**inputs, name: values}))(inputs[name]))
    return graph.operations_on(graph.inputs[0]) - {"result"}
