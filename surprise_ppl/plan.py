"""A learner that is ready to compile. This is all that the drivers know of it.

A `Plan` is a learner traced for given shapes of data and given outputs. Started on a batch of sequences, it
has the three methods of the learner contract. This module makes the plan of an `sp.Learner`, and
`bayesian.py` makes that of a model with its rule and engine.
"""

import functools
import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl import measures
from surprise_ppl.engines.interface import Cost
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.learner import Learner, address, is_built_in, learner_arguments, options, with_parameters
from surprise_ppl.measures import PARAMETER, Description, MeasureFunction, Namespace
from surprise_ppl.model.functions import (
    ARGUMENT,
    Answer,
    Ask,
    Function,
    Query,
    conformed,
    real,
    trace_function,
    with_state_types,
)
from surprise_ppl.model.program import Argument, Program
from surprise_ppl.model.trial import ONLY_OBSERVATION, PREVIOUS, Fault, Finding
from surprise_ppl.numerics.arrays import anywhere, flatten, select

type State = Any  # A pytree of arrays, with the batch axis last.
type Outputs = Sequence[str | MeasureFunction]

ERROR_SUFFIX, SAMPLE_SIZE, CLASS = "_se", "ess", "class"
OBSERVED = "<observed>"  # Among the outputs of `update`, where the trial's outcome was observed.
AFTER = "_after"  # An output of `predict`, as it would be if the trial came again after its outcome.
LEARNER = "learner"  # This stands for the engine of an `sp.Learner`, which has none.
_SAME = 1e-13  # Two states that differ by this share of their size differ by rounding.


class Setup(NamedTuple):
    """What stays the same from trial to trial. Arguments and parameters have the batch axis last."""

    constants: Sequence[Array]  # The arrays that a model closes over.
    arguments: Mapping[str, Array]  # An argument from the data has its value at the start of the sequence.
    parameters: Mapping[str, Array]  # Of the rule or the learner.
    seed: Array

    @property
    def size(self) -> int:
        return next(iter(self.arguments.values())).shape[-1]


class Step(NamedTuple):
    state: State
    outputs: dict[str, Any]
    findings: list[Finding]


class BatchLearner(Protocol):
    """The learner contract, for many sequences at once."""

    def init(self) -> Step: ...

    def predict(self, state: State, arguments: Mapping[str, Array]) -> Step: ...

    def update(self, predicted: Step, arguments: Mapping[str, Array]) -> Step:
        """Return all of the trial's outputs. Where the outcome is missing, the predicted state stays."""


class Measure(NamedTuple):
    name: str
    formula: str
    units: str
    function: Function

    @classmethod
    def of(cls, name: str, function: MeasureFunction, names: Namespace, units: str) -> Measure:
        evaluate = functools.partial(measures.evaluate, function, names, units)
        traced = trace_function(evaluate, names.offers_for(function, outputs=True), f"The output {name}")
        formula, own = measures.description_of(function)
        return cls(name, formula, units if own == measures.INFORMATION else own, traced)

    @property
    def queries(self) -> list[Query]:
        return self.function.all_queries

    @property
    def shape(self) -> tuple[int, ...]:
        return self.function.result.shape

    @property
    def source(self) -> Query | None:
        """The first thing that it reads with its own shape, whose axes it is taken to share."""
        graph, inputs = self.function.program.graph, self.function.inputs
        return next((query for query in self.queries if graph.shape(inputs[query][0]) == self.shape), None)


class Axis(NamedTuple):
    """An axis of one trial's value."""

    name: str
    other_name: str  # It is used if the data have a different dimension of the first name.
    labels_of: str  # The argument whose labels it has, if that argument has any.


