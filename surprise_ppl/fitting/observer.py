"""The observer inside a fit: its parameters, its run on the data, and its scan as a function of parameters.

This is the only part of fitting that knows the drivers. An observer is any learner, Bayesian or not.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError, listed
from surprise_ppl.fitting.design_matrix import SUBJECT, Layout, levels_of, with_every_sequence, with_subjects
from surprise_ppl.fitting.population import Fitted
from surprise_ppl.learner import (
    Learner,
    address,
    fold_params,
    named_arguments,
    parameters,
    ranges,
    requirement,
    with_fields,
    with_parameters,
)
from surprise_ppl.measures import BELIEFS, MEASURES, MeasureFunction, name_of
from surprise_ppl.model.graph import Graph
from surprise_ppl.model.program import Model, model_name
from surprise_ppl.plan import Plan, Setup
from surprise_ppl.responses import Response, base
from surprise_ppl.responses.base import BEFORE, LAST, PREDICTION, PREVIOUS, RESPONSE, VALUES, ObserverInfo
from surprise_ppl.rules import Bayes, Rule

type Owner = Literal["rule", "learner", "observer", "response"]
type Responses = Response | Mapping[str, Response]
_RESERVED = (TRIAL, RESPONSE, "chain", "draw")


class Address(NamedTuple):
    owner: Owner
    argument: str
    variable: str = ""  # the variable of the data that a response model explains


@dataclass(frozen=True)
class Candidate:
    """A model and its rule, or a learner, with a response model. Each of their parameters has one name."""

    model: Model | Learner
    rule: Rule
    params: Mapping[str, Any]
    response: Responses

    def __post_init__(self) -> None:
        several = self.response if isinstance(self.response, Mapping) else {RESPONSE: self.response}
        if not (several and all(isinstance(n, str) and isinstance(r, Response) for n, r in several.items())):
            raise InputError(
                "`response` must be a response model such as sp.responses.Estimate(), or map variables of "
                f"the data to such models, not be {self.response!r}."
            )
        vars(self).update(response=dict(several))
        if not isinstance(self.params, Mapping):
            raise InputError(f"`params` must map the model's arguments to values, not be {self.params!r}.")
        model, params = fold_params(self.model, self.params)
        vars(self).update(model=model, params=params)
        self._blank_request()
        for name, prior in parameters(self.part).items():
            if isinstance(prior, dist.Distribution):
                low, high = ranges(self.part)[name]
                if base.limits(prior)[0] < low or base.limits(prior)[1] > high:
                    raise InputError(
                        f"{requirement(self.part, name)}, but its prior, a {type(prior).__name__}, allows "
                        f"other values. Try {'LogNormal' if np.isinf(high) else 'Beta'}."
                    )

    @property
    def part(self) -> Rule | Learner:
        """The rule or the learner, whose fields are parameters."""
        return self.model if isinstance(self.model, Learner) else self.rule

    @property
    def owner(self) -> Owner:
        return "learner" if isinstance(self.model, Learner) else "rule"

    @property
    def keywords(self) -> dict[str, Any]:
        """The candidate as `fit` and `simulate` take it."""
        return {"model": self.model, "rule": self.rule, "params": self.params, "response": self.response}

    @property
    def responses(self) -> dict[str, Response]:
        """Each response model by its variable, in the order given."""
        assert isinstance(self.response, dict)
        return self.response

    @property
    def measures(self) -> list[MeasureFunction]:
        names = [*parameters(self.part), *self.params]
        return [measure for response in self.responses.values() for measure in response.measures(names)]

    def _blank_request(self) -> Request:
        """A request with no values in it, which checks the parts and knows their arguments."""

        def blank(part: Any) -> Any:
            has_fields = isinstance(part, Rule | Learner)
            return with_parameters(part, dict.fromkeys(parameters(part), 0.0)) if has_fields else part

        return Request.of(blank(self.model), blank(self.rule), None, None, "auto", "flat", "nats")

    @property
    def _groups(self) -> dict[tuple[Owner, str], Mapping[str, Any]]:
        """The parameters of each owner and variable. Variables are sorted, so their order doesn't matter."""
        groups: dict[tuple[Owner, str], Mapping[str, Any]] = {
            (self.owner, ""): parameters(self.part),
            ("observer", ""): self.params,
        }
        return groups | {("response", n): self.responses[n].parameters for n in sorted(self.responses)}

    @cached_property
    def arguments(self) -> list[str]:
        """The arguments of the model and its rule, or of the learner."""
        return list(dict.fromkeys([*self._blank_request().arguments, *self.params]))

    @property
    def addresses(self) -> dict[str, Address]:
        """Each parameter by its name, which has its variable or owner as a prefix where it would clash."""
        taken = [*parameters(self.part), *self.arguments]
        for response in self.responses.values():
            taken += {*response.parameters, *(response.optional if len(self.responses) > 1 else ())}
        addresses = {}
        for (owner, variable), group in self._groups.items():
            for name in group:
                clashes = taken.count(name) > 1 or name in _RESERVED
                addresses[f"{variable or owner}_{name}" if clashes else name] = Address(owner, name, variable)
        return addresses

    @property
    def values(self) -> dict[str, Any]:
        groups = self._groups
        return {name: groups[a.owner, a.variable][a.argument] for name, a in self.addresses.items()}

    def has(self, name: str) -> bool:
        """Whether this names a parameter, an effect or a slope on one, or one option's share of a bias."""
        return name in self.addresses or any(
            name.startswith(f"{own}_")
            and (name.endswith(("_effect", "_slope")) or address.argument == "bias")
            for own, address in self.addresses.items()
        )

    @property
    def priors(self) -> dict[str, dist.Distribution]:
        return {name: value for name, value in self.values.items() if isinstance(value, dist.Distribution)}

    def with_values(self, values: Mapping[str, Any]) -> Candidate:
        new: dict[tuple[Owner, str], dict[str, Any]] = {key: {} for key in self._groups}
        for name, (owner, argument, variable) in self.addresses.items():
            if name in values:
                new[owner, variable][argument] = values[name]
        part: Any = with_fields(self.part, new[self.owner, ""])
        model, rule = (part, self.rule) if isinstance(part, Learner) else (self.model, part)
        responses = {name: own.with_parameters(new["response", name]) for name, own in self.responses.items()}
        return Candidate(model, rule, {**self.params, **new["observer", ""]}, responses)

    def read(self, data: Any, by: str | None) -> xr.Dataset:
        """Convert anything that `observe` takes to a Dataset with a dimension for subjects."""
        request = self._blank_request()
        dataset = from_mapping(data) if isinstance(data, Mapping) else as_dataset(request, data)
        return with_subjects(as_dataset(request, dataset), by, self.responses)

    def for_data(self, dataset: xr.Dataset) -> Candidate:
        """Add the parameters that the data's labels need, such as a slope for each level."""

        def levels(variable: str, name: str) -> base.Levels | None:
            return None if base.split_lag(name)[0] in MEASURES else levels_of(dataset, name, variable)

        responses = {name: own.with_levels(partial(levels, name)) for name, own in self.responses.items()}
        return replace(self, response=responses)

    def own_options(self, options: Mapping[str, Any], rivals: Collection[Candidate]) -> dict[str, Any]:
        """Remove from the options of `fit` any parameters that only this candidate's rivals have."""
        if self.owner == "learner" and any(rival.owner == "rule" for rival in rivals):
            options = {key: value for key, value in options.items() if key != "engine"}

        def is_own(name: str) -> bool:
            return self.has(name) or not any(rival.has(name) for rival in rivals)

        return {
            key: {name: setting for name, setting in value.items() if is_own(name)}
            if key in ("pooling", "effects", "covariates", "spreads") and isinstance(value, Mapping)
            else value
            for key, value in options.items()
        }


