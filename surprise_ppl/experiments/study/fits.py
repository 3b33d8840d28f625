"""What the jobs that fit share: their options, their progress bars, and the check on simulated responses."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import pandas as pd
import xarray as xr

from surprise_ppl import plot
from surprise_ppl.errors import InputError
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.saving import Writer
from surprise_ppl.experiments.study.priors import with_priors
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.fitting.candidate import Candidate
from surprise_ppl.fitting.learning_rates import learning_rates
from surprise_ppl.fitting.simulate import simulate
from surprise_ppl.fitting.threads import Progress
from surprise_ppl.responses import Choice, Estimate

_PEOPLE = "people"


def fit_options(study: Study, sampler: Any, **chosen: Any) -> dict[str, Any]:
    known = ("method", "draws", "warmup", "chains", "target_accept", "tabulate")
    if not isinstance(sampler, dict) or sampler.keys() - set(known):
        raise InputError(f"job.sampler takes {', '.join(known)}, not {sampler!r}.")
    shared = {name: study.options[name] for name in ("engine", "reference", "seed")}
    return {**shared, **sampler, **chosen, "spreads": with_priors(chosen["spreads"], "job.spreads")}


@contextmanager
def stages(title: str = "") -> Iterator[Progress]:
    """A bar for each stage in turn."""
    with ExitStack() as bars:
        shown = {"": bars.enter_context(terminal.working(f"{title}Compiling"))}

        def progress(stage: str, done: int, total: int) -> None:
            if stage not in shown:
                bars.close()
                shown.clear()
                shown[stage] = bars.enter_context(terminal.working(title + stage))
            shown[stage](done, total)

        yield progress


class Check:
    """People's responses beside those simulated at each fit's estimates."""

    def __init__(self, study: Study, options: Mapping[str, Any], change: str | None) -> None:
        if change is not None and change not in study.data:
            raise InputError(f"job.change names {change!r}, which is not a column of the data.")
        self._study, self._change, self._by = study, change, options["by"]
        self._options = {name: options[name] for name in ("by", "engine", "reference", "seed")}
        self._sources, self._responses = {_PEOPLE: study.data}, list[Any]()

    def add(self, name: str, candidate: Candidate, fit: xr.DataTree) -> None:
        if not fit.attrs["response_decides_outcome"]:
            with terminal.working("Simulating"):
                simulated = simulate(data=self._study.data, truth=fit, **vars(candidate), **self._options)
            self._sources[name] = simulated
            self._responses.append(candidate.response)

    def files(self) -> tuple[dict[str, Writer], dict[str, pd.DataFrame]]:
        """The figures and the tables."""
        if not self._responses:
            return {}, {}
        first, plan = self._responses[0], self._study.plan
        outcome = self._study.sample.columns.get(plan.program.observation_arguments[0])
        shown = outcome if isinstance(first, Estimate | Choice) else None
        figures = {"responses.png": lambda path: plot.plot_responses(self._sources, outcome=shown, path=path)}
        reports = self._study.data["response"]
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
        )
        tables = {
            f"learning_rate_{name}.tsv": rates[[name, f"{name}_se"]].to_dataframe().reset_index()
            for name in ("by_error", "by_change")
            if name in rates
        }
        return figures | {
            "learning_rates.png": lambda path: plot.plot_learning_rates(rates, path=path)
        }, tables


def summary_of(fit: xr.DataTree) -> pd.DataFrame:
    """A row for each element of each variable. Those of single subjects come last."""
    import arviz

    table = arviz.summary(fit, ci_prob=0.9, ci_kind="eti", round_to="none", kind=_kind(fit))
    table = table.rename(columns={"eti90_lb": "5%", "eti90_ub": "95%"}).rename_axis("parameter").reset_index()
    own = [name for name, values in fit["posterior"].data_vars.items() if fit.attrs["by"] in values.dims]
    table["of_a_subject"] = table["parameter"].str.partition("[")[0].isin(own)
    return table.sort_values("of_a_subject", kind="stable")


def _kind(fit: xr.DataTree) -> Any:
    return "all" if fit.attrs["method"] == "nuts" and fit["posterior"].sizes["chain"] > 1 else "stats"


def estimates_of(fit: xr.DataTree) -> pd.DataFrame:
    """A row for each subject, or for each sequence if a parameter varies within subjects."""
    identified = fit["diagnostics"]["identified"].to_dataset("parameter")
    flags = identified.rename({name: f"{name}_identified" for name in identified})
    return fit["estimates"].to_dataset().merge(flags).to_dataframe().reset_index()


def checks_of(fit: xr.DataTree) -> dict[str, Any]:
    """The worst of each diagnostic that the fit has."""
    found, checks = fit["diagnostics"], dict[str, Any]()
    if "r_hat" in found:
        checks["r_hat"], checks["ess_bulk"] = (
            float(found["r_hat"].max()),
            int(found["ess_bulk"].min().fillna(0)),
        )
        checks["divergences"] = int(found["divergences"])
    if "table_error" in found:
        checks["table_error"] = float(found["table_error"].max())
    return checks
