"""Planning a sweep: from its overrides to axes, from the axes to variants of the config, and on to jobs.

A variant is one combination of the axes that are not numbers. Its numeric axes are fused into one job
wherever a single compiled program can run over them.
"""

import copy
import inspect
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import xarray as xr
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString, RangeSweep
from omegaconf import DictConfig, OmegaConf

from surprise_ppl.errors import InputError
from surprise_ppl.experiments.config import (
    ADDRESS_KEYS,
    CONF,
    CUSTOM,
    GROUPS,
    OF_A_LEARNER,
    TARGET,
    digest,
    keys_in,
    refuse_overrides,
)
from surprise_ppl.experiments.fingerprint import fingerprint
from surprise_ppl.experiments.loading import load_code, load_target, takes_priors
from surprise_ppl.experiments.mistakes import Mistake, first_line, reporting_mistakes
from surprise_ppl.experiments.prepare import Reader, prepare
from surprise_ppl.experiments.results import Job
from surprise_ppl.experiments.study import STANDALONE, Study, Workplace, read_dataset
from surprise_ppl.experiments.tracing import is_learner, settings_of
from surprise_ppl.learner import Learner

type Number = int | float
type KeyPath = tuple[Any, ...]  # It locates a setting, such as ("rule", "m").
type _Attempt = Callable[[Mapping[str, Any]], Study | Workplace | str]
_SEEDS = {("seed",), ("dataset", "seed")}


class Choice(NamedTuple):
    """One value on an axis."""

    label: Any
    override: str


class Axes(NamedTuple):
    """A sweep's overrides, by key."""

    choices: dict[str, list[Choice]]  # A key that is not swept has a single choice.
    numbers: dict[str, list[Number]]  # These axes may be fused. `choices` has their first values.


def read_axes(words: Iterable[str], loader: ConfigLoader) -> Axes:
    axes = Axes({}, {})
    parsed = OverridesParser.create(config_loader=loader).parse_overrides(list(words))
    for key, override in {override.key_or_group: override for override in parsed}.items():
        if not override.is_sweep_override():
            axes.choices[key] = [Choice(None, str(override.input_line))]
            continue
        values = _values(override)
        if all(type(value) in (int, float) for value in values):
            values = list(dict.fromkeys(values))
            if key in ("seed", "dataset.seed") or key.startswith(("rule.", "observer.")):
                axes.numbers[key], values = values, values[:1]
            spellings = list(map(repr, values))
        else:
            distinct = dict(zip(override.sweep_string_iterator(), override.sweep_iterator(), strict=True))
            spellings, values = list(distinct), [_label(*pair) for pair in distinct.items()]
        axes.choices[key] = [
            Choice(None if key in axes.numbers else value, f"{override.get_key_element()}={spelling}")
            for value, spelling in zip(values, spellings, strict=True)
        ]
    return axes


def _label(spelling: str, value: Any) -> str:
    """Return the value as text, without Hydra's quotes and escapes."""
    return value.text if isinstance(value, QuotedString) else value if isinstance(value, str) else spelling


def _values(override: Override) -> list[Any]:
    key, sweep = override.key_or_group, override.value()
    if not override.is_discrete_sweep():
        raise InputError(
            f"An interval has no values. Write '{key}=linspace(FIRST,LAST,COUNT)', or geomspace or range."
        )
    if isinstance(sweep, RangeSweep) and not sweep.step:
        raise InputError(f"The range of {key} needs a step other than 0.")
    if isinstance(sweep, RangeSweep) and not isinstance(sweep.range(), range):
        # Count in decimals, since Hydra's own steps give 0.30000000000000004 and can pass the end.
        start, stop, step = (Decimal(str(value)) for value in (sweep.start, sweep.stop, sweep.step))
        steps = math.ceil((stop - start) / step)
        values: list[Any] = [float(start + step * taken) for taken in range(steps)]
    else:
        values = list(override.sweep_iterator())
    if not values:
        raise InputError(f"The sweep of {key} has no values.")
    return values


