"""SMiLe against the delta rule on the Gaussian task, across m and the hazard."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from surprise_ppl import observers
from surprise_ppl.drivers.observe import observe
from surprise_ppl.drivers.summarise import summarise
from surprise_ppl.experiments import terminal
from surprise_ppl.experiments.claims import Finding, Interval, across, whether
from surprise_ppl.experiments.seeds import Seeds, in_groups
from surprise_ppl.rules import ChangePoint, Delta, Rule, SMiLe, VariationalSMiLe
from surprise_ppl.tasks import gaussian_jumps

_TRIALS_AT_ONCE = 2**22
_EXAMPLE_TRIALS = 150
_EXACT = 1e-8
_SD_OF_MEANS = 40 / 12**0.5  # of Uniform(−20, 20)
_NEAR_BAYES = 1.1  # a ratio of RMSEs. The poster names none


def compare(
    trials: int, noise: float, hazards: list[float], ms: list[float], rates: int, seeds: Seeds
) -> xr.Dataset:
    """Each seed's RMSE of the belief's mean after the update."""

    def rmse(rule: Rule, hazard: float, among: range) -> xr.DataArray:
        groups = in_groups(among, trials, _TRIALS_AT_ONCE)
        tasks = (gaussian_jumps(trials, hazard=hazard, noise=noise, seed=group) for group in groups)
        return xr.concat([_rmse(task, rule) for task in tasks], "seed")

    rows = []
    with terminal.working("Hazards") as progress:
        for hazard in hazards:
            tuned_m, variational_m = (
                float(rmse(rule(ms), hazard, seeds.tuning).mean("seed").idxmin("m"))
                for rule in (SMiLe, VariationalSMiLe)
            )
            row = {
                "smile": rmse(SMiLe(ms), hazard, seeds.scored),
                "delta": rmse(Delta(np.arange(1, rates + 1) / rates), hazard, seeds.scored),
                "variational": rmse(VariationalSMiLe(variational_m), hazard, seeds.scored),
                "change_point": rmse(ChangePoint(hazard), hazard, seeds.scored),
                "tuned_m": tuned_m,
                "variational_m": variational_m,
            }
            rows.append(xr.Dataset(row, {"hazard": hazard}))
            progress(len(rows), len(hazards))
    result = xr.concat(rows, "hazard")
    # The claim is about every rate, so the delta rule gets the one that is best on the scored seeds.
    best_rate = result.delta.mean("seed").idxmin("rate")
    return result.assign(
        best_rate=best_rate,
        best_delta=result.delta.sel(rate=best_rate).drop_vars("rate"),
        tuned=result.smile.sel(m=result.tuned_m).drop_vars("m"),
    )


def _prior(task: xr.Dataset, rule: Rule) -> dict[str, Any]:
    """The successors return to their prior at a change, so theirs is as wide as the task's means are."""
    sd = _SD_OF_MEANS if isinstance(rule, ChangePoint | VariationalSMiLe) else task.attrs["start_sd"]
    return {"prior_mean": task.attrs["start_mean"], "prior_sd": sd}


def _rmse(task: xr.Dataset, rule: Rule) -> xr.DataArray:
    options: dict[str, Any] = {"outputs": "shannon", "truth": {"mean_mean": "true_mean"}}
    scores = summarise(observers.gaussian, task, rule=rule, params=_prior(task, rule), **options)
    return (scores.mse**0.5).drop_attrs()


def example(trials: int, noise: float, hazard: float, m: float, rate: float, seed: int) -> xr.Dataset:
    """The start of one sequence under both rules, and how far the whole departs from equations 5 to 7."""
    task = gaussian_jumps(trials, hazard=hazard, noise=noise, seed=seed)
    outputs = ["confidence_corrected", "gamma", "mean_mean", "prediction"]
    smile, delta = (
        observe(
            observers.gaussian, task, rule=rule, params=_prior(task, rule), outputs=outputs
        ).reset_coords()
        for rule in (SMiLe(m), Delta(rate))
    )
    surprise = (smile.x - smile.prediction) ** 2 / (2 * noise**2)
    gamma = np.sqrt(m * surprise / (1 + m * surprise))
    mean = gamma * smile.x + (1 - gamma) * smile.prediction
    misses = (smile.confidence_corrected - surprise, smile.gamma - gamma, smile.mean_mean - mean)
    shown = smile[["x", "true_mean", "gamma"]].assign(smile=smile.mean_mean, delta=delta.mean_mean)
    shown.attrs = {"m": m, "rate": rate, "departure": max(float(abs(miss).max()) for miss in misses)}
    return shown.isel(trial=slice(_EXAMPLE_TRIALS))


def claims(errors: xr.Dataset, shown: xr.Dataset, hazard: float, m: float) -> dict[str, Finding]:
    here = errors.sel(hazard=hazard, m=m)
    gain = Interval.of_mean(here.best_delta - here.smile)
    excess = Interval.of_mean(here.tuned / here.change_point)
    lead = "SMiLe's RMSE relative to the best rate's, at"
    return {
        "On this task SMiLe is a delta rule with γ = √(mS/(1+mS)) (eq. 5–7)": Finding(
            f"surprise, γ and the mean depart from those formulas by at most {shown.departure:.0e}",
            whether(shown.departure < _EXACT),
        ),
        "SMiLe outperforms the delta rule at any fixed rate": Finding(
            f"RMSE {Interval.of_mean(here.smile):.3f} at m = {m:g} and hazard {hazard:g}, against "
            f"{Interval.of_mean(here.best_delta):.3f} at the best rate, {float(here.best_rate):g}; "
            f"gain {gain:.3f}",
            gain.above(0),
        ),
        f"The same at other hazards, with m = {m:g}": across(_by_hazard(errors.smile.sel(m=m), errors), lead),
        "The same, with m tuned for each hazard": across(_by_hazard(errors.tuned, errors), lead),
        f"SMiLe approximates the optimal Bayesian learner (here: to within {_NEAR_BAYES - 1:.0%})": Finding(
            f"with m tuned, {excess:.3f} times the RMSE of ChangePoint, at hazard {hazard:g}",
            excess.below(_NEAR_BAYES),
        ),
    }


def rules_table(errors: xr.Dataset) -> pd.DataFrame:
    """A row for each hazard, with each rule's RMSE at its best setting."""

    def row(own: xr.Dataset) -> dict[str, str]:
        return {
            "hazard": f"{float(own.hazard):g}",
            "delta rule": f"{Interval.of_mean(own.best_delta):.3f}, rate {float(own.best_rate):g}",
            "SMiLe": f"{Interval.of_mean(own.tuned):.3f}, m = {float(own.tuned_m):g}",
            "VariationalSMiLe": f"{Interval.of_mean(own.variational):.3f}, m = {float(own.variational_m):g}",
            "ChangePoint": f"{Interval.of_mean(own.change_point):.3f}",
        }

    return pd.DataFrame([row(errors.sel(hazard=hazard)) for hazard in errors.hazard])


def _by_hazard(rmse: xr.DataArray, errors: xr.Dataset) -> dict[str, Finding]:
    ratios = {
        float(row.hazard): Interval.of_mean(row)
        for row in (rmse / errors.best_delta).transpose("hazard", ...)
    }
    return {f"hazard {hazard:g}": Finding(f"{ratio:.3f}", ratio.below(1)) for hazard, ratio in ratios.items()}