@dataclass(frozen=True)
class Plan:
    """It is hashable and holds no arrays, so it is the key of the compiled code."""

    measures: tuple[Measure, ...]
    data: tuple[str, ...]  # The arguments that change from trial to trial.
    _: KW_ONLY
    previous_of: str | None = None  # The argument whose preceding value feeds `previous`.
    ranges: tuple[tuple[str, str, float, float], ...] = ()  # Each parameter, its requirement, and its limits.

    def start(self, setup: Setup) -> BatchLearner:
        raise NotImplementedError

    @property
    def programs(self) -> list[Program]:
        """All that was traced, with the model or the learner first."""
        return [measure.function.program for measure in self.measures]

    @property
    def outcomes(self) -> list[str]:
        """The arguments that are observed, with the predicted one first."""
        raise NotImplementedError

    @property
    def initial_arguments(self) -> list[str]:
        """The arguments on which the first state depends."""
        raise NotImplementedError

    @property
    def available(self) -> list[str]:
        """The names of all the outputs that could be asked for."""
        raise NotImplementedError

    @property
    def before_outcome(self) -> dict[str, list[str]]:
        """The available outputs that are known before the outcome, with the arguments that each reads."""
        raise NotImplementedError

    @property
    def drifts(self) -> bool:
        """Whether the summaries of a belief change between one trial's outcome and the next trial."""
        return False

    @property
    def attributes(self) -> dict[str, str]:
        """What a result records of how it was computed."""
        raise NotImplementedError

    @property
    def cost(self) -> Cost:
        raise NotImplementedError

    @property
    def is_sampled(self) -> bool:
        """Whether outputs are Monte Carlo estimates, which come with standard errors."""
        return False

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        """The inputs from the data and from `params`."""
        return {name: one for program in self.programs[::-1] for name, one in program.arguments.items()}

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(measure.name for measure in self.measures)

    @cached_property
    def reported(self) -> dict[str, Measure]:
        """The measures, each followed by its standard error if it has one."""
        reported = {}
        for measure in self.measures:
            reported[measure.name] = measure
            if self.is_sampled and measure.name != SAMPLE_SIZE:
                formula = f"Monte Carlo standard error of {measure.name}"
                reported[measure.name + ERROR_SUFFIX] = measure._replace(formula=formula)
        return reported

    def axes(self, measure: Measure, event_dims: Mapping[str, tuple[str, ...]]) -> list[Axis]:
        """`event_dims` names the axes of one trial's value of each argument."""
        source, stem = measure.source, measure.name
        if source and source.name == ARGUMENT and source.about[0] in event_dims:
            return [Axis(dim, f"{stem}_{dim}", "") for dim in event_dims[source.about[0]]]
        stem = source.about[0] if source and source.name == "output" else stem
        return [Axis(f"{stem}_dim_{at}", f"{stem}_axis_{at}", "") for at in range(len(measure.shape))]

    def check_labels(self, categories: Mapping[str, list[Any]]) -> None:
        """Refuse labels whose numbers would be taken for amounts."""
        for program in self.programs:
            for name in program.arguments.keys() & categories.keys():
                program.check_labels(name, categories[name])

    def periods(self, setup: Setup) -> dict[str, Array]:
        """A full turn, for each output that is an angle."""
        return {}

    def for_length(self, trials: int) -> Self:
        """With room to remember that many trials, if it needs to."""
        return self

    def stronger(self) -> Self | None:
        """What to try if a fault says that more resources might help."""
        return None

    def final(self) -> Self:
        """For a driver that can't start again with a stronger plan."""
        return self

    def differentiable(self) -> Self:
        """With whatever else it takes to have gradients."""
        return self

    def same(self, first: State, second: State) -> Array:
        """Where two states are equal to within rounding."""

        def differ(one: Array, other: Array) -> Array:
            one, other = one.astype(float), other.astype(float)
            scale = jnp.where(jnp.isfinite(one), jnp.minimum(jnp.abs(one), jnp.abs(other)), 0)
            return anywhere(~jnp.isclose(one, other, 0, _SAME * scale, equal_nan=True))

        return ~functools.reduce(
            operator.or_, jax.tree.leaves(jax.tree.map(differ, first, second)), jnp.asarray(False)
        )

    def resumed(self, setup: Setup, leaves: Sequence[Array]) -> tuple[State, Array] | None:
        """A saved state and where it is this learner's, if there is a better test than running one trial."""
        return None

    def measured(
        self,
        arguments: Mapping[str, Array],
        answer: Answer,
        undefined: Callable[[Query], Array],
        observed: Array,
    ) -> tuple[dict[str, Array], list[Finding]]:
        """Each measure, with NaN wherever something that it reads is undefined."""
        outputs, findings = {OBSERVED: observed}, []
        for measure in self.measures:
            function, result = measure.function, measure.function.result
            flags = [undefined(query) for query in measure.queries if query.name not in (ARGUMENT, PARAMETER)]
            flags += [function.read(arguments).unusable(function.arguments(result)), jnp.zeros_like(observed)]
            value = function.evaluate(result, arguments, answer)
            outputs[measure.name] = jnp.where(functools.reduce(operator.or_, flags), jnp.nan, value)
            findings += [(fault, flag & observed) for fault, flag in function.findings(arguments)]
        return outputs, findings


