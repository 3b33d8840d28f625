"""`Stream`: one trial at a time, for live experiments. It can be saved as JSON, and resumed."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl.data.atomic import replacing
from surprise_ppl.drivers import scan
from surprise_ppl.drivers.request import OutputChoice, Request, Units, Varying, fixed
from surprise_ppl.engines import Grid, Particles
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.learner import Learner, address, find_class, find_function, options, parameters, with_fields
from surprise_ppl.model.program import Model, Offer, model_name
from surprise_ppl.model.trial import PREVIOUS
from surprise_ppl.plan import Plan, Setup, State
from surprise_ppl.rules import Bayes, Rule


class Stream:
    """An observer that is shown one trial at a time, and gives what `observe` would.

    The settings are those of `observe`. `categories` maps an argument to its labels, in order. The first
    update compiles, which takes about a second; `warm_up` does that ahead of the experiment.
    """

    def __init__(
        self,
        model: Model | Learner,
        rule: Rule = Bayes(),
        *,
        params: Mapping[str, Any] | None = None,
        outputs: OutputChoice = None,
        engine: EngineChoice = "auto",
        reference: Reference = "flat",
        units: Units = "nats",
        seed: int = 0,
        categories: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        self._request = Request.of(model, rule, params, outputs, engine, reference, units, seed)
        self._categories = {name: list(labels) for name, labels in (categories or {}).items()}
        self._request.require_arguments(self._categories, "`categories`")
        self._params = dict(params or {})
        self._running: _Running | None = None
        self.trials = 0
        """How many trials have been seen."""

    def update(self, *observation: Any, **values: Any) -> dict[str, Any]:
        """One trial's outputs. NaN or None means nothing was observed. An error changes nothing."""
        data = self._numbers(observation, values)
        with jax.enable_x64(True):
            running = self._running or _Running(self._request, self._categories, data)
            outputs = running.update(data, self.trials)
        self._running = running
        self.trials += 1
        return outputs

    def warm_up(self, *observation: Any, **values: Any) -> None:
        """Compile for trials like this one, without learning from it."""
        data = self._numbers(observation, values)
        with jax.enable_x64(True):
            _Running(self._request, self._categories, data).update(data, self.trials)

    def _numbers(self, observation: Sequence[Any], values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if len(observation) > 1:
            raise InputError("Only the observation can be given by position. Name the other values.")
        if observation:
            values = {self._request.first_argument: observation[0], **values}
        self._request.require_arguments(values, "This update")
        return {name: self._number(name, value) for name, value in values.items()}

    def _number(self, name: str, value: Any) -> np.ndarray:
        labels = self._categories.get(name)
        if name == PREVIOUS and labels is None:
            labels = self._categories.get("x", self._categories.get(self._request.first_argument))
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return np.asarray(np.nan)
        if labels is not None:
            if value not in labels:
                raise InputError(
                    f"At trial {self.trials}, {name} = {value!r} is not a category. {suggest(value, labels)}"
                )
            return np.asarray(float(labels.index(value)))
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"At trial {self.trials}, {name} = {value!r} is not a number. "
                f"For labels, give the Stream categories={{{name!r}: [...]}}."
            )
        return array

    def save(self, path: str | PathLike[str]) -> None:
        """Write the settings and the state to a JSON file. No code is stored, and reading it runs none."""
        request, part = self._request, self._request.part
        settings = {name: getattr(request, name) for name in ("engine", "reference", "units", "seed")}
        outputs = request.outputs and [
            one if isinstance(one, str) else _address(one) for one in request.outputs
        ]
        fields = parameters(part) | (options(part) if isinstance(part, Rule) else {})
        content = {
            "format_version": _FORMAT_VERSION,
            "rule" if isinstance(part, Rule) else "learner": {
                "name": address(type(part)),
                "parameters": _marked(fields),
            },
            "params": _marked(self._params),
            "options": {**settings, "outputs": outputs, "categories": self._categories},
            "trials": self.trials,
            "state": self._running and self._running.saved(),
        }
        text = json.dumps(content, default=_encode)
        with replacing(path) as temporary:
            temporary.write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, path: str | PathLike[str], model: Model | Learner, outputs: OutputChoice = None) -> Self:
        """Resume a saved stream with the model or the learner that it was running.

        A rule and a function in `outputs` are found by name, so they must be defined by now. `outputs` is
        needed only for functions that are not defined at the top of a module.
        """
        try:
            content = json.loads(Path(path).expanduser().read_text(encoding="utf-8"), object_hook=_decode)
            if (version := content["format_version"]) > _FORMAT_VERSION:
                raise InputError(f"{path} has format version {version}. Upgrade surprise-ppl to read it.")
            settings = content["options"] | {"outputs": _outputs(content["options"]["outputs"], outputs)}
            stream = cls(model, _rule(content, model), params=content["params"], **settings)
            stream.trials, state = content["trials"], content["state"]
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} can't be read as a saved Stream: {error}") from None
        stream._resume(state)
        return stream

    def _resume(self, state: Mapping[str, Any] | None) -> None:
        self._running = None
        if state:
            with jax.enable_x64(True):
                self._running = _Running(self._request, self._categories, state["first"], self.trials)
                self._running.restore(state)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": self._running and self._running.saved()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._resume(state["_running"])


