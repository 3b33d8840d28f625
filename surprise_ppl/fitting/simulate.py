"""`simulate` gives the responses that an observer would make on your own sequences.

In an open loop the real outcomes are replayed. In a closed loop, as in a bandit, an environment makes each
outcome from the simulated response. Several variables of responses are simulated one after another.
"""

import inspect
import itertools
from collections.abc import Callable, Collection, Mapping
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
from surprise_ppl.fitting.behaviour import PREDICTS_OUTCOME, Behaviour, ResponseData
from surprise_ppl.fitting.design_matrix import (
    SUBJECT,
    Effects,
    Layout,
    Term,
    column_named,
    matrix_of,
    require_fitted,
)
from surprise_ppl.fitting.fit import require_fit
from surprise_ppl.fitting.likelihood import Likelihood
from surprise_ppl.fitting.observer import Candidate, EngineChoice, Model, Options, Reference, Responses
from surprise_ppl.fitting.population import Prior
from surprise_ppl.learner import Learner
from surprise_ppl.responses import Choice, Custom
from surprise_ppl.responses.base import PREVIOUS, RESPONSE, Past, is_prior
from surprise_ppl.rules import Bayes, Rule
from surprise_ppl.sampling.threads import jitted

type Truth = xr.DataTree | Mapping[str, Any]
type Environment = Callable[..., Mapping[str, Any]]

TRUE, BASELINE = "true_", "_baseline"
_NO_PREVIOUS = "<no previous>"
_MOST_SUBJECTS = 100_000


