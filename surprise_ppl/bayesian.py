"""A NumPyro model, a rule and an engine, put together as a learner.

Before each trial the model's steps and the rule's `forget` move the belief. The engine then conditions it on
the trial, the rule's `learn` says which blend comes next, and the measures are read off. The rule and the
measures are traced first, so the engine knows what it will be asked, and can refuse.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.engines.choice import EngineChoice, choose_engine
from surprise_ppl.engines.interface import (
    LEAK,
    LEARN,
    LOCAL,
    MIX,
    POSTERIOR,
    Blend,
    Conditioning,
    Cost,
    Engine,
    Filter,
    Forgetting,
    Needs,
    Reference,
    is_constant,
    uses_scaled_likelihood,
)
from surprise_ppl.errors import InputError
from surprise_ppl.learner import address, is_built_in, with_parameters
from surprise_ppl.measures import Beliefs, Namespace, available_measures, statistics_of
from surprise_ppl.model.functions import (
    Ask,
    Function,
    Query,
    Value,
    conformed,
    trace_function,
    with_state_types,
)
from surprise_ppl.model.program import Program
from surprise_ppl.model.trial import ONLY_OBSERVATION, Fault, Finding, Trial
from surprise_ppl.numerics.arrays import held, select
from surprise_ppl.plan import (
    CLASS,
    ERROR_SUFFIX,
    OBSERVED,
    SAMPLE_SIZE,
    Axis,
    BatchLearner,
    Measure,
    Outputs,
    Plan,
    Setup,
    State,
    Step,
    absent_while_moving,
    named_functions,
)
from surprise_ppl.queries import (
    OF_OUTCOME,
    STATE,
    Answers,
    answer_type,
    depends_on_rule,
    is_for_engine,
    obstacle,
    site_named,
)
from surprise_ppl.rules import Rule, require_components

_ROUNDING = 1e-9
_BLEND = (
    "The powers of a Blend must be finite and 0 or more, and those of the belief, the prior and the "
    "reference must sum to 1"
)
_FORGETTING = "A rule's retention and hazard must be from 0 to 1"
_IMPROPER = Fault(
    "The likelihood has no finite integral over the latent sites, so under the flat reference there is no "
    'scaled likelihood, which SMiLe, Delta and confidence_corrected need. Use reference="prior"',
    improper=True,
)


class _Learning(NamedTuple):
    """What a rule's methods return."""

    forgetting: Forgetting
    blend: Blend
    gamma: Any
    state: Any


@dataclass(frozen=True)
class TracedRule:
    name: str
    initial: Function
    steps: Function  # Its result is a `_Learning`.
    state_types: tuple[Any, Any]  # The leaves and the structure.

    @cached_property
    def queries(self) -> frozenset[Query]:
        """What it asks of the engine, and how it moves the belief."""
        (retention, hazard, components), blend = self.steps.result[:2]
        asked = [one for one in self.steps.all_queries if is_for_engine(one)]
        asked.append(Query(LEARN, tuple(None if isinstance(power, Value) else power for power in blend)))
        asked += [Query(LEAK)] * (not is_constant(retention, 1))
        asked += [Query(MIX, (components,))] * (not is_constant(hazard, 0))
        return frozenset(asked)


def _trace_rule(rule: Rule, program: Program, names: Namespace) -> TracedRule:
    name = type(rule).__name__

    def type_of(query: Query) -> Any:
        if depends_on_rule(query):
            raise InputError(
                f"The rule {name} reads an output that depends on what the rule does. It can read the "
                "surprises, the prediction and its errors, and summaries that end in `_before`."
            )
        return answer_type(program, query)

    def traced(ask: Ask) -> Rule:
        return with_parameters(rule, {one: names.parameter(ask, one) for one in names.parameters})

    def trace_steps(types: Any) -> tuple[Function, list[Any]]:
        def both(ask: Ask) -> _Learning:
            own, state = traced(ask), {"state": ask(STATE, types)} if types is not None else {}
            trial = Beliefs(
                replace(names, outputs=available_measures(program.summarised), type_of=type_of), ask
            )
            forgetting, learnt = (
                names.call(ask, own.forget, **state),
                names.call(ask, own.learn, trial, **state),
            )
            return _checked(name, forgetting, learnt, has_state=bool(state))

        steps = trace_function(both, names.offers_for(rule.forget, rule.learn), f"The rule {name}")
        return steps, [steps.result.state]

    initial = trace_function(lambda ask: traced(ask).init(), {}, f"{name}.init")
    steps, types = with_state_types(initial.result, trace_steps, f"The rule {name}")
    leaves, structure = jax.tree.flatten(types)
    return TracedRule(name, initial, steps, (tuple(leaves), structure))


