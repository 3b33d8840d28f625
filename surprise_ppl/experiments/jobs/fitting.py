"""The jobs that fit responses: fit, compare and recover."""

import inspect
import math
import pkgutil
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr
from numpyro.distributions import Distribution
from omegaconf import OmegaConf

from surprise_ppl import learner, plot, responses
from surprise_ppl.checks import JOB
from surprise_ppl.data.names import TRIAL
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.config import (
    ADDRESS_KEYS,
    CONF,
    CUSTOM,
    TARGET,
    is_address,
    options_of,
    require_known,
)
from surprise_ppl.experiments.folders import Writer
from surprise_ppl.experiments.loading import call_target, load_code, load_target, with_priors
from surprise_ppl.experiments.prepare import model_and_params
from surprise_ppl.experiments.results import load
from surprise_ppl.experiments.run import Outcome
from surprise_ppl.experiments.study import Study
from surprise_ppl.experiments.terminal import stages
from surprise_ppl.experiments.tracing import is_learner, parameters_of
from surprise_ppl.fitting.compare import MODEL, ranked, scores
from surprise_ppl.fitting.fit import fit
from surprise_ppl.fitting.model_checks import EFFECT_FIGURES, learning_rates, recover
from surprise_ppl.fitting.observer import Candidate, Responses
from surprise_ppl.fitting.simulate import simulate
from surprise_ppl.responses import Choice, Estimate
from surprise_ppl.rules import Bayes
from surprise_ppl.sampling.nuts import DrawsWarning, voiced

_PRINTED = ("elpd", "difference", "difference_se", "subjects_won", "pareto_k", "held_out_difference", "r_hat")
_SELECTION = (
    "Most frequent: {model}, in {frequency:.0%} of the population; protected exceedance {exceeds:.3f}."
)
_RESPONSES = {"estimate": responses.Estimate, "choice": responses.Choice, "linear": responses.Linear}
_PEOPLE = "people"


def run_fit(
    study: Study,
    response: Any,
    sampler: Any,
    pooling: Any,
    by: str | None,
    spreads: Any,
    effects: Any,
    holdout: Any,
    change: str | None,
    covariates: Any = None,
    group: str | None = None,
) -> Outcome:
    """Fit the parameters that have priors to the data's responses."""
    candidate = own_candidate(study, response)
    options = fit_options(
        study,
        sampler,
        pooling=pooling,
        by=by,
        spreads=spreads,
        effects=effects,
        covariates=covariates,
        holdout=holdout,
    )
    simulations = Simulations(study, by, change, group)
    with stages() as progress:
        result = fit(data=study.data, **candidate.keywords, **options, progress=progress)
    simulations.add(result.attrs["rule"], candidate, result)
    figures, tables = simulations.files()

    summary = summary_of(result)
    shared = summary[~summary["of_a_subject"]]
    columns = [name for name in ("parameter", "mean", "sd", "5%", "95%", "r_hat") if name in summary]
    owner, ranges = "rule" if candidate.owner == "rule" else "observer", learner.ranges(candidate.part)
    notes = [
        f"{name} is fixed at {value}. To fit it, give it a prior in quotes, as in "
        f"'{owner}.{name}={_example_prior(*ranges[name])}'."
        for name, value in learner.parameters(candidate.part).items()
        if isinstance(value, int | float)
    ]
    if "r_hat" in (mixing := worst_diagnostics(result)):
        notes.append(
            "Greatest R-hat {r_hat:.3f}, least bulk ESS {ess_bulk:,}, {divergences} divergences.".format(
                **mixing
            )
        )
    return Outcome(
        result,
        summary,
        (summary if shared.empty else shared)[columns],
        notes,
        {"parameters.png": lambda path: plot.plot_fit(result, path=path), **figures},
        {"estimates.tsv": estimates_of(result), **tables},
    )


def _example_prior(low: float, high: float) -> str:
    if math.isinf(high):
        return "Normal(0,2)" if math.isinf(low) else "LogNormal(-1.5,1.5)"
    return "Beta(2,2)" if (low, high) == (0, 1) else f"Uniform({low:g},{high:g})"