class Options(NamedTuple):
    by: str | None = SUBJECT
    engine: EngineChoice = "auto"
    reference: Reference = "flat"
    seed: int = 0


class Observer:
    """A candidate's observer, with a value for every parameter, set up to run on the data."""

    def __init__(self, candidate: Candidate, dataset: xr.Dataset, options: Options) -> None:
        by, (_, engine, reference, seed) = options.by or SUBJECT, options
        self._measures = {name_of(function): function for function in candidate.measures}
        outputs = [*self._measures.values()] or None
        request = Request.of(
            candidate.model, candidate.rule, candidate.params, outputs, engine, reference, "nats", seed, True
        )
        _refuse_sweeps(request.parameters)
        run = Run(request, read_sequences(request, with_every_sequence(dataset, by, candidate.responses)))
        _refuse_sweeps(run.request.parameters, run.sequences.sizes)
        self._run, sequences, plan = run, run.sequences, run.plan
        self._data = {n: r for n, r in run.batch.trials.items() if n not in run.request.parameters.observer}
        self._program = plan.programs[0]  # It is the model or the learner, and only a model has sites.
        self.layout = Layout(sequences.dataset, run.sizes, by)
        self.columns = sequences.columns  # the column that feeds each argument
        self.labels = sequences.categories  # the labels of each argument that takes them
        self.outcome = next(name for name in plan.outcomes if name in self.columns)
        others = [name for name in self.columns if name not in (*plan.outcomes, PREVIOUS)]
        self._covariates = tuple(name for name in others if not sequences.event_dims[name])
        self.integer_covariates = [n for n in self._covariates if plan.arguments[n].kind == "integer"]
        self.info = self._info()

    def _info(self) -> ObserverInfo:
        run, plan, program, dataset = self._run, self._run.plan, self._program, self.layout.dataset
        through = {site.name: program.observed_through(site) for site in program.observed}
        observed = [site if site in names else names[0] for site, names in through.items() if names]
        outcomes = pd.Series(run.sequences.trials[self.outcome].values.ravel(), dtype=float)
        classes, probabilities = (
            self._classes_of_model() if program.sites else self._classes_of_data(outcomes)
        )
        return ObserverInfo(
            outputs=(*plan.available, *self._measures),
            before=self._before_outcome(),
            measures=tuple(self._measures.values()),
            columns=tuple(map(str, (*dataset.variables, *dataset.dims, *self._data))),
            latents=tuple(site.name for site in program.latents),
            by_previous=[s.name for s in program.latents if s.batch_shape and PREVIOUS in plan.data],
            probabilities=probabilities,
            periods=self._periods(),
            drifts=plan.drifts,
            outcomes=observed or plan.outcomes,
            outcome_sd=float(np.nan_to_num(outcomes.std())) or 1.0,
            outcome_labels=self.labels.get(self.outcome),
            classes=classes,
            covariates=self._covariates,
            indices=[name for name in self._covariates if self._could_index(name)],
            unfed_index=self._unfed_index(),
        )

    def _classes_of_model(self) -> tuple[int | None, list[str]]:
        """How many classes the outcome has, if it has any, and the outputs that are probabilities."""
        sites = [site.name for site in self._program.latents if site.kind in (dist.Beta, dist.Dirichlet)]
        binary = self._program.observed[0].kind in (dist.BernoulliProbs, dist.BernoulliLogits)
        summaries = [f"{site}_{statistic}" for site in sites for statistic in base.STATISTICS]
        return self._program.classes, summaries + [PREDICTION] * binary

    def _classes_of_data(self, outcomes: pd.Series) -> tuple[int | None, list[str]]:
        """A learner declares no likelihood, so it is taken to predict classes if its outcomes are codes."""
        seen, labels = set(outcomes.dropna().unique()), self.labels.get(self.outcome)
        if len(labels) == 2 if labels else seen and seen <= {0, 1}:
            return 2, [PREDICTION, VALUES]
        options = max(self._size_of(PREDICTION), self._size_of(VALUES) * (PREDICTION not in self._own))
        return (len(labels) if labels else options if options > 1 and seen <= {*range(options)} else None), []

    @property
    def _own(self) -> list[str]:
        return self._run.plan.available

    def _size_of(self, output: str) -> int:
        """How many numbers a learner's output has on each trial."""
        if output not in self._own:
            return 0
        return math.prod(self._run.sequences.plan(self._run.request, [output]).measures[0].shape)

    @cached_property
    def _has_elements(self) -> bool:
        """Whether the observer holds several values, among which an index could choose."""
        if sites := self._program.latents:
            return sum(math.prod(site.shape) for site in sites) > 1
        return max(map(self._size_of, self._run.plan.before_outcome), default=0) > 1

    def _before_outcome(self) -> dict[str, list[str]]:
        """A user's measure is known before the outcome if all that it takes is."""
        before = self._run.plan.before_outcome
        later = {BELIEFS, *self._run.plan.outcomes, *self._own, *self._measures} - before.keys()
        for name, function in self._measures.items():
            if later.isdisjoint(taken := named_arguments(function)):
                before[name] = [read for one in taken for read in before.get(one, [one])]
                later.discard(name)
        return before

    def _periods(self) -> dict[str, float]:
        setup = self._run.batch.setup(np.flatnonzero(~self.layout.padding.all(axis=1))[:1])
        periods = {name: float(turn.ravel()[0]) for name, turn in self._run.plan.periods(setup).items()}
        return periods | {name.removesuffix(BEFORE) + LAST: turn for name, turn in periods.items()}

    def _could_index(self, name: str) -> bool:
        values = self.cells(name)[0]
        coded = self._run.plan.arguments[name].kind != "real" or name in self.labels
        is_flag = set(np.unique(values[~np.isnan(values)])) == {0, 1}
        return (coded or is_flag) and self._has_elements

    def _unfed_index(self) -> str | None:
        """A bandit whose arm keeps its default of 0 would pass for a task of predicting the outcome."""
        program, request = self._program, self._run.request
        indexed = self.integer_covariates or PREVIOUS in program.arguments
        plated = any(site.batch_shape for site in program.latents) or not program.sites
        if indexed or not (plated and self._has_elements):
            return None
        given = {*program.arguments, *request.parameters.observer, *request.parameters.static}
        defaults = {name: p.default for name, p in request.signature.items() if name not in given}
        return next((name for name, value in defaults.items() if type(value) is int and value == 0), None)

    @property
    def attributes(self) -> dict[str, str]:
        request, kind, computed = self._run.request, type(self._run.request.part), self._run.plan.attributes
        names = {"model": model_name(request.model), "rule": kind.__name__, "rule_address": address(kind)}
        return names | {name: computed[name] for name in ("engine", "reference") if name in computed}

    def cells(self, name: str) -> tuple[np.ndarray, list[Any] | None]:
        """Return an argument or a column as (sequence, trial, …) numbers, and any labels they stand for."""
        if rows := self._data.get(name):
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
        """Broadcast numbers and DataArrays to (sequence, 1 or trial), as the observer's parameters are."""
        parameters = Parameters.of(Bayes(), values).aligned(self._run.sequences.coordinates(), ())
        if parameters.static:
            raise InputError(f"The response's {listed(parameters.static)} must be a number or a prior.")
        _refuse_sweeps(parameters, self.layout.sizes)
        rows = {name: varying.rows(self.layout.sizes) for name, varying in parameters.observer.items()}
        return {
            name: values[index].reshape(len(index), -1).astype(float)
            for name, (values, index) in rows.items()
        }

    def run(
        self, inputs: tuple[str, ...], fitted: Fitted, addresses: tuple[Address, ...]
    ) -> tuple[dict[str, Any], Scan]:
        """Compute those `inputs` that come from outputs. Also return a scan that does so at other values."""
        run = self._run
        outputs = [output for name in inputs for output in base.outputs_behind(name, self.info.outputs)]
        asked: list[Any] = [
            *self._measures.values(),
            *(name for name in outputs if name not in self._measures),
        ]
        run.plan = run.sequences.plan(run.request, asked or self._own[:1])
        values = base.inputs_from(run.collect(), inputs)
        plan = run.plan.differentiable()
        trials = {n: r.take() for n, r in run.batch.trials.items() if n != scan.PADDING_FLAG}
        return values, Scan(run.batch.setup(), trials, fitted, addresses, plan, inputs)


