"""From a fitting job's settings to the arguments of `fit`."""

import inspect
from collections.abc import Mapping
from typing import Any

from numpyro.distributions import Distribution
from omegaconf import OmegaConf

from surprise_ppl import responses
from surprise_ppl.engines.model.reading import parameters_of
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.experiments.groups import CONF, call_target, require_known
from surprise_ppl.experiments.study.models import load_model
from surprise_ppl.experiments.study.priors import with_priors
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.fitting.observer import Candidate

_RESPONSES = {"estimate": responses.Estimate, "choice": responses.Choice, "linear": responses.Linear}


def fit_options(study: Study, sampler: Any, **chosen: Any) -> dict[str, Any]:
    known = ("method", "draws", "warmup", "chains", "target_accept", "tabulate")
    if not isinstance(sampler, dict) or sampler.keys() - set(known):
        raise InputError(f"job.sampler takes {', '.join(known)}, not {sampler!r}.")
    shared = {name: study.options[name] for name in ("engine", "reference", "seed")}
    return {**shared, **sampler, **chosen, "spreads": with_priors(chosen["spreads"], "job.spreads")}


def own_candidate(study: Study, response: Any) -> Candidate:
    """That of the `rule` and `observer` groups."""
    rule = call_target("rule", with_priors(study.settings["rule"], "rule"))
    return Candidate(study.request.model, rule, _params(study), _response(response))


def listed_candidates(study: Study, models: Any, priors: Any, response: Any) -> dict[str, Candidate]:
    """An entry names a rule, or maps `rule`, its parameters, `name`, `observer` and `response`."""
    if not (isinstance(models, list) and models):
        raise InputError(f"job.models must be a list, such as [smile,delta], not {models!r}.")
    candidates, known = {}, sorted(file.stem for file in (CONF / "rule").glob("*.yaml"))
    for entry in models:
        own = dict(with_priors(entry, "job.models")) if isinstance(entry, dict) else {"rule": entry}
        if (kind := own.pop("rule", None)) not in known:
            raise InputError(f"job.models: there is no rule {kind!r}. {suggest(kind, known)}")
        name, observer, changes = own.pop("name", None), own.pop("observer", {}), own.pop("response", {})
        if not all(isinstance(part, dict) for part in (observer, changes, response, priors)):
            raise InputError(
                "job.priors, job.response, and a model's `observer` and `response` must be mappings."
            )
        require_known("observer", observer, parameters_of(study.request.model), "the observer")
        defaults: Any = OmegaConf.to_container(OmegaConf.load(CONF / "rule" / f"{kind}.yaml"))
        usual = {key: prior for key, prior in with_priors(priors, "job.priors").items() if key in defaults}
        rule = call_target("rule", defaults | usual | own)
        if (name := str(name or type(rule).__name__)) in candidates:
            raise InputError(f"job.models has {name!r} twice. Give each a `name`.")
        shared = {} if changes.get("kind", response.get("kind")) != response.get("kind") else response
        candidates[name] = Candidate(
            study.request.model, rule, _params(study) | observer, _response(shared | changes)
        ).for_data(study.data)
    return candidates


def _params(study: Study) -> dict[str, Any]:
    observer = with_priors(study.settings["observer"], "observer")
    given = {**observer, **(observer.get("params") or {})}
    return {
        **study.params,
        **{name: value for name, value in given.items() if isinstance(value, Distribution)},
    }


def _response(settings: Any) -> responses.Response:
    if not isinstance(settings, Mapping):
        raise InputError(f"job.response must be a mapping. Write job.response.kind={settings}.")
    options = {
        key: value for key, value in with_priors(settings, "job.response").items() if value is not None
    }
    if ":" in str(kind := options.pop("kind", None)):
        return responses.Custom(load_model(kind, "job.response.kind")[0], **options)
    if kind not in list(_RESPONSES):
        raise InputError(
            f"job.response.kind can't be {kind!r}. {suggest(kind, [*_RESPONSES, 'FILE.py:NAME'])}"
        )
    known = [name for name in inspect.signature(_RESPONSES[kind]).parameters if not name.startswith("_")]
    for key in options.keys() - set(known):
        raise InputError(f"job.response.{key} is not a setting of kind={kind}. {suggest(key, known)}")
    if ":" in str(options.get("readout")):
        options["readout"] = load_model(options["readout"], "job.response.readout")[0]
    return _RESPONSES[kind](**options)
