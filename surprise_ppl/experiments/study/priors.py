"""Priors as text: `LogNormal(-1.5, 1.5)` is that NumPyro distribution."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpyro.distributions as dist

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.fitting.population import Prior

_PRIOR = re.compile(r"\s*([A-Z]\w*)\s*\(.*", re.DOTALL)


def takes_priors(job: Mapping[str, Any]) -> bool:
    return "response" in job


def with_priors(settings: Any, key: str) -> Any:
    """The settings, with a distribution for each text that spells one."""
    if isinstance(settings, Mapping):
        return {name: with_priors(value, f"{key}.{name}") for name, value in settings.items()}
    return _read(settings, key) if isinstance(settings, str) and _PRIOR.fullmatch(settings) else settings


def refuse_priors(settings: Mapping[str, Any]) -> None:
    """For a job that fits nothing."""
    for group in ("rule", "observer"):
        for name, value in settings[group].items():
            if isinstance(value, str) and (prior := _PRIOR.fullmatch(value)) and prior[1] in dist.__all__:
                raise InputError(f"{group}.{name} is a prior. To fit it, add job=fit.")


def with_medians(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The rule and the observer with each prior's median, so that they can be checked as in any other job."""

    def median(value: Any, key: str) -> Any:
        if isinstance(value, Mapping):
            return {name: median(inner, f"{key}.{name}") for name, inner in value.items()}
        return float(Prior.of(key, value).natural(0.0)) if isinstance(value, dist.Distribution) else value

    with jax.enable_x64(True):
        return {group: median(with_priors(settings[group], group), group) for group in ("rule", "observer")}


def _read(text: str, key: str) -> dist.Distribution:
    name = text.partition("(")[0].strip()
    if name not in dist.__all__:
        raise InputError(f"{key}: NumPyro has no distribution {name!r}. {suggest(name, dist.__all__)}")
    try:
        call = ast.parse(text.strip(), mode="eval").body
        if not isinstance(call, ast.Call):
            raise SyntaxError
        arguments = [float(ast.literal_eval(argument)) for argument in call.args]
        keywords = {str(word.arg): float(ast.literal_eval(word.value)) for word in call.keywords}
    except SyntaxError, TypeError, ValueError:
        raise InputError(f"{key}: cannot read {text!r}. Write a prior as in 'LogNormal(-1.5,1.5)'.") from None
    try:
        with jax.enable_x64(True):
            return getattr(dist, name)(*arguments, **keywords, validate_args=True)
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{key}: {text} is not a valid prior: {str(error).rstrip('.')}.") from None