def named_functions(outputs: Outputs, available: Mapping[str, MeasureFunction]) -> dict[str, MeasureFunction]:
    """The function behind each output that was asked for."""
    found: dict[str, MeasureFunction] = {}
    for output in outputs:
        name = measures.name_of(output)
        if isinstance(output, str) and name not in available:
            raise InputError(f"There is no output {name!r}. {suggest(name, available)}")
        function = available[name] if isinstance(output, str) else output
        if found.setdefault(name, function) is not function:
            raise InputError(f"Two different outputs are named {name!r}. Rename the function.")
    return found


def absent_while_moving(
    function: Function, part: Any, arguments: Mapping[str, Array], what: str
) -> list[Finding]:
    """What happens before an outcome happens on a missing trial too, so it needs its arguments there."""
    inputs = function.read(arguments)
    cause = f"{what} runs on every trial, even a missing one, so its arguments can't be NaN or invalid"
    return [(Fault(cause, (name,)), inputs.unusable([name])) for name in function.arguments(part)]


class _Returned(NamedTuple):
    """What a learner's `predict` or `update` returns."""

    state: Any
    outputs: Mapping[str, Any]
    faults: Mapping[str, Any]  # Each message has the condition under which it is raised.


@dataclass(frozen=True)
class LearnerPlan(Plan):
    name: str
    outcome: str
    initial: Function
    steps: Function  # Its result is what `predict` returned, and then what `update` did.
    state_types: tuple[Any, Any]  # The leaves and the structure.

    @classmethod
    def of(
        cls,
        learner: Learner,
        names: Namespace,
        outputs: Outputs | None,
        units: str,
        data: tuple[str, ...],
    ) -> LearnerPlan:
        own_code = is_built_in(address(type(learner))) and not any(map(callable, outputs or ()))
        plain = all(isinstance(value, int | float | None) for value in options(learner).values())
        if not own_code or names.constants or not plain:
            return cls._traced(learner, names, outputs, units, data)
        blank = with_parameters(learner, dict.fromkeys(names.parameters, 0))
        offers = tuple((name, offer._replace(value=None)) for name, offer in names.offers.items())
        return _built_in_plan(
            blank, offers, tuple(names.parameters.items()), outputs and tuple(outputs), units, data
        )

    @classmethod
    def _traced(
        cls, learner: Learner, names: Namespace, outputs: Outputs | None, units: str, data: tuple[str, ...]
    ) -> LearnerPlan:
        name, outcome = type(learner).__name__, next(iter(learner_arguments(learner)))
        if outcome not in data:
            raise InputError(f"The learner {name} needs its outcome, {outcome!r}, from the data.")

        def call(ask: Ask, method: str, *state: Any) -> Any:
            traced = with_parameters(learner, {one: names.parameter(ask, one) for one in names.parameters})
            result = names.call(ask, getattr(traced, method), *state)
            return _returned(result, f"{name}.{method}") if state else result

        def trace_steps(types: Any) -> tuple[Function, list[Any]]:
            def both(ask: Ask) -> list[Any]:
                return [call(ask, method, ask(Query(method), types)) for method in ("predict", "update")]

            offers = {one: offer for one, offer in names.offers.items() if one in taken}
            steps = trace_function(both, offers, f"The learner {name}")
            return steps, [returned.state for returned in steps.result]

        taken = learner_arguments(learner)
        initial = trace_function(
            lambda ask: call(ask, "init"), names.offers_for(learner.init), f"{name}.init"
        )
        steps, types = with_state_types(initial.result, trace_steps, f"The learner {name}")
        before, after = (returned.outputs for returned in steps.result)
        if twice := before.keys() & after.keys():
            raise InputError(
                f"{name} gives {listed(sorted(twice))} in both `predict` and `update`. Rename one."
            )
        if not (before or after):
            raise InputError(f"The learner {name} gives no outputs. Return some from `predict` or `update`.")
        own = _available(steps)

        def type_of(query: Query) -> Any:
            if query.name != "output":
                raise InputError(f"The learner {name} holds no beliefs to query. Use its outputs.")
            return real(*own[query.about[0]].shape)

        described = {one + AFTER: _described(one, f"as {name} would give it next") for one in before}
        described |= {one: _described(one, f"as {name} gives it") for one in (*before, *after)}
        available = {one: measures.primitive(described[one], "output", one) for one in own}
        functions = named_functions(outputs or [*before, *after], available)
        names = replace(names, outputs=functions | available, type_of=type_of)
        traced = tuple(Measure.of(one, function, names, units) for one, function in functions.items())
        leaves, structure = jax.tree.flatten(types)
        return cls(traced, data, name, outcome, initial, steps, (tuple(leaves), structure))

    def start(self, setup: Setup) -> BatchLearner:
        return _Batched(self, setup)

    @property
    def programs(self) -> list[Program]:
        return [self.steps.program, self.initial.program, *super().programs]

    @property
    def outcomes(self) -> list[str]:
        return [self.outcome]

    @property
    def initial_arguments(self) -> list[str]:
        return self.initial.arguments(self.initial.result)

    @property
    def available(self) -> list[str]:
        return [*_available(self.steps)]

    @property
    def before_outcome(self) -> dict[str, list[str]]:
        read = {name: self.steps.arguments(value) for name, value in self.steps.result[0].outputs.items()}
        return {name: arguments for name, arguments in read.items() if self.outcome not in arguments}

    @property
    def attributes(self) -> dict[str, str]:
        return {"engine": LEARNER, "engine_reason": f"{self.name} keeps its own state", "latent_sites": ""}

    @cached_property
    def cost(self) -> Cost:
        held = sum(math.prod(leaf.shape) for leaf in self.state_types[0]) or 1
        # A state of single numbers runs as one tight loop, which is quicker than an attempt at segments.
        has_vectors = held > len(self.state_types[0])
        return Cost(held=held, read=sum(math.prod(one.shape) for one in self.measures), forgets=has_vectors)


