"""The log-likelihood of every response, given each sequence's parameters.

A sequence's outputs depend on few parameters, all its own. One forward pass for each parameter name therefore
gives the whole Jacobian, with no history stored, and costs a fraction of reverse mode through the scan.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.drivers.plan import Plan
from surprise_ppl.drivers.scan import PADDING_FLAG, Setup
from surprise_ppl.drivers.trajectory import run_lanes
from surprise_ppl.fitting.behaviour import Behaviour
from surprise_ppl.fitting.candidate import Address
from surprise_ppl.fitting.priors import Prior
from surprise_ppl.numerics.lanes import held
from surprise_ppl.responses.base import Scorer
from surprise_ppl.responses.readouts import read

STATIC = {"static": True}


class Learning(Protocol):
    def outputs(self, standard: Array) -> dict[str, Array]:
        """From (the rule's and the observer's fitted parameters, sequences) to (sequences, trials, …)."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scanned:
    setup: Setup
    trials: Mapping[str, Array]
    priors: tuple[Prior, ...]
    addresses: tuple[Address, ...] = dataclasses.field(metadata=STATIC)
    plan: Plan = dataclasses.field(metadata=STATIC)
    names: tuple[str, ...] = dataclasses.field(metadata=STATIC)  # of the response model's inputs

    def setup_at(self, standard: Array) -> Setup:
        of_rule, arguments = dict[str, Array](), dict(self.setup.arguments)
        for (owner, name), prior, values in zip(self.addresses, self.priors, standard, strict=True):
            (of_rule if owner == "rule" else arguments)[name] = prior.natural(values)
        return self.setup._replace(rule=dataclasses.replace(self.setup.rule, **of_rule), arguments=arguments)

    def outputs(self, standard: Array) -> dict[str, Array]:
        return read(self.names, run_lanes(self.plan, self.setup_at(standard), self.trials)[0])


class _Centring(NamedTuple):
    shares: Array  # each cell's weight in its subject's mean
    subject_of: Array

    @classmethod
    def of(cls, behaviour: Behaviour) -> _Centring:
        sheet, cells = behaviour.sheet, behaviour.answered
        counts = np.maximum(sheet.by_subject(cells), 1)
        return cls(jnp.asarray(cells / counts[sheet.subject_of, None]), jnp.asarray(sheet.subject_of))

    def __call__(self, values: Array) -> Array:
        sums = held(jnp.where(self.shares > 0, self.shares * values, 0)).sum(axis=1)
        return values - jax.ops.segment_sum(sums, self.subject_of, len(sums))[self.subject_of, None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Likelihood:
    """Its methods take standard values as (parameters, sequences), with the response model's last."""

    learning: Learning
    typical: Mapping[str, Array]  # the inputs at the priors' medians, with a harmless value where unusable
    usable: Any
    counted: Any  # the responses that the fit sees
    centring: _Centring | None
    prepared: Any
    previous: Any
    fixed: Mapping[str, Any]
    priors: tuple[Prior, ...]  # of the response model
    arguments: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    scorer: Scorer = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, behaviour: Behaviour, counted: np.ndarray) -> Likelihood:
        addresses, pilot, batch = behaviour.candidate.addresses, behaviour.pilot, behaviour.batch
        priors = {addresses[name]: prior for name, prior in behaviour.priors.items()}
        learnt = {address: prior for address, prior in priors.items() if address.owner != "response"}
        own = {address.argument: prior for address, prior in priors.items() if address not in learnt}
        trials = {
            n: rows.for_lanes(slice(None)) for n, rows in batch.lanes.trials.items() if n != PADDING_FLAG
        }
        plan = dataclasses.replace(batch.plan, demands=batch.plan.demands._replace(gradients=True))
        usable = behaviour.usable
        typical = {n: np.where(_with_axes_of(usable, v), v, v[usable][0]) for n, v in pilot.inputs.items()}
        middling = np.quantile(pilot.given, 0.5, method="lower") if pilot.given.size else 1.0
        responses = np.where(behaviour.scored, pilot.responses, middling)
        likelihood = cls(
            Scanned(batch.lanes.setup(), trials, tuple(learnt.values()), tuple(learnt), plan, tuple(typical)),
            typical,
            usable,
            counted,
            _Centring.of(behaviour) if behaviour.candidate.response.centres_inputs else None,
            behaviour.scorer.prepared(responses, pilot.previous),
            pilot.previous,
            behaviour.fixed,
            tuple(own.values()),
            tuple(own),
            behaviour.scorer,
        )
        return jax.device_put(likelihood)

    def inputs(self, standard: Array) -> dict[str, Array]:
        learnt = standard[: len(standard) - len(self.priors)]
        return self.completed(
            _outputs(self.learning, self.typical, self.usable, learnt) if len(learnt) else {}
        )

    def completed(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """What the response model reads, given the observer's outputs."""
        inputs = {name: outputs.get(name, values) for name, values in self.typical.items()}
        return {name: self.centring(values) for name, values in inputs.items()} if self.centring else inputs

    def parameters(self, standard: Array) -> dict[str, Array]:
        own = zip(self.arguments, self.priors, standard[len(standard) - len(self.priors) :], strict=True)
        return {**self.fixed, **held({name: prior.natural(values)[:, None] for name, prior, values in own})}

    def by_sequence(self, standard: Array) -> Array:
        cells = self.scorer.log_density(self.inputs(standard), self.parameters(standard), self.prepared)
        return held(jnp.where(self.counted, cells, 0)).sum(axis=1)

    def cells(self, standard: Array, drawn: Array, key: Array) -> Array:
        """Each response's log density or, if `drawn`, a new response given the real ones before it."""
        given = self.inputs(standard), self.parameters(standard)
        return jax.lax.cond(
            drawn,
            lambda: self.scorer.draw(key, *given, self.previous),
            lambda: self.scorer.log_density(*given, self.prepared),
        )


def _with_axes_of(by_cell: Any, like: Any) -> Any:
    return by_cell.reshape(*by_cell.shape, *[1] * (like.ndim - by_cell.ndim))


def where_usable(outputs: Mapping[str, Array], typical: Mapping[str, Array], usable: Array) -> Any:
    return {n: jnp.where(_with_axes_of(usable, v), v, typical[n]) for n, v in outputs.items()}


def _usable_outputs(learning: Learning, typical: Mapping[str, Array], usable: Array, standard: Array) -> Any:
    return where_usable(learning.outputs(standard), typical, usable)


_outputs = jax.custom_jvp(_usable_outputs)


@_outputs.defjvp
def _in_forward_mode(primals: Any, tangents: Any) -> tuple[Any, Any]:
    learning, typical, usable, standard = primals

    def along(direction: Array) -> Any:
        seed = jnp.broadcast_to(direction[:, None], standard.shape)
        return jax.jvp(
            lambda values: _usable_outputs(learning, typical, usable, values), (standard,), (seed,)
        )

    directions = jnp.eye(len(standard))
    if len(standard) == 1:
        outputs, slopes = along(directions[0])
        slopes = jax.tree.map(lambda slope: slope[None], slopes)
    else:
        outputs, slopes = jax.lax.map(along, directions)
        outputs = jax.tree.map(lambda values: values[0], outputs)
    return outputs, jax.tree.map(
        lambda slope: (slope * _with_axes_of(tangents[-1], slope)).sum(axis=0), slopes
    )