def _checked(name: str, forgetting: Any, learnt: Any, has_state: bool) -> _Learning:
    if not isinstance(forgetting, Forgetting):
        raise InputError(f"{name}.forget must return an sp.Forgetting, not {forgetting!r}.")
    require_components(forgetting.components, name)
    parts = (learnt, None) if isinstance(learnt, Blend) else learnt
    if not (isinstance(parts, tuple) and len(parts) == 2 + has_state and isinstance(parts[0], Blend)):
        rest = (
            "γ or None, and the next state" if has_state else "and γ or None. To keep a state, define `init`"
        )
        raise InputError(f"{name}.learn must return an sp.Blend, {rest}.")
    numbers: dict[int, Any] = {}  # Powers that are the same object stay so, which an engine makes use of.

    def number(value: Any) -> Any:
        if jnp.ndim(value):
            raise InputError(
                f"The rule {name} gives a value of shape {jnp.shape(value)}, where it should give one number."
            )
        plain = value if isinstance(value, int | float) else None
        return numbers.setdefault(id(value), jnp.asarray(value, float) if plain is None else plain + 0)

    retention, hazard, components = forgetting
    return _Learning(
        Forgetting(number(retention), number(hazard), components and int(components)),
        Blend(*map(number, parts[0])),
        None if parts[1] is None else number(parts[1]),
        parts[2] if has_state else None,
    )


# The package's own functions read no global that could change, so their traces can be kept.
_NO_NAMES = Namespace({}, {}, {})


@functools.lru_cache(maxsize=256)
def _built_in_rule(rule: Rule, shapes: tuple[Any, ...], program: Program) -> TracedRule:
    return _trace_rule(rule, program, replace(_NO_NAMES, parameters=dict(shapes)))


@functools.lru_cache(maxsize=4096)
def _built_in_measure(name: str, program: Program, units: str) -> Measure:
    available = available_measures(program.summarised)
    names = replace(_NO_NAMES, outputs=available, type_of=functools.partial(answer_type, program))
    return Measure.of(name, available[name], names, units)


