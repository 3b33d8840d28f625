"""Checking a job's settings and building its study, with omitted scales estimated from the data."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from surprise_ppl import observers
from surprise_ppl.data import encode
from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.request import fixed
from surprise_ppl.engines.choice import EngineChoice, engine_choice
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.experiments.config import GROUPS, OF_A_LEARNER, TARGET, is_address, keys_in, require_known
from surprise_ppl.experiments.loading import (
    call_target,
    load_code,
    refuse_priors,
    takes_priors,
    with_absolute_addresses,
    with_medians,
)
from surprise_ppl.experiments.study import (
    SEED,
    STANDALONE,
    Filled,
    Study,
    Workplace,
    as_observed,
    read_dataset,
)
from surprise_ppl.experiments.tracing import (
    Model,
    Traced,
    input_columns,
    is_learner,
    model_name,
    parameters_of,
    settings_of,
)
from surprise_ppl.learner import Learner
from surprise_ppl.rules import Rule

type Reader = Callable[[Mapping[str, Any]], xr.Dataset]
_DIGITS = 4
_MOST_CLASSES = 256
_SD_PER_MEDIAN_DEVIATION = 1 / NormalDist().inv_cdf(0.75)


def prepare(settings: Mapping[str, Any], read: Reader = read_dataset) -> Study | Workplace:
    _require_complete(settings)
    _check_options(settings)
    return Workplace(settings) if settings["job"].get(STANDALONE) else _study(settings, read)


def _study(settings: Mapping[str, Any], read: Reader) -> Study:
    code = load_code(settings["observer"].get("model"), "observer.model")
    if is_learner(code):
        settings = {**settings, **OF_A_LEARNER}
    if not takes_priors(settings["job"]):
        refuse_priors(settings)
    numeric = with_medians(settings) if takes_priors(settings["job"]) else settings
    model, params = model_and_params(code, numeric["observer"])
    rule, engine = _rule(numeric["rule"]), _engine(settings["engine"])
    dataset = dict(settings["dataset"])
    seeds = dataset[SEED] if isinstance(dataset.get(SEED), list) else []
    # Scales come from the lowest seed, so that neither the order nor the grouping of seeds changes them.
    data = as_observed(read({**dataset, SEED: [min(seeds)]} if seeds else dataset), params)

    filled = {}
    if (reference := settings["reference"]) is None:
        reference = "prior" if model in (observers.gaussian_unknown_variance, observers.logistic) else "flat"
        if reference == "prior":
            filled["reference"] = Filled(reference, "under flat, this observer has no scaled likelihood")
    options = {"rule": rule, "params": params, "engine": engine, "reference": reference}
    options |= {"outputs": _outputs(settings["outputs"]), "units": settings["units"]}
    options[SEED] = min(_as_list(settings[SEED]))
    scales = omitted_scales(model, data, input_columns(model, data, options), params)
    values = {name: scale.value for name, scale in scales.items()}
    filled |= {f"observer.{name}": scale for name, scale in scales.items()}
    options["params"] = params | values
    traced = Traced(model, data, options)
    if traced.is_random and isinstance(settings[SEED], list) and SEED not in data.variables:
        seeds = settings[SEED]

    dataset[TARGET] = with_absolute_addresses(dataset[TARGET])
    if "path" in dataset:
        dataset["path"] = _absolute(dataset["path"])
    observer = {**settings["observer"], **values}
    observer["model"] = with_absolute_addresses(observer["model"])
    resolved = {**settings, "observer": observer, "dataset": dataset, "reference": reference}
    resolved |= {key: with_absolute_addresses(settings[key]) for key in ("rule", "outputs", "job")}
    return Study(model, options, traced, seeds, filled, resolved)


def _rule(settings: Mapping[str, Any]) -> Rule:
    if not isinstance(rule := call_target("rule", settings), Rule):
        raise InputError(f"{settings[TARGET]} is not a rule. Name a subclass of sp.Rule.")
    return rule


def _outputs(given: Any) -> Any:
    """Load the outputs that are the user's own functions."""
    if isinstance(given, list):
        return [*map(_outputs, given)]
    return load_code(given, "outputs") if is_address(given) else given


