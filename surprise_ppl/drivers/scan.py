"""The one compiled computation: every lane's belief, carried through a run of trials."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.drivers.outputs import ERROR_SUFFIX, SAMPLE_SIZE
from surprise_ppl.drivers.plan import Plan
from surprise_ppl.drivers.totals import contributions
from surprise_ppl.engines.interface import Belief, Beliefs
from surprise_ppl.measures import Update
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics.arrays import anywhere
from surprise_ppl.rules import Rule

PADDING_FLAG = "<padding>"  # an entry of the data that feeds no argument

_IMPROPER = Fault(
    "The likelihood has no finite integral over the latent sites, so under the flat reference there is no "
    'scaled likelihood, which SMiLe, Delta and confidence_corrected need. Use reference="prior"',
    improper=True,
)


class Setup(NamedTuple):
    """What stays the same from trial to trial. Lanes are on the last axis of the arguments and the rule."""

    constants: Sequence[Array]
    arguments: Mapping[str, Array]  # all of them; the data's entries matter only where they reach the prior
    rule: Rule
    seed: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Faults:
    """`codes` is 0 where all is well, and elsewhere 1 + the position in `kinds` of the first fault."""

    codes: Array
    kinds: tuple[Fault, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, findings: Sequence[Finding]) -> Faults:
        codes = jnp.zeros((), jnp.int16)
        for code, (_, flag) in reversed(list(enumerate(findings, start=1))):
            codes = jnp.where(flag, code, codes)
        return cls(codes, tuple(fault for fault, _ in findings))


def _beliefs(plan: Plan, setup: Setup) -> tuple[Beliefs, Trial]:
    settings = Trial(plan.program, setup.constants, setup.arguments)
    return plan.engine.start(settings, plan.demands, setup.seed), settings


def begin(plan: Plan, setup: Setup) -> tuple[Belief, Faults]:
    """The prior in each lane."""
    return _begin(plan, setup) if plan.engine.vectorised else _lane_by_lane(partial(_begin, plan), setup)


def advance(
    plan: Plan, setup: Setup, belief: Belief, trials: Mapping[str, Array]
) -> tuple[Belief, tuple[dict[str, Array], Faults]]:
    """Trials are on the first axis of the data, the outputs and the faults."""
    if plan.engine.vectorised:
        return _advance(plan, setup, belief, trials)
    return _lane_by_lane(partial(_advance, plan), setup, belief, trials)


def resume(plan: Plan, setup: Setup, leaves: Sequence[Array]) -> tuple[Belief, Array]:
    """A saved belief on nodes, and in which lanes it is this model's."""

    def in_lane(setup: Setup, leaves: Sequence[Array]) -> tuple[Belief, Array]:
        belief, matches = _beliefs(plan, setup)[0].resumed(leaves)  # type: ignore[attr-defined]
        return belief, matches[None]

    return _lane_by_lane(in_lane, setup, leaves)


def _lane_by_lane(run: Callable[..., Any], setup: Setup, *belief_and_trials: Any) -> Any:
    """For engines whose work depends on the data. `run` sees one lane, and a belief with no lane axis."""

    def one_lane(parts: Any) -> Any:
        (arguments, rule), *trials = jax.tree.map(lambda leaf: leaf[..., None], (parts[0], *parts[2:]))
        belief, rest = run(setup._replace(arguments=arguments, rule=rule), *parts[1:2], *trials)
        return belief, jax.tree.map(lambda leaf: leaf[..., 0], rest)

    lanes_first = jax.tree.map(
        lambda leaf: jnp.moveaxis(leaf, -1, 0), ((setup.arguments, setup.rule), *belief_and_trials)
    )
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), jax.lax.map(one_lane, lanes_first))


def _begin(plan: Plan, setup: Setup) -> tuple[Belief, Faults]:
    beliefs, settings = _beliefs(plan, setup)
    findings = settings.prior_findings()
    for name, (low, high) in setup.rule.ranges().items():
        value = setup.rule.parameters[name]
        findings.append((Fault(setup.rule.requirement(name)), ~((value >= low) & (value <= high))))
    return beliefs.prior, Faults.of(findings)


def _advance(plan: Plan, setup: Setup, belief: Belief, trials: Mapping[str, Array]) -> Any:
    beliefs, _ = _beliefs(plan, setup)

    def step(belief: Belief, data: Mapping[str, Array]) -> tuple[Belief, tuple[dict[str, Array], Faults]]:
        trial = Trial(
            plan.program,
            setup.constants,
            {name: data.get(name, held) for name, held in setup.arguments.items()},
        )
        before = setup.rule.prepare(beliefs, belief)
        encounter = beliefs.meet(before, trial, setup.rule)
        blend, gamma = setup.rule.learn(encounter)
        update = Update(trial, beliefs, encounter, blend, gamma, encounter.adopt(blend))
        findings = [*_changes_to_prior(plan, setup, data), *trial.findings(), *_failures(plan, update)]
        outputs = _outputs(plan, trial, update)
        if plan.truths is not None:
            outputs = contributions(plan, outputs, data, trial)
        elif PADDING_FLAG in data:
            outputs = {name: jnp.where(data[PADDING_FLAG] == 0, v, jnp.nan) for name, v in outputs.items()}
        return update.after, (outputs, Faults.of(findings))

    return jax.lax.scan(step, belief, dict(trials))


def _outputs(plan: Plan, trial: Trial, update: Update) -> dict[str, Array]:
    outputs = {}
    for name, measure in plan.measures.items():
        value = measure.compute(update)
        if measure.units == "information":
            value = value * plan.units_per_nat
        if measure.needs_observation:
            value = jnp.where(trial.observed, value, jnp.nan)
        elif measure.per_outcome:
            value = jnp.where(trial.unpredictable(plan.program.observed[0]), jnp.nan, value)
        if measure.needs_scaled_likelihood:
            value = jnp.where(update.encounter.improper, jnp.nan, value)
        if plan.engine.islands and name != SAMPLE_SIZE:
            outputs[name + ERROR_SUFFIX] = _standard_error(value)
            value = value.mean(axis=-1, keepdims=True)
        outputs[name] = value
    return outputs


def _standard_error(estimates: Array) -> Array:
    """Of the mean over islands. A value that they share has none."""
    spread = jax.lax.stop_gradient(estimates).std(axis=-1, keepdims=True)
    return spread / max(estimates.shape[-1] - 1, 1) ** 0.5


def _changes_to_prior(plan: Plan, setup: Setup, data: Mapping[str, Array]) -> list[Finding]:
    return [
        (
            Fault(f"{name} reaches the prior, so it must be the same on every trial of a sequence", (name,)),
            anywhere((data[name] != setup.arguments[name]) & ~jnp.isnan(data[name])),
        )
        for name in plan.program.prior_arguments
        if name in data
    ]


def _failures(plan: Plan, update: Update) -> list[Finding]:
    findings = update.encounter.findings(update.blend)
    if plan.demands.predictive:
        findings.append(update.predictives.finding)
    if plan.demands.must_scale:
        findings.append((_IMPROPER, update.encounter.improper))
    return [(fault._replace(arguments=plan.demands.data), flag) for fault, flag in findings]
