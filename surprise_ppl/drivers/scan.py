"""The one compiled computation: a batch of sequences, each with its state, carried through a run of trials.

Swept parameters are more sequences. They all lie on the batch axis, which is the last axis of every array.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.request import Request, Varying
from surprise_ppl.errors import InputError
from surprise_ppl.model.graph import hoisted
from surprise_ppl.model.trial import PREVIOUS, Fault, Finding
from surprise_ppl.numerics.arrays import anywhere, flatten, held, total
from surprise_ppl.numerics.circle import wrapped
from surprise_ppl.plan import OBSERVED, Plan, Setup, State

PADDING_FLAG = "<padding>"  # An entry of the data that feeds no argument.
TRUTH = "<truth>"  # Likewise, the true value of the output that a summary scores.
COUNTED, MSE = "trials", "mse"
_MOST_VALUES_SHOWN = 8


def parameter_entry(name: str) -> str:
    """The entry of the data that holds a rule's or a learner's parameter, if it changes by trial."""
    return f"<parameter {name}>"


class Rows(NamedTuple):
    """Distinct values on the first axis, and the row that each sequence takes."""

    values: Any
    rows: np.ndarray

    def take(self, sequences: Any = slice(None)) -> Any:
        """The values of these sequences, with the batch axis last."""
        values = self.values[self.rows[sequences]]
        return values.transpose(*range(1, values.ndim), 0).astype(float)


@dataclasses.dataclass(frozen=True)
class Batch:
    """All the inputs of a scan. Its arrays may be NumPy's or traced."""

    count: int
    constants: Sequence[Any]
    parameters: Mapping[str, Rows]  # Of the rule or the learner.
    settings: Mapping[str, Rows]  # Every argument, as it is at the start of a sequence.
    trials: Mapping[str, Rows]
    seed: int = 0

    @classmethod
    def of(
        cls,
        request: Request,
        plan: Plan,
        constants: Sequence[Any],
        data: Mapping[str, Varying],
        sizes: Mapping[str, int],
    ) -> Batch:
        """The sequences run over the dimensions in `sizes`, with which the parameters are already aligned."""

        def rows(given: Mapping[str, Varying]) -> dict[str, Rows]:
            return {name: Rows(*varying.rows(sizes)) for name, varying in given.items()}

        def at_start(given: Mapping[str, Varying]) -> dict[str, Rows]:
            return {
                name: own._replace(values=own.values[:, 0]) if TRIAL in given[name].dims else own
                for name, own in rows(given).items()
            }

        rule, observer = request.parameters.rule, request.parameters.observer
        entries = {**observer, **{parameter_entry(name): varying for name, varying in rule.items()}}
        trials = rows({**data, **{name: v for name, v in entries.items() if TRIAL in v.dims}})
        if plan.previous_of:
            trials[PREVIOUS] = trials[plan.previous_of]._replace(
                values=_delayed(trials[plan.previous_of].values)
            )
        starts = {
            name: Rows(_first_known(values) if name in plan.initial_arguments else values[:, 0], index)
            for name, (values, index) in trials.items()
        }
        settings = {n: v for n, v in (starts | at_start(observer)).items() if n in plan.arguments}
        return cls(
            math.prod(sizes.values()),
            constants,
            at_start(rule),
            settings,
            trials,
            request.seed,
        )

    @property
    def length(self) -> int:
        return next(iter(self.trials.values())).values.shape[1]

    def vacant(self, sequences: np.ndarray) -> np.ndarray:
        """Which of these sequences are all padding, so that their settings don't matter."""
        padding = self.trials.get(PADDING_FLAG)
        return (
            padding.values[padding.rows[sequences]].all(axis=1) if padding else np.zeros(len(sequences), bool)
        )

    def setup(self, sequences: Any = slice(None)) -> Setup:
        arguments, parameters = (
            {name: rows.take(sequences) for name, rows in group.items()}
            for group in (self.settings, self.parameters)
        )
        return Setup(self.constants, arguments, parameters, np.uint32(self.seed))  # type: ignore[arg-type]

    def values_at(self, sequence: int, trial: int | None) -> dict[str, Any]:
        """Each argument's value on a trial, or at the start."""
        values = {name: own[rows[sequence]] for name, (own, rows) in self.settings.items()}
        if trial is not None:
            values |= {name: own[rows[sequence], trial] for name, (own, rows) in self.trials.items()}
        return values