def _require_complete(settings: Mapping[str, Any]) -> None:
    """Check the top-level keys, since Hydra accepts any key after a `+` and any YAML file as a config."""
    known = [*(group for group in GROUPS if group != "experiment"), *keys_in("main")]
    for key in settings:
        if key not in known:
            raise InputError(f"There is no setting {key!r}. {suggest(key, known)}")
    for key in known:
        if key not in settings:
            raise InputError(f"The config has no {key!r}, which every job needs.")
        if key in (*GROUPS, "save") and not isinstance(
            settings[key], (dict, str) if key == "engine" else dict
        ):
            raise InputError(
                f"{key}={settings[key]} cannot be chosen here. Set its keys, as {key}.NAME=VALUE."
            )


def _check_options(settings: Mapping[str, Any]) -> None:
    """Check types that a Python caller would not get wrong, but a command line may."""
    for key, seeds in ((SEED, settings[SEED]), (f"dataset.{SEED}", settings["dataset"].get(SEED, 0))):
        each = _as_list(seeds) or [None]
        if not all(type(seed) is int and seed >= 0 for seed in each) or len(set(each)) < len(each):
            raise InputError(
                f"{key} must be a whole number, 0 or more, or a list of distinct ones, not {seeds!r}."
            )
    outputs = settings["outputs"]
    if outputs is not None and not all(isinstance(name, str) for name in _as_list(outputs)):
        raise InputError(f"outputs must be a name or a list of names, not {outputs!r}.")
    for name, value in settings["save"].items():
        if not isinstance(value, bool) and (name, value) != ("trials", None):
            raise InputError(f"save.{name} must be true or false, not {value!r}.")
    paths = settings["dataset"].get("path", "")
    if not all(isinstance(path, str) for path in _as_list(paths)):
        raise InputError(f"dataset.path must be a path or a list of paths, not {paths!r}.")


def _engine(given: str | Mapping[str, Any]) -> EngineChoice:
    options = {"name": given} if isinstance(given, str) else dict(given)
    name = options.pop("name", None)
    engine = engine_choice(name)
    known = [] if isinstance(engine, str) else [field.name for field in fields(engine)]
    require_known("engine", options, known, f"engine={name}")
    return engine if isinstance(engine, str) else type(engine)(**options)


def model_and_params(code: Model, observer: Mapping[str, Any]) -> tuple[Model | Learner, dict[str, Any]]:
    """Read the `observer` group's settings. A learner is made from those that are its fields."""
    params = _params(code, observer)
    if not is_learner(code):
        return code, params
    own = inspect.signature(code).parameters
    for name in (name for name, field in own.items() if field.default is field.empty and name not in params):
        raise InputError(
            f"The learner {model_name(code)} needs a value: add observer.{name}=... to the command."
        )
    return code(**{name: params.pop(name) for name in own if name in params}), params