@dataclass(frozen=True)
class BayesianPlan(Plan):
    program: Program
    rule: TracedRule
    engine: Engine
    reference: Reference
    strict: bool  # A measure that needs a scaled likelihood makes it a fault to lack one.
    gradients: bool = False
    capacity: int = 0

    @classmethod
    def of(
        cls,
        read: Callable[[bool], tuple[Program, list[Any]]],
        rule: Rule,
        choice: EngineChoice,
        reference: Reference,
        strict: bool,
        names: Namespace,
        outputs: Outputs | None,
        units: str,
        data: tuple[str, ...],
    ) -> tuple[BayesianPlan, list[Any]]:
        """The plan, and the model's constants. `read` traces the model, with its densities if asked to."""

        @functools.cache
        def traced_rule(program: Program) -> TracedRule:
            if not is_built_in(address(type(rule))):
                return _trace_rule(rule, program, names)
            blank = with_parameters(rule, dict.fromkeys(names.parameters))
            return _built_in_rule(blank, tuple(names.parameters.items()), program)

        def refusal(engine: Engine, program: Program) -> str | None:
            queries = traced_rule(program).queries
            reasons = (obstacle(program, one) or engine.refusal(one) for one in sorted(queries, key=str))
            return next(filter(None, reasons), None)

        engine, (program, constants) = choose_engine(
            choice, read, type(rule).__name__, lambda program: traced_rule(program).queries, refusal
        )
        plan = cls((), data, program, traced_rule(program), engine, reference, strict)
        return replace(plan, measures=plan._measures(outputs, names, units)), constants

    def _measures(self, outputs: Outputs | None, names: Namespace, units: str) -> tuple[Measure, ...]:
        """An engine that samples adds the standard errors and its sample size by itself."""
        program, engine, available = self.program, self.engine, available_measures(self.program.summarised)
        asked = [*(outputs or self._defaults())]
        for name in [one for one in asked if isinstance(one, str)]:
            base = name if name in available else name.removesuffix(ERROR_SUFFIX)
            if base in available and (base != name or name == SAMPLE_SIZE) and not engine.islands:
                raise InputError(f"The {engine.name} engine draws no samples, so it has no output {name!r}.")
            asked[asked.index(name)] = base if base in available else name
        asked = [one for one in asked if one != SAMPLE_SIZE] + [SAMPLE_SIZE] * self.is_sampled
        functions = named_functions(asked, available)
        names = replace(names, outputs=functions | available, type_of=functools.partial(answer_type, program))
        measures = []
        for name, function in functions.items():
            built_in = function is available.get(name)
            measure = (
                _built_in_measure(name, program, units)
                if built_in
                else Measure.of(name, function, names, units)
            )
            if outputs and (refusal := self._refusal(measure)):
                raise InputError(refusal)
            if outputs or (self._is_worthwhile(measure) and not self._refusal(measure)):
                measures.append(measure)
        return tuple(measures)

    def _defaults(self) -> list[str]:
        summaries = [
            (site, one) for site in self.program.summarised for one in statistics_of(site) if one != "mode"
        ]
        surprises = ["shannon", "bayesian", "confidence_corrected", "gamma", "prediction"]
        return surprises + [f"{site.name}_{statistic}" for site, statistic in summaries]

    def _is_worthwhile(self, measure: Measure) -> bool:
        needed = any(map(uses_scaled_likelihood, self.rule.queries))
        return all(
            (needed and uses_scaled_likelihood(query)) or self.engine.is_worthwhile(query, self.reference)
            for query in measure.queries
        )

    def _refusal(self, measure: Measure) -> str | None:
        for query in filter(is_for_engine, measure.queries):
            if query.name == "gamma" and self.rule.steps.result.gamma is None:
                return f"The rule {self.rule.name} has no output 'gamma'. Try 'learning_rate'."
            if query.name == SAMPLE_SIZE and not self.is_sampled:
                return f"The {self.engine.name} engine draws no samples, so it has no output {SAMPLE_SIZE!r}."
            if reason := obstacle(self.program, query):
                return f"This model has no output {measure.name!r}: {reason}."
            if reason := self.engine.refusal(query):
                return f"The {self.engine.name} engine can't give {measure.name!r}: {reason}."
        return None

    @cached_property
    def needs(self) -> Needs:
        measured = {query for measure in self.measures for query in measure.queries if is_for_engine(query)}
        must_scale = any(
            map(uses_scaled_likelihood, self.rule.queries | (measured if self.strict else set()))
        )
        data = tuple(name for name in self.data if name in self.program.arguments)
        return Needs(
            self.rule.queries | measured, self.reference, must_scale, self.gradients, data, self.capacity
        )

    def trial(self, setup: Setup, arguments: Mapping[str, Array] | None = None) -> Trial:
        """The model's inputs on a trial, or by default at the start of the sequence."""
        given = arguments or setup.arguments
        return Trial(self.program, setup.constants, {name: given[name] for name in self.program.arguments})

    def start(self, setup: Setup) -> BatchLearner:
        return _Observer(self, setup)

    @property
    def programs(self) -> list[Program]:
        return [self.program, self.rule.steps.program, *super().programs]

    @property
    def outcomes(self) -> list[str]:
        first = self.program.observed_through(self.program.observed[0])
        return list(dict.fromkeys((*first, *self.program.observation_arguments)))

    @property
    def initial_arguments(self) -> list[str]:
        return self.program.prior_arguments

    @property
    def available(self) -> list[str]:
        return [*available_measures(self.program.summarised)]

    @property
    def before_outcome(self) -> dict[str, list[str]]:
        program, of_steps = self.program, self.program.arguments_of(self.program.step_sites)
        summaries = {name: of_steps for name in self.available if name.endswith("_before")}
        return {
            "prediction": program.arguments_of(program.step_sites + program.trial_locals + program.observed),
            **summaries,
        }

    @property
    def drifts(self) -> bool:
        return self.needs.asks(LEAK, MIX) or bool(self.program.states)

    @property
    def attributes(self) -> dict[str, str]:
        return {
            "engine": self.engine.name,
            "engine_reason": self.engine.description,
            "reference": self.reference,
            "latent_sites": " ".join(site.name for site in self.program.latents),
        }

    @cached_property
    def cost(self) -> Cost:
        cost, (forgetting, blend) = self.engine.cost(self.needs), self.rule.steps.result[:2]
        keeps_all = is_constant(forgetting.retention, 1) and is_constant(blend.belief, 1)
        keeps_all &= self.program.latents != self.program.states  # Steps blur the past too.
        return cost._replace(
            slow=cost.slow or self.needs.asks("postdictive"), forgets=cost.forgets and not keeps_all
        )

    @property
    def is_sampled(self) -> bool:
        return self.engine.islands > 0

    def axes(self, measure: Measure, event_dims: Mapping[str, tuple[str, ...]]) -> list[Axis]:
        source, count = measure.source, len(measure.shape)
        if not (count and source and source.name in ("summary", LOCAL, *OF_OUTCOME)):
            return super().axes(measure, event_dims)
        outcome, observed = (
            next(name for name in self.outcomes if name in event_dims),
            self.program.observed[0],
        )
        site, dims = (
            site_named(self.program, source.about[1]) if source.about else observed,
            event_dims[outcome],
        )
        plates = site.plates + (None,) * (count - len(site.plates))
        names = [plate or f"{site.name}_dim_{axis}" for axis, plate in enumerate(plates)]
        if site.observed and self.program.arguments[outcome].shape == site.shape:
            names[: len(site.shape)] = dims
        if count > len(site.shape) and not site.observed:  # These are the probabilities of a discrete site.
            names[-1] = f"{site.name}_index"
        # Counts whose last dimension the user named keep that name.
        classes = dims[-1] if observed.event_shape and dims and "_dim_" not in dims[-1] else CLASS
        if self.engine.class_axes.get(site.name, False):
            names[-1] = classes
        return [Axis(name, f"{site.name}_{name}", outcome if name == classes else name) for name in names]

    def periods(self, setup: Setup) -> dict[str, Array]:
        periods: dict[str, Array] = {}
        for site in (*self.program.summarised, self.program.observed[0]):
            stems = ["prediction"] if site.observed else [f"{site.name}_mean", f"{site.name}_mode"]
            if site.density and (slot := site.density.get("period")) is not None:
                period = self.trial(setup).model.value(slot)
                periods |= {stem + suffix: period for stem in stems for suffix in ("", "_before")}
        return periods

    def for_length(self, trials: int) -> Self:
        return replace(self, capacity=max(128, 2 ** trials.bit_length())) if self.cost.remembers else self

    def stronger(self) -> Self | None:
        engine = self.engine.stronger()
        usable = engine and not any(map(engine.refusal, self.needs.queries))
        return replace(self, engine=engine) if engine and usable else None

    def final(self) -> Self:
        return replace(self, engine=self.engine.final())

    def differentiable(self) -> Self:
        return replace(self.final(), gradients=True, strict=False)

    def same(self, first: State, second: State) -> Array:
        return self.engine.same(first[0], second[0]) & super().same(first[1], second[1])  # type: ignore[attr-defined]

    def resumed(self, setup: Setup, leaves: Sequence[Array]) -> tuple[State, Array] | None:
        resume = getattr(self.engine.start(self.trial(setup), self.needs, setup.seed), "resumed", None)
        if not (resume and (found := resume(leaves))):
            return None
        own, structure = self.rule.state_types
        return (found[0], structure.unflatten(leaves[len(leaves) - len(own) :])), found[1][None]


