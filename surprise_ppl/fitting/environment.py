"""Closing the loop: each simulated response decides what the observer sees next."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array
from numpyro.handlers import seed

from surprise_ppl.data import encode, fold
from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers import scan
from surprise_ppl.engines.model.reading import parameters_of
from surprise_ppl.engines.model.trial import PREVIOUS
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.fitting.arms import index_arguments
from surprise_ppl.fitting.behaviour import Behaviour, column_cells
from surprise_ppl.fitting.candidate import Candidate
from surprise_ppl.fitting.likelihood import Likelihood, Scanned
from surprise_ppl.fitting.sheet import column_named
from surprise_ppl.responses import Choice
from surprise_ppl.responses.base import RESPONSE
from surprise_ppl.responses.readouts import BEFORE, LAST, read, sources

type Environment = Callable[..., Mapping[str, Any]]


@dataclass(frozen=True)
class World:
    environment: Environment
    columns: tuple[str, ...]  # that it reads
    example: Mapping[str, Any]  # of what it returns

    @classmethod
    def of(cls, environment: Environment, candidate: Candidate, dataset: xr.Dataset) -> World:
        arguments = inspect.signature(environment).parameters if callable(environment) else {}
        if RESPONSE not in arguments:
            raise InputError(f"`environment` must be a function with an argument named {RESPONSE!r}.")
        found = {name: column_named(dataset, name) for name in arguments if name != RESPONSE}
        for name in (n for n, column in found.items() if not column):
            if arguments[name].default is inspect.Parameter.empty:
                raise InputError(
                    f"The environment reads {name!r}, which the data lack. {suggest(name, dataset)}"
                )
        columns = {name: dataset[column] for name, column in found.items() if column}
        # A column's dimensions after `trial` belong to one trial's value.
        cells = {name: encode(c)[0][(0,) * (*c.dims, TRIAL).index(TRIAL)] for name, c in columns.items()}
        first = {
            name: jnp.asarray(values[0] if values.ndim else values, float) for name, values in cells.items()
        }
        example = seed(environment, 0)(response=jnp.asarray(0), **first)
        known = parameters_of(candidate.model)
        if not isinstance(example, Mapping) or not example:
            raise InputError(
                "The environment must return the observer's arguments by name, as in {'x': reward}."
            )
        for name in example.keys() - known.keys():
            raise InputError(
                f"The environment returns {name!r}, which the observer lacks. {suggest(name, known)}"
            )
        return cls(environment, tuple(columns), {**example, **({RESPONSE: 0} if RESPONSE in known else {})})

    def with_placeholders(self, dataset: xr.Dataset) -> xr.Dataset:
        """Trials on which nothing is observed stand in for the columns that are yet to be made."""
        absent = {name: np.shape(value) for name, value in self.example.items() if name not in dataset}
        return dataset.assign(
            {
                name: xr.Variable(
                    (TRIAL, *(f"{name}_dim_{axis}" for axis in range(len(shape)))),
                    np.full((dataset.sizes[TRIAL], *shape), np.nan),
                )
                for name, shape in absent.items()
            }
        )

    def run(
        self,
        behaviour: Behaviour,
        likelihood: Likelihood,
        standard: Any,
        wanted: np.ndarray,
        key: Array,
    ) -> dict[str, np.ndarray]:
        """The responses and what followed from them, as (sequence, trial, …).

        A trial that is not `wanted` is missed: it has no response, and nothing follows.
        """
        scanned, scorer = likelihood.learning, likelihood.scorer
        assert isinstance(scanned, Scanned)
        copies = [link.argument for link in behaviour.links if not link.recoded]
        made = list(dict.fromkeys([*self.example, *copies]))
        _require_closed_loop(behaviour, made)
        plan, setup = scanned.plan, scanned.setup_at(standard[: len(scanned.priors)])
        parameters = likelihood.parameters(standard)

        def react(key: Array, response: Array, columns: Mapping[str, Array]) -> dict[str, Array]:
            given = response.astype(int) if scorer.discrete else response
            returned = seed(self.environment, key)(response=given, **columns)
            return {name: jnp.asarray(returned.get(name, response), float) for name in (*made, RESPONSE)}

        def advance(belief: Any, data: Mapping[str, Array]) -> tuple[Any, dict[str, Array]]:
            belief, (outputs, _) = scan.advance(plan, setup, belief, {n: v[None] for n, v in data.items()})
            return belief, {name: jnp.moveaxis(values, -1, 0) for name, values in outputs.items()}

        def foresee(belief: Any, data: Mapping[str, Array]) -> dict[str, Array]:
            return advance(belief, {**data, **{name: jnp.full_like(data[name], jnp.nan) for name in made}})[1]

        def step(state: _State, trial: Any) -> tuple[_State, dict[str, Array]]:
            key, data, inputs, columns, answers = trial
            keys, data = jax.random.split(key, 1 + len(state.response)), {**data, **state.carried}
            known = {name: jnp.moveaxis(values, -1, 0)[:, None] for name, values in state.carried.items()}
            inputs = {**inputs, **known, **foresee(state.belief, data), **state.last}
            responses = scorer.draw(
                keys[0], {n: inputs[n] for n in scanned.names}, parameters, state.response
            )
            new = jax.vmap(react)(keys[1:], responses[:, 0], columns)
            data |= {name: jnp.where(answers, jnp.moveaxis(new[name], 0, -1), jnp.nan) for name in made}
            responses = jnp.where(answers[:, None], responses, state.response)
            belief, outputs = advance(state.belief, data)
            last = {name: outputs[name.removesuffix(LAST)] for name in state.last}
            carried = {PREVIOUS: data[plan.previous_of]} if plan.previous_of else {}
            return _State(belief, responses, carried, last), new

        prior = scan.begin(plan, setup)[0]
        first = {name: values[0] for name, values in scanned.trials.items()}
        lagged = [name for name in scanned.names if len(sources(name, plan.outputs)) > 1]
        start = _State(
            prior,
            likelihood.previous[:, :1],
            {PREVIOUS: first[PREVIOUS]} if plan.previous_of else {},
            read(lagged, foresee(prior, first)) if lagged else {},
        )
        trials = (
            jax.random.split(key, behaviour.usable.shape[1]),
            dict(scanned.trials),
            {name: values.swapaxes(0, 1)[:, :, None] for name, values in likelihood.typical.items()},
            {
                name: column_cells(behaviour.batch, behaviour.sheet, name).swapaxes(0, 1)
                for name in self.columns
            },
            wanted.T,
        )
        return {n: np.asarray(v).swapaxes(0, 1) for n, v in jax.lax.scan(step, start, trials)[1].items()}


class _State(NamedTuple):
    belief: Any
    response: Array
    carried: Mapping[str, Array]  # the observer's `previous`
    last: Mapping[str, Array]


def _require_closed_loop(behaviour: Behaviour, made: list[str]) -> None:
    """The response must reach the observer, and may read nothing that follows it."""
    response, outputs = behaviour.candidate.response, behaviour.observer.outputs
    read_names = [response.indicators.get(name, [name])[0] for name in behaviour.pilot.inputs]
    late = [
        name
        for name in read_names
        if (name in outputs and name != "prediction" and not name.endswith(BEFORE))
        or fold(name) in map(fold, made)
        or (name == PREVIOUS and response.indicators)
    ]
    if late:
        raise InputError(
            f"A response that decides the outcome can't depend on {listed(late)}, which follows it."
        )
    if response.centres_inputs:
        raise InputError("With an environment, a predictor's mean is not known in time. Give centre=False.")
    chooses_arms = isinstance(response, Choice) and response.arms
    arms = behaviour.observer.chosen or (index_arguments(behaviour.batch) if chooses_arms else ())
    if arms and set(arms).isdisjoint(made):
        raise InputError(
            f"The environment doesn't return {listed(arms)}, so the observer would learn about the real "
            f"choices. Return it too, as in {{{arms[0]!r}: response, ...}}."
        )
