"""What a caller asks for: the learner, its outputs, and its parameters, which may be swept or aligned."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from numpyro.distributions import Distribution

from surprise_ppl.bayesian import BayesianPlan
from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data.names import TRIAL
from surprise_ppl.engines.choice import EngineChoice, engine_choice
from surprise_ppl.engines.interface import Reference
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.learner import (
    Learner,
    fold_params,
    named_arguments,
    parameters,
    ranges,
    require_dataclass,
    requirement,
)
from surprise_ppl.measures import BELIEFS, UNITS_PER_NAT, MeasureFunction, Namespace, name_of
from surprise_ppl.model.program import Model, Offer, Program, model_name, parameters_of, read_model
from surprise_ppl.model.trial import PREVIOUS
from surprise_ppl.plan import ERROR_SUFFIX, LearnerPlan, Outputs, Plan
from surprise_ppl.rules import Bayes, Rule


class fixed(NamedTuple):
    """Holds a vector as one value of a parameter. A bare list or 1-D array would be swept."""

    value: Any


@dataclass(frozen=True)
class Varying:
    """Values along named dimensions, of which `trial` is last. Later axes are the shape of one value."""

    values: Any
    dims: tuple[str, ...] = ()
    labels: tuple[Any, ...] = ()  # Each dimension has its coordinate, or None.
    swept: bool = False
    original: Any = None  # A single value is also kept as it was given.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[len(self.dims) :]

    def rows(self, sizes: Mapping[str, int]) -> tuple[Any, np.ndarray]:
        """The values on one leading axis, and the row for each sequence of a batch that runs over `sizes`."""
        dims = [dim for dim in self.dims if dim != TRIAL]
        own, rest = self.values.shape[: len(dims)], self.values.shape[len(dims) :]
        rows = np.arange(np.prod(own, dtype=int)).reshape(own)
        rows = rows.transpose([dims.index(dim) for dim in sizes if dim in dims])
        rows = rows.reshape([size if dim in dims else 1 for dim, size in sizes.items()])
        return self.values.reshape(-1, *rest), np.broadcast_to(rows, tuple(sizes.values())).ravel()


@dataclass(frozen=True)
class Parameters:
    rule: Mapping[str, Varying]  # Those of the rule, or of the learner.
    observer: Mapping[str, Varying]
    static: Mapping[str, Any]  # These are not numbers, so they are passed on as they are.
    owner: str = "rule"

    @classmethod
    def of(cls, part: Rule | Learner, params: Mapping[str, Any]) -> Parameters:
        if not isinstance(params, Mapping):
            raise InputError(f"`params` must map the model's arguments to values, not be {params!r}.")
        static = {name: value for name, value in params.items() if _is_static(value)}
        own = {name: _varying(name, value) for name, value in parameters(part).items()}
        for name, varying in own.items():
            if varying.shape and not isinstance(getattr(part, name), fixed):
                raise InputError(f"{requirement(part, name)}, or a flat list of such numbers to sweep.")
        of_observer = {name: _varying(name, value) for name, value in params.items() if name not in static}
        return cls(own, of_observer, static, "rule" if isinstance(part, Rule) else "learner")

    def offers(self) -> dict[str, Offer]:
        return {
            name: Offer(
                v.shape, v.values.dtype == bool, v.original, "changing" if TRIAL in v.dims else "parameter"
            )
            for name, v in self.observer.items()
        }

    @property
    def by_trial(self) -> list[str]:
        """The parameters that change from trial to trial."""
        return [name for group in (self.rule, self.observer) for name, v in group.items() if TRIAL in v.dims]

    def selected(self, dataset: xr.Dataset) -> Parameters:
        """Data that were picked as in `trials.sel(subject=7)` take that subject's values alone."""
        picked = {str(dim): label.values[None] for dim, label in dataset.coords.items() if not label.ndim}

        def select(name: str, varying: Varying) -> Varying:
            for dim in () if varying.swept else picked.keys() & varying.dims:
                axis = varying.dims.index(dim)
                values = _reordered(name, varying, axis, picked[dim]).values.squeeze(axis)
                dims, labels = (each[:axis] + each[axis + 1 :] for each in (varying.dims, varying.labels))
                varying = Varying(values, dims, labels)
            return varying

        rule, observer = ({n: select(n, v) for n, v in group.items()} for group in (self.rule, self.observer))
        return replace(self, rule=rule, observer=observer)

    def aligned(self, coordinates: Mapping[str, Any], taken: Collection[str]) -> Parameters:
        """In the order of the data's `coordinates`, with a prefix on each sweep whose name is `taken`."""
        sweeps = [name for group in (self.rule, self.observer) for name, v in group.items() if v.swept]
        known = dict(coordinates)

        def align(owner: str, name: str, varying: Varying) -> Varying:
            if varying.swept:
                clashes = sweeps.count(name) > 1 or name in taken or name in coordinates
                return replace(varying, dims=(f"{owner}_{name}",)) if clashes else varying
            for axis, dim in enumerate(varying.dims):
                own = varying.labels[axis]
                wanted = known.setdefault(dim, varying.values.shape[axis] if own is None else own)
                varying = _reordered(name, varying, axis, wanted)
            return varying

        return replace(
            self,
            rule={name: align(self.owner, name, varying) for name, varying in self.rule.items()},
            observer={name: align("observer", name, varying) for name, varying in self.observer.items()},
        )

    def dimensions(self) -> dict[str, tuple[int, Any]]:
        """The size and the coordinate of each dimension, the rule's first."""
        found: dict[str, tuple[int, Any]] = {}
        for varying in (*self.rule.values(), *self.observer.values()):
            for dim, size, labels in zip(varying.dims, varying.values.shape, varying.labels, strict=False):
                if dim != TRIAL and found.setdefault(dim, (size, labels))[0] != size:
                    raise InputError(f"Two parameters give dimension {dim!r} different lengths.")
        return found


