"""`simulate` gives the responses that an observer would make on your own sequences.

In an open loop the real outcomes are replayed. In a closed loop, as in a bandit, an environment makes each
outcome from the simulated response.
"""

import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array
from numpyro import handlers

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data import encode, fold
from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.scan import batch_first
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.fitting.design_matrix import SUBJECT, Layout, column_named
from surprise_ppl.fitting.fit import require_fit
from surprise_ppl.fitting.likelihood import PREDICTS_OUTCOME, Behaviour, Likelihood
from surprise_ppl.fitting.observer import Candidate, EngineChoice, Model, Options, Reference
from surprise_ppl.learner import Learner
from surprise_ppl.responses import Choice, Custom, Response
from surprise_ppl.responses.base import PREVIOUS, RESPONSE
from surprise_ppl.rules import Bayes, Rule
from surprise_ppl.sampling.threads import jitted

type Truth = xr.DataTree | Mapping[str, Any]
type Environment = Callable[..., Mapping[str, Any]]

TRUE = "true_"
_NO_PREVIOUS = "<no previous>"
_MOST_SUBJECTS = 100_000


def simulate(
    model: Model | Learner,
    data: Any,
    *,
    rule: Rule = Bayes(),
    response: Response,
    params: Mapping[str, Any] | None = None,
    truth: Truth | None = None,
    subjects: int | None = None,
    environment: Environment | None = None,
    by: str | None = "subject",
    engine: EngineChoice = "auto",
    reference: Reference = "flat",
    seed: int = 0,
) -> xr.Dataset:
    """The data with simulated responses in place of any real ones, ready for `fit`.

    A parameter that is a distribution is drawn for each subject. Values are kept as `true_<name>`. Responses
    that are missing from the data stay missing.

    Args:
        truth: Values to use in place of the priors: a fit, whose estimates are taken, or numbers, DataArrays
            and distributions by the names that a fit gives its parameters.
        subjects: How many to simulate, numbered from 0. They take the data's subjects' sequences in turn.
        environment: For a task in which the response decides what is observed: a NumPyro function of one
            trial. Its arguments are `response` and any of the data's columns, and it returns the observer's
            arguments that follow from them, by name.
    """
    candidate = Candidate(model, rule, {} if params is None else params, response)
    values, options = true_values(truth), Options(by, engine, reference, seed)
    with jax.enable_x64(True):
        dataset = candidate.read(data, by)
        candidate = candidate.for_data(dataset)
        if not isinstance(truth, xr.DataTree):
            require_parameters(values, candidate.addresses)
        candidate = candidate.with_values(values)
        if subjects is not None:
            candidate, dataset = _cycle_subjects(candidate, dataset, by or SUBJECT, subjects)
        loop = None if environment is None else _ClosedLoop.of(environment, candidate, dataset)
        dataset = loop.with_placeholders(dataset) if loop else dataset
        behaviour = Behaviour(candidate, dataset, options, chooses=bool(loop))
        result = dataset.assign(_simulate(behaviour, loop, np.random.default_rng(seed)))
        if loop:  # What the environment returned is checked as any data would be.
            Behaviour(behaviour.candidate, result, options, chooses=True)
    return result


def true_values(truth: Truth | None) -> dict[str, Any]:
    if isinstance(truth, xr.DataTree):
        require_fit(truth, "`truth`")
        return {str(name): values for name, values in truth["estimates"].data_vars.items()}
    if not isinstance(truth, Mapping | None):
        raise InputError(f"`truth` must be a fit, or map parameters to values, not be {truth!r}.")
    return dict(truth or {})


