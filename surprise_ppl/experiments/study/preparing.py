"""From a job's settings to a Study."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import jax
import xarray as xr

from surprise_ppl import observers
from surprise_ppl.drivers.datasets import match_columns
from surprise_ppl.drivers.parameters import fixed
from surprise_ppl.drivers.plan import Request
from surprise_ppl.drivers.sequences import read_sequences
from surprise_ppl.engines.choice import EngineChoice, engine_choice
from surprise_ppl.engines.model.reading import Model, model_name, parameters_of
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.experiments.groups import GROUPS, call_target, keys_in, require_known
from surprise_ppl.experiments.jobs import STANDALONE, Workplace
from surprise_ppl.experiments.study.datasets import SEED, as_observed, read_dataset
from surprise_ppl.experiments.study.models import load_model
from surprise_ppl.experiments.study.priors import refuse_priors, takes_priors, with_medians
from surprise_ppl.experiments.study.scales import Filled, omitted_scales
from surprise_ppl.experiments.study.study import Study

type Reader = Callable[[Mapping[str, Any]], xr.Dataset]


def prepare(settings: Mapping[str, Any], read: Reader = read_dataset) -> Study | Workplace:
    _require_complete(settings)
    _check_options(settings)
    return Workplace(settings) if settings["job"].get(STANDALONE) else _study(settings, read)


def _study(settings: Mapping[str, Any], read: Reader) -> Study:
    model, address = load_model(settings["observer"].get("model"))
    if not takes_priors(settings["job"]):
        refuse_priors(settings)
    numeric = with_medians(settings) if takes_priors(settings["job"]) else settings
    params = _params(model, numeric["observer"])
    rule, engine = call_target("rule", numeric["rule"]), _engine(settings["engine"])
    dataset = dict(settings["dataset"])
    seeds = dataset[SEED] if isinstance(dataset.get(SEED), list) else []
    # The lowest seed stands for all, so that neither their order nor their grouping has any say.
    data = as_observed(read({**dataset, SEED: [min(seeds)]} if seeds else dataset), params)

    filled = {}
    if (reference := settings["reference"]) is None:
        reference = "prior" if model in (observers.gaussian_unknown_variance, observers.logistic) else "flat"
        if reference == "prior":
            filled["reference"] = Filled(reference, "under flat, this observer has no scaled likelihood")
    options = settings["outputs"], engine, reference, settings["units"], min(_as_list(settings[SEED]))
    scales = omitted_scales(model, data, _columns(Request.of(model, rule, params, *options), data), params)
    values = {name: scale.value for name, scale in scales.items()}
    filled |= {f"observer.{name}": scale for name, scale in scales.items()}
    with jax.enable_x64(True):
        request = Request.of(model, rule, params | values, *options)
        sample, plan, constants = read_sequences(request, data)
    if plan.engine.islands and isinstance(settings[SEED], list) and SEED not in data.variables:
        seeds = settings[SEED]

    if "path" in dataset:
        dataset["path"] = _absolute(dataset["path"])
    observer = {**settings["observer"], **values, "model": address}
    resolved = {**settings, "observer": observer, "dataset": dataset, "reference": reference}
    return Study(request, params | values, sample, plan, constants, seeds, filled, resolved)


def _require_complete(settings: Mapping[str, Any]) -> None:
    """Hydra accepts any key after a `+`, and any YAML file as a config."""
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
    """Types that a Python caller would not get wrong, but a command line may."""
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


def _columns(request: Request, data: xr.Dataset) -> dict[str, xr.DataArray]:
    columns = {argument: data[name] for argument, name in match_columns(request, data).items()}
    if not columns or (request.first_argument == "x" and "x" not in columns):
        raise InputError(
            f"No column feeds the observer's {request.first_argument!r}. Add "
            f"dataset.columns.{request.first_argument}=COLUMN, with one of {listed(data.data_vars)}."
        )
    return columns


def _params(model: Model, observer: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(nested := observer.get("params") or {}, dict):
        raise InputError(f"observer.params must map arguments to values, not be {nested!r}.")
    direct = {
        key: value for key, value in observer.items() if key not in ("model", "params") and value is not None
    }
    if twice := direct.keys() & nested.keys():
        raise InputError(f"{listed(sorted(twice))} is set under both observer and observer.params. Keep one.")
    given = direct | {key: value for key, value in nested.items() if value is not None}
    require_known("observer", given, parameters_of(model), f"the observer {model_name(model)}")
    if getattr(model, "__module__", None) == observers.__name__:
        for name, value in given.items():
            if isinstance(value, str | bool):
                raise InputError(f"observer.{name} must be a number, not {value!r}.")
    return {name: _held(name, value) for name, value in given.items()}


def _held(name: str, value: Any) -> Any:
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
