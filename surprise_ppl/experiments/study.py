"""What every job starts from: the observer, its data and the rule, with nothing left unset."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from surprise_ppl import observers
from surprise_ppl.drivers.datasets import match_columns
from surprise_ppl.drivers.observe import observe
from surprise_ppl.drivers.parameters import fixed
from surprise_ppl.drivers.plan import Request
from surprise_ppl.engines.model.reading import Model, model_name, parameters_of
from surprise_ppl.errors import InputError, listed
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.groups import call_target, require_known
from surprise_ppl.experiments.models import load_model
from surprise_ppl.experiments.scales import Filled, omitted_scales
from surprise_ppl.rules import Rule


@dataclass(frozen=True)
class Study:
    model: Model
    data: xr.Dataset
    rule: Rule
    params: Mapping[str, Any]
    filled: Mapping[str, Filled]  # by the key that would have set each
    settings: Mapping[str, Any]  # which give the same study again, with nothing to fill

    def observe(self, **changes: Any) -> xr.Dataset:
        """`sp.observe` with a progress bar. `changes` replace its keyword arguments."""
        options = {key: self.settings[key] for key in ("outputs", "engine", "reference", "units")}
        seed = self.settings["seed"]
        options |= {
            "rule": self.rule,
            "params": self.params,
            "seed": seed[0] if isinstance(seed, list) else seed,
        }
        options |= changes
        with terminal.working(type(options["rule"]).__name__) as progress:
            return observe(self.model, self.data, progress=progress, **options)


def prepare(settings: Mapping[str, Any]) -> Study:
    _check_options(settings)
    model, address = load_model(settings["observer"].get("model"))
    params = _params(model, settings["observer"])
    rule = call_target("rule", settings["rule"])
    dataset = dict(settings["dataset"])
    with terminal.working("Reading"):
        data = call_target("dataset", dataset)
    if "task" in data.attrs:
        # An observer may believe other than what is true of the task.
        data = data.rename({name: f"true_{name}" for name in params if name in data.data_vars})

    filled = {}
    if (reference := settings["reference"]) is None:
        reference = "prior" if model in (observers.gaussian_unknown_variance, observers.logistic) else "flat"
        if reference == "prior":
            filled["reference"] = Filled(reference, "under flat, this observer has no scaled likelihood")
    request = Request.of(
        model, rule, params, settings["outputs"], settings["engine"], reference, settings["units"]
    )
    columns = {argument: data[name] for argument, name in match_columns(request, data).items()}
    if not columns or (request.first_argument == "x" and "x" not in columns):
        raise InputError(
            f"No column feeds the observer's {request.first_argument!r}. Add "
            f"dataset.columns.{request.first_argument}=COLUMN, with one of {listed(data.data_vars)}."
        )
    scales = omitted_scales(model, data, columns, params)
    values = {name: scale.value for name, scale in scales.items()}
    filled |= {f"observer.{name}": scale for name, scale in scales.items()}

    if "path" in dataset:
        dataset["path"] = _absolute(dataset["path"])
    observer = {**settings["observer"], **values, "model": address}
    resolved = {**settings, "observer": observer, "dataset": dataset, "reference": reference}
    return Study(model, data, rule, params | values, filled, resolved)


def _check_options(settings: Mapping[str, Any]) -> None:
    """Types that a Python caller would not get wrong, but a command line may."""
    seeds, outputs = settings["seed"], settings["outputs"]
    if not all(type(seed) is int and seed >= 0 for seed in _as_list(seeds) or [None]):
        raise InputError(f"seed must be a whole number, 0 or more, or a list of them, not {seeds!r}.")
    if outputs is not None and not all(isinstance(name, str) for name in _as_list(outputs)):
        raise InputError(f"outputs must be a name or a list of names, not {outputs!r}.")
    if not isinstance(settings["engine"], str):
        raise InputError(f"engine must be a name, not {settings['engine']!r}.")
    for name, value in settings["save"].items():
        if not isinstance(value, bool):
            raise InputError(f"save.{name} must be true or false, not {value!r}.")
    paths = settings["dataset"].get("path", "")
    if not all(isinstance(path, str) for path in _as_list(paths)):
        raise InputError(f"dataset.path must be a path or a list of paths, not {paths!r}.")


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