def _learn(rule: TracedRule, arguments: Mapping[str, Array], answers: Answers) -> tuple[Blend, Any, Any]:
    blend, gamma, state = rule.steps.evaluate(rule.steps.result[1:], arguments, answers)
    if all(isinstance(power, int | float) for power in blend):
        return POSTERIOR if blend == POSTERIOR else blend, gamma, state
    # Each power is computed once and stored, since every element of the belief uses it.
    varying = {id(power): power for power in blend if isinstance(power, Array)}
    # JAX would sort a dict by these addresses, and so trace a different program each time.
    stored = dict(zip(varying, held([*varying.values()]), strict=True))
    return Blend(*(stored.get(id(power), power) for power in blend)), stored.get(id(gamma), gamma), state


def _next_blend(
    rule: TracedRule, given: tuple[Any, Any, Any], filter_: Filter, conditioning: Conditioning
) -> Blend:
    arguments, parameters, state = given
    return _learn(rule, arguments, Answers(parameters, state, filter_, conditioning))[0]


class _Observer:
    """A Bayesian observer on a batch of sequences. Its state is the belief and the rule's own state."""

    def __init__(self, plan: BayesianPlan, setup: Setup) -> None:
        self._plan, self._setup, self._settings = plan, setup, plan.trial(setup)
        self._filter = plan.engine.start(self._settings, plan.needs, setup.seed)

    def _own_state(self, values: Any) -> Any:
        """Each island has its own history of γ, and so its own state of the rule."""
        leaves, structure = self._plan.rule.state_types
        return conformed(values, structure.unflatten(leaves), self._plan.engine.islands or self._setup.size)

    def _before_outcome(
        self, function: Function, part: Any, state: Any, arguments: Mapping[str, Array]
    ) -> Any:
        return function.evaluate(part, arguments, Answers(self._setup.parameters, state, self._filter, None))

    def _in_any_island(self, flags: Any) -> Array:
        return jnp.any(flags)[None] if self._plan.is_sampled else jnp.asarray(flags)

    def init(self) -> Step:
        initial = self._plan.rule.initial
        own = self._own_state(self._before_outcome(initial, initial.result, None, {}))
        return Step((self._filter.prior, own), {}, self._settings.prior_findings())

    def predict(self, state: State, arguments: Mapping[str, Array]) -> Step:
        (belief, own), steps = state, self._plan.rule.steps
        forgetting = self._before_outcome(steps, steps.result.forgetting, own, arguments)
        findings = absent_while_moving(steps, steps.result.forgetting, arguments, "A rule's `forget`")
        for rate in forgetting[:2]:
            findings.append((Fault(_FORGETTING), self._in_any_island(_outside(rate, 1))))
        trial = self._plan.trial(self._setup, arguments)
        findings += trial.step_findings()
        belief = self._filter.predict(belief, forgetting, trial)
        return Step((belief, own), {"retention_power": forgetting.retention, "trial": trial}, findings)

    def update(self, predicted: Step, arguments: Mapping[str, Array]) -> Step:
        plan, parameters, (belief, own) = self._plan, self._setup.parameters, predicted.state
        trial, rule = predicted.outputs["trial"], plan.rule
        learn = jax.tree_util.Partial(functools.partial(_next_blend, rule), (arguments, parameters, own))
        conditioning = self._filter.condition_on(belief, trial, learn)
        answers = Answers(parameters, own, self._filter, conditioning)
        blend, gamma, new = _learn(rule, arguments, answers)
        after, failures = conditioning.next_belief(blend), conditioning.findings(blend)
        answers.after_learning = {"next": blend, "after": after, "gamma": gamma, **predicted.outputs}
        outputs, of_measures = plan.measured(arguments, answers, answers.undefined, trial.observed)

        if plan.needs.asks("postdictive"):
            failures.append(answers.predictives.finding)
        if plan.needs.must_scale:
            failures.append((_IMPROPER, conditioning.improper))
        findings = [*trial.findings(), *self._rule_findings(arguments, blend, trial.observed)]
        findings += [(fault._replace(arguments=plan.needs.data), flag) for fault, flag in failures]
        findings += [(Fault(_BLEND), self._in_any_island(_is_nan(blend)) & trial.observed), *of_measures]
        own = select(trial.observed, self._own_state(new), own)
        return Step((after, own), self._pooled(outputs) if plan.is_sampled else outputs, findings)

    def _rule_findings(self, arguments: Mapping[str, Array], blend: Blend, observed: Array) -> list[Finding]:
        steps = self._plan.rule.steps
        inputs, names = steps.read(arguments), steps.arguments(steps.result)
        invalid = jnp.abs(blend.belief + blend.prior + blend.reference - 1) > _ROUNDING
        for power in blend:
            invalid |= (power < 0) | (power == np.inf)
        found = [(Fault(ONLY_OBSERVATION, (name,)), inputs.lacks([name])) for name in names]
        found += [*steps.findings(arguments), (Fault(_BLEND), self._in_any_island(invalid))]
        return [(fault, flag & observed) for fault, flag in found]

    def _pooled(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """The mean over islands, and its standard error. A value that they share has none."""
        pooled = dict(outputs)
        for name in outputs.keys() - {OBSERVED, SAMPLE_SIZE}:
            spread = jax.lax.stop_gradient(outputs[name]).std(axis=-1, keepdims=True)
            pooled[name + ERROR_SUFFIX] = spread / max(outputs[name].shape[-1] - 1, 1) ** 0.5
            pooled[name] = outputs[name].mean(axis=-1, keepdims=True)
        return pooled


def _outside(rate: Any, most: float) -> Array:
    return jnp.logical_not((rate >= 0) & (rate <= most))


def _is_nan(blend: Blend) -> Array:
    return jnp.isnan(sum(blend))
