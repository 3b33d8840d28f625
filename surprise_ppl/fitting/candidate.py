"""An observer, a rule and a response model, with one name for each of their parameters."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr
from numpyro.distributions import Distribution

from surprise_ppl.data.names import TRIAL
from surprise_ppl.engines.model.reading import Model, parameters_of
from surprise_ppl.errors import InputError
from surprise_ppl.fitting.sheet import levels_of
from surprise_ppl.measures import MEASURES
from surprise_ppl.responses import Response
from surprise_ppl.responses.base import RESPONSE, limits
from surprise_ppl.rules import Rule

type Owner = Literal["rule", "observer", "response"]
_RESERVED = (TRIAL, RESPONSE, "chain", "draw")


class Address(NamedTuple):
    owner: Owner
    argument: str


@dataclass(frozen=True)
class Candidate:
    model: Model
    rule: Rule
    params: Mapping[str, Any]
    response: Response

    def __post_init__(self) -> None:
        if not isinstance(self.rule, Rule):
            raise InputError(f"`rule` must be a rule such as sp.rules.SMiLe(m=...), not {self.rule!r}.")
        if not isinstance(self.response, Response):
            raise InputError(
                f"`response` must be a response model such as sp.responses.Estimate(), not {self.response!r}."
            )
        if not isinstance(self.params, Mapping):
            raise InputError(f"`params` must map the model's arguments to values, not be {self.params!r}.")
        for name, prior in self.rule.parameters.items():
            if isinstance(prior, Distribution):
                low, high = self.rule.ranges()[name]
                if limits(prior)[0] < low or limits(prior)[1] > high:
                    raise InputError(
                        f"{self.rule.requirement(name)}, but its prior, a {type(prior).__name__}, allows "
                        f"other values. Try {'LogNormal' if np.isinf(high) else 'Beta'}."
                    )

    @property
    def _groups(self) -> dict[Owner, Mapping[str, Any]]:
        return {"rule": self.rule.parameters, "observer": self.params, "response": self.response.parameters}

    @property
    def addresses(self) -> dict[str, Address]:
        """By name, which has its owner as a prefix where it would clash."""
        taken = [*self.rule.parameters, *parameters_of(self.model, self.params), *self.response.parameters]
        return {
            f"{owner}_{name}" if taken.count(name) > 1 or name in _RESERVED else name: Address(owner, name)
            for owner, group in self._groups.items()
            for name in group
        }

    @property
    def values(self) -> dict[str, Any]:
        groups = self._groups
        return {name: groups[owner][argument] for name, (owner, argument) in self.addresses.items()}

    @property
    def priors(self) -> dict[str, Distribution]:
        return {name: value for name, value in self.values.items() if isinstance(value, Distribution)}

    def own_share(self, options: Mapping[str, Any], rivals: Iterable[Candidate]) -> dict[str, Any]:
        """The options of `fit`, without what they say of parameters that only its rivals have."""
        foreign = {name for rival in rivals for name in rival.addresses} - self.addresses.keys()
        return {
            key: {name: own for name, own in value.items() if name not in foreign}
            if key in ("pooling", "effects", "spreads") and isinstance(value, Mapping)
            else value
            for key, value in options.items()
        }

    def for_data(self, dataset: xr.Dataset) -> Candidate:
        """With the parameters that the data's labels call for, such as a slope for each level."""
        response = self.response.with_levels(lambda n: None if n in MEASURES else levels_of(dataset, n))
        return replace(self, response=response)

    def with_values(self, values: Mapping[str, Any]) -> Candidate:
        new: dict[Owner, dict[str, Any]] = {owner: {} for owner in self._groups}
        for name, (owner, argument) in self.addresses.items():
            if name in values:
                new[owner][argument] = values[name]
        return Candidate(
            self.model,
            replace(self.rule, **new["rule"]),
            {**self.params, **new["observer"]},
            self.response.with_parameters(new["response"]),
        )