@functools.lru_cache(maxsize=256)
def _built_in_plan(learner: Learner, offers: Any, shapes: Any, *request: Any) -> LearnerPlan:
    """The package's own learners read no global that could change, so their traces can be kept."""
    return LearnerPlan._traced(learner, Namespace(dict(offers), dict(shapes), {}), *request)


def _available(steps: Function) -> dict[str, Any]:
    """The traced value that each of a learner's outputs has the shape of."""
    before, after = (returned.outputs for returned in steps.result)
    own = {**before, **after}
    again = {name + AFTER: value for name, value in before.items() if not name.endswith("_before")}
    return own | {name: value for name, value in again.items() if name not in own}


def _described(output: str, source: str) -> Description:
    """An output that has a measure's name has that measure's units, so surprise is returned in nats."""
    known = measures.available_measures(()).get(output)
    return Description(f"{output}, {source}", measures.description_of(known).units if known else "")


def _returned(result: Any, method: str) -> _Returned:
    dicts: Any = result[1:] if isinstance(result, tuple) and len(result) in (2, 3) else [None]
    if not all(isinstance(one, Mapping) and all(isinstance(name, str) for name in one) for one in dicts):
        raise InputError(f"{method} must return the state and a dict of outputs, as in `return state, {{}}`.")
    outputs, faults = result[1], result[2] if len(result) == 3 else {}
    return _Returned(
        result[0],
        OrderedDict((name, jnp.asarray(value, float)) for name, value in outputs.items()),
        OrderedDict((message, jnp.any(jnp.asarray(flags))) for message, flags in faults.items()),
    )