def _is_static(value: Any) -> bool:
    numeric = (fixed, Distribution, list, tuple, range, int, float)
    return isinstance(value, bool | str) or not (isinstance(value, numeric) or hasattr(value, "shape"))


def _varying(name: str, value: Any) -> Varying:
    if isinstance(value, Distribution):
        raise InputError(
            f"{name} is a distribution, which only sp.fit, sp.simulate and sp.recover take. "
            "Give a number, or a list of numbers to sweep."
        )
    if isinstance(value, pd.Series) and all(value.index.names):
        value = value.to_xarray()
    if isinstance(value, xr.DataArray):
        value = value.transpose(..., TRIAL, missing_dims="ignore")
        labels = tuple(value[dim].values if dim in value.coords else None for dim in value.dims)
        return Varying(_numbers(name, value.values), tuple(map(str, value.dims)), labels)
    held = isinstance(value, fixed)
    given = value.value if held else value
    values = _numbers(name, given)
    if values.ndim == 1 and not held:
        if not len(values):
            raise InputError(f"{name} is an empty list, so there is nothing to sweep.")
        return Varying(values, (name,), (_as_typed(values),), swept=True)
    return Varying(values, original=None if isinstance(values, jax.core.Tracer) else given)


def _numbers(name: str, value: Any) -> Any:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    try:
        values = np.asarray(value)
    except ValueError:
        raise InputError(f"{name} has rows of unequal length.") from None
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold only numbers, not {value!r}.")
    return values


def _as_typed(values: Any) -> Any:
    """A float32 0.1 becomes the coordinate 0.1, so that `.sel` finds it."""
    narrow = isinstance(values, np.ndarray) and values.dtype == np.float32
    return values.astype(str).astype(float) if narrow else values


def _reordered(name: str, varying: Varying, axis: int, wanted: Any) -> Varying:
    """`wanted` is the dimension's coordinate, or its length if it has none."""
    dim, own, size = varying.dims[axis], varying.labels[axis], varying.values.shape[axis]
    if own is None or isinstance(wanted, int):
        if size != (length := wanted if isinstance(wanted, int) else len(wanted)):
            raise InputError(f"{name} has {size} values along {dim!r}, where the data have {length}.")
        return varying
    if own is wanted:
        return varying
    if not pd.Index(own).is_unique:
        raise InputError(f"{name} has more than one value for some {dim}.")
    positions = pd.Index(own).get_indexer(wanted)
    if (positions < 0).any():
        lacking = listed(np.asarray(wanted)[positions < 0].tolist())
        raise InputError(f"{name} has no value for {dim} {lacking}. It has {listed(own.tolist())}.")
    labels = (*varying.labels[:axis], wanted, *varying.labels[axis + 1 :])
    return replace(varying, values=varying.values.take(positions, axis), labels=labels)