def _namespace(values: Any) -> Any:
    return jax.numpy if isinstance(values, jax.Array) else np


def _delayed(values: Any) -> Any:
    return _namespace(values).concatenate([np.full(values[:, :1].shape, np.nan), values[:, :-1]], axis=1)


def _first_known(values: Any) -> Any:
    arrays = _namespace(values)
    first = arrays.isnan(values).argmin(axis=1, keepdims=True)
    return arrays.take_along_axis(values, first, axis=1)[:, 0]


class Occurrence(NamedTuple):
    sequence: int
    trial: int | None  # It is None for a fault in the first state.
    fault: Fault


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Faults:
    """`codes` is 0 where all is well, and elsewhere 1 + the position in `kinds` of the first fault."""

    codes: Array  # Its axes are (sequences,) for the first state, and otherwise (trials, sequences).
    kinds: tuple[Fault, ...] = jax.tree.static()

    @classmethod
    def of(cls, findings: Sequence[Finding], counts: Array) -> Faults:
        codes = jnp.zeros((), jnp.int16)
        for code, (_, flag) in reversed(list(enumerate(findings, start=1))):
            codes = jnp.where(flag, code, codes)
        return cls(jnp.where(counts, codes, 0), tuple(fault for fault, _ in findings))

    def first(self, counts: Any = True) -> Occurrence | None:
        codes = (np.asarray(self.codes) * counts).T
        if not codes.any():
            return None
        sequence, *trial = (int(index) for index in np.argwhere(codes)[0])
        return Occurrence(sequence, trial[0] if trial else None, self.kinds[codes[sequence, *trial] - 1])


def fault_error(fault: Fault, place: Iterable[str], values: Mapping[str, Any]) -> InputError:
    """The cause, the values that show it, and the place."""
    shown = ", ".join(f"{name} = {_shown(values[name])}" for name in fault.arguments)
    where = ", ".join(place)
    found = f" Found {shown}" if shown else " This happens" if where else ""
    return InputError(f"{fault.cause}.{found}{f' at {where}' if where else ''}{'.' if found else ''}")


def _shown(value: Any) -> str:
    formatter: Any = {"float_kind": "{:.12g}".format}
    text = np.array2string(
        np.asarray(value, float), threshold=_MOST_VALUES_SHOWN, separator=", ", formatter=formatter
    )
    return text.replace("\n", "")


class Summary(NamedTuple):
    """The outputs whose sums over trials are kept in place of their values."""

    averaged: tuple[str, ...]
    scored: str | None  # The output whose squared error is summed too.


def count_name(output: str) -> str:
    return f"<count of {output}>"


def init(plan: Plan, setup: Setup) -> tuple[State, Faults]:
    """Each sequence's first state."""

    def run(setup: Setup) -> tuple[State, Faults]:
        state, _, findings = plan.start(setup).init()
        for name, requirement, low, high in plan.ranges:  # Traced values could not be checked before.
            value = setup.parameters[name]
            findings.append((Fault(requirement), anywhere(~((value >= low) & (value <= high)))))
        return state, Faults.of(findings, jnp.ones(setup.size, bool))

    return _over_batch(plan, run, setup)


def advance(
    plan: Plan, setup: Setup, state: State, trials: Mapping[str, Array], summary: Summary | None = None
) -> tuple[State, tuple[dict[str, Array], Faults]]:
    """Trials are on the first axis of the data, the outputs and the faults."""

    def run(setup: Setup, state: State, trials: Mapping[str, Array]) -> Any:
        learner = plan.start(setup)

        def step(state: State, data: Mapping[str, Array]) -> tuple[State, tuple[dict[str, Array], Faults]]:
            arguments = {name: data.get(name, first) for name, first in setup.arguments.items()}
            now = {name: data[key] for name in setup.parameters if (key := parameter_entry(name)) in data}
            own = plan.start(setup._replace(parameters={**setup.parameters, **now})) if now else learner
            predicted = own.predict(state, arguments)
            state, outputs, findings = own.update(predicted, arguments)
            observed = outputs.pop(OBSERVED)
            is_real = data[PADDING_FLAG] == 0 if PADDING_FLAG in data else jnp.ones(setup.size, bool)
            if summary:
                outputs = _contributions(summary, outputs, observed, data, plan.periods(setup))
            elif PADDING_FLAG in data:
                outputs = {name: jnp.where(is_real, value, jnp.nan) for name, value in outputs.items()}
            findings = [*_changes_to_start(plan, setup, data), *predicted.findings, *findings]
            # XLA doesn't vectorise work that it has fused with the write into a scan's results.
            results = outputs, Faults.of(findings, is_real)
            return state, held(results) if plan.cost.hoists else results

        first = {name: values[0] for name, values in trials.items()}
        body = hoisted(step, state, first) if plan.cost.hoists else step
        return jax.lax.scan(jax.checkpoint(body) if plan.cost.recomputes else body, state, dict(trials))

    return _over_batch(plan, run, setup, state, trials)


