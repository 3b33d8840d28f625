"""One sequence, as the arguments of each trial and the elements that it observes and reads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surprise_ppl.drivers.lanes import Lanes
from surprise_ppl.drivers.plan import Plan, Request
from surprise_ppl.drivers.scan import Setup
from surprise_ppl.drivers.sequences import Sequences, read_sequences
from surprise_ppl.engines.conjugate.engine import ConjugateEngine
from surprise_ppl.engines.conjugate.pairing import NotConjugateError, Pairing
from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.program import DTYPES
from surprise_ppl.model.trial import Trial
from surprise_ppl.rules import Rule


class Trials(NamedTuple):
    """Trials are on the first axis. By observed site, the later axes are its batch."""

    arguments: Mapping[str, Any]  # with harmless numbers in place of NaN
    counted: Mapping[str, Any]
    blocks: Mapping[str, Any]  # the block of the latent that each element reads


@dataclass(frozen=True)
class History:
    request: Request
    sequences: Sequences
    plan: Plan
    setup: Setup
    lanes: Lanes

    @classmethod
    def of(cls, request: Request, data: Any) -> History:
        sequences, plan, constants = read_sequences(request, data)
        parameters = request.parameters.selected(sequences.dataset).aligned(sequences.coordinates(), taken=())
        sizes = {**{dim: size for dim, (size, _) in parameters.dimensions().items()}, **sequences.sizes}
        if several := [dim for dim, size in sizes.items() if size > 1]:
            raise InputError(
                f"`belief_draws` takes one sequence and one value of each parameter, but there are several "
                f"along {listed(several)}. Select one."
            )
        lanes = Lanes.of(plan, constants, request.rule, parameters, sequences.trials, sizes)
        return cls(request, sequences, plan, lanes.setup(), lanes)

    @property
    def rule(self) -> Rule:
        return jax.tree.map(lambda value: value.item(), self.setup.rule)

    @property
    def blocks(self) -> int:
        pairing = _blocked(self.plan)
        return pairing.blocks if pairing else 1

    @property
    def blocks_conditioned(self) -> dict[str, np.ndarray]:
        """For each of the prior's conditions, the block that each of its elements reads."""
        program, pairing = self.plan.program, _blocked(self.plan)
        if not (pairing and program.conditions):
            return {site.name: np.zeros(site.batch_shape, int) for site in program.conditions}
        settings = Trial(program, self.setup.constants, jax.tree.map(jnp.asarray, self.setup.arguments))
        return {
            site.name: np.reshape(pairing.likelihood(site, settings).block, site.batch_shape)
            for site in program.conditions
        }

    def position(self, trial: Any) -> int:
        """Negative numbers count from the last trial that is not padding."""
        padding = self.sequences.padding
        length = self.sequences.length if padding is None else int(np.count_nonzero(~padding))
        if (
            isinstance(trial, bool)
            or not isinstance(trial, int | np.integer)
            or not -length <= trial < length
        ):
            raise InputError(f"`trial` must be a whole number from {-length} to {length - 1}, not {trial!r}.")
        return int(trial) % length

    def trials(self, count: int) -> Trials:
        data = {name: rows.values[0][padded(np.arange(count))] for name, rows in self.lanes.trials.items()}
        return jax.tree.map(lambda rows: np.asarray(rows)[:count], _read(self.plan, self.setup, data))

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """Run the model on one trial's arguments. The others are as at the start of the sequence."""
        parameters, inputs = self.request.parameters, self.plan.program.arguments
        held = {name: varying.original for name, varying in parameters.observer.items() if name not in inputs}
        settings = {
            name: np.nan_to_num(value[..., 0], nan=1.0) for name, value in self.setup.arguments.items()
        }
        typed = {
            name: jnp.asarray(value, DTYPES[inputs[name].kind])
            for name, value in {**settings, **arguments}.items()
        }
        return self.request.model(**parameters.static, **held, **typed)


def padded(indices: np.ndarray) -> np.ndarray:
    """The indices, and repeats of the last up to a power of two, so that few lengths are ever compiled."""
    return np.pad(indices, (0, 2 ** math.ceil(math.log2(max(len(indices), 32))) - len(indices)), "edge")


def _blocked(plan: Plan) -> Pairing | None:
    """The reading of the model that finds several independent blocks, if there is one."""
    try:
        pairing = ConjugateEngine.of(plan.program).pairing
    except NotConjugateError:
        return None
    return pairing if pairing.blocks > 1 else None


@jax.jit(static_argnums=0)
def _read(plan: Plan, setup: Setup, data: Mapping[str, Array]) -> Trials:
    pairing, sites = _blocked(plan), plan.program.observed

    def one(data: Mapping[str, Array]) -> Trials:
        in_one_lane = {name: value[..., None].astype(float) for name, value in data.items()}
        trial = Trial(plan.program, setup.constants, {**setup.arguments, **in_one_lane})
        counted, blocks = {}, {}
        for site in sites:
            counted[site.name] = (trial.weight(site) != 0) & trial.observed
            block = pairing.likelihood(site, trial).block if pairing else jnp.zeros_like(trial.weight(site))
            blocks[site.name] = jnp.where(counted[site.name], block.reshape(*site.batch_shape, 1), 0).astype(
                int
            )
        arguments = {name: trial.model.arguments[name] for name in data}
        return jax.tree.map(lambda value: value[..., 0], Trials(arguments, counted, blocks))

    return jax.vmap(one)(data)
