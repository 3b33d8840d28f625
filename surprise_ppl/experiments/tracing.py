"""What the command needs to know of an observer on its data, before it runs them.

This is the only module of the command that reads the drivers' plan and the traced model.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers import scan
from surprise_ppl.drivers.observe import Run, observe
from surprise_ppl.drivers.request import Request
from surprise_ppl.drivers.sequences import match_columns, read_sequences
from surprise_ppl.errors import InputError, listed
from surprise_ppl.learner import Learner, address, is_built_in
from surprise_ppl.model.graph import MOVED_OPERANDS, Graph
from surprise_ppl.model.program import Model, model_name, parameters_of
from surprise_ppl.model.sites import Site
from surprise_ppl.plan import Setup
from surprise_ppl.tasks import truths

__all__ = [
    "Model",
    "Traced",
    "input_columns",
    "is_learner",
    "model_name",
    "parameters_of",
    "program_of",
    "settings_of",
]

_VALUE_KEEPING = {*MOVED_OPERANDS, "convert_element_type"}
_MOST_CLASSES = 64


class TrueSite(NamedTuple):
    """A latent site whose true value the data hold."""

    name: str
    is_angle: bool


class Traced:
    """An observer that has been checked and traced on the data. `options` are the keywords of `observe`."""

    def __init__(self, model: Model | Learner, data: xr.Dataset, options: Mapping[str, Any]) -> None:
        with jax.enable_x64(True):
            self._request, self._params = _request(model, options), options["params"]
            self._sample, self._plan, self._constants = read_sequences(self._request, data)
        self._program = self._plan.programs[0]  # It is the model or the learner, and only a model has sites.
        parameters = self._request.parameters
        swept = [one for one in (*parameters.rule.values(), *parameters.observer.values()) if one.swept]
        self.data: xr.Dataset = self._sample.dataset
        self.categories = self._sample.categories
        self.sequence_sizes: Mapping[str, int] = self._sample.sizes
        self.swept_count = len(swept)
        self.swept_size = math.prod(one.values.size for one in swept)
        self.output_count = len(self._plan.reported)
        self.engine = self._plan.attributes["engine"]
        self.is_random = self._plan.is_sampled  # Whether the result depends on the seed.
        self.is_vectorised = self._plan.cost.batched  # Whether sequences advance together, and not in turn.

    @property
    def outcome_column(self) -> str | None:
        return self._sample.columns.get(self._plan.outcomes[0])

    @property
    def true_site(self) -> TrueSite | None:
        known = truths(self.data)
        for site in self._program.latents:
            truth = known.get(site.name)
            if truth is not None and truth.shape[truth.dims.index(TRIAL) + 1 :] == site.shape:
                return TrueSite(
                    site.name, site.density is not None and site.density.get("period") is not None
                )
        return None

    @property
    def scored_outcome(self) -> str:
        """What the log score is of, such as "density of x". Only scores of the same thing are comparable."""
        program, sample = self._program, self._sample
        if not program.sites:
            column = self.data[self.outcome_column]
            return f"{self._learners_likelihood()} of {column.attrs.get('column', column.name)}"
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

    def _learners_likelihood(self) -> str:
        """A learner declares none. On whole numbers it gives probabilities if those of a trial sum to 1."""
        model, outcome, trials = self._request.model, self._plan.outcomes[0], self._sample.trials
        seen = np.nan_to_num(trials[outcome].values * 1.0)
        if (seen % 1).any():
            return "density"
        if self._plan.arguments[outcome].kind != "real":
            return "probability"
        if seen.min() >= 0 and seen.max() < _MOST_CLASSES:
            first = {name: one.values[(0,) * len(one.dims)][:1] for name, one in trials.items()}
            first[outcome] = xr.DataArray(np.arange(max(seen.max(), 1) + 1)[:, None], dims=("<class>", TRIAL))
            with suppress(InputError):
                surprise = observe(model, first, params=self._params, outputs="shannon")["shannon"]
                if np.allclose(
                    np.exp(-surprise.reset_coords(drop=True)).sum("<class>"), 1, rtol=0, atol=1e-9
                ):
                    return "probability"
        return "density" if is_built_in(address(type(model))) else f"{model_name(model)}'s own function"

    def model_program(self) -> Any:
        """Return all that identifies the model: its operations, arguments, sites and constants."""
        program = self._program
        return program.graph.key, [*program.arguments.values()], program.sites, self._constants

    def step_program(self) -> Any:
        """Return the operations and constants of one trial, with the rule or the learner, and the outputs."""
        plan = self._plan
        batch = Run(self._request, (self._sample, plan, self._constants)).batch

        def step(setup: Setup, trials: Mapping[str, jax.Array]) -> Any:
            return scan.advance(plan, setup, scan.init(plan, setup)[0], trials)

        first = {name: rows.take(slice(1))[:1] for name, rows in batch.trials.items()}
        return program_of(step, batch.setup(slice(1)), first), [measure[:3] for measure in plan.measures]


def program_of(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the operations and constants that JAX traces from a call of the function."""
    graph, constants = Graph.of(jax.make_jaxpr(function)(*arguments))
    return graph.key, constants


def is_learner(code: Any) -> bool:
    return isinstance(code, type) and issubclass(code, Learner)


def settings_of(code: Model) -> list[str]:
    """Name what the `observer` group can set: a model's arguments, or a learner's fields and arguments."""
    if not is_learner(code):
        return [*parameters_of(code)]
    return [*inspect.signature(code).parameters, *parameters_of(object.__new__(code))]  # type: ignore[arg-type]


def input_columns(
    model: Model | Learner, data: xr.Dataset, options: Mapping[str, Any]
) -> dict[str, xr.DataArray]:
    """Return the column that feeds each of the model's arguments, which need not all have values yet."""
    request = _request(model, options)
    columns = {argument: data[name] for argument, name in match_columns(request, data).items()}
    if not columns or (request.first_argument == "x" and "x" not in columns):
        raise InputError(
            f"No column feeds the observer's {request.first_argument!r}. Add "
            f"dataset.columns.{request.first_argument}=COLUMN, with one of {listed(data.data_vars)}."
        )
    return columns


def _request(model: Model | Learner, options: Mapping[str, Any]) -> Request:
    names = ("rule", "params", "outputs", "engine", "reference", "units", "seed")
    return Request.of(model, *(options[name] for name in names))


def _kind_of_likelihood(site: Site, observed: list[np.ndarray]) -> str:
    try:
        return "probability" if site.kind.support.is_discrete else "density"  # type: ignore[attr-defined]
    except AttributeError, NotImplementedError:  # A mixture's support is that of its components.
        has_fractions = any((np.nan_to_num(values * 1.0) % 1).any() for values in observed)
        return "density" if has_fractions else f"{site.label} likelihood"
