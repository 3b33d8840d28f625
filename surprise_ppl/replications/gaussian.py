"""The SMiLe poster's results on Gaussian beliefs (Faraji, Preuschoff and Gerstner).

The first part measures one outcome's surprise under narrow and wide beliefs, and the bound on the update. The
second sets SMiLe against the delta rule at tracking a mean that jumps.
"""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from scipy.stats import norm

from surprise_ppl import observers
from surprise_ppl.drivers.observe import observe, summarise
from surprise_ppl.plot.style import COLOURS, GREY, Destination, add_legend, new_figure, set_title
from surprise_ppl.replications.claims import (
    FAILS,
    HOLDS,
    Finding,
    Interval,
    ProgressBar,
    Seeds,
    across,
    band,
    in_groups,
    no_progress,
    whether,
)
from surprise_ppl.rules import ChangePoint, Delta, Rule, SMiLe, VariationalSMiLe
from surprise_ppl.tasks import gaussian_jumps

_OUTCOME = 2.0  # It is in sds of the noise, as are the beliefs' widths.
_WIDTHS = {"narrow": 0.25, "wide": 1.0}
_EXACT = 1e-8
_TRIALS_AT_ONCE = 2**22
_EXAMPLE_TRIALS = 150
_SD_OF_MEANS = 40 / 12**0.5  # They are drawn from Uniform(−20, 20).
_NEAR_BAYES = 1.1  # This ratio of RMSEs counts as near, since the poster names none.


def one_trial(noise: float, m: float) -> xr.Dataset:
    """Show one outcome to beliefs centred on 0, and show it again to get its surprise after the update."""
    x = _OUTCOME * noise
    sds = xr.DataArray([noise * width for width in _WIDTHS.values()], {"belief": list(_WIDTHS)})

    def twice(rule: Rule, prior_sd: Any) -> xr.Dataset:
        params = {"prior_mean": 0.0, "prior_sd": prior_sd, "noise": noise}
        outputs = ["confidence_corrected", "belief_shift", "gamma"]
        result = observe(observers.gaussian, [x, x], rule=rule, params=params, outputs=outputs)
        return result.reset_coords(drop=True).drop_vars("trial")

    by_width = twice(SMiLe(m), noise * 2 ** np.linspace(-3, 3, 121)).isel(trial=0)
    path, smile = twice(Delta(np.linspace(0, 1, 501)), sds), twice(SMiLe(m), sds)
    surprise, shifts = smile.confidence_corrected.isel(trial=0), path.belief_shift.isel(trial=0)
    variables = {
        "sd": sds,
        "surprise": surprise,
        "surprise_by_sd": by_width.confidence_corrected,
        "surprise_after": path.confidence_corrected.isel(trial=1),
        "shift": shifts,
        "bound": shifts.isel(rate=-1, drop=True) * m * surprise / (1 + m * surprise),
        "smile_gamma": smile.gamma.isel(trial=0),
        "smile_shift": smile.belief_shift.isel(trial=0),
        "smile_surprise_after": smile.confidence_corrected.isel(trial=1),
    }
    return xr.Dataset(variables, attrs={"x": x, "noise": noise, "m": m})


def one_trial_claims(result: xr.Dataset) -> dict[str, Finding]:
    curve, (narrow, wide) = result.surprise_by_sd, result.surprise.values
    turn = float(curve.idxmin())
    widest = f"{float(curve[-1]):.2f} at sd {float(curve.prior_sd[-1]):g}"
    rises, falls = turn > curve.prior_sd[0], turn < curve.prior_sd[-1]
    partly = rises and falls
    miss = float(abs(result.smile_shift - result.bound).max())
    after = result.surprise_after
    return {
        "An outcome is more surprising under a narrow belief than under a wide one (figure)": Finding(
            f"{narrow:.2f} nats at sd {float(result.sd[0]):g}, and {wide:.2f} at sd {float(result.sd[1]):g}",
            f"{HOLDS} up to sd {turn:g}" if partly else whether(rises),
        ),
        "Surprise decreases with confidence (text)": Finding(
            f"least at sd {turn:g}, where the noise's is {result.noise:g}; {widest}",
            f"{FAILS} below sd {turn:g}" if partly else whether(falls),
        ),
        "Learning lowers the outcome's surprise, and most at γ = 1": Finding(
            " and ".join(f"from {row[0]:.2f} to {abs(row[-1]):.2f} nats" for row in after.values.T),
            whether((after.diff("rate") < 0).all()),
        ),
        "Surprise after the update is a parabola in γ": across(
            {f"the {name} belief": _parabola(after.sel(belief=name)) for name in _WIDTHS},
            "Furthest from the best parabola, in nats, for",
        ),
        "Each bound B has one γ, which rises with it": Finding(
            f"SMiLe's shift of belief is within {max(miss, 1e-15):.0e} nats of B",
            whether((result["shift"].diff("rate") > 0).all() and miss < _EXACT),
        ),
    }