_FIRST_ROOM = 4000  # An engine that remembers trials compiles again when it needs room for more.

_init, _resume = (jax.jit(function, static_argnums=0) for function in (scan.init, scan.resume))


@jax.jit(static_argnums=0)
def _step(plan: Plan, setup: Setup, state: State, data: Mapping[str, jax.Array]) -> Any:
    trials = {name: jnp.broadcast_to(v[..., None], (1, *v.shape, setup.size)) for name, v in data.items()}
    state, (outputs, faults) = scan.advance(plan, setup, state, trials)
    return state, scan.batch_first({name: value[0] for name, value in outputs.items()}), faults


class _Running:
    """A stream's compiled state. The first trial fixes which arguments the data feed, and their shapes."""

    def __init__(
        self,
        request: Request,
        categories: Mapping[str, list[Any]],
        first: Mapping[str, np.ndarray],
        seen: int = 0,
    ) -> None:
        self._first = {name: np.array(value) for name, value in first.items()}
        plan, constants = request.plan({name: Offer(v.shape, v.dtype == bool) for name, v in first.items()})
        plan.check_labels({name: categories[name] for name in first if name in categories})
        self._plan = plan.final().for_length(max(seen, _FIRST_ROOM))
        request = replace(request, parameters=request.parameters.aligned({}, taken=()))
        self._sizes = {dim: size for dim, (size, _) in request.parameters.dimensions().items()}
        trials = {name: Varying(value[None]) for name, value in self._first.items()}
        self._batch = scan.Batch.of(request, self._plan, constants, trials, self._sizes)
        self._setup = jax.device_put(self._batch.setup())
        self._initial, faults = _init(self._plan, self._setup)
        if found := faults.first():
            raise scan.fault_error(found.fault, [], self._batch.values_at(found.sequence, None))
        self._state = self._initial
        self._carried = {PREVIOUS: np.full(first[plan.previous_of].shape, np.nan)} if plan.previous_of else {}

    def update(self, values: Mapping[str, np.ndarray], trial: int) -> dict[str, Any]:
        data = {**self._shaped(values, trial), **self._carried}
        state, outputs, faults = _step(self._plan, self._setup, self._state, data)
        if found := faults.first():
            shown = self._batch.values_at(found.sequence, None) | data
            raise scan.fault_error(found.fault, [f"trial {trial}"], shown)
        self._state = state
        if trial > _FIRST_ROOM and (trial + 1).bit_count() == 1:
            self._make_room(trial + 1)
        if self._plan.previous_of:
            self._carried = {PREVIOUS: data[self._plan.previous_of]}
        sweep = tuple(self._sizes.values())
        return {
            name: np.array(outputs[name]).reshape(sweep + outputs[name].shape[1:])[()]
            for name in self._plan.reported
        }

    def _make_room(self, trials: int) -> None:
        if (plan := self._plan.for_length(trials)) != self._plan:
            self._plan, self._initial = plan, _init(plan, self._setup)[0]
            self._state = jax.tree.map(
                lambda held, room: room.at[tuple(map(slice, held.shape))].set(held),
                self._state,
                self._initial,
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

    def saved(self) -> dict[str, Any]:
        initial, state = ([*map(np.asarray, jax.tree.leaves(held))] for held in (self._initial, self._state))
        return {
            "model": self._plan.attributes["engine_reason"],
            "first": self._first,
            "carried": self._carried,
            "prior": initial,
            "probe": self._probe(),
            "belief": state,
        }

    def _probe(self) -> list[np.ndarray]:
        """The first trial's outputs, by which a different likelihood shows itself."""
        data = self._shaped(self._first, 0)
        data |= {name: data[self._plan.previous_of or name] for name in self._carried}
        with jax.enable_x64(True):
            return [np.asarray(v) for v in _step(self._plan, self._setup, self._initial, data)[1].values()]

    def restore(self, saved: Mapping[str, Any]) -> None:
        other = InputError(f"The stream was saved with another model or prior ({saved['model']}).")
        if saved["model"] != self._plan.attributes["engine_reason"]:
            raise other
        state, matches = _resume(self._plan, self._setup, saved["belief"])
        if matches is None:
            own = self.saved()
            matches = _are_close(saved["prior"] + saved["probe"], own["prior"] + own["probe"])
        if not np.all(matches):
            raise other
        self._state = state or jax.tree.unflatten(jax.tree.structure(self._initial), saved["belief"])
        self._carried = saved["carried"]


def _are_close(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return [one.shape for one in first] == [one.shape for one in second] and all(
        np.allclose(one, other, rtol=1e-6, atol=1e-9, equal_nan=True)
        for one, other in zip(first, second, strict=True)
    )


_FORMAT_VERSION = 2  # Version 1 differs only in having no learners and no functions.


def _marked(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: {"__fixed__": v.value} if isinstance(v, fixed) else v for name, v in values.items()}


def _address(function: Any) -> str:
    return address(getattr(function, "func", function)) + ("(…)" if hasattr(function, "func") else "")


def _rule(content: Mapping[str, Any], model: Model | Learner) -> Rule:
    """The saved rule. A learner has none, and must be the one that was saved."""
    if "rule" in content:
        return find_class(Rule, content["rule"]["name"])(**content["rule"]["parameters"])
    name, values = content["learner"]["name"].rpartition(":")[2], content["learner"]["parameters"]
    if isinstance(model, Learner) and model_name(model) == name.rpartition(".")[2]:
        own = parameters(with_fields(model, content["params"]))
        saved, given = (json.dumps(_marked(one), default=_encode) for one in (values, own))
        if json.loads(saved) == json.loads(given):
            return Bayes()
    raise InputError(f"The stream was saved with another learner: {name}, with the parameters {values}.")


def _outputs(saved: list[str] | None, given: OutputChoice) -> OutputChoice:
    """A saved function is known by its address, which has a colon."""
    offered = [given] if callable(given) else given or ()
    functions = {_address(one).rpartition(":")[2]: one for one in offered if callable(one)}
    found: list[Any] = []
    for name in saved or ():
        found.append(functions.get(name.rpartition(":")[2]) or find_function(name) if ":" in name else name)
        if not found[-1]:
            raise InputError(f"The stream computes {name}, which is not defined here. Give it in `outputs`.")
    return found or None


def _encode(value: Any) -> Any:
    if isinstance(value, Grid | Particles):
        return {f"__{type(value).__name__}__": asdict(value)}
    if isinstance(value, xr.DataArray | pd.Series):
        return {"__labelled__": xr.DataArray(value).to_dict()}
    if isinstance(value, np.generic):
        return value.item()
    if not (hasattr(value, "shape") or isinstance(value, range)):
        raise InputError(
            f"The setting {value!r} can't be saved. Bind it to the model with functools.partial."
        )
    array = np.asarray(value)
    return {"__array__": array.ravel().tolist(), "shape": array.shape, "dtype": array.dtype.name}


def _decode(content: dict[str, Any]) -> Any:
    for engine in (Grid, Particles):
        if f"__{engine.__name__}__" in content:
            return engine(**content[f"__{engine.__name__}__"])
    if "__labelled__" in content:
        return xr.DataArray.from_dict(content["__labelled__"])
    if "__array__" in content:
        return np.array(content["__array__"], content["dtype"]).reshape(content["shape"])
    return fixed(content["__fixed__"]) if "__fixed__" in content else content