class _Batched:
    """An `sp.Learner` on a batch of sequences."""

    def __init__(self, plan: LearnerPlan, setup: Setup) -> None:
        self._plan, self._setup = plan, setup
        self._types = jax.tree.unflatten(plan.state_types[1], plan.state_types[0])

    def _answers(self, others: Callable[[Query], Any]) -> Answer:
        return lambda query, _: (
            self._setup.parameters[query.about[0]] if query.name == PARAMETER else others(query)
        )

    def _run(self, function: Function, part: Any, state: State, arguments: Mapping[str, Array]) -> Step:
        new, outputs, faults = function.evaluate(part, arguments, self._answers(lambda _: state))
        findings = [
            (Fault(message.rstrip("."), tuple(function.arguments(part.faults[message]))), flags)
            for message, flags in faults.items()
        ]
        return Step(conformed(new, self._types, self._setup.size), outputs, findings)

    def init(self) -> Step:
        function, arguments = self._plan.initial, self._setup.arguments
        state = self._run(function, _Returned(function.result, {}, {}), None, arguments).state
        gaps = [
            (Fault("An argument of `init` can't be NaN", (name,)), function.read(arguments).lacks([name]))
            for name in self._plan.initial_arguments
        ]
        return Step(state, {}, gaps + function.findings(arguments))

    def predict(self, state: State, arguments: Mapping[str, Array]) -> Step:
        steps, part = self._plan.steps, self._plan.steps.result[0]
        predicted, outputs, faults = self._run(steps, part, state, arguments)
        findings = absent_while_moving(steps, part.state, arguments, "`predict` changes the state and")
        faults = [(fault, flag & ~steps.read(arguments).lacks(fault.arguments)) for fault, flag in faults]
        return Step(predicted, outputs, [*findings, *faults, self._breakdown(state, predicted)])

    def update(self, predicted: Step, arguments: Mapping[str, Array]) -> Step:
        plan, inputs = self._plan, self._plan.steps.read(arguments)
        first, part = plan.steps.result
        gaps = flatten(jnp.isnan(arguments[plan.outcome]))
        observed = ~gaps.all(axis=0) & ~inputs.lacks(inputs.arguments.keys() & {PREVIOUS})
        state, after, faults = self._run(plan.steps, part, predicted.state, arguments)
        state = select(observed, state, predicted.state)

        own = predicted.outputs | after
        again = {**arguments, PREVIOUS: arguments[plan.outcome]} if plan.previous_of else arguments

        def answer(query: Query) -> Array:
            if (name := query.about[0]) in own:
                return own[name]
            value = first.outputs[name.removesuffix(AFTER)]
            return plan.steps.evaluate(value, again, self._answers(lambda _: state))

        def undefined(query: Query) -> Array:
            if (name := query.about[0]) in after:
                return ~observed
            given, name = (arguments, name) if name in own else (again, name.removesuffix(AFTER))
            return plan.steps.read(given).unusable(plan.steps.arguments(first.outputs[name]))

        outputs, found = plan.measured(arguments, self._answers(answer), undefined, observed)
        findings = [
            (Fault("The outcome must be NaN as a whole or not at all", (plan.outcome,)), gaps.any(axis=0)),
            *((Fault(ONLY_OBSERVATION, (name,)), inputs.lacks([name])) for name in _others(plan)),
            *plan.steps.findings(arguments),
            *faults,
            self._breakdown(predicted.state, state),
        ]
        return Step(state, outputs, [*((fault, flag & observed) for fault, flag in findings), *found])

    def _breakdown(self, old: State, new: State) -> Finding:
        def spoilt(before: Array, after: Array) -> Array:
            return anywhere(jnp.isnan(after) & ~jnp.isnan(before))

        flags: Iterable[Array] = jax.tree.leaves(jax.tree.map(spoilt, old, new))
        fault = Fault(
            f"The learner {self._plan.name} broke down: its state became NaN", (self._plan.outcome,)
        )
        return fault, functools.reduce(operator.or_, flags, jnp.asarray(False))


def _others(plan: LearnerPlan) -> list[str]:
    return [name for name in plan.steps.arguments(plan.steps.result) if name not in (plan.outcome, PREVIOUS)]
