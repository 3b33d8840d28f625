"""The one compiled computation: every lane's belief, carried through a run of trials."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.drivers.plan import Plan
from surprise_ppl.engines.interface import Belief, Beliefs
from surprise_ppl.engines.model.trial import Fault, Finding, Trial
from surprise_ppl.measures import Update
from surprise_ppl.numerics.lanes import anywhere
from surprise_ppl.rules import Rule

_IMPROPER = Fault(
    "The likelihood has no finite integral over the latent sites, so under the flat reference there is no "
    'scaled likelihood, which SMiLe, Delta and confidence_corrected need. Use reference="prior"',
    improper=True,
)
_OVERFLOW = Fault(
    "The belief can't be held in floating point after this trial. Rescale the data or the prior"
)


class Setup(NamedTuple):
    """What stays the same from trial to trial. Lanes are on the last axis of all but the constants."""

    constants: Sequence[Array]
    arguments: Mapping[str, Array]  # all of them; the data's entries matter only where they reach the prior
    rule: Rule


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Faults:
    """`codes` is 0 where all is well, and elsewhere 1 + the position in `kinds` of the first fault."""

    codes: Array
    kinds: tuple[Fault, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, findings: Sequence[Finding]) -> "Faults":
        codes = jnp.zeros((), jnp.int16)
        for code, (_, flag) in reversed(list(enumerate(findings, start=1))):
            codes = jnp.where(flag, code, codes)
        return cls(codes, tuple(fault for fault, _ in findings))


def _beliefs(plan: Plan, setup: Setup) -> tuple[Beliefs, Trial]:
    settings = Trial(plan.program, setup.constants, setup.arguments)
    return plan.engine.start(settings, plan.reference), settings


def begin(plan: Plan, setup: Setup) -> tuple[Belief, Faults]:
    """The prior in each lane."""
    beliefs, settings = _beliefs(plan, setup)
    findings = settings.prior_findings()
    for name, (low, high) in setup.rule.ranges().items():
        value = setup.rule.parameters[name]
        findings.append(
            (Fault(setup.rule.requirement(name), in_prior=True), ~((value >= low) & (value <= high)))
        )
    return beliefs.prior, Faults.of(findings)


def advance(
    plan: Plan, setup: Setup, belief: Belief, trials: Mapping[str, Array]
) -> tuple[Belief, tuple[dict[str, Array], Faults]]:
    """Trials are on the first axis of the data, the outputs and the faults."""
    beliefs, _ = _beliefs(plan, setup)

    def step(belief: Belief, data: Mapping[str, Array]) -> tuple[Belief, tuple[dict[str, Array], Faults]]:
        trial = Trial(plan.program, setup.constants, {**setup.arguments, **data})
        before = setup.rule.prepare(beliefs, belief)
        encounter = beliefs.meet(before, trial)
        blend, gamma = setup.rule.learn(encounter)
        update = Update(beliefs, before, encounter, blend, gamma, encounter.adopt(blend))
        findings = [*_changes_to_prior(plan, setup, data), *trial.findings(), *_failures(plan, trial, update)]
        return update.after, (_outputs(plan, trial, update), Faults.of(findings))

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
        outputs[name] = value
    return outputs


def _changes_to_prior(plan: Plan, setup: Setup, data: Mapping[str, Array]) -> list[Finding]:
    return [
        (
            Fault(f"{name} reaches the prior, so it must be the same on every trial of a sequence", (name,)),
            anywhere((data[name] != setup.arguments[name]) & ~jnp.isnan(data[name])),
        )
        for name in plan.program.prior_arguments
        if name in data
    ]


def _failures(plan: Plan, trial: Trial, update: Update) -> list[Finding]:
    findings = update.encounter.findings()
    shown = tuple(name for name in plan.program.arguments if name not in plan.program.prior_arguments)
    if plan.needs_scaled_likelihood:
        findings.append((_IMPROPER._replace(arguments=shown), update.encounter.improper))
    broken = [anywhere(~jnp.isfinite(leaf)) for leaf in jax.tree.leaves(update.after)]
    return [*findings, (_OVERFLOW._replace(arguments=shown), jnp.stack(broken).any(axis=0) & trial.observed)]
