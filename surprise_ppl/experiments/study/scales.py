"""Values for those arguments of a built-in observer that depend on the data's scale."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from surprise_ppl import observers
from surprise_ppl.data import encode
from surprise_ppl.data.names import TRIAL
from surprise_ppl.drivers.parameters import fixed
from surprise_ppl.engines.model.reading import Model, parameters_of
from surprise_ppl.errors import InputError, listed
from surprise_ppl.experiments.study import robust

_DIGITS = 4
_MOST_CLASSES = 256


class Filled(NamedTuple):
    value: Any
    reason: str


class _Evidence(NamedTuple):
    x: xr.DataArray  # as numbers
    categories: list[Any] | None
    given: Mapping[str, Any]  # by the user or by a column
    data: xr.Dataset

    @property
    def observed(self) -> np.ndarray:
        return self.x.values[np.isfinite(self.x.values)]


def omitted_scales(
    model: Model, data: xr.Dataset, columns: Mapping[str, xr.DataArray], params: Mapping[str, Any]
) -> dict[str, Filled]:
    """What neither the user nor a column gives. A user's own observer gets nothing."""
    if (estimate := next((how for known, how in _ESTIMATES if known is model), None)) is None:
        return {}
    codes, categories = encode(columns["x"])
    x = columns["x"].copy(data=codes.astype(float)).transpose(..., TRIAL)
    evidence = _Evidence(x, categories, {**columns, **params}, data)
    if not evidence.observed.size:
        raise InputError(f"Column {x.attrs.get('column', 'x')!r} has no finite values.")
    wanted = parameters_of(model).keys() - evidence.given.keys()
    return {name: scale for name, scale in estimate(evidence).items() if name in wanted}


def _gaussian(evidence: _Evidence) -> dict[str, Filled]:
    if "start_mean" in (task := evidence.data.attrs):
        return {
            "prior_mean": Filled(task["start_mean"], "the task's starting belief"),
            "prior_sd": Filled(task["start_sd"], "the task's starting belief"),
            "prior_noise": Filled(
                float(np.mean(evidence.data.get("noise", task["start_sd"]))), "the task's noise"
            ),
        }

    if evidence.categories is not None:
        raise InputError(
            f"x holds the labels {listed(evidence.categories)}, but this observer needs numbers. "
            "Try observer=categorical or observer=transitions."
        )
    centre = float(np.median(evidence.observed))
    spread = Filled(robust.spread(evidence.observed), "from the median distance to the median")
    if not spread.value:
        spread = Filled(abs(centre) or 1.0, "arbitrary, since the data are constant")
    noise = Filled(
        robust.noise(evidence.x.values.reshape(-1, evidence.x.sizes[TRIAL])),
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


def _classes(evidence: _Evidence) -> dict[str, Filled]:
    concentration = evidence.given.get("concentration")
    if "classes" in evidence.given or (isinstance(concentration, fixed) and np.iterable(concentration.value)):
        return {}
    if "classes" in evidence.data.attrs:
        return {"classes": Filled(int(evidence.data.attrs["classes"]), "the task's")}
    if evidence.categories is not None:
        return {"classes": Filled(max(len(evidence.categories), 2), f"for {listed(evidence.categories)}")}
    classes = max(int(evidence.observed.max()) + 1, 2)
    cure = "If the numbers are labels, list them, as in 'dataset.categories.x=[1,2,3]'"
    if classes > _MOST_CLASSES:
        raise InputError(
            f"The largest code in x would make {classes:,} classes. {cure}, or set observer.classes."
        )
    are_codes = np.isin(evidence.observed, np.arange(classes)).all()
    if are_codes and (unseen := np.setdiff1d(np.arange(classes), evidence.observed).tolist()):
        warnings.warn(f"Classes count from 0, and x never holds {listed(unseen)}. {cure}.", stacklevel=1)
    return {"classes": Filled(classes, f"for the codes 0 to {classes - 1}")}


def _rooms(evidence: _Evidence) -> dict[str, Filled]:
    task = evidence.data.attrs
    return {"rooms": Filled(int(task["rooms"]), "the task's")} if "rooms" in task else {}


def _poisson(evidence: _Evidence) -> dict[str, Filled]:
    """A prior whose mean is the data's overall intensity, counting at least one event."""
    exposure = evidence.given.get("exposure")
    if isinstance(exposure, xr.DataArray):
        exposure = exposure.copy(data=encode(exposure)[0]).where(np.isfinite(evidence.x)).mean().item()
    intensity = max(evidence.observed.sum(), 1) / evidence.observed.size / _typical(exposure)
    reason = "so that the prior's mean is the data's intensity"
    if "rate" in evidence.given:
        return {"shape": Filled(_rounded(_typical(evidence.given["rate"]) * intensity), reason)}
    rate = _typical(evidence.given.get("shape")) / intensity
    return {"shape": Filled(1.0, "worth one event"), "rate": Filled(_rounded(rate), reason)}


def _typical(given: Any) -> float:
    """One positive number for what may be swept or absent. `sp.observe` reports a value that is wrong."""
    values = np.ravel(np.asarray(given.value if isinstance(given, fixed) else given, object))
    positive = [value for value in values if isinstance(value, int | float) and 0 < value < math.inf]
    return float(np.median(positive)) if positive else 1.0


def _rounded(value: float, scale: float | None = None) -> float:
    """Short enough to print and to retype, so that the printed value is the one used."""
    return round(float(value), _DIGITS - 1 - math.floor(math.log10(scale or value)))


_ESTIMATES: list[tuple[Model, Callable[[_Evidence], dict[str, Filled]]]] = [
    (observers.gaussian, _gaussian),
    (observers.gaussian_unknown_variance, _gaussian),
    (observers.student_t, _gaussian),
    (observers.categorical, _classes),
    (observers.transitions, _classes),
    (observers.maze, _rooms),
    (observers.poisson, _poisson),
]