def simulate(
    model: Model | Learner,
    data: Any,
    *,
    rule: Rule = Bayes(),
    response: Responses,
    params: Mapping[str, Any] | None = None,
    truth: Truth | None = None,
    effects: Effects | None = None,
    covariates: Effects | None = None,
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
        effects: As for `fit`. `truth` gives their sizes, as in {"rate_group_effect": 0.8}, or they are 0.
        covariates: Likewise, as in {"rate_age_slope": 0.05}.
        subjects: How many to simulate, numbered from 0. They take the data's subjects' sequences in turn.
        environment: For a task in which the response decides what is observed: a NumPyro function of one
            trial. Its arguments are `response` and any of the data's columns, and it returns the observer's
            arguments that follow from them, by name. Among several responses, it takes the `Choice` as
            `response`, or any one by its variable's name.
    """
    candidate = Candidate(model, rule, {} if params is None else params, response)
    values, options = true_values(truth), Options(by, engine, reference, seed)
    with jax.enable_x64(True):
        dataset = candidate.read(data, by)
        candidate = candidate.for_data(dataset)
        if not isinstance(truth, xr.DataTree):
            require_parameters(values, [candidate])
        shifts = {"effects": effects or {}, "covariates": covariates or {}}
        for setting, given in shifts.items():
            require_fitted(given, given, setting)
        if subjects is not None:
            cycled, dataset = _cycle_subjects(candidate.values | values, dataset, by or SUBJECT, subjects)
            values, candidate = (
                {name: cycled[name] for name in values},
                candidate.with_values({name: value for name, value in cycled.items() if name not in values}),
            )
        shifted = {name for given in shifts.values() for name in given}
        applied = values.keys() & candidate.addresses.keys() - shifted
        candidate = candidate.with_values({name: values[name] for name in applied})
        values = {name: value for name, value in values.items() if name not in applied}
        loop = None if environment is None else _ClosedLoop.of(environment, candidate, dataset)
        dataset, rng = loop.with_placeholders(dataset) if loop else dataset, np.random.default_rng(seed)
        order = sorted(candidate.responses, key=lambda name: not (loop and name == loop.variable))
        for at, variable in enumerate(order):
            own = None if at else loop
            behaviour = Behaviour(candidate, dataset, options, variable, bool(own))
            unmade = [*order[at:], *(own.example if own else ())]
            late, true = _remaining_truth(behaviour, values, shifts, unmade, rng)
            if late:
                behaviour = Behaviour(
                    behaviour.candidate.with_values(late), dataset, options, variable, bool(own)
                )
            _require_earlier(behaviour.parts[0], order[at + 1 :])
            made, drawn = _simulate(behaviour, own, rng)
            candidate = behaviour.candidate.with_values(drawn)
            true |= {n: v for n, v in candidate.values.items() if isinstance(v, Real | xr.DataArray)}
            dataset = dataset.assign(made | {TRUE + name: value for name, value in true.items()})
            if own:  # What the environment returned is checked as any data would be.
                Behaviour(candidate, dataset, options, variable, chooses=True)
    for setting, given in shifts.items():
        require_fitted(given, candidate.addresses, setting)
    for name in () if isinstance(truth, xr.DataTree) else values:
        raise InputError(
            f"`truth` has {name!r}, which is no parameter, nor a term of `effects` or `covariates`."
        )
    return dataset


def true_values(truth: Truth | None) -> dict[str, Any]:
    if isinstance(truth, xr.DataTree):
        require_fit(truth, "`truth`")
        return {str(name): values for name, values in truth["estimates"].data_vars.items()}
    if not isinstance(truth, Mapping | None):
        raise InputError(f"`truth` must be a fit, or map parameters to values, not be {truth!r}.")
    return dict(truth or {})


def require_parameters(truth: Mapping[str, Any], candidates: Collection[Candidate]) -> None:
    known = dict.fromkeys(name for candidate in candidates for name in candidate.addresses)
    for name in (name for name in truth if not any(candidate.has(name) for candidate in candidates)):
        raise InputError(f"`truth` has {name!r}, which is not a parameter. {suggest(name, known)}")


def _cycle_subjects(
    values: Mapping[str, Any], dataset: xr.Dataset, by: str, count: int
) -> tuple[dict[str, Any], xr.Dataset]:
    """Make `count` subjects, who take the real subjects' sequences and parameters in turn."""
    ARGUMENT.whole(1, _MOST_SUBJECTS, subjects=count)
    labels, numbers = dataset[by].values[np.arange(count) % dataset.sizes[by]], {by: np.arange(count)}
    cycled = {
        name: value.sel({by: labels}).assign_coords(numbers)
        for name, value in values.items()
        if isinstance(value, xr.DataArray)
        and by in value.indexes
        and set(value[by].values) == set(dataset[by].values)
    }
    return {**values, **cycled}, dataset.sel({by: labels}).assign_coords(numbers)


def _remaining_truth(
    behaviour: Behaviour,
    values: dict[str, Any],
    shifts: Mapping[str, Effects],
    unmade: Collection[str],
    rng: np.random.Generator,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Take from `values` those that needed the data: shifted parameters, and those that `resolve` added.

    Return the parameters' values, and what else there is to record of the truth.
    """
    addresses, variables = behaviour.candidate.addresses, ("", behaviour.parts[0].variable)
    own = [name for name, address in addresses.items() if address.variable in variables]
    if not set(behaviour.candidate.responses) <= set(unmade):
        own = [name for name in own if addresses[name].variable]  # The observer's were settled before.
    late, true = {name: values.pop(name) for name in own if name in values}, dict[str, Any]()
    chosen = ({name: columns for name, columns in given.items() if name in own} for given in shifts.values())
    for name, terms in behaviour.terms(*chosen).items():
        for column in (c for term in terms for c in term.columns if fold(c.name) in map(fold, unmade)):
            raise InputError(f"{name} can't depend on {column.name!r}, which is itself being simulated.")
        if terms:
            late[name], recorded = _shifted(behaviour, terms, late.get(name), values, rng)
            true |= recorded
    return late, true


def _shifted(
    behaviour: Behaviour, terms: list[Term], start: Any, values: dict[str, Any], rng: np.random.Generator
) -> tuple[xr.DataArray, dict[str, Any]]:
    """Add a parameter's effects to its `start`, or to draws from its prior, on the unconstrained scale."""
    layout, baseline = behaviour.layout, Term(name := terms[0].parameter)
    prior, present = behaviour.priors[name], ~layout.padding

    def cells(value: Any) -> np.ndarray:
        if is_prior(value):
            own = Prior.of(name, value)
            return np.asarray(own.natural(own.draw(rng, (len(layout.subjects), 1))))[layout.subject_of]
        return behaviour.observer.aligned({name: value})[name]

    def coefficients(standard: np.ndarray, terms: list[Term], chosen: np.ndarray) -> np.ndarray:
        return np.linalg.lstsq(
            matrix_of([baseline, *terms], chosen), np.broadcast_to(standard, chosen.shape)[chosen]
        )[0]

    standard = np.asarray(prior.standard(cells(prior.distribution if start is None else start)))
    if not np.isfinite(standard).all():
        raise InputError(f"The true {name} must lie inside its prior's range, if it is to have effects.")
    # Values that are given for each subject may hold effects already.
    held = coefficients(standard, terms, present)[1:] * isinstance(start, xr.DataArray)
    sizes, true = dict(zip(terms, held * prior.width, strict=True)), dict[str, Any]()
    for effect, group in itertools.groupby(terms, lambda term: term.name):
        levels, means = list(group), []
        for term, size in zip(levels, _by_level(effect, values.pop(effect, 0.0), levels), strict=True):
            standard = standard + (own := cells(size)) * term.unit * term.cells / prior.width
            means.append(sizes[term] / term.unit + float(size.mean if is_prior(size) else own.mean()))
        contrasts = {f"{column.name}_contrast": column.levels[1:] for column in levels[0].factors}
        true[effect] = xr.DataArray(
            np.reshape(means, [*map(len, contrasts.values())]), contrasts, [*contrasts]
        )
    if within := [term for term in terms if term.is_row]:
        subjects = np.arange(len(layout.subjects))[:, None, None] == layout.subject_of[:, None]
        first = np.array([coefficients(standard, within, present & own)[0] for own in subjects])
        true[name + BASELINE] = xr.Variable(layout.by, np.asarray(prior.natural(first)))
    natural = layout.variable(np.asarray(prior.natural(standard)))
    steady = [dim for dim in natural.dims if dim != layout.by and (natural == natural.isel({dim: 0})).all()]
    return natural.isel(dict.fromkeys(steady, 0), drop=True), true


def _by_level(effect: str, given: Any, terms: list[Term]) -> list[Any]:
    """Return the size of an effect for each of its terms."""
    levels = [":".join(map(str, term.levels)) for term in terms]
    if isinstance(given, Mapping):
        sizes = {str(level): size for level, size in given.items()}
        for level in sizes.keys() - set(levels):
            raise InputError(f"{effect} has no contrast {level!r}. {suggest(level, levels)}")
        return [sizes.get(level, 0.0) for level in levels]
    if not isinstance(given, list | tuple):
        return [given] * len(terms)
    if len(given) != len(terms):
        raise InputError(f"{effect} needs one size, or one for each of {listed(levels)}.")
    return list(given)


def _require_earlier(data: ResponseData, later: Collection[str]) -> None:
    for name, _ in data.sources.values():
        if fold(name) in map(fold, later):
            raise InputError(
                f"The model of {data.variable!r} reads {name!r}, which is simulated after it. Responses are "
                "simulated in the order given, after the one that an environment takes."
            )


def _simulate(
    behaviour: Behaviour, loop: _ClosedLoop | None, rng: np.random.Generator
) -> tuple[dict[str, xr.Variable], dict[str, xr.DataArray]]:
    """Draw the parameters and then one variable of responses. Return the new columns and the parameters."""
    layout, priors, (data,) = behaviour.layout, behaviour.priors, behaviour.parts
    response, variable = data.model, data.variable
    if not data.scorer.can_draw:
        raise InputError(f"{variable!r} can't be simulated, since its distribution has no `sample`.")
    if not loop and data.needs_environment:
        through = f", through {listed(chosen)}" if (chosen := data.info.chosen) else ""
        raise InputError(
            f"What the observer sees depends on the response{through}, so real outcomes can't be replayed. "
            "Give an `environment` that makes them from each simulated response."
        )
    drawn = np.array([prior.draw(rng, (len(layout.subjects),)) for prior in priors.values()])
    key = jax.random.key(rng.integers(2**62))
    standard = drawn.reshape(len(priors), len(layout.subjects))[:, layout.subject_of]
    wanted, given = data.answered, ~np.isnan(data.responses)
    likelihood = Likelihood.of(behaviour, wanted[..., None])
    if loop:
        wanted, made = loop.run(
            behaviour, likelihood, standard, given if given.any() else ~layout.padding, key
        )
    else:
        # Where a lag of the response itself is undefined, the real response starts the simulation off.
        echoes = {
            n: jnp.zeros((len(given), s.lag))
            for n, s in data.sources.items()
            if s.lag and fold(s.name) == fold(variable)
        }
        made = {variable: np.asarray(jitted(_open_loop)(likelihood, standard, key, echoes, data.responses))}
        wanted = wanted | given if echoes else wanted
    invalid = wanted & ~np.isfinite(made[variable]) & ~made.pop(_NO_PREVIOUS, np.False_)
    if (failed := layout.by_subject(invalid) > 0).any():
        raise InputError(f"The model gives no valid response at the parameters of {layout.named(failed)}.")

    of_outcomes = isinstance(response, Choice) and not response.arms and data.info.outcome_labels
    labels = {**behaviour.observer.labels, variable: data.labels or of_outcomes}
    if data.labels and not given.any():  # An arm that copies the response takes its labels.
        labels = {n: data.labels for n, v in made.items() if np.array_equal(v, made[variable], True)} | labels
    columns = {variable: variable, **behaviour.observer.columns}
    variables = {columns[n]: _variable(layout, n, cells, wanted, labels.get(n)) for n, cells in made.items()}
    if isinstance(response, Choice | Custom) and not data.needs_environment:
        variables[variable].attrs[PREDICTS_OUTCOME] = 1
    return variables, {
        name: xr.DataArray(np.asarray(prior.natural(values)), {layout.by: layout.subjects})
        for (name, prior), values in zip(priors.items(), drawn, strict=True)
    }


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


def _in_every_cell(parameters: Mapping[str, Array], cells: Any) -> dict[str, Array]:
    return {name: jnp.broadcast_to(values, cells.shape) for name, values in parameters.items()}


def _pushed(queue: Array, newest: Array) -> Array:
    return jnp.concatenate([queue[:, 1:], newest], axis=1)


def _open_loop(
    likelihood: Likelihood, standard: Array, key: Array, echoes: Mapping[str, Array], real: Array
) -> Array:
    """Draw responses trial by trial, since each may depend on those before.

    For each input that is a lag of the response, `echoes` queues the latest less the `real` ones.
    """
    (part,), ((inputs, parameters),) = likelihood.parts, likelihood.given(standard)

    def step(carry: Any, trial: Any) -> tuple[Any, Array]:
        (past, queues), (key, inputs, parameters, wanted, real) = carry, trial
        inputs |= {n: (inputs[n] + queue[:, :1]).astype(inputs[n].dtype) for n, queue in queues.items()}
        responses = jnp.where(wanted, part.scorer.draw(key, inputs, parameters, past), jnp.nan)
        past = part.scorer.after(past, inputs, parameters, responses)
        if queues:
            responses = jnp.where(wanted, responses, real)
            past = past._replace(response=jnp.where(jnp.isnan(responses), past.response, responses))
        queues = {name: _pushed(queue, jnp.nan_to_num(responses - real)) for name, queue in queues.items()}
        return (past, queues), responses[:, 0]

    keys, wanted = jax.random.split(key, real.shape[1]), likelihood.counted[..., 0]
    trials = (keys, *_by_trial((inputs, _in_every_cell(parameters, real), wanted, real)))
    return jax.lax.scan(step, (Past.of(part.previous[:, :1]), echoes), trials)[1].T


class _ClosedLoop(NamedTuple):
    environment: Environment
    variable: str  # the response that the environment takes
    argument: str  # the environment's name for it
    columns: tuple[str, ...]  # the columns that the environment reads
    example: Mapping[str, Any]  # what it returns on the first trial

    @classmethod
    def of(cls, environment: Environment, candidate: Candidate, dataset: xr.Dataset) -> _ClosedLoop:
        arguments = inspect.signature(environment).parameters if callable(environment) else {}
        models = candidate.responses
        taken = {name: name for name in models if name in arguments}
        if RESPONSE in arguments and not taken:
            taken = {
                name: RESPONSE for name, one in models.items() if isinstance(one, Choice) or len(models) == 1
            }
        if len(taken) != 1:
            names = listed(models) if len(models) == 1 else f"after just one of {listed(models)}"
            raise InputError(f"`environment` must be a function with an argument named {names}.")
        ((variable, argument),), first = taken.items(), {}
        for name in (name for name in arguments if name != argument):
            if column := column_named(dataset, name):
                # A column's dimensions after `trial` belong to one trial's value.
                values = encode(dataset[column])[0][(0,) * (*dataset[column].dims, TRIAL).index(TRIAL)]
                first[name] = jnp.asarray(values[0] if values.ndim else values, float)
            elif arguments[name].default is inspect.Parameter.empty:
                raise InputError(
                    f"The environment reads {name!r}, which the data lack. {suggest(name, dataset)}"
                )
        example = handlers.seed(environment, 0)(**{argument: jnp.asarray(0)}, **first)
        known = candidate.arguments
        if not isinstance(example, Mapping) or not example:
            raise InputError(
                "The environment must return the observer's arguments by name, as in {'x': reward}."
            )
        for name in example.keys() - set(known):
            raise InputError(
                f"The environment returns {name!r}, which the observer lacks. {suggest(name, known)}"
            )
        example = {**example, **({variable: 0} if variable in known else {})}
        return cls(environment, variable, argument, tuple(first), example)

    def with_placeholders(self, dataset: xr.Dataset) -> xr.Dataset:
        """Add each column that is yet to be made, with every trial missing."""
        for name, value in self.example.items():
            if name not in dataset:
                sizes = {TRIAL: dataset.sizes[TRIAL]} | _value_dims(name, np.shape(value))
                dataset = dataset.assign({name: (tuple(sizes), np.full(tuple(sizes.values()), np.nan))})
        return dataset

    def run(
        self, behaviour: Behaviour, likelihood: Likelihood, standard: Any, wanted: np.ndarray, key: Array
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the trials that were played, and the responses with what followed from them."""
        (data,), (part,), variable = behaviour.parts, likelihood.parts, self.variable
        scan, scorer = behaviour.scan.at(standard[: behaviour.scan.fitted.slots]), data.scorer
        parameters = part.given({}, standard[scan.fitted.slots :])[1]
        copies = [arm.argument for arm in data.arms if not arm.recoded]
        generated = list(dict.fromkeys([*self.example, *copies]))
        _require_causal_order(data, generated)
        # A lag of what the loop makes is kept in a queue. Other columns are known from the start.
        made = {fold(name): name for name in (*generated, variable)}
        lags = {name: source for name, source in data.sources.items() if source.lag}
        queued = {n: s for n, s in lags.items() if n in data.from_outputs or fold(s.name) in made}
        known = {name: values for name, values in data.columns.items() if name not in queued}
        for name in known.keys() - lags.keys() - {PREVIOUS}:
            wanted = wanted & ~np.isnan(known[name]).reshape(*wanted.shape, -1).any(axis=-1)

        def react(key: Array, response: Array, columns: Mapping[str, Array]) -> dict[str, Array]:
            given = response.astype(int) if scorer.discrete else response
            returned = handlers.seed(self.environment, key)(**{self.argument: given}, **columns)
            return {name: jnp.asarray(returned.get(name, response), float) for name in made.values()}

        def step(carry: Any, trial: Any) -> tuple[Any, dict[str, Array]]:
            (state, past, queues), (key, arguments, inputs, parameters, columns, answers) = carry, trial
            keys, before = jax.random.split(key, 1 + len(answers)), scan.predict(state, arguments, generated)
            inputs = inputs | before | {name: queue[:, :1] for name, queue in queues.items()}
            inputs = {name: inputs[name] for name in part.pilot_inputs}
            # Without its previous outcome or a lag, the model predicts nothing, so a choice is a guess.
            blind = _any_nan(
                batch_first(state.previous) | {name: inputs[name] for name in lags}, len(answers)
            )
            invalid = _any_nan(inputs, len(answers)) & ~blind
            inputs |= {name: jnp.nan_to_num(inputs[name]).astype(int) for name in data.indices}
            responses = jnp.where(invalid[:, None], jnp.nan, scorer.draw(keys[0], inputs, parameters, past))
            new = jax.vmap(react)(keys[1:], responses[:, 0], columns)
            new[variable] = jnp.where(jnp.isnan(responses[:, 0]), jnp.nan, new[variable])
            seen = {name: jnp.where(answers, values.T, jnp.nan).T for name, values in new.items()}
            state, outputs = scan.update(state, arguments, {name: seen[name] for name in generated})
            for name, (source, _) in queued.items():
                newest = outputs[source] if name in data.from_outputs else seen[made[fold(source)]][:, None]
                queues = queues | {name: _pushed(queues[name], newest)}
            past = scorer.after(past, inputs, parameters, jnp.where(answers[:, None], responses, jnp.nan))
            return (state, past, queues), new | {_NO_PREVIOUS: blind}

        queues = {
            name: jnp.full((len(wanted), source.lag, *part.pilot_inputs[name].shape[2:]), jnp.nan, float)
            for name, source in queued.items()
        }
        start = scan.init(generated), Past.of(part.previous[:, :1]), queues
        columns = {name: behaviour.observer.cells(name)[0].swapaxes(0, 1) for name in self.columns}
        keys = jax.random.split(key, wanted.shape[1])
        trials = keys, scan.trials, *_by_trial((known, _in_every_cell(parameters, wanted))), columns, wanted.T
        played = jax.lax.scan(step, start, trials)[1]
        return wanted, {name: np.asarray(values).swapaxes(0, 1) for name, values in played.items()}


def _any_nan(arrays: Mapping[str, Array], sequences: int) -> Array:
    """For each sequence, which is on the first axis, whether any of the arrays holds a NaN."""
    flags = [jnp.isnan(values).reshape(sequences, -1).any(axis=1) for values in arrays.values()]
    return jnp.stack([jnp.zeros(sequences, bool), *flags]).any(axis=0)


def _require_causal_order(data: ResponseData, generated: list[str]) -> None:
    """The response must reach the observer, and may read nothing that follows it."""
    response, info = data.model, data.info
    late = [
        source
        for name, (source, lag) in data.sources.items()
        if (not lag and source in info.outputs and source not in info.before)
        or (fold(source) in map(fold, generated) and (not lag or name in response.indicators))
        or (source == PREVIOUS and (lag or response.indicators))
    ]
    if late:
        raise InputError(
            f"A response that decides the outcome can't depend on {listed(late)}, which follows it."
        )
    if response.centre:
        raise InputError("With an environment, a predictor's mean is not known in time. Give centre=False.")
    chooses_arms = isinstance(response, Choice) and response.arms
    arms = info.chosen or (data.observer.integer_covariates if chooses_arms else ())
    if arms and set(arms).isdisjoint(generated):
        raise InputError(
            f"The environment doesn't return {listed(arms)}, so the observer would learn about the real "
            f"choices. Return it too, as in {{{arms[0]!r}: response, ...}}."
        )