def run_compare(
    study: Study,
    models: Any,
    priors: Any,
    leave_out: str,
    response: Any,
    sampler: Any,
    pooling: Any,
    by: str | None,
    spreads: Any,
    effects: Any,
    holdout: Any,
    change: str | None,
    covariates: Any = None,
    group: str | None = None,
) -> Outcome:
    """Fit several models to the same responses, and rank them by cross-validation."""
    candidates = listed_candidates(study, models, priors, response)
    if len(candidates) < 2:
        raise InputError("job.models needs two or more models to compare.")
    JOB.one_of([TRIAL, *(dim for dim in study.sequence_dims if dim != by)], leave_out=leave_out)
    options = fit_options(
        study,
        sampler,
        pooling=pooling,
        by=by,
        spreads=spreads,
        effects=effects,
        covariates=covariates,
        holdout=holdout,
    )
    simulations, doubts = Simulations(study, by, change, group), []
    scored, mixing, estimates, parameters = {}, {}, {}, {}
    for name, candidate in candidates.items():  # A fit may be large, so only its summaries are kept.
        with stages(f"{name}: ") as progress, warnings.catch_warnings(action="ignore", category=DrawsWarning):
            own = candidate.own_options(options, candidates.values())
            result = fit(data=study.data, **candidate.keywords, **own, progress=progress)
        with terminal.working(f"{name}: Cross-validating"):
            scored[name], parameters[name] = scores(result, leave_out), summary_of(result)
        mixing[name], estimates[name] = worst_diagnostics(result), estimates_of(result)
        doubts += [f"{name}: {doubt}" for doubt in result.attrs["warnings"].splitlines()]
        simulations.add(name, candidate, result)
    comparison, more = ranked(scored)
    comparison.attrs["warnings"] = voiced([*doubts, *more])

    dim = comparison.attrs["by"]
    summary = comparison.drop_dims(dim).to_dataframe().join(pd.DataFrame.from_dict(mixing, orient="index"))
    subjects = comparison["subject_elpd"].to_pandas().T.assign(winner=comparison["winner"].values)
    shown = summary[[name for name in _PRINTED if name in summary]]
    shown["elpd"] = [round(elpd) if math.isfinite(elpd) else elpd for elpd in shown["elpd"]]
    figures, tables = simulations.files()
    tables["subjects.tsv"] = subjects.reset_index()
    for file, parts in (("estimates.tsv", estimates), ("parameters.tsv", parameters)):
        tables[file] = pd.concat(parts, names=[MODEL]).reset_index(MODEL)
    top = summary.loc[summary["frequency"].idxmax()]
    note = _SELECTION.format(model=top.name, frequency=top["frequency"], exceeds=top["protected_exceedance"])
    return Outcome(
        comparison,
        summary.reset_index(names=MODEL),
        shown.reset_index(names=MODEL),
        [note] if len(subjects) > 1 else [],
        {
            "comparison.png": lambda path: plot.plot_comparison(comparison, path=path),
            "model_selection.png": lambda path: plot.plot_model_selection(comparison, path=path),
            **figures,
        },
        tables,
    )