def _params(model: Model, observer: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(nested := observer.get("params") or {}, dict):
        raise InputError(f"observer.params must map arguments to values, not be {nested!r}.")
    direct = {
        key: value for key, value in observer.items() if key not in ("model", "params") and value is not None
    }
    if twice := direct.keys() & nested.keys():
        raise InputError(f"{listed(sorted(twice))} is set under both observer and observer.params. Keep one.")
    given = direct | {key: value for key, value in nested.items() if value is not None}
    require_known("observer", given, settings_of(model), f"the observer {model_name(model)}")
    if getattr(model, "__module__", None) == observers.__name__:
        for name, value in given.items():
            if isinstance(value, str | bool):
                raise InputError(f"observer.{name} must be a number, not {value!r}.")
    return {name: _fixed_or_swept(name, value) for name, value in given.items()}


def _fixed_or_swept(name: str, value: Any) -> Any:
    """`{fixed: [...]}` is the YAML spelling of `sp.fixed([...])`."""
    if not isinstance(value, dict):
        return value
    if list(value) != ["fixed"]:
        raise InputError(
            f"observer.{name} must be a value, a list to sweep, or {{fixed:[...]}}, not {value}."
        )
    return fixed(value["fixed"])


def _absolute(path: str | list[str]) -> Any:
    return [*map(_absolute, path)] if isinstance(path, list) else str(Path(path).expanduser().absolute())


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class _Sample(NamedTuple):
    """What the omitted scales are estimated from."""

    x: xr.DataArray  # Labels are encoded as numbers.
    categories: list[Any] | None
    given: Mapping[str, Any]  # These arguments come from the user or from a column.
    data: xr.Dataset

    @property
    def observed(self) -> np.ndarray:
        return self.x.values[np.isfinite(self.x.values)]


def omitted_scales(
    model: Model | Learner, data: xr.Dataset, columns: Mapping[str, xr.DataArray], params: Mapping[str, Any]
) -> dict[str, Filled]:
    """Estimate the arguments of a built-in observer that neither the user nor a column gives."""
    if (estimate := next((how for known, how in _ESTIMATES if known is model), None)) is None:
        return {}
    codes, categories = encode(columns["x"])
    x = columns["x"].copy(data=codes.astype(float)).transpose(..., TRIAL)
    sample = _Sample(x, categories, {**columns, **params}, data)
    if not sample.observed.size:
        raise InputError(f"Column {x.attrs.get('column', 'x')!r} has no finite values.")
    wanted = parameters_of(model).keys() - sample.given.keys()
    return {name: scale for name, scale in estimate(sample).items() if name in wanted}


def _gaussian(sample: _Sample) -> dict[str, Filled]:
    if "start_mean" in (task := sample.data.attrs):
        return {
            "prior_mean": Filled(task["start_mean"], "the task's starting belief"),
            "prior_sd": Filled(task["start_sd"], "the task's starting belief"),
            "prior_noise": Filled(
                float(np.mean(sample.data.get("noise", task["start_sd"]))), "the task's noise"
            ),
        }

    if sample.categories is not None:
        raise InputError(
            f"x holds the labels {listed(sample.categories)}, but this observer needs numbers. "
            "Try observer=categorical or observer=transitions."
        )
    centre = float(np.median(sample.observed))
    spread = Filled(_robust_sd(sample.observed), "from the median distance to the median")
    if not spread.value:
        spread = Filled(abs(centre) or 1.0, "arbitrary, since the data are constant")
    noise = Filled(
        _robust_noise(sample.x.values.reshape(-1, sample.x.sizes[TRIAL])),
        "from the median step between trials",
    )
    if not noise.value:
        noise = Filled(spread.value, "arbitrary, since no sequence varies")
    if spread.value < noise.value:
        spread = Filled(noise.value, "as wide as the steps between trials suggest")
    return {
        "prior_mean": Filled(_rounded(centre, noise.value), "the median"),
        "prior_sd": spread._replace(value=_rounded(spread.value)),
        **dict.fromkeys(["noise", "prior_noise"], noise._replace(value=_rounded(noise.value))),
    }


def _classes(sample: _Sample) -> dict[str, Filled]:
    concentration = sample.given.get("concentration")
    if "classes" in sample.given or (isinstance(concentration, fixed) and np.iterable(concentration.value)):
        return {}
    if "classes" in sample.data.attrs:
        return {"classes": Filled(int(sample.data.attrs["classes"]), "the task's")}
    if sample.categories is not None:
        return {"classes": Filled(max(len(sample.categories), 2), f"for {listed(sample.categories)}")}
    classes = max(int(sample.observed.max()) + 1, 2)
    cure = "If the numbers are labels, list them, as in 'dataset.categories.x=[1,2,3]'"
    if classes > _MOST_CLASSES:
        raise InputError(
            f"The largest code in x would make {classes:,} classes. {cure}, or set observer.classes."
        )
    are_codes = np.isin(sample.observed, np.arange(classes)).all()
    if are_codes and (unseen := np.setdiff1d(np.arange(classes), sample.observed).tolist()):
        warnings.warn(f"Classes count from 0, and x never holds {listed(unseen)}. {cure}.", stacklevel=1)
    return {"classes": Filled(classes, f"for the codes 0 to {classes - 1}")}


def _rooms(sample: _Sample) -> dict[str, Filled]:
    task = sample.data.attrs
    return {"rooms": Filled(int(task["rooms"]), "the task's")} if "rooms" in task else {}


def _bandit(sample: _Sample) -> dict[str, Filled]:
    """The noise is left out, since a step between trials mostly shows a change of arm."""
    task, scales = sample.data.attrs, _gaussian(sample)
    scales.pop("noise", None)
    return scales | ({"arms": Filled(int(task["arms"]), "the task's")} if "arms" in task else {})


def _poisson(sample: _Sample) -> dict[str, Filled]:
    """Choose a prior whose mean is the data's overall intensity, counting at least one event."""
    exposure = sample.given.get("exposure")
    if isinstance(exposure, xr.DataArray):
        exposure = exposure.copy(data=encode(exposure)[0]).where(np.isfinite(sample.x)).mean().item()
    intensity = max(sample.observed.sum(), 1) / sample.observed.size / _typical(exposure)
    reason = "so that the prior's mean is the data's intensity"
    if "rate" in sample.given:
        return {"shape": Filled(_rounded(_typical(sample.given["rate"]) * intensity), reason)}
    rate = _typical(sample.given.get("shape")) / intensity
    return {"shape": Filled(1.0, "worth one event"), "rate": Filled(_rounded(rate), reason)}


def _typical(given: Any) -> float:
    """Reduce a setting that may be swept or absent to one positive number. `sp.observe` checks it later."""
    values = np.ravel(np.asarray(given.value if isinstance(given, fixed) else given, object))
    positive = [value for value in values if isinstance(value, int | float) and 0 < value < math.inf]
    return float(np.median(positive)) if positive else 1.0


def _rounded(value: float, scale: float | None = None) -> float:
    """Round to a few digits, so that the value that is printed is exactly the one used."""
    return round(float(value), _DIGITS - 1 - math.floor(math.log10(scale or value)))


_ESTIMATES: list[tuple[Model, Callable[[_Sample], dict[str, Filled]]]] = [
    (observers.gaussian, _gaussian),
    (observers.gaussian_unknown_variance, _gaussian),
    (observers.student_t, _gaussian),
    (observers.categorical, _classes),
    (observers.transitions, _classes),
    (observers.maze, _rooms),
    (observers.random_walk, _gaussian),
    (observers.restless_bandit, _bandit),
    (observers.hidden_markov, _classes),
    (observers.poisson, _poisson),
]


def _robust_sd(values: np.ndarray) -> float:
    """Estimate a Normal's sd despite outliers and ties. The result is 0 only if all values are equal."""
    return _normal_sd(values - np.median(values))


def _robust_noise(sequences: np.ndarray) -> float:
    """Estimate the noise about a mean that seldom jumps, from the steps within each row of trials."""
    rows, trials = np.nonzero(np.isfinite(sequences))
    steps = np.diff(sequences[rows, trials])[np.diff(rows) == 0]
    return _normal_sd(steps) / math.sqrt(2)


def _normal_sd(deviations: np.ndarray) -> float:
    if not deviations.size:
        return 0.0
    # Rounding makes ties of deviations that differ only by floating-point error.
    mantissas, exponents = np.frexp(np.abs(deviations))
    sizes, counts = np.unique(np.ldexp(mantissas.round(6), exponents), return_counts=True)
    # Parzen's mid-median interpolates between tied values, where the plain one would often be 0.
    median = np.interp(deviations.size / 2, counts.cumsum() - counts / 2, sizes)
    return float(median) * _SD_PER_MEDIAN_DEVIATION