def _parabola(surprise: xr.DataArray) -> Finding:
    fitted = np.polynomial.Polynomial.fit(surprise.rate.values, surprise.values, 2)
    gap = np.abs(fitted(surprise.rate.values) - surprise.values).max()
    return Finding(f"{gap:.2f}", whether(gap < _EXACT))


def compare_rules(
    trials: int,
    noise: float,
    hazards: list[float],
    ms: list[float],
    rates: int,
    seeds: Seeds,
    progress_bar: ProgressBar = no_progress,
) -> xr.Dataset:
    """Return each rule's RMSE of the belief's mean after the update, for each hazard and seed."""

    def rmse(rule: Rule, hazard: float, among: range) -> xr.DataArray:
        groups = in_groups(among, trials, _TRIALS_AT_ONCE)
        tasks = (gaussian_jumps(trials, hazard=hazard, noise=noise, seed=group) for group in groups)
        return xr.concat([_rmse(task, rule) for task in tasks], "seed")

    rows = []
    with progress_bar("Hazards") as progress:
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
    """Return the prior. Rules that go back to it at a change get one as wide as the task's means."""
    sd = _SD_OF_MEANS if isinstance(rule, ChangePoint | VariationalSMiLe) else task.attrs["start_sd"]
    return {"prior_mean": task.attrs["start_mean"], "prior_sd": sd}


def _rmse(task: xr.Dataset, rule: Rule) -> xr.DataArray:
    options: dict[str, Any] = {"outputs": "shannon", "truth": {"mean_mean": "true_mean"}}
    scores = summarise(observers.gaussian, task, rule=rule, params=_prior(task, rule), **options)
    return (scores.mse**0.5).drop_attrs()


def example_sequence(
    trials: int, noise: float, hazard: float, m: float, rate: float, seed: int
) -> xr.Dataset:
    """Run SMiLe and the delta rule on one sequence, and measure SMiLe's departure from equations 5 to 7."""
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


def tracking_claims(errors: xr.Dataset, shown: xr.Dataset, hazard: float, m: float) -> dict[str, Finding]:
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
    """Tabulate each rule's RMSE at its best setting, with a row for each hazard."""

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


def plot_one_trial(result: xr.Dataset, path: Destination = None) -> Figure:
    with new_figure((8, 6), path) as figure:
        (beliefs, widths), (after, shift) = figure.subplots(2, 2)
        means = result.noise * np.linspace(-3, 5, 400)
        beliefs.plot(
            means, norm.pdf(means, result.x, result.noise), ":", color=GREY, label="scaled likelihood"
        )
        beliefs.plot(result.x, 0, "o", color="black", clip_on=False, label="outcome")
        widths.plot(result.prior_sd, result.surprise_by_sd, color=GREY)
        widths.axvline(result.noise, color=GREY, linestyle=":", label="sd of the noise")
        for name, colour, dash, mark in zip(result.belief.values, COLOURS, ("-", "--"), "os", strict=False):
            own, label = result.sel(belief=name), f"{name} belief"
            beliefs.plot(means, norm.pdf(means, 0, float(own.sd)), dash, color=colour, label=label)
            widths.plot(own.sd, own.surprise, mark, color=colour, label=label)
            after.plot(own.rate, own.surprise_after, dash, color=colour, label=label)
            allowed = own.rate <= own.smile_gamma
            after.fill_between(
                own.rate, own.surprise_after, where=allowed, color=colour, alpha=0.15, linewidth=0
            )
            after.plot(own.smile_gamma, own.smile_surprise_after, "o", color=colour)
            shift.plot(
                own.rate, own["shift"], dash, color=colour, label=f"{label}: B = {float(own.bound):.3g}"
            )
            shift.plot([0, own.smile_gamma, own.smile_gamma], [own.bound, own.bound, 0], ":", color=colour)
            shift.plot(own.smile_gamma, own.smile_shift, "o", color=colour)
        beliefs.set(xlabel="mean", ylabel="probability density", ylim=(0, None))
        widths.set(xlabel="sd of the belief", ylabel="confidence-corrected surprise (nats)")
        widths.set(xscale="log", ylim=(0, 2 * float(result.surprise.max())))
        after.set(xlabel="γ", ylabel="surprise after the update (nats)", xlim=(0, 1), ylim=(0, None))
        shift.set(xlabel="γ", ylabel="KL(next belief ‖ belief) (nats)", xlim=(0, 1), yscale="log")
        shift.set_ylim(bottom=float(result.bound.min()) / 30)
        titles = (
            "A  Two beliefs meet one outcome",
            "B  Its surprise, by the belief's width",
            f"C  Shaded: what the bound allows at m = {result.m:g}",
            "D  The bound B sets SMiLe's γ (dots)",
        )
        for axes, title in zip(figure.axes, titles, strict=True):
            set_title(axes, title)
            axes.legend()
    return figure


