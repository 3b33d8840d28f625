"""The jobs of a sweep. Each runs over all the numeric axes that one program can."""

import copy
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import product
from typing import Any

import xarray as xr

from surprise_ppl.experiments.digests import digest
from surprise_ppl.experiments.groups import TARGET
from surprise_ppl.experiments.jobs import STANDALONE, Workplace
from surprise_ppl.experiments.mistakes import Mistake, first_line, reporting_mistakes
from surprise_ppl.experiments.study.datasets import read_dataset
from surprise_ppl.experiments.study.preparing import Reader, prepare
from surprise_ppl.experiments.study.priors import takes_priors
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.experiments.sweeps.axes import Number
from surprise_ppl.experiments.sweeps.fingerprint import fingerprint
from surprise_ppl.experiments.sweeps.job import Job
from surprise_ppl.experiments.sweeps.variants import Path, Variant, within

type _Attempt = Callable[[Mapping[str, Any]], Study | Workplace | str]

_SEEDS = {("seed",), ("dataset", "seed")}


def plan_jobs(variants: list[Variant], numbers: Mapping[str, list[Number]]) -> list[Job]:
    read, jobs = _remembering_reader(), dict[str, Job]()

    def attempt(settings: Mapping[str, Any]) -> Study | Workplace | str:
        return _or_why_not(lambda: prepare(settings, read))

    def job_of(name: str, labels: dict[str, Any], settings: dict[str, Any], overrides: list[str]) -> Job:
        job = _or_why_not(lambda: Job(name, labels, _folder(prepare(settings, read)), settings, overrides))
        return Job(name, labels, error=job) if isinstance(job, str) else job

    for variant in variants:
        for labels, settings in _fused(variant, numbers, attempt):
            name = _name(labels)
            if name in jobs and jobs[name].labels != labels:  # they differ only in what a name can't hold
                name += f",{digest(labels)}"
            if name not in jobs:
                jobs[name] = job_of(name, labels, settings, variant.overrides)
    return list(jobs.values())


def _or_why_not[Result](work: Callable[[], Result]) -> Result | str:
    """The result, or why there is none. The job itself gives the warnings."""
    try:
        with reporting_mistakes(), warnings.catch_warnings(action="ignore"):
            return work()
    except Mistake as mistake:
        return str(mistake)
    except Exception as error:  # Even a bug must leave the other jobs.
        return first_line(error)


def _remembering_reader() -> Reader:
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
    """The labels and the settings of each job."""
    numbers = {key: values for key, values in numbers.items() if variant.keeps(key)}
    firsts = {key: values[0] for key, values in numbers.items()}
    base = variant.settings(firsts)
    lists: dict[Path, list[Number]] = {}
    separate = {}
    for key, values in numbers.items():
        path, last = tuple(key.split(".")), variant.settings(firsts | {key: values[-1]})
        # More than itself, if other settings interpolate it. They must then move with it.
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


def _is_fusable(path: Path, ends: Mapping[Number, dict[str, Any]], attempt: _Attempt) -> bool:
    """Whether a list gives what its values give alone. It can't set a shape, an `if` or a filled scale."""
    alone = {value: study for value in ends if isinstance(study := attempt(ends[value]), Study)}
    if not alone:
        return True  # one failure says all that there is to say
    together = attempt(_with(ends[next(iter(alone))], {path: list(alone)}))
    return isinstance(together, Study) and all(
        (study.filled, study.plan.engine.name) == (together.filled, together.plan.engine.name)
        for study in alone.values()
    )


def _differences(one: Any, other: Any, path: Path = ()) -> Iterator[Path]:
    if isinstance(one, dict) and isinstance(other, dict):
        for key in one.keys() | other.keys():
            yield from _differences(one.get(key), other.get(key), (*path, key))
    elif repr(one) != repr(other):
        yield path


def _with(settings: Mapping[str, Any], changes: Mapping[Path, Any]) -> dict[str, Any]:
    changed = copy.deepcopy(dict(settings))
    for (*parents, key), value in changes.items():
        within(changed, parents)[key] = list(value)
    return changed


def _name(labels: Mapping[str, Any]) -> str:
    """That of the job's node in the DataTree."""
    return ",".join(f"{key}={value}" for key, value in labels.items()).replace("/", "|") or "all"


def _folder(study: Study | Workplace) -> str:
    if isinstance(study, Study):
        model, rule = study.settings["observer"]["model"], type(study.request.rule)
        words = [model.rpartition(":")[2], rule.__name__.lower()]
    else:
        words = study.settings["job"][TARGET].split(".")[-2:-1]
    return "-".join([*(re.sub(r"\W", "_", word)[:40] for word in words), fingerprint(study)])