def run_recover(
    study: Study,
    models: Any,
    priors: Any,
    truth: Any,
    subjects: int | None,
    environment: str | None,
    interval: float,
    response: Any,
    sampler: Any,
    pooling: Any,
    by: str | None,
    spreads: Any,
    effects: Any = None,
    covariates: Any = None,
    studies: int = 1,
) -> Outcome:
    """Simulate responses on the data's sequences and fit them again, to see what the design can tell."""
    if models is None:
        own = own_candidate(study, response)
        candidates = {type(own.part).__name__: own}
    else:
        candidates = listed_candidates(study, models, priors, response)
    with stages() as progress:
        result = recover(
            study.model,
            study.data,
            rule={name: candidate.keywords for name, candidate in candidates.items()},
            response=next(iter(candidates.values())).response,
            truth=_truth(truth, candidates),
            subjects=subjects,
            studies=studies,
            environment=load_code(environment, "job.environment") if environment else None,
            interval=interval,
            progress=progress,
            **fit_options(
                study,
                sampler,
                pooling=pooling,
                by=by,
                spreads=spreads,
                effects=effects,
                covariates=covariates,
            ),
        )
    figures = ["scale", "correlation", "bias", "rmse", "coverage"]
    summary = result[figures].to_dataframe().dropna(subset="coverage").reset_index()
    subject_values = result[["truth", "estimate", "lower", "upper"]].to_dataframe().dropna().reset_index()
    tables, notes = {"subjects.tsv": subject_values}, []
    if "confusion" in result:
        tables["confusion.tsv"] = result["confusion"].to_dataset("winner").to_dataframe().reset_index()
        own_shares = (f"{name} {result['confusion'].loc[name, name].item():.0%}" for name in candidates)
        notes.append(f"Subjects best predicted by the model that made them: {', '.join(own_shares)}.")
    if "power" in result:
        tables["effects.tsv"] = result[[*EFFECT_FIGURES, "power"]].to_dataframe().dropna().reset_index()
        notes += [
            f"{model}: the interval of {effect} excludes 0 in {power:.0%} of {studies} studies."
            for (model, effect), power in result["power"].to_series().dropna().items()
        ]
    drawn = {"recovery.png": lambda path: plot.plot_recovery(result, path=path)}
    return Outcome(result, summary, summary, notes, drawn, tables)


def _truth(truth: Any, candidates: Any) -> Any:
    """Read `job.truth`, where the folder of a finished fit stands for its estimates."""
    if isinstance(truth, str):
        return load(truth)
    values = with_priors(truth, "job.truth")
    if not isinstance(values, dict):
        return values
    return {name: load(v) if name in candidates and isinstance(v, str) else v for name, v in values.items()}


def fit_options(study: Study, sampler: Any, **chosen: Any) -> dict[str, Any]:
    known = (
        "method",
        "draws",
        "warmup",
        "chains",
        "target_accept",
        "max_tree_depth",
        "tabulate",
        "checkpoint",
    )
    if not isinstance(sampler, dict) or sampler.keys() - set(known):
        raise InputError(f"job.sampler takes {', '.join(known)}, not {sampler!r}.")
    return {**study.keywords(), **sampler, **chosen, "spreads": with_priors(chosen["spreads"], "job.spreads")}


def own_candidate(study: Study, response: Any) -> Candidate:
    """Return the model that the `rule` and `observer` groups describe."""
    rule = call_target("rule", with_priors(study.settings["rule"], "rule"))
    return Candidate(study.model, rule, _params(study), _response(response))


class ListedModel(NamedTuple):
    """An entry of `job.models`, with its priors still as text."""

    name: Any
    rule: dict[str, Any]
    observer: dict[str, Any]  # The arguments that differ from those of the `observer` group.
    response: dict[str, Any]
    learner: dict[str, Any] | None = None  # These settings replace the whole `observer` group.


def listed_models(models: Any, priors: Any, response: Any) -> Iterator[ListedModel]:
    """Read `job.models`. An entry is a rule or a learner, or a mapping with one as `rule` or `learner`.

    A mapping may have a `name`, an `observer` and a `response`. Its other keys are the rule's or the
    learner's parameters, and `priors` stand in for those that it leaves out.
    """
    if not (isinstance(models, list) and models):
        raise InputError(f"job.models must be a list, such as [smile,delta], not {models!r}.")
    for entry in models:
        own = dict(entry) if isinstance(entry, dict) else {"rule": entry}
        name, observer, changes = own.pop("name", None), own.pop("observer", {}), own.pop("response", {})
        if not all(isinstance(part, dict) for part in (observer, changes, response, priors)):
            raise InputError(
                "job.priors, job.response, and a model's `observer` and `response` must be mappings."
            )
        code, defaults = _rule_or_learner(own.pop("rule", None) or own.pop("learner", None))
        usual = {key: prior for key, prior in priors.items() if key in inspect.signature(code).parameters}
        shared = {} if changes.get("kind", response.get("kind")) != response.get("kind") else response
        if is_learner(code):
            yield ListedModel(name, {}, {}, shared | changes, defaults | usual | observer | own)
        else:
            yield ListedModel(name, defaults | usual | own, observer, shared | changes)


