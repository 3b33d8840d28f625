"""The check of a fit against responses simulated from it."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from surprise_ppl import plot
from surprise_ppl.errors import InputError
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.saving import Writer
from surprise_ppl.experiments.study.study import Study
from surprise_ppl.fitting.model_checks import learning_rates
from surprise_ppl.fitting.observer import Candidate
from surprise_ppl.fitting.simulate import simulate
from surprise_ppl.responses import Choice, Estimate

_PEOPLE = "people"


class Simulations:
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
        figures: dict[str, Writer] = {
            "responses.png": lambda path: plot.plot_responses(self._sources, outcome=shown, path=path)
        }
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
        figures["learning_rates.png"] = lambda path: plot.plot_learning_rates(rates, path=path)
        return figures, tables