def plot_tracking(example: xr.Dataset, path: Destination = None) -> Figure:
    with new_figure((8, 3.8), path) as figure:
        means, rates = figure.subplots(2, sharex=True, height_ratios=[2.4, 1])
        trial, delta = example.trial, f"delta rule, rate {example.rate:g}"
        means.plot(trial, example.x, ".", color=GREY, markersize=3, label="outcome")
        means.step(trial, example.true_mean, where="mid", color="black", linewidth=1, label="true mean")
        means.plot(trial, example.delta, "--", color=COLOURS[1], linewidth=1, label=delta)
        means.plot(trial, example.smile, color=COLOURS[0], linewidth=1.2, label=f"SMiLe, m = {example.m:g}")
        rates.axhline(example.rate, color=COLOURS[1], linestyle="--", linewidth=1)
        rates.plot(trial, example.gamma, color=COLOURS[0], linewidth=1)
        means.set(ylabel="mean after the trial")
        rates.set(xlabel="trial", ylabel="γ", ylim=(0, 1))
        add_legend(means)
    return figure


def plot_errors(errors: xr.Dataset, ratio: xr.DataArray, path: Destination = None) -> Figure:
    """Plot the `errors` at one hazard, and the `ratio` of SMiLe's to the best delta rule's at each."""
    with new_figure((9.5, 3.4), path) as figure:
        by_rate, by_m, by_hazard = figure.subplots(1, 3)
        by_m.sharey(by_rate)
        band(by_rate, errors.delta, COLOURS[1], "delta rule", linestyle="--")
        band(by_m, errors.smile, COLOURS[0], "SMiLe")
        best, tuned, bayes = (
            float(errors[name].sel(statistic="mean")) for name in ("best_delta", "tuned", "change_point")
        )
        by_rate.axhline(tuned, color=COLOURS[0], linewidth=1, label="SMiLe, tuned")
        by_m.axhline(best, color=COLOURS[1], linewidth=1, linestyle="--", label="the best delta rule")
        for axes in (by_rate, by_m):
            axes.axhline(bayes, color="black", linewidth=1, linestyle=":", label="ChangePoint")
        by_rate.set(xlabel="fixed rate", ylabel="RMSE of the mean", xlim=(0, 1), ylim=(0, 2.5 * best))
        by_m.set(xlabel="m", xscale="log")
        by_hazard.axhline(1, color="black", linewidth=0.8)
        for at, hazard in enumerate(ratio.hazard.values):
            style: dict[str, Any] = {"marker": "osD^vP*"[at % 7], "markersize": 3}
            band(by_hazard, ratio.sel(hazard=hazard), COLOURS[at % len(COLOURS)], f"{hazard:g}", **style)
        by_hazard.set(
            xlabel="m", xscale="log", ylabel="SMiLe's RMSE ÷ the best delta rule's", ylim=(0.5, 1.5)
        )
        here = f"hazard {float(errors.hazard):g}"
        titles = (f"A  Every fixed rate, {here}", f"B  Every m, {here}", "C  Every hazard")
        for axes, title in zip(figure.axes, titles, strict=True):
            set_title(axes, title)
        by_rate.legend(loc="lower left")
        by_m.legend(loc="lower left")
        add_legend(by_hazard, "hazard")
    return figure
