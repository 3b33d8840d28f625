"""Surprise under Gaussian beliefs, and SMiLe against the delta rule."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from scipy.stats import norm

from surprise_ppl.plot.replications.bands import band
from surprise_ppl.plot.style import COLOURS, GREY, Destination, add_legend, drawing


def plot_one_trial(result: xr.Dataset, path: Destination = None) -> Figure:
    with drawing((8, 6), path) as figure:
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
            axes.set_title(title, loc="left", fontsize=9)
            axes.legend()
    return figure


def plot_tracking(example: xr.Dataset, path: Destination = None) -> Figure:
    with drawing((8, 3.8), path) as figure:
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
    """`errors` are those at one hazard, and `ratio` is SMiLe's to the best delta rule's at each."""
    with drawing((9.5, 3.4), path) as figure:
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
            axes.set_title(title, loc="left", fontsize=9)
        by_rate.legend(loc="lower left")
        by_m.legend(loc="lower left")
        add_legend(by_hazard, "hazard")
    return figure
