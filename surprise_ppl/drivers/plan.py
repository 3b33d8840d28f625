"""Checking a request, and reducing it to all that a compiled program depends on."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from surprise_ppl.drivers.parameters import Parameters
from surprise_ppl.engines.choice import choose_engine
from surprise_ppl.engines.interface import Engine, Reference
from surprise_ppl.engines.model.program import Program
from surprise_ppl.engines.model.reading import Model, Offer, model_name, parameters_of, read_model
from surprise_ppl.engines.model.trial import PREVIOUS
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.measures import Measure, available_measures
from surprise_ppl.rules import Rule

type Units = Literal["nats", "bits", "wows"]
_UNITS_PER_NAT = {"nats": 1.0, "bits": 1 / math.log(2), "wows": 1 / math.log(2)}
_REFERENCES = ("flat", "prior")


@dataclass(frozen=True)
class Plan:
    program: Program
    engine: Engine
    outputs: tuple[str, ...]
    reference: Reference
    units_per_nat: float
    needs_scaled_likelihood: bool  # a trial without one is a fault
    previous_of: str | None  # the argument whose preceding value feeds `previous`

    @cached_property
    def measures(self) -> dict[str, Measure]:
        available = available_measures([site.name for site in self.program.latents])
        return {name: available[name] for name in self.outputs}


@dataclass(frozen=True)
class Request:
    """The settings that `observe`, `trajectory` and `Stream` share."""

    model: Model
    rule: Rule
    parameters: Parameters
    outputs: tuple[str, ...] | None
    engine: str
    reference: Reference
    units: Units

    @classmethod
    def of(
        cls,
        model: Model,
        rule: Rule,
        params: Mapping[str, Any] | None,
        outputs: str | Iterable[str] | None,
        engine: str,
        reference: Reference,
        units: Units,
    ) -> "Request":
        if not isinstance(rule, Rule):
            raise InputError(f"`rule` must be a rule such as sp.rules.SMiLe(m=0.1), not {rule!r}.")
        for setting, value, choices in (
            ("reference", reference, _REFERENCES),
            ("units", units, _UNITS_PER_NAT),
        ):
            if not (isinstance(value, str) and value in choices):
                raise InputError(f"`{setting}` can't be {value!r}. {suggest(value, choices)}")
        names = (
            None
            if outputs is None
            else tuple(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs))
        )
        if names == ():
            raise InputError("`outputs` is empty. Name at least one, or leave it out for the defaults.")
        request = cls(model, rule, Parameters.of(rule, params or {}), names, engine, reference, units)
        request.require_arguments(params or {}, "`params`")
        return request

    @cached_property
    def signature(self) -> Mapping[str, Any]:
        return parameters_of(self.model)

    @property
    def first_argument(self) -> str:
        if not self.signature:
            raise InputError(f"The model {model_name(self.model)} has no argument to take the data.")
        return next(iter(self.signature))

    def require_arguments(self, names: Iterable[str], source: str) -> None:
        for name in names:
            if name not in self.signature:
                raise InputError(
                    f"{source} has {name!r}, which is not an argument of the model "
                    f"{model_name(self.model)}. {suggest(name, self.signature)}"
                )

    def plan(
        self, data: Mapping[str, Offer], columns: Iterable[str] = (), can_raise: bool = True
    ) -> tuple[Plan, list[Any]]:
        """The plan for data of these shapes, and the model's constants. `columns` feed no argument."""
        given = {*self.parameters.observer, *self.parameters.static}
        if both := given & set(data):
            raise InputError(f"{listed(sorted(both))} is given by both the data and `params`. Keep one.")
        offers = {**data, **self.parameters.offers()}
        previous_of = None
        if PREVIOUS in self.signature and PREVIOUS not in given and PREVIOUS not in data and data:
            previous_of = next(name for name in self.signature if name in data)
            offers[PREVIOUS] = Offer(data[previous_of].shape)
        self._require_complete({*offers, *given}, list(columns), bool(data))
        offers = {name: offers[name] for name in self.signature if name in offers}
        program, constants = read_model(self.model, offers, self.parameters.static)
        self._require_sites(program, data, list(columns))
        if previous_of:
            previous_of = next(name for name in program.observation_arguments if name in data)

        engine = choose_engine(program, self.engine)
        outputs = self._outputs(program, engine)
        asked = can_raise and self.outputs is not None and "confidence_corrected" in outputs
        needed = asked or self.rule.needs_scaled_likelihood
        plan = Plan(program, engine, outputs, self.reference, _UNITS_PER_NAT[self.units], needed, previous_of)
        return plan, constants

    def _require_complete(self, given: set[str], columns: list[str], has_data: bool) -> None:
        missing = [name for name, p in self.signature.items() if name not in given and p.default is p.empty]
        if not has_data:
            missing = [self.first_argument]
        if missing:
            raise InputError(
                f"The model {model_name(self.model)} needs {listed(missing)}, from the data"
                f"{' or from `params`' if has_data else ''}.{_column_hint(missing[0], columns)}"
            )

    def _require_sites(self, program: Program, data: Mapping[str, Offer], columns: list[str]) -> None:
        name = model_name(self.model)
        if not any(argument in data for argument in program.observation_arguments):
            unfed = [a for a, p in self.signature.items() if a not in program.arguments and p.default is None]
            hint = (
                f" Nothing feeds its argument {unfed[0]!r}.{_column_hint(unfed[0], columns)}" if unfed else ""
            )
            raise InputError(
                f"The model {name} has no observed site: none takes the data, as in "
                f'numpyro.sample("x", ..., obs=x).{hint}'
            )
        if not program.latents:
            raise InputError(
                f"The model {name} has no latent site, so there is nothing to hold a belief about. "
                "Add a numpyro.sample without `obs`."
            )

    def _outputs(self, program: Program, engine: Engine) -> tuple[str, ...]:
        sites = [site.name for site in program.latents]
        if self.outputs is None:
            defined = self.reference == "prior" or not engine.flat_is_improper
            return (
                "shannon",
                "bayesian",
                *["confidence_corrected"] * defined,
                *["gamma"] * self.rule.has_gamma,
                "prediction",
                *(f"{site}_{statistic}" for site in sites for statistic in ("mean", "sd")),
            )
        available = available_measures(sites)
        for name in self.outputs:
            if name not in available:
                raise InputError(f"There is no output {name!r}. {suggest(name, available)}")
        if "gamma" in self.outputs and not self.rule.has_gamma:
            raise InputError(
                f"The rule {type(self.rule).__name__} has no output 'gamma'. Try 'learning_rate'."
            )
        return self.outputs


def _column_hint(argument: str, columns: list[str]) -> str:
    if not columns:
        return ""
    return (
        f" The data have no column {argument!r}; map one to it with `columns`. {suggest(argument, columns)}"
    )
