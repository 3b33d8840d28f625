"""Checking a request, and reducing it to all that a compiled program depends on."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Literal

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.drivers.outputs import ERROR_SUFFIX, SAMPLE_SIZE, choose_outputs
from surprise_ppl.drivers.parameters import Parameters
from surprise_ppl.engines.choice import EngineChoice, choose_engine, engine_choice
from surprise_ppl.engines.interface import Demands, Engine, Reference
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.measures import Measure, available_measures
from surprise_ppl.model.graph import Slot
from surprise_ppl.model.program import Model, Offer, Program, model_name, parameters_of, read_model
from surprise_ppl.model.trial import PREVIOUS
from surprise_ppl.rules import Rule

type Units = Literal["nats", "bits", "wows"]
UNITS_PER_NAT = {"nats": 1.0, "bits": 1 / math.log(2), "wows": 1 / math.log(2)}
_REFERENCES = ("flat", "prior")


@dataclass(frozen=True)
class Plan:
    program: Program
    engine: Engine
    outputs: tuple[str, ...]
    demands: Demands
    units_per_nat: float
    previous_of: str | None  # the argument whose preceding value feeds `previous`
    truths: tuple[str, ...] | None = None  # if set, only summaries are kept, and these outputs are scored
    averaged: tuple[str, ...] = ()

    @cached_property
    def measures(self) -> dict[str, Measure]:
        available = available_measures(self.program.latents)
        return {name: available[name] for name in (*self.outputs, *[SAMPLE_SIZE] * bool(self.engine.islands))}

    @cached_property
    def reported(self) -> dict[str, Measure]:
        """The measures, each followed by its standard error if the engine samples."""
        reported = {}
        for name, measure in self.measures.items():
            reported[name] = measure
            if self.engine.islands and name != SAMPLE_SIZE:
                reported[name + ERROR_SUFFIX] = measure._replace(
                    formula=f"Monte Carlo standard error of {name}"
                )
        return reported

    @cached_property
    def periods(self) -> dict[str, Slot]:
        """A full turn, for each output that is an angle."""
        periods: dict[str, Slot] = {}
        for site in (*self.program.latents, self.program.observed[0]):
            stems = ["prediction"] if site.observed else [f"{site.name}_mean", f"{site.name}_mode"]
            if site.density and (period := site.density.get("period")) is not None:
                periods |= {stem + suffix: period for stem in stems for suffix in ("", "_before")}
        return periods

    @property
    def is_costly(self) -> bool:
        """Whether each trial takes a quadrature."""
        return (
            not self.engine.vectorised
            or self.demands.predictive
            or bool(self.engine.costly & {*self.outputs})
        )

    def for_length(self, trials: int) -> Plan:
        """With room to remember that many trials, if the engine needs to."""
        capacity = max(128, 2 ** trials.bit_length()) if self.engine.remembers else 0
        return replace(self, demands=self.demands._replace(capacity=capacity))


@dataclass(frozen=True)
class Request:
    """The settings that `observe`, `trajectory` and `Stream` share."""

    model: Model
    rule: Rule
    parameters: Parameters
    outputs: tuple[str, ...] | None
    engine: EngineChoice
    reference: Reference
    units: Units
    seed: int

    @classmethod
    def of(
        cls,
        model: Model,
        rule: Rule,
        params: Mapping[str, Any] | None,
        outputs: str | Iterable[str] | None,
        engine: EngineChoice,
        reference: Reference,
        units: Units,
        seed: int = 0,
    ) -> Request:
        if not isinstance(rule, Rule):
            raise InputError(f"`rule` must be a rule such as sp.rules.SMiLe(m=0.1), not {rule!r}.")
        ARGUMENT.one_of(_REFERENCES, reference=reference)
        ARGUMENT.one_of(UNITS_PER_NAT, units=units)
        if not (outputs is None or isinstance(outputs, Iterable)):
            raise InputError(f"`outputs` must be a list of names, not {outputs!r}.")
        names = (
            None
            if outputs is None
            else tuple(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs))
        )
        if names == ():
            raise InputError("`outputs` is empty. Name at least one, or leave it out for the defaults.")
        if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**32):
            raise InputError(f"`seed` must be a whole number from 0 to 2**32 - 1, not {seed!r}.")
        parameters = Parameters.of(rule, {} if params is None else params)
        request = cls(model, rule, parameters, names, engine_choice(engine), reference, units, int(seed))
        request.require_arguments(params or {}, "`params`")
        return request

    @cached_property
    def signature(self) -> Mapping[str, Any]:
        return parameters_of(self.model, [*self.parameters.observer, *self.parameters.static])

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
            previous_of = "x" if "x" in data else next(name for name in self.signature if name in data)
            offers[PREVIOUS] = data[previous_of]._replace(source="changing")
        self._require_complete({*offers, *given}, list(columns), bool(data))
        offers = {name: offers[name] for name in self.signature if name in offers}
        program, constants = read_model(self.model, offers, self.parameters.static)
        self._require_sites(program, data, list(columns))
        if previous_of:
            previous_of = next(name for name in program.observation_arguments if name in data)

        engine, (program, constants) = choose_engine(
            self.engine,
            (program, constants),
            lambda: read_model(self.model, offers, self.parameters.static, densities=True),
            self.rule.mixing,
        )
        outputs = choose_outputs(self.outputs, program, engine, self.rule, self.reference)
        demands = self._demands(program, outputs, (*data, *[PREVIOUS] * bool(previous_of)), can_raise)
        return Plan(program, engine, outputs, demands, UNITS_PER_NAT[self.units], previous_of), constants

    def with_outputs(self, plan: Plan, names: Iterable[str]) -> Plan:
        """The plan, computing these outputs in place of its own."""
        outputs = choose_outputs(list(names), plan.program, plan.engine, self.rule, self.reference)
        demands = self._demands(plan.program, outputs, plan.demands.data, can_raise=True)
        return replace(plan, outputs=outputs, demands=demands._replace(capacity=plan.demands.capacity))

    def left_out(self, has_values: Callable[[str], object]) -> set[str]:
        """The default outputs that turn out to be undefined on every observed trial."""
        optional = "confidence_corrected"
        if self.outputs is None and has_values("shannon") and not has_values(optional):
            return {optional, optional + ERROR_SUFFIX}
        return set()

    def _demands(
        self, program: Program, outputs: tuple[str, ...], data: tuple[str, ...], can_raise: bool
    ) -> Demands:
        available = available_measures(program.latents)
        measures, rule = [available[name] for name in outputs], self.rule
        measured = any(measure.needs_scaled_likelihood for measure in measures)
        return Demands(
            reference=self.reference,
            scaled_likelihood=rule.needs_scaled_likelihood or measured,
            must_scale=rule.needs_scaled_likelihood or (measured and can_raise and self.outputs is not None),
            bound=rule.needs_bound,
            prior_evidence=rule.needs_prior_evidence or any(m.needs_prior_evidence for m in measures),
            moments=any(measure.site for measure in measures),
            prediction=any(measure.per_outcome or measure.needs_prediction for measure in measures),
            predictive=any(measure.needs_predictive for measure in measures),
            mixes=rule.mixing is not None,
            gradients=not can_raise,
            data=tuple(sorted(data)),
            capacity=0,
        )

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


def _column_hint(argument: str, columns: list[str]) -> str:
    if not columns:
        return ""
    return (
        f" The data have no column {argument!r}; map one to it with `columns`. {suggest(argument, columns)}"
    )