def _rule_or_learner(kind: Any) -> tuple[Any, dict[str, Any]]:
    """Return the class that an entry of `job.models` names, and the settings of its config."""
    if is_address(kind):
        code = load_target("rule", kind)
        return code, {"model" if is_learner(code) else TARGET: kind}
    known: dict[str, Any] = {}
    for group, key in ADDRESS_KEYS.items():
        for option in (option for option in options_of(group) if option != CUSTOM):
            settings: Any = OmegaConf.to_container(OmegaConf.load(CONF / group / f"{option}.yaml"))
            code = pkgutil.resolve_name(settings[key])
            if group == "rule" or is_learner(code):
                known[option] = code, settings
    if kind not in list(known):
        hint = suggest(kind, [*known, "FILE.py:NAME"])
        raise InputError(f"job.models: there is no rule {kind!r}, and no such learner. {hint}")
    return known[kind]


def listed_candidates(study: Study, models: Any, priors: Any, response: Any) -> dict[str, Candidate]:
    candidates = {}
    with_priors(priors, "job.priors")  # A mistake in one of these is reported under its own key.
    for entry in listed_models(models, priors, response):
        if entry.learner:
            code = load_code(entry.learner["model"], "job.models")
            model, params = model_and_params(code, with_priors(entry.learner, "job.models"))
            candidate = Candidate(model, Bayes(), params, _response(entry.response))
        elif isinstance(study.model, learner.Learner):
            raise InputError(
                "job.models has a rule, which needs a NumPyro `observer`. List learners beside it."
            )
        else:
            require_known("observer", entry.observer, parameters_of(study.model), "the observer")
            rule = call_target("rule", with_priors(entry.rule, "job.models"))
            params = _params(study) | with_priors(entry.observer, "job.models.observer")
            candidate = Candidate(study.model, rule, params, _response(entry.response))
        if (name := str(entry.name or type(candidate.part).__name__)) in candidates:
            raise InputError(f"job.models has {name!r} twice. Give each a `name`.")
        candidates[name] = candidate.for_data(study.data)
    return candidates


def _params(study: Study) -> dict[str, Any]:
    observer = with_priors(study.settings["observer"], "observer")
    given = {**observer, **(observer.get("params") or {})}
    return {
        **study.options["params"],
        **{name: value for name, value in given.items() if isinstance(value, Distribution)},
    }


def _response(settings: Any) -> Responses:
    """Entries that have a `kind` of their own are the models of several variables."""
    if not isinstance(settings, Mapping):
        raise InputError(f"job.response must be a mapping. Write job.response.kind={settings}.")
    several = {name: own for name, own in settings.items() if isinstance(own, Mapping) and "kind" in own}
    if not several:
        return _response_model(settings)
    for key in settings.keys() - {*several, "kind"}:
        raise InputError(
            f"job.response has several variables, so {key!r} must go under one, or have a `kind`."
        )
    return {name: _response_model(own) for name, own in several.items()}


def _response_model(settings: Mapping[str, Any]) -> responses.Response:
    options = {
        key: value for key, value in with_priors(settings, "job.response").items() if value is not None
    }
    if ":" in str(kind := options.pop("kind", None)):
        return responses.Custom(load_code(kind, "job.response.kind"), **options)
    if kind not in list(_RESPONSES):
        raise InputError(
            f"job.response.kind can't be {kind!r}. {suggest(kind, [*_RESPONSES, 'FILE.py:NAME'])}"
        )
    known = [name for name in inspect.signature(_RESPONSES[kind]).parameters if not name.startswith("_")]
    for key in options.keys() - set(known):
        raise InputError(f"job.response.{key} is not a setting of kind={kind}. {suggest(key, known)}")
    if ":" in str(options.get("readout")):
        options["readout"] = load_code(options["readout"], "job.response.readout")
    if given := options.get("predictors"):
        key, each = "job.response.predictors", given if isinstance(given, list) else [given]
        options["predictors"] = [load_code(one, key) if is_address(one) else one for one in each]
    return _RESPONSES[kind](**options)


