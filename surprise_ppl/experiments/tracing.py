"""What the command needs to know of an observer on its data, before it runs them.

This is the only module of the command that reads the drivers' plan and the traced model.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers import scan
from surprise_ppl.drivers.observe import Run
from surprise_ppl.drivers.request import Request
from surprise_ppl.drivers.sequences import match_columns, read_sequences
from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.graph import MOVED_OPERANDS, Graph
from surprise_ppl.model.program import Model, model_name, parameters_of
from surprise_ppl.model.sites import Site
from surprise_ppl.plan import Setup
from surprise_ppl.tasks import truths

__all__ = ["Model", "Traced", "TrueSite", "input_columns", "model_name", "parameters_of", "program_of"]

_VALUE_KEEPING = {*MOVED_OPERANDS, "convert_element_type"}


class TrueSite(NamedTuple):
    """A latent site whose true value the data hold."""

    name: str
    is_angle: bool


class Traced:
    """An observer that has been checked and traced on the data. `options` are the keywords of `observe`."""

    def __init__(self, model: Model, data: xr.Dataset, options: Mapping[str, Any]) -> None:
        with jax.enable_x64(True):
            self._request = _request(model, options)
            self._sample, self._plan, self._constants = read_sequences(self._request, data)
        parameters, engine = self._request.parameters, self._plan.engine
        swept = [one for one in (*parameters.rule.values(), *parameters.observer.values()) if one.swept]
        self.data: xr.Dataset = self._sample.dataset
        self.categories = self._sample.categories
        self.sequence_sizes: Mapping[str, int] = self._sample.sizes
        self.swept_size = math.prod(one.values.size for one in swept)
        self.output_count = len(self._plan.reported)
        self.engine: str = engine.name
        self.is_random = self._plan.is_sampled  # Whether the result depends on the seed.
        self.is_vectorised = self._plan.cost.batched  # Whether sequences advance together, and not in turn.

    @property
    def outcome_column(self) -> str | None:
        return self._sample.columns.get(self._plan.program.observation_arguments[0])

    @property
    def true_site(self) -> TrueSite | None:
        known = truths(self.data)
        for site in self._plan.program.latents:
            truth = known.get(site.name)
            if truth is not None and truth.shape[truth.dims.index(TRIAL) + 1 :] == site.shape:
                return TrueSite(
                    site.name, site.density is not None and site.density.get("period") is not None
                )
        return None

    @property
    def scored_outcome(self) -> str:
        """What the log score is of, such as "density of x". Only scores of the same thing are comparable."""
        program, sample = self._plan.program, self._sample
        parts = []
        for site in program.observed:
            arguments = [name for name in program.observed_through(site) if name in sample.columns]
            columns = [sample.dataset[sample.columns[name]] for name in arguments]
            names = ", ".join(str(column.attrs.get("column", column.name)) for column in columns)
            steps, _ = program.graph.needed_for([site.evidence])
            if site.is_factor or site.scaled or {step.primitive.name for step in steps} - _VALUE_KEEPING:
                parts.append(f"{model_name(self._request.model)}'s own function of {names}")
            else:
                values = [sample.trials[name].values for name in arguments]
                parts.append(f"{_kind_of_likelihood(site, values)} of {names}")
        return " and ".join(sorted(parts))

    def model_program(self) -> Any:
        """Return all that identifies the model: its operations, arguments, sites and constants."""
        program = self._plan.program
        return program.graph.key, [*program.arguments.values()], program.sites, self._constants

    def step_program(self) -> Any:
        """Return the operations and constants of one trial, including the rule and the outputs."""
        plan = self._plan
        batch = Run(self._request, (self._sample, plan, self._constants)).batch

        def step(setup: Setup, trials: Mapping[str, jax.Array]) -> Any:
            return scan.advance(plan, setup, scan.init(plan, setup)[0], trials)

        first = {name: rows.take(slice(1))[:1] for name, rows in batch.trials.items()}
        return program_of(step, batch.setup(slice(1)), first)


def program_of(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the operations and constants that JAX traces from a call of the function."""
    graph, constants = Graph.of(jax.make_jaxpr(function)(*arguments))
    return graph.key, constants


def input_columns(model: Model, data: xr.Dataset, options: Mapping[str, Any]) -> dict[str, xr.DataArray]:
    """Return the column that feeds each of the model's arguments, which need not all have values yet."""
    request = _request(model, options)
    columns = {argument: data[name] for argument, name in match_columns(request, data).items()}
    if not columns or (request.first_argument == "x" and "x" not in columns):
        raise InputError(
            f"No column feeds the observer's {request.first_argument!r}. Add "
            f"dataset.columns.{request.first_argument}=COLUMN, with one of {listed(data.data_vars)}."
        )
    return columns


def _request(model: Model, options: Mapping[str, Any]) -> Request:
    names = ("rule", "params", "outputs", "engine", "reference", "units", "seed")
    return Request.of(model, *(options[name] for name in names))


def _kind_of_likelihood(site: Site, observed: list[np.ndarray]) -> str:
    try:
        return "probability" if site.kind.support.is_discrete else "density"  # type: ignore[attr-defined]
    except AttributeError, NotImplementedError:  # A mixture's support is that of its components.
        has_fractions = any((np.nan_to_num(values * 1.0) % 1).any() for values in observed)
        return "density" if has_fractions else f"{site.label} likelihood"
