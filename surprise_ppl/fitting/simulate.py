"""`simulate`: the responses that an observer would give on your own sequences."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax import Array

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data.names import TRIAL
from surprise_ppl.engines.choice import EngineChoice
from surprise_ppl.engines.interface import Reference
from surprise_ppl.engines.model.reading import Model
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.fitting.arms import PREDICTS
from surprise_ppl.fitting.behaviour import Behaviour, Options, read_data
from surprise_ppl.fitting.candidate import Candidate
from surprise_ppl.fitting.environment import Environment, World
from surprise_ppl.fitting.fitted import require_fit
from surprise_ppl.fitting.likelihood import Likelihood
from surprise_ppl.fitting.sheet import SUBJECT, Sheet
from surprise_ppl.fitting.threads import jitted
from surprise_ppl.responses import Choice, Custom, Response
from surprise_ppl.responses.base import RESPONSE
from surprise_ppl.rules import Rule

TRUE = "true_"
type Truth = xr.DataTree | Mapping[str, Any]
_MOST_SUBJECTS = 100_000


def simulate(
    model: Model,
    data: Any,
    *,
    rule: Rule,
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
        dataset = read_data(candidate, data, options)
        candidate = candidate.for_data(dataset)
        if not isinstance(truth, xr.DataTree):
            for name in values.keys() - candidate.addresses.keys():
                raise InputError(
                    f"`truth` has {name!r}, which is not a parameter. {suggest(name, candidate.addresses)}"
                )
        candidate = candidate.with_values(values)
        if subjects is not None:
            candidate, dataset = _in_turn(candidate, dataset, by or SUBJECT, subjects)
        world = None if environment is None else World.of(environment, candidate, dataset)
        dataset = world.with_placeholders(dataset) if world else dataset
        behaviour = Behaviour.of(candidate, dataset, options, chooses=bool(world))
        result = _simulated(behaviour, dataset, world, np.random.default_rng(seed))
        if world:  # what the environment returned is checked as any data would be
            Behaviour.of(behaviour.candidate, result, options, chooses=True)
    return result


def true_values(truth: Truth | None) -> dict[str, Any]:
    if isinstance(truth, xr.DataTree):
        require_fit(truth, "`truth`")
        return {str(name): values for name, values in truth["estimates"].data_vars.items()}
    if not isinstance(truth, Mapping | None):
        raise InputError(f"`truth` must be a fit, or map parameters to values, not be {truth!r}.")
    return dict(truth or {})


def _in_turn(candidate: Candidate, dataset: xr.Dataset, by: str, count: int) -> tuple[Candidate, xr.Dataset]:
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


def _simulated(
    behaviour: Behaviour, dataset: xr.Dataset, world: World | None, rng: np.random.Generator
) -> xr.Dataset:
    sheet, priors, response = behaviour.sheet, behaviour.priors, behaviour.candidate.response
    if not world and behaviour.needs_environment:
        through = f", through {listed(chosen)}" if (chosen := behaviour.observer.chosen) else ""
        raise InputError(
            f"What the observer sees depends on the response{through}, so real outcomes can't be replayed. "
            "Give an `environment` that makes them from each simulated response."
        )
    drawn = np.array([prior.draw(rng, (len(sheet.subjects),)) for prior in priors.values()])
    key = jax.random.key(rng.integers(2**62))
    standard = drawn.reshape(len(priors), len(sheet.subjects))[:, sheet.subject_of]
    wanted = behaviour.answered
    likelihood = Likelihood.of(behaviour, wanted)
    if world:
        given = ~np.isnan(behaviour.responses)
        wanted = given if given.any() else ~sheet.padding
        made = world.run(behaviour, likelihood, standard, wanted, key)
    else:
        made = {RESPONSE: np.asarray(jitted(_responses)(likelihood, standard, key))}
    if (failed := sheet.by_subject(wanted & ~np.isfinite(made[RESPONSE])) > 0).any():
        raise InputError(f"The model gives no valid response at the parameters of {sheet.named(failed)}.")

    labels = dict(behaviour.batch.sequences.categories)
    of_outcomes = isinstance(response, Choice) and not response.arms and behaviour.observer.outcome_labels
    labels[RESPONSE] = behaviour.pilot.labels or of_outcomes or []
    columns = {RESPONSE: RESPONSE, **behaviour.batch.sequences.columns}
    variables = {
        columns[name]: _variable(sheet, name, values, wanted, labels.get(name))
        for name, values in made.items()
    }
    if isinstance(response, Choice | Custom) and not behaviour.needs_environment:
        variables[RESPONSE].attrs[PREDICTS] = 1
    true: dict[str, Any] = {
        name: value
        for name, value in behaviour.candidate.values.items()
        if isinstance(value, Real | xr.DataArray)
    }
    for (name, prior), values in zip(priors.items(), drawn, strict=True):
        true[name] = xr.Variable(sheet.by, np.asarray(prior.natural(values)))
    return dataset.assign(variables | {TRUE + name: value for name, value in true.items()})


def _responses(likelihood: Likelihood, standard: Array, key: Array) -> Array:
    """Trial by trial, since a response may depend on the one before."""
    parameters = likelihood.parameters(standard)

    def step(previous: Array, trial: Any) -> tuple[Array, Array]:
        key, inputs, wanted = trial
        responses = likelihood.scorer.draw(key, inputs, parameters, previous)
        return jax.numpy.where(wanted, responses, previous), responses[:, 0]

    by_trial = jax.tree.map(
        lambda v: v.swapaxes(0, 1)[:, :, None], (likelihood.inputs(standard), likelihood.counted)
    )
    keys = jax.random.split(key, likelihood.counted.shape[1])
    return jax.lax.scan(step, likelihood.previous[:, :1], (keys, *by_trial))[1].T


def _variable(sheet: Sheet, name: str, cells: np.ndarray, wanted: np.ndarray, labels: Any) -> xr.Variable:
    values = np.where(np.expand_dims(wanted, tuple(range(2, cells.ndim))), cells, np.nan)
    if labels:
        values = np.array([*labels, np.nan], object)[np.nan_to_num(values, nan=-1).astype(int)]
    dims = (*sheet.sizes, TRIAL, *(f"{name}_dim_{axis}" for axis in range(cells.ndim - 2)))
    shape = (*sheet.frame.values(), *cells.shape[2:])
    return xr.Variable(dims, values.reshape(shape), {"categories": list(labels)} if labels else {})