type Units = Literal["nats", "bits", "wows"]
type OutputChoice = str | MeasureFunction | Iterable[str | MeasureFunction] | None


@dataclass(frozen=True)
class Request:
    """The settings that `observe`, `summarise`, `trajectory` and `Stream` share."""

    model: Model | Learner
    rule: Rule
    parameters: Parameters
    outputs: Outputs | None
    engine: EngineChoice
    reference: Reference
    units: Units
    seed: int

    @classmethod
    def of(
        cls,
        model: Model | Learner,
        rule: Rule,
        params: Mapping[str, Any] | None,
        outputs: OutputChoice,
        engine: EngineChoice,
        reference: Reference,
        units: Units,
        seed: int = 0,
        by_trial: bool = False,
    ) -> Request:
        """`by_trial` says whether the driver takes parameters that change from trial to trial."""
        if not isinstance(rule, Rule):
            place = " A learner goes in the model's place." if isinstance(rule, Learner) else ""
            raise InputError(f"`rule` must be a rule such as sp.rules.SMiLe(m=0.1), not {rule!r}.{place}")
        if isinstance(model, Learner) and (type(rule) is not Bayes or engine != "auto"):
            raise InputError(
                f"{model_name(model)} is a learner, which takes no `rule` or `engine`. Leave them out."
            )
        ARGUMENT.one_of(("flat", "prior"), reference=reference)
        ARGUMENT.one_of(UNITS_PER_NAT, units=units)
        if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**32):
            raise InputError(f"`seed` must be a whole number from 0 to 2**32 - 1, not {seed!r}.")
        model, params = fold_params(model, params)
        require_dataclass(part := model if isinstance(model, Learner) else rule)
        values = Parameters.of(part, {} if params is None else params)
        if values.by_trial and not by_trial:
            raise InputError(
                f"{values.by_trial[0]} varies by trial, which only sp.observe, sp.summarise and fits allow. "
                "Here a model or a rule can read such values from a column of the data."
            )
        request = cls(
            model, rule, values, _listed(outputs), engine_choice(engine), reference, units, int(seed)
        )
        request.require_arguments(params or {}, "`params`")
        return request

    @property
    def part(self) -> Rule | Learner:
        """The rule or the learner, whose fields are parameters."""
        return self.model if isinstance(self.model, Learner) else self.rule

    @cached_property
    def signature(self) -> Mapping[str, inspect.Parameter]:
        """The model's or the learner's arguments."""
        return parameters_of(self.model, [*self.parameters.observer, *self.parameters.static])

    @cached_property
    def arguments(self) -> list[str]:
        """Every name that the data or `params` could feed: the model's, the rule's and the measures'."""
        names = [*named_arguments(self.rule.forget), *named_arguments(self.rule.learn, after=1)]
        for function in filter(callable, self.outputs or ()):
            names += [name for name in named_arguments(function) if name != BELIEFS]
        return list(dict.fromkeys([*self.signature, *names]))

    @property
    def first_argument(self) -> str:
        if not self.signature:
            raise InputError(f"{self._subject} has no argument to take the data.")
        return next(iter(self.signature))

    @property
    def _subject(self) -> str:
        return f"The {'learner' if isinstance(self.model, Learner) else 'model'} {model_name(self.model)}"

    def require_arguments(self, names: Iterable[str], source: str) -> None:
        for name in names:
            if name not in self.arguments:
                raise InputError(
                    f"{source} has {name!r}, which is not an argument of t{self._subject[1:]}. "
                    f"{suggest(name, self.arguments)}"
                )

    def plan(
        self,
        data: Mapping[str, Offer],
        columns: Iterable[str] = (),
        can_raise: bool = True,
        outputs: Outputs | None = None,
    ) -> tuple[Plan, list[Any]]:
        """The plan for data of these shapes, and the model's constants.

        `columns` feed no argument, and `outputs` replace the request's own.
        """
        given, columns = {*self.parameters.observer, *self.parameters.static}, list(columns)
        if both := given & set(data):
            raise InputError(f"{listed(sorted(both))} is given by both the data and `params`. Keep one.")
        offers, source = {**data, **self.parameters.offers()}, None
        fed = [name for name in self.signature if name in data]
        if PREVIOUS in self.arguments and PREVIOUS not in given and PREVIOUS not in data and fed:
            source = "x" if "x" in fed else fed[0]
            offers[PREVIOUS] = data[source]._replace(source="changing")
        self._require_complete({*offers, *given}, columns, bool(fed))
        by_trial = [name for name, varying in self.parameters.observer.items() if TRIAL in varying.dims]
        changing = tuple(sorted((*data, *by_trial, *[PREVIOUS] * bool(source))))
        shapes = {name: varying.shape for name, varying in self.parameters.rule.items()}
        outputs, names = outputs or self.outputs, Namespace(offers, shapes, self.parameters.static)
        plan: Plan
        constants: list[Any]
        if isinstance(self.model, Learner):
            plan, constants = LearnerPlan.of(self.model, names, outputs, self.units, changing), []
        else:
            read = functools.partial(self._read_model, self.model, offers, data, columns)
            defaults = {name: one.default for name, one in self.signature.items() if _has_value(one)}
            names, strict = (
                replace(names, constants=defaults | dict(names.constants)),
                self.outputs is not None,
            )
            plan, constants = BayesianPlan.of(
                read, self.rule, self.engine, self.reference, strict, names, outputs, self.units, changing
            )
        limits = tuple((name, requirement(self.part, name), *ranges(self.part)[name]) for name in shapes)
        plan = replace(
            plan, ranges=limits, previous_of=source and next(n for n in plan.outcomes if n in data)
        )
        return plan if can_raise else plan.differentiable(), constants

    def left_out(self, has_values: Callable[[str], object]) -> set[str]:
        """The default outputs that turn out to be undefined on every observed trial."""
        optional = "confidence_corrected"
        if self.outputs is None and has_values("shannon") and not has_values(optional):
            return {optional, optional + ERROR_SUFFIX}
        return set()

    def _require_complete(self, given: set[str], columns: list[str], has_data: bool) -> None:
        missing = [name for name, p in self.signature.items() if name not in given and p.default is p.empty]
        if not has_data:
            missing = [self.first_argument]
        if missing:
            raise InputError(
                f"{self._subject} needs {listed(missing)}, from the data"
                f"{' or from `params`' if has_data else ''}.{_column_hint(missing[0], columns)}"
            )

    def _read_model(
        self,
        model: Model,
        offers: Mapping[str, Offer],
        data: Mapping[str, Offer],
        columns: list[str],
        densities: bool,
    ) -> tuple[Program, list[Any]]:
        own = {name: offers[name] for name in self.signature if name in offers}
        static = {name: value for name, value in self.parameters.static.items() if name in self.signature}
        (program, constants), name = read_model(model, own, static, densities), model_name(model)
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
                "Add a numpyro.sample without `obs`, or an sp.state."
            )
        return program, constants


def _column_hint(argument: str, columns: list[str]) -> str:
    if not columns:
        return ""
    return (
        f" The data have no column {argument!r}; map one to it with `columns`. {suggest(argument, columns)}"
    )


def _has_value(argument: inspect.Parameter) -> bool:
    return argument.default is not argument.empty and argument.default is not None


def _listed(outputs: OutputChoice) -> Outputs | None:
    if outputs is None:
        return None
    if isinstance(outputs, str) or callable(outputs):
        outputs = [outputs]
    if not isinstance(outputs, Iterable):
        raise InputError(f"`outputs` must be a list of names and functions, not {outputs!r}.")
    if not (chosen := tuple(outputs)):
        raise InputError("`outputs` is empty. Name at least one, or leave it out for the defaults.")
    for output in chosen:
        name_of(output)
    return chosen