def require_parameters(truth: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in truth.keys() - known.keys():
        raise InputError(f"`truth` has {name!r}, which is not a parameter. {suggest(name, known)}")


def _cycle_subjects(
    candidate: Candidate, dataset: xr.Dataset, by: str, count: int
) -> tuple[Candidate, xr.Dataset]:
    """Make `count` subjects, who take the real subjects' sequences and parameters in turn."""
    ARGUMENT.whole(1, _MOST_SUBJECTS, subjects=count)
    labels, numbers = dataset[by].values[np.arange(count) % dataset.sizes[by]], {by: np.arange(count)}
    cycled = {
        name: value.sel({by: labels}).assign_coords(numbers)
        for name, value in candidate.values.items()
        if isinstance(value, xr.DataArray)
        and by in value.indexes
        and set(value[by].values) == set(dataset[by].values)
    }
    return candidate.with_values(cycled), dataset.sel({by: labels}).assign_coords(numbers)


def _simulate(behaviour: Behaviour, loop: _ClosedLoop | None, rng: np.random.Generator) -> dict[str, Any]:
    """Draw the parameters and then the responses, and return the variables to add to the data."""
    layout, priors, response = behaviour.layout, behaviour.priors, behaviour.candidate.response
    if not loop and behaviour.needs_environment:
        through = f", through {listed(chosen)}" if (chosen := behaviour.info.chosen) else ""
        raise InputError(
            f"What the observer sees depends on the response{through}, so real outcomes can't be replayed. "
            "Give an `environment` that makes them from each simulated response."
        )
    drawn = np.array([prior.draw(rng, (len(layout.subjects),)) for prior in priors.values()])
    key = jax.random.key(rng.integers(2**62))
    standard = drawn.reshape(len(priors), len(layout.subjects))[:, layout.subject_of]
    wanted = behaviour.answered
    likelihood = Likelihood.of(behaviour, wanted)
    if loop:
        wanted = given if (given := ~np.isnan(behaviour.responses)).any() else ~layout.padding
        made = loop.run(behaviour, likelihood, standard, wanted, key)
    else:
        made = {RESPONSE: np.asarray(jitted(_open_loop)(likelihood, standard, key))}
    invalid = wanted & ~np.isfinite(made[RESPONSE]) & ~made.pop(_NO_PREVIOUS, np.False_)
    if (failed := layout.by_subject(invalid) > 0).any():
        raise InputError(f"The model gives no valid response at the parameters of {layout.named(failed)}.")

    of_outcomes = isinstance(response, Choice) and not response.arms and behaviour.info.outcome_labels
    labels = {**behaviour.observer.labels, RESPONSE: behaviour.pilot.labels or of_outcomes}
    columns = {RESPONSE: RESPONSE, **behaviour.observer.columns}
    variables = {columns[n]: _variable(layout, n, cells, wanted, labels.get(n)) for n, cells in made.items()}
    if isinstance(response, Choice | Custom) and not behaviour.needs_environment:
        variables[RESPONSE].attrs[PREDICTS_OUTCOME] = 1
    true: dict[str, Any] = {
        n: v for n, v in behaviour.candidate.values.items() if isinstance(v, Real | xr.DataArray)
    }
    for (name, prior), values in zip(priors.items(), drawn, strict=True):
        true[name] = xr.Variable(layout.by, np.asarray(prior.natural(values)))
    return variables | {TRUE + name: value for name, value in true.items()}


def _variable(layout: Layout, name: str, cells: np.ndarray, wanted: np.ndarray, labels: Any) -> xr.Variable:
    values = np.where(np.expand_dims(wanted, tuple(range(2, cells.ndim))), cells, np.nan)
    if labels:
        values = np.array([*labels, np.nan], object)[np.nan_to_num(values, nan=-1).astype(int)]
    sizes = layout.dims | _value_dims(name, cells.shape[2:])
    return xr.Variable(
        tuple(sizes), values.reshape(*sizes.values()), {"categories": list(labels)} if labels else {}
    )


def _value_dims(name: str, shape: tuple[int, ...]) -> dict[str, int]:
    return {f"{name}_dim_{axis}": size for axis, size in enumerate(shape)}


def _by_trial(arrays: Any) -> Any:
    """Reshape (sequence, trial, …) for a scan, each of whose steps then sees (sequence, 1, …)."""
    return jax.tree.map(lambda values: values.swapaxes(0, 1)[:, :, None], arrays)


def _open_loop(likelihood: Likelihood, standard: Array, key: Array) -> Array:
    """Draw responses trial by trial, since each may depend on the one before."""
    parameters = likelihood.parameters(standard)

    def step(previous: Array, trial: Any) -> tuple[Array, Array]:
        key, inputs, wanted = trial
        responses = likelihood.scorer.draw(key, inputs, parameters, previous)
        return jnp.where(wanted, responses, previous), responses[:, 0]

    keys = jax.random.split(key, likelihood.counted.shape[1])
    trials = (keys, *_by_trial((likelihood.inputs(standard), likelihood.counted)))
    return jax.lax.scan(step, likelihood.previous[:, :1], trials)[1].T


class _ClosedLoop(NamedTuple):
    environment: Environment
    columns: tuple[str, ...]  # the columns that the environment reads
    example: Mapping[str, Any]  # what it returns on the first trial

    @classmethod
    def of(cls, environment: Environment, candidate: Candidate, dataset: xr.Dataset) -> _ClosedLoop:
        arguments = inspect.signature(environment).parameters if callable(environment) else {}
        if RESPONSE not in arguments:
            raise InputError(f"`environment` must be a function with an argument named {RESPONSE!r}.")
        first = {}
        for name in (name for name in arguments if name != RESPONSE):
            if column := column_named(dataset, name):
                # A column's dimensions after `trial` belong to one trial's value.
                values = encode(dataset[column])[0][(0,) * (*dataset[column].dims, TRIAL).index(TRIAL)]
                first[name] = jnp.asarray(values[0] if values.ndim else values, float)
            elif arguments[name].default is inspect.Parameter.empty:
                raise InputError(
                    f"The environment reads {name!r}, which the data lack. {suggest(name, dataset)}"
                )
        example, known = handlers.seed(environment, 0)(response=jnp.asarray(0), **first), candidate.arguments
        if not isinstance(example, Mapping) or not example:
            raise InputError(
                "The environment must return the observer's arguments by name, as in {'x': reward}."
            )
        for name in example.keys() - set(known):
            raise InputError(
                f"The environment returns {name!r}, which the observer lacks. {suggest(name, known)}"
            )
        return cls(environment, tuple(first), {**example, **({RESPONSE: 0} if RESPONSE in known else {})})

    def with_placeholders(self, dataset: xr.Dataset) -> xr.Dataset:
        """Add each column that is yet to be made, with every trial missing."""
        for name, value in self.example.items():
            if name not in dataset:
                sizes = {TRIAL: dataset.sizes[TRIAL]} | _value_dims(name, np.shape(value))
                dataset = dataset.assign({name: (tuple(sizes), np.full(tuple(sizes.values()), np.nan))})
        return dataset

    def run(
        self, behaviour: Behaviour, likelihood: Likelihood, standard: Any, wanted: np.ndarray, key: Array
    ) -> dict[str, np.ndarray]:
        """Return the responses and what followed from them. Nothing happens on a trial that isn't wanted."""
        scan, scorer, parameters = behaviour.scan, behaviour.scorer, likelihood.parameters(standard)
        copies = [arm.argument for arm in behaviour.arms if not arm.recoded]
        generated = list(dict.fromkeys([*self.example, *copies]))
        _require_causal_order(behaviour, generated)

        def react(key: Array, response: Array, columns: Mapping[str, Array]) -> dict[str, Array]:
            given = response.astype(int) if scorer.discrete else response
            returned = handlers.seed(self.environment, key)(response=given, **columns)
            return {name: jnp.asarray(returned.get(name, response), float) for name in (*generated, RESPONSE)}

        def step(carry: Any, trial: Any) -> tuple[Any, dict[str, Array]]:
            (state, previous), (key, data, inputs, columns, answers) = carry, trial
            keys, inputs = (
                jax.random.split(key, 1 + len(previous)),
                inputs | scan.predict(state, data, generated),
            )
            inputs = {name: inputs[name] for name in scan.inputs}
            responses = scorer.draw(keys[0], inputs, parameters, previous)
            # An observer that lacks its previous outcome predicts nothing, so a choice is a guess.
            blind = _any_nan(batch_first(state.previous), len(previous))
            responses = jnp.where((_any_nan(inputs, len(previous)) & ~blind)[:, None], jnp.nan, responses)
            new = jax.vmap(react)(keys[1:], responses[:, 0], columns)
            new[RESPONSE] = jnp.where(jnp.isnan(responses[:, 0]), jnp.nan, new[RESPONSE])
            new[_NO_PREVIOUS] = blind
            seen = {name: jnp.where(answers, new[name].T, jnp.nan).T for name in generated}
            previous = jnp.where(answers[:, None] & ~jnp.isnan(responses), responses, previous)
            return (scan.update(state, data, seen), previous), new

        start = scan.init(standard[: len(scan.priors)], generated), likelihood.previous[:, :1]
        columns = {name: behaviour.observer.cells(name)[0].swapaxes(0, 1) for name in self.columns}
        keys = jax.random.split(key, wanted.shape[1])
        trials = keys, scan.trials, _by_trial(likelihood.pilot_inputs), columns, wanted.T
        return {n: np.asarray(v).swapaxes(0, 1) for n, v in jax.lax.scan(step, start, trials)[1].items()}


def _any_nan(arrays: Mapping[str, Array], sequences: int) -> Array:
    """For each sequence, which is on the first axis, whether any of the arrays holds a NaN."""
    flags = [jnp.isnan(values).reshape(sequences, -1).any(axis=1) for values in arrays.values()]
    return jnp.stack([jnp.zeros(sequences, bool), *flags]).any(axis=0)


def _require_causal_order(behaviour: Behaviour, generated: list[str]) -> None:
    """The response must reach the observer, and may read nothing that follows it."""
    response, info = behaviour.candidate.response, behaviour.info
    late = [
        name
        for name in map(behaviour.column_behind, behaviour.pilot.inputs)
        if (name in info.outputs and name not in info.before)
        or fold(name) in map(fold, generated)
        or (name == PREVIOUS and response.indicators)
    ]
    if late:
        raise InputError(
            f"A response that decides the outcome can't depend on {listed(late)}, which follows it."
        )
    if response.centre:
        raise InputError("With an environment, a predictor's mean is not known in time. Give centre=False.")
    chooses_arms = isinstance(response, Choice) and response.arms
    arms = info.chosen or (behaviour.observer.integer_covariates if chooses_arms else ())
    if arms and set(arms).isdisjoint(generated):
        raise InputError(
            f"The environment doesn't return {listed(arms)}, so the observer would learn about the real "
            f"choices. Return it too, as in {{{arms[0]!r}: response, ...}}."
        )