def summary_of(fit: xr.DataTree) -> pd.DataFrame:
    """Summarise the posterior in a row for each element of each variable, with single subjects last."""
    import arviz

    table = arviz.summary(fit, ci_prob=0.9, ci_kind="eti", round_to="none", kind=_kind(fit))
    table = table.rename(columns={"eti90_lb": "5%", "eti90_ub": "95%"}).rename_axis("parameter").reset_index()
    own = [name for name, values in fit["posterior"].data_vars.items() if fit.attrs["by"] in values.dims]
    table["of_a_subject"] = table["parameter"].str.partition("[")[0].isin(own)
    return table.sort_values("of_a_subject", kind="stable")


def _kind(fit: xr.DataTree) -> Any:
    return "all" if fit.attrs["method"] == "nuts" and fit["posterior"].sizes["chain"] > 1 else "stats"


def estimates_of(fit: xr.DataTree) -> pd.DataFrame:
    """Tabulate the estimates for each subject, or for each sequence if a parameter varies within subjects."""
    identified = fit["diagnostics"].to_dataset()["identified"].to_dataset("parameter")
    flags = identified.rename({name: f"{name}_identified" for name in identified})
    return fit["estimates"].to_dataset().merge(flags).to_dataframe().reset_index()


def worst_diagnostics(fit: xr.DataTree) -> dict[str, Any]:
    """Return the worst value of each diagnostic that the fit has."""
    found, checks = fit["diagnostics"], dict[str, Any]()
    if "r_hat" in found:
        checks["r_hat"] = float(found["r_hat"].max())
        checks["ess_bulk"] = int(found["ess_bulk"].min().fillna(0))
        checks["divergences"] = int(found["divergences"])
    if "table_error" in found:
        checks["table_error"] = float(found["table_error"].max())
    return checks


class Simulations:
    """People's responses beside those simulated at each fit's estimates."""

    def __init__(self, study: Study, by: Any, change: str | None, group: str | None) -> None:
        for key, name in (("change", change), ("group", group)):
            if name is not None and name not in study.data:
                raise InputError(f"job.{key} names {name!r}, which is not a column of the data.")
        self._study, self._change, self._group, self._by = study, change, group, by
        self._options = {**study.keywords(), "by": by}
        self._sources, self._responses = {_PEOPLE: study.data}, list[Any]()

    def add(self, name: str, candidate: Candidate, fit: xr.DataTree) -> None:
        if not fit.attrs["response_decides_outcome"]:
            options: Any = self._options | ({"engine": "auto"} if candidate.owner == "learner" else {})
            try:
                with terminal.working("Simulating"):
                    simulated = simulate(data=self._study.data, truth=fit, **candidate.keywords, **options)
            except InputError as error:  # The fit is worth keeping without its figures.
                voiced([f"{name} is left out of the figures of responses. {error}"])
                return
            self._sources[name] = simulated
            self._responses.append(next(iter(candidate.responses.items())))

    def files(self) -> tuple[dict[str, Writer], dict[str, pd.DataFrame]]:
        """Return the figures and the tables, by file name."""
        if not self._responses:
            return {}, {}
        (variable, first), outcome = self._responses[0], self._study.traced.outcome_column
        shown = outcome if isinstance(first, Estimate | Choice) else None
        figures: dict[str, Writer] = {
            "responses.png": lambda path: plot.plot_responses(
                self._sources, outcome=shown, response=variable, path=path
            )
        }
        reports = self._study.data[variable]
        in_a_row = (reports.notnull() & reports.shift(trial=1).notnull()).any()
        if not (
            isinstance(first, Estimate)
            and outcome
            and self._study.data[outcome].ndim <= reports.ndim
            and in_a_row
        ):
            return figures, {}
        rates = learning_rates(
            self._sources,
            timing=first.timing,
            outcome=outcome,
            change=self._change,
            period=first.period,
            by=self._by,
            group=self._group,
            response=variable,
        )
        tables = {
            f"learning_rate_{name}.tsv": rates[[name, f"{name}_se"]].to_dataframe().reset_index()
            for name in ("by_error", "by_change")
            if name in rates
        }
        figures["learning_rates.png"] = lambda path: plot.plot_learning_rates(rates, path=path)
        return figures, tables