def _refuse_sweeps(parameters: Parameters, dims: Iterable[str] | None = None) -> None:
    for name, varying in (*parameters.rule.items(), *parameters.observer.items()):
        if varying.swept or (dims is not None and set(varying.dims) - {*dims, TRIAL}):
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

    Those parameters are standardised values with the axes (slot, sequence).
    """

    setup: Setup
    trials: Mapping[str, Array]  # (trial, …, sequence)
    fitted: Fitted
    addresses: tuple[Address, ...] = jax.tree.static()
    plan: Plan = jax.tree.static()
    inputs: tuple[str, ...] = jax.tree.static()

    def outputs(self, standard: Array) -> dict[str, Array]:
        at = self.at(standard)
        return base.inputs_from(scan.run_whole(self.plan, at.setup, at.trials)[0], self.inputs)

    def at(self, standard: Array) -> Scan:
        """Return the scan with these values in place of the pilot's."""
        of_rule, arguments, trials = (
            dict(self.setup.parameters),
            dict(self.setup.arguments),
            dict(self.trials),
        )
        for (owner, name, _), values in zip(self.addresses, self.fitted.natural(standard), strict=True):
            (arguments if owner == "observer" else of_rule)[name] = values[:, 0]
            if values.shape[1] > 1:
                trials[name if owner == "observer" else scan.parameter_entry(name)] = values.T
        return replace(
            self, setup=self.setup._replace(parameters=of_rule, arguments=arguments), trials=trials
        )

    @property
    def is_fast(self) -> bool:
        """Whether all sequences run at once, as they do for a learner or an engine with closed forms."""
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

    def init(self, generated: Iterable[str]) -> State:
        setup, first = self.setup, {name: values[0] for name, values in self.trials.items()}
        previous = {PREVIOUS: first[PREVIOUS]} if self.plan.previous_of else {}
        state = State(setup, scan.init(self.plan, setup)[0], previous, {})
        lagged = [name for name in self.inputs if len(base.outputs_behind(name, self.plan.outputs)) > 1]
        return state._replace(last=base.inputs_from(self.predict(state, first, generated), lagged))

    def predict(self, state: State, data: Mapping[str, Array], generated: Iterable[str]) -> dict[str, Array]:
        """Return what is known before the outcome, as (sequence, 1, …)."""
        unknown = {name: jnp.full_like(data[name], jnp.nan) for name in generated}
        previous = {name: jnp.moveaxis(values, -1, 0)[:, None] for name, values in state.previous.items()}
        return {**previous, **self._advance(state, {**data, **state.previous, **unknown})[1], **state.last}

    def update(
        self, state: State, data: Mapping[str, Array], generated: Mapping[str, Array]
    ) -> tuple[State, dict[str, Array]]:
        """Learn from a trial whose generated values are (sequence, …). Also return its outputs."""
        data = {**data, **state.previous, **{name: jnp.moveaxis(v, 0, -1) for name, v in generated.items()}}
        belief, outputs = self._advance(state, data)
        previous = {PREVIOUS: data[self.plan.previous_of]} if self.plan.previous_of else {}
        last = {name: outputs[name.removesuffix(LAST)] for name in state.last}
        return State(state.setup, belief, previous, last), {**outputs, **state.last}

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