def resume(plan: Plan, setup: Setup, leaves: Sequence[Array]) -> tuple[State, Array] | tuple[None, None]:
    """A saved state, and in which sequences it is this learner's, if the plan can tell."""
    return _over_batch(plan, lambda setup, leaves: plan.resumed(setup, leaves) or (None, None), setup, leaves)


def _over_batch(plan: Plan, run: Callable[..., Any], setup: Setup, *state_and_trials: Any) -> Any:
    """If the work depends on the data, `run` sees one sequence at a time, and a state with no batch axis."""
    if plan.cost.batched:
        return run(setup, *state_and_trials)

    def one_sequence(parts: Any) -> Any:
        (arguments, parameters), *trials = jax.tree.map(lambda leaf: leaf[..., None], (parts[0], *parts[2:]))
        state, rest = run(setup._replace(arguments=arguments, parameters=parameters), *parts[1:2], *trials)
        return state, jax.tree.map(lambda leaf: leaf[..., 0], rest)

    inputs = batch_first(((setup.arguments, setup.parameters), *state_and_trials))
    return batch_last(jax.lax.map(one_sequence, inputs))


def batch_first[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), tree)


def batch_last[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), tree)


def _changes_to_start(plan: Plan, setup: Setup, data: Mapping[str, Array]) -> list[Finding]:
    return [
        (
            Fault(f"{name} reaches the prior, so it must be the same on every trial of a sequence", (name,)),
            anywhere((data[name] != setup.arguments[name]) & ~jnp.isnan(data[name])),
        )
        for name in plan.initial_arguments
        if name in data
    ]


def _contributions(
    summary: Summary,
    outputs: Mapping[str, Array],
    observed: Array,
    data: Mapping[str, Array],
    periods: Mapping[str, Array],
) -> dict[str, Array]:
    """One trial's terms of a summary: each value, with 0 where it does not count, and whether it counts."""
    values = {name: outputs[name] for name in summary.averaged}
    for name, value in values.items():
        if name in periods:
            raise InputError(f"{name} is an angle, which has no plain mean over trials. Use sp.observe.")
        if value.ndim > 1:
            raise InputError(
                f"{name} has several values in each trial, so it has no single mean. Use sp.observe."
            )
    if name := summary.scored or "":
        estimate, truth = outputs[name], data[TRUTH]
        if estimate.shape != truth.shape:
            raise InputError(
                f"One trial's {name} has shape {estimate.shape[:-1]}, but its truth has {truth.shape[:-1]}."
            )
        error = (
            wrapped(estimate - truth, periods[name], -periods[name] / 2)
            if name in periods
            else estimate - truth
        )
        values[MSE] = total(flatten(error**2))
    counts = {name: observed & ~jnp.isnan(value) for name, value in values.items()}
    sums = {name: jnp.where(counts[name], value, 0) for name, value in values.items()}
    return sums | {
        count_name(name): flags.astype(float) for name, flags in (counts | {COUNTED: observed}).items()
    }


@functools.partial(jax.jit, static_argnums=0)
def run_whole(plan: Plan, setup: Setup, trials: Mapping[str, Array]) -> tuple[dict[str, Array], list[Faults]]:
    """Outputs have the axes (sequences, trials, …), and are NaN from a sequence's first fault on."""
    arguments, parameters, trials = jax.tree.map(
        lambda values: values.astype(float), (setup.arguments, setup.parameters, trials)
    )
    setup = setup._replace(arguments=arguments, parameters=parameters)
    state, at_start = init(plan, setup)
    _, (outputs, in_trials) = advance(plan, setup, state, trials)
    spoilt = (at_start.codes + jax.lax.cummax(in_trials.codes)) > 0

    def finish(values: Array) -> Array:
        return jnp.where(jnp.expand_dims(spoilt, range(1, values.ndim - 1)), jnp.nan, values)

    return batch_first({name: finish(values) for name, values in outputs.items()}), [at_start, in_trials]
