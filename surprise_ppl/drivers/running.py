"""The compiled state behind a `Stream`."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from surprise_ppl.drivers import scan
from surprise_ppl.drivers.categories import require_meaningful_labels
from surprise_ppl.drivers.faults import fault_error, first_fault
from surprise_ppl.drivers.lanes import Lanes
from surprise_ppl.drivers.parameters import Varying
from surprise_ppl.drivers.plan import Plan, Request
from surprise_ppl.engines.interface import Belief
from surprise_ppl.engines.nodes.engine import NodeEngine
from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.program import Offer
from surprise_ppl.model.trial import PREVIOUS

_FIRST_ROOM = 4000  # trials; an engine that remembers them compiles again when it needs more

_begin = jax.jit(scan.begin, static_argnums=0)
_resume = jax.jit(scan.resume, static_argnums=0)


@jax.jit(static_argnums=0)
def _step(plan: Plan, setup: scan.Setup, belief: Belief, data: Mapping[str, jax.Array]) -> Any:
    lanes = jax.tree.leaves(belief)[0].shape[-1]
    trials = {
        name: jnp.broadcast_to(value[..., None], (1, *value.shape, lanes)) for name, value in data.items()
    }
    belief, (outputs, faults) = scan.advance(plan, setup, belief, trials)
    return belief, {name: jnp.moveaxis(value[0], -1, 0) for name, value in outputs.items()}, faults


class RunningBelief:
    """The first trial fixes which arguments the data feed, and their shapes."""

    def __init__(
        self,
        request: Request,
        categories: Mapping[str, list[Any]],
        first: Mapping[str, np.ndarray],
        trials_seen: int = 0,
    ) -> None:
        self._first = {name: np.array(value) for name, value in first.items()}
        offers = {name: Offer(value.shape, value.dtype == bool) for name, value in first.items()}
        self._plan, constants = request.plan(offers)
        self._plan = self._plan.for_length(max(trials_seen, _FIRST_ROOM))
        require_meaningful_labels(
            self._plan, {name: categories[name] for name in first if name in categories}
        )
        parameters = request.parameters.aligned({}, taken=())
        self._sizes = {dim: size for dim, (size, _) in parameters.dimensions().items()}
        trials = {name: Varying(value[None]) for name, value in self._first.items()}
        self._lanes = Lanes.of(
            self._plan, constants, request.rule, parameters, trials, self._sizes, request.seed
        )
        self._setup = jax.device_put(self._lanes.setup())
        self._prior, faults = _begin(self._plan, self._setup)
        if found := first_fault(faults):
            raise fault_error(found.fault, [], self._lanes.values_at(found.lane, None))
        self._belief = self._prior
        source = self._plan.previous_of
        self._carried = {PREVIOUS: np.full(first[source].shape, np.nan)} if source else {}

    def update(self, values: Mapping[str, np.ndarray], trial: int) -> dict[str, Any]:
        data = {**self._shaped(values, trial), **self._carried}
        belief, outputs, faults = _step(self._plan, self._setup, self._belief, data)
        if found := first_fault(faults):
            raise fault_error(found.fault, [f"trial {trial}"], self._lanes.values_at(found.lane, None) | data)
        self._belief = belief
        if trial + 1 == self._plan.demands.capacity:
            self._make_room(trial + 1)
        if self._plan.previous_of:
            self._carried = {PREVIOUS: data[self._plan.previous_of]}
        sweep = tuple(self._sizes.values())
        return {
            name: np.array(outputs[name]).reshape(sweep + outputs[name].shape[1:])[()]
            for name in self._plan.reported
        }

    def _make_room(self, trials: int) -> None:
        self._plan = self._plan.for_length(trials)
        self._prior, _ = _begin(self._plan, self._setup)
        with jax.enable_x64(True):
            self._belief = jax.tree.map(
                lambda held, room: room.at[tuple(map(slice, held.shape))].set(held), self._belief, self._prior
            )

    def _shaped(self, values: Mapping[str, np.ndarray], trial: int) -> dict[str, np.ndarray]:
        if values.keys() != self._first.keys():
            raise InputError(
                f"Trial {trial} gives {listed(values) or 'nothing'}, "
                f"but every trial must give {listed(self._first)}."
            )
        data = {}
        for name, value in values.items():
            shape = self._first[name].shape
            if value.shape != shape and not (value.ndim == 0 and math.isnan(value)):
                raise InputError(
                    f"At trial {trial}, {name} has shape {value.shape}, but at first it had {shape}."
                )
            data[name] = np.full(shape, value, float)
        return data

    def state(self) -> dict[str, Any]:
        prior, belief = (
            [np.asarray(leaf) for leaf in jax.tree.leaves(held)] for held in (self._prior, self._belief)
        )
        description = self._plan.engine.description
        return {
            "model": description,
            "first": self._first,
            "carried": self._carried,
            "prior": prior,
            "probe": self._probe(),
            "belief": belief,
        }

    def _probe(self) -> list[np.ndarray]:
        """The first trial's outputs, by which a different likelihood shows itself."""
        data = self._shaped(self._first, 0)
        data |= {name: data[self._plan.previous_of or name] for name in self._carried}
        with jax.enable_x64(True):
            return [np.asarray(v) for v in _step(self._plan, self._setup, self._prior, data)[1].values()]

    def restore(self, state: Mapping[str, Any]) -> None:
        engine = self._plan.engine
        matches = state["model"] == engine.description
        if matches and isinstance(engine, NodeEngine) and engine.space.extents:
            self._belief, in_lanes = _resume(self._plan, self._setup, state["belief"])
            matches = bool(in_lanes.all())
        elif matches:
            own = self.state()
            matches = all(
                saved.shape == leaf.shape and np.allclose(saved, leaf, rtol=1e-6, atol=1e-9, equal_nan=True)
                for saved, leaf in zip(
                    state["prior"] + state["probe"], own["prior"] + own["probe"], strict=True
                )
            )
            self._belief = jax.tree.unflatten(jax.tree.structure(self._prior), state["belief"])
        if not matches:
            raise InputError(f"The stream was saved with another model or prior ({state['model']}).")
        self._carried = state["carried"]