@dataclass
class Variant:
    """The config for one combination of choices."""

    labels: dict[str, Any]  # It has the value of each swept key.
    overrides: list[str]
    config: DictConfig
    options: Mapping[str, str]  # It has the option chosen in each group.
    unused: set[KeyPath] = field(default_factory=set)  # These settings are meant for other variants.
    has_learner: bool = False  # Every rule and engine then gives the same job.

    def settings(self, numbers: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings with these numbers set and interpolations resolved."""
        for key, value in numbers.items():
            OmegaConf.update(self.config, key, value, force_add=True)
        settings: Any = OmegaConf.to_container(self.config, resolve=True, throw_on_missing=True)
        for *parents, key in self.unused:
            within(settings, parents).pop(key, None)
        return settings | OF_A_LEARNER if self.has_learner else settings

    def keeps(self, key: str) -> bool:
        path = tuple(key.split("."))
        if self.has_learner and path[0] in OF_A_LEARNER:
            return False
        return not any(path[: len(unused)] == unused for unused in self.unused)


def within(settings: Any, path: Any) -> Any:
    for key in path:
        settings = settings[key]
    return settings


def variants_of(axes: Axes, master: DictConfig, loader: ConfigLoader) -> list[Variant]:
    variants = []
    for choices in product(*axes.choices.values()):
        overrides = [choice.override for choice in choices]
        config = loader.load_sweep_config(master, overrides)
        HydraConfig.instance().set_config(config)  # Interpolations of ${hydra:...} need it.
        labels = {key: c.label for key, c in zip(axes.choices, choices, strict=True) if c.label is not None}
        task = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        variants.append(Variant(labels, overrides, task, dict(config.hydra.runtime.choices)))
    _restore_built_in_addresses(variants)
    for variant in variants:
        with suppress(InputError):  # Its job reports it.
            variant.has_learner = is_learner(_observer_of(variant))
    if all(variant.has_learner for variant in variants):
        refuse_overrides(variants[0].overrides, OF_A_LEARNER, "a learner. Leave it out")
    _mark_unused(variants)
    return variants


def _observer_of(variant: Variant) -> Any:
    return load_code(OmegaConf.select(variant.config, "observer.model"), "observer.model")


def _restore_built_in_addresses(variants: list[Variant]) -> None:
    """Where `custom` is among a group's options, keep an address such as `observer.model` for it alone."""
    for group, key in ADDRESS_KEYS.items():
        if any(variant.options.get(group) == CUSTOM for variant in variants):
            for variant in variants:
                if (name := variant.options.get(group)) != CUSTOM and keys_in(f"{group}/{name}"):
                    variant.config[group][key] = getattr(OmegaConf.load(CONF / f"{group}/{name}.yaml"), key)
                    variant.labels.pop(f"{group}.{key}", None)


def _mark_unused(variants: list[Variant]) -> None:
    """Mark the settings that only other variants take. One that none takes stays, and is then reported."""
    for group in GROUPS:
        taken = [_keys_taken(variant, group) for variant in variants]
        for variant, own in zip(variants, taken, strict=True):
            for path in _paths(variant.config.get(group), group) if own is not None else ():
                if path[-1] not in (own or ()) and any(keys is None or path[-1] in keys for keys in taken):
                    variant.unused.add(path)
    for variant in variants:
        variant.labels = {key: value for key, value in variant.labels.items() if variant.keeps(key)}


def _paths(settings: Any, group: str) -> Iterator[KeyPath]:
    for key in settings if isinstance(settings, DictConfig) else ():
        if (group, key) == ("observer", "params"):
            yield from ((group, key, path[-1]) for path in _paths(settings.params, ""))
        else:
            yield group, key


def _keys_taken(variant: Variant, group: str) -> set[str] | None:
    """Return the keys that the variant's option takes, or None for a user's YAML file or code that fails."""
    option = variant.options.get(group)
    try:
        if group == "observer":
            return {"model", *settings_of(_observer_of(variant))}
        if option == CUSTOM:
            target = load_target(group, OmegaConf.select(variant.config, f"{group}.{TARGET}"))
            return {TARGET, *inspect.signature(target).parameters}
    except InputError:
        return None
    return set(keys_in(f"{group}/{option}")) or None


def plan_jobs(variants: list[Variant], numbers: Mapping[str, list[Number]]) -> list[Job]:
    read, jobs = _caching_reader(), dict[str, Job]()

    def attempt(settings: Mapping[str, Any]) -> Study | Workplace | str:
        return _result_or_message(lambda: prepare(settings, read))

    def job_of(name: str, labels: dict[str, Any], settings: dict[str, Any], overrides: list[str]) -> Job:
        job = _result_or_message(
            lambda: Job(name, labels, _folder(prepare(settings, read)), settings, overrides)
        )
        return Job(name, labels, error=job) if isinstance(job, str) else job

    for variant in variants:
        for labels, settings in _fused(variant, numbers, attempt):
            name = _name(labels)
            if name in jobs and jobs[name].labels != labels:  # Their labels differ only in "/" and "|".
                name += f",{digest(labels)}"
            if name not in jobs:
                jobs[name] = job_of(name, labels, settings, variant.overrides)
    return list(jobs.values())


def _result_or_message[Result](work: Callable[[], Result]) -> Result | str:
    """Return the result, or the error's message. Warnings are left for the job itself to give."""
    try:
        with reporting_mistakes(), warnings.catch_warnings(action="ignore"):
            return work()
    except Mistake as mistake:
        return str(mistake)
    except Exception as error:  # Even a bug must leave the other jobs.
        return first_line(error)


def _caching_reader() -> Reader:
    datasets: dict[str, Mapping[str, Any]] = {}

    @lru_cache(maxsize=8)
    def read(key: str) -> xr.Dataset:
        return read_dataset(datasets[key])

    def remembered(dataset: Mapping[str, Any]) -> xr.Dataset:
        datasets[key := json.dumps(dataset, default=repr)] = dataset
        return read(key)

    return remembered


def _fused(
    variant: Variant, numbers: Mapping[str, list[Number]], attempt: _Attempt
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield the labels and the settings of each of the variant's jobs."""
    numbers = {key: values for key, values in numbers.items() if variant.keeps(key)}
    firsts = {key: values[0] for key, values in numbers.items()}
    base = variant.settings(firsts)
    lists: dict[KeyPath, list[Number]] = {}
    separate = {}
    for key, values in numbers.items():
        path, last = tuple(key.split(".")), variant.settings(firsts | {key: values[-1]})
        # Settings that interpolate this one must change with it.
        reach = set(_differences(base, last)) | {path}
        ends = {values[0]: base, values[-1]: last}
        fusable = not (base["job"].get(STANDALONE) or takes_priors(base["job"])) and (
            reach <= _SEEDS or (reach == {path} and _is_fusable(path, ends, attempt))
        )
        if fusable:
            lists |= dict.fromkeys(reach, values)
        else:
            separate[key] = values
    for values_here in product(*separate.values()):
        here = dict(zip(separate, values_here, strict=True))
        yield dict(sorted((variant.labels | here).items())), _with(variant.settings(firsts | here), lists)


def _is_fusable(path: KeyPath, ends: Mapping[Number, dict[str, Any]], attempt: _Attempt) -> bool:
    """Whether a list gives what its values give alone, as it can't for a shape, an `if` or a scale."""
    alone = {value: study for value in ends if isinstance(study := attempt(ends[value]), Study)}
    if not alone:
        return True  # Both ends fail, so one job is enough to report that.
    together = attempt(_with(ends[next(iter(alone))], {path: list(alone)}))
    return isinstance(together, Study) and all(
        (study.filled, study.traced.engine) == (together.filled, together.traced.engine)
        and together.traced.swept_count > study.traced.swept_count  # An option takes a list as one value.
        for study in alone.values()
    )


def _differences(one: Any, other: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    if isinstance(one, dict) and isinstance(other, dict):
        for key in one.keys() | other.keys():
            yield from _differences(one.get(key), other.get(key), (*path, key))
    elif repr(one) != repr(other):
        yield path


def _with(settings: Mapping[str, Any], changes: Mapping[KeyPath, Any]) -> dict[str, Any]:
    changed = copy.deepcopy(dict(settings))
    for (*parents, key), value in changes.items():
        within(changed, parents)[key] = list(value)
    return changed


def _name(labels: Mapping[str, Any]) -> str:
    """Return the name of the job's node in the DataTree."""
    return ",".join(f"{key}={value}" for key, value in labels.items()).replace("/", "|") or "all"


def _folder(study: Study | Workplace) -> str:
    if isinstance(study, Study):
        model, rule = study.settings["observer"]["model"], type(study.options["rule"])
        words = [model.rpartition(":")[2], *[rule.__name__.lower()] * (not isinstance(study.model, Learner))]
    else:
        words = study.settings["job"][TARGET].split(".")[-2:-1]
    return "-".join([*(re.sub(r"\W", "_", word)[:40] for word in words), fingerprint(study)])
