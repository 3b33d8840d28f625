"""Regressions against least squares and Gaussian marginals, and averages against loops over trials."""

import mne
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, stats

import surprise_ppl as sp

DIMS = ("subject", "run", "trial")
NAMES = ["Fz", "Cz", "Pz"]


def study(seed=0, subjects=3, trials=20):
    """A result as `observe` shapes it, in which the first subject's last run is short, and its signals."""
    rng, shape = np.random.default_rng(seed), (subjects, 2, trials)
    padding = np.zeros(shape, bool)
    padding[0, 1, -4:] = True
    x, shannon, bayesian = (
        np.where(padding, np.nan, own)
        for own in (rng.integers(3, size=shape), *rng.gamma(2, size=(2, *shape)))
    )
    bayesian[..., 0] = np.nan
    coords = {"subject": [f"{n + 1:02}" for n in range(subjects)], "run": [1, 2], "trial": range(trials)}
    result = xr.Dataset(
        {"shannon": (DIMS, shannon), "bayesian": (DIMS, bayesian)},
        coords | {"x": (DIMS, x), "padding": (DIMS, padding)},
    )
    noise = rng.normal(size=(*shape, 3, 4))
    values = noise + np.nan_to_num(shannon)[..., None, None] * rng.normal(size=(3, 4))
    return result, xr.DataArray(values, coords | {"channel": NAMES, "time": np.arange(4) / 100})


def least_squares(y, x, z):
    """The slope and its error, and the ratio of the residuals' marginal densities under the two models."""
    used = np.isfinite(y + x + z.sum(axis=1))
    y, x, z = y[used], x[used], z[used]
    design = np.column_stack([x, z])
    coefficients, squares, *_ = np.linalg.lstsq(design, y)
    error = np.sqrt(squares[0] / (len(y) - design.shape[1]) * np.linalg.inv(design.T @ design)[0, 0])
    basis = np.linalg.svd(z)[0][:, z.shape[1] :]
    x, y, identity = x @ basis, y @ basis, np.eye(basis.shape[1])
    sds = y.std() * np.exp(np.linspace(-4, 3, 400))
    totals = []
    for covariance in (identity + used.sum() * np.outer(x, x) / (x @ x), identity):
        densities = stats.multivariate_normal(cov=covariance).logpdf(y / sds[:, None]) - len(y) * np.log(sds)
        totals.append(np.logaddexp.reduce(densities))
    return coefficients[0], error, totals[0] - totals[1]


@pytest.mark.parametrize("gaps", ["none", "trials", "cells"])
@pytest.mark.parametrize("covariates", [[], ["run", "x"]])
def test_each_slope_error_and_evidence(gaps, covariates):
    result, signals = study(len(gaps))
    rng = np.random.default_rng(0)
    if gaps != "none":
        signals = signals.where(rng.random(signals.shape if gaps == "cells" else (3, 2, 20, 1, 1)) > 0.2)
    signals = 1e-6 * (signals + 1e4)  # Volts, far from zero.
    shuffled = signals.isel(subject=[2, 0, 1], run=[1, 0], trial=rng.permutation(20)).transpose(
        "time", ..., "run"
    )
    found = sp.regress(result, shuffled, covariates=covariates)
    assert found.slope.dims == ("output", "subject", "time", "channel")
    for output, subject, channel in zip(
        ["shannon", "bayesian"] * 2, ["01", "01", "02", "03"], ["Fz", "Cz", "Pz", "Fz"], strict=True
    ):
        own, place = result.sel(subject=subject), {"subject": subject, "channel": channel, "time": 0.02}
        columns = [1 + 0 * own.bayesian, *(own[name] + 0 * own.x for name in covariates)]
        z = np.column_stack([column.values.ravel() for column in columns])
        expected = least_squares(signals.sel(place).values.ravel(), own[output].values.ravel(), z)
        cell = found.sel(place).sel(output=output)
        assert_allclose([cell.slope, cell.slope_se, cell.log_evidence], expected, rtol=1e-7)
        assert cell.trials == (signals.sel(place) + own.bayesian).count()


def test_sweeps_stay_and_one_sequence_serves_every_subject():
    x = np.random.default_rng(0).normal(size=30)
    params = {"prior_mean": 0.0, "prior_sd": 3.0, "noise": [1.0, 2.0]}
    result = sp.observe(sp.observers.gaussian, x, params=params, outputs=["shannon"])
    signals = xr.DataArray([[2.0], [-3.0]] * result.shannon.values[1], dims=("subject", "trial"))
    found = sp.regress(result, signals).sel(output="shannon")
    assert_allclose(found.slope.sel(noise=2.0), [2, -3])
    assert (found.log_evidence.idxmax("noise") == 2).all()
    assert sp.regress(result, signals[0], "shannon").slope.dims == ("output", "noise")


def test_what_cannot_be_estimated_is_nan():
    result, signals = study()
    result["shannon"][1] = 0.1
    signals[2, ..., 0, :], signals[2, ..., 1, :] = np.nan, 5.0
    slopes = sp.regress(result, signals, "shannon").slope[0]
    assert slopes[0].notnull().all() and slopes[1].isnull().all() and slopes[2, 0].isnull().all()
    assert (slopes[2, 1] == 0).all()
    assert sp.regress(result, signals, "shannon", covariates="shannon").slope.isnull().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r, s: (r, s.assign_coords(trial=s.trial + 1)), "have trial 20"),
        (lambda r, s: (r, s.drop_vars("trial")[:, :, 1:]), "19 values of 'trial'"),
        (lambda r, s: (r, s[:, 0]), "lack the result's dimension 'run'"),
        (lambda r, s: (r, s[[0, 0]]), "subject twice"),
        (lambda r, s: (r.rename(subject="pid"), s.rename(subject="pid")), "as `by`"),
        (lambda r, s: (r.assign(shannon=r.shannon.where(r.trial != 3, np.inf)), s), "infinite on 6"),
        (lambda r, s: (r, s.where(s.trial != 3, np.inf)), "signals are infinite"),
        (lambda r, s: (r, s * np.nan), "No trial has a signal"),
        (lambda r, s: (r, s.values), "DataArray"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises(sp.InputError, match=message):
        sp.regress(*change(*study()))


def epochs_of(values, cues):
    """Epochs cut from a recording. With `cues`, its events include others, which are not cut."""
    info = mne.create_info([*NAMES, "STI"], 100.0, ["eeg"] * 3 + ["stim"])
    samples = np.pad(values, ((0, 0), (0, 1), (0, 0))).transpose(1, 0, 2).reshape(4, -1)
    events = [[4 * n + cue, 0, 1 + cue] for n in range(len(values)) for cue in range(1 + cues)]
    raw = mne.io.RawArray(samples, info.set_montage("colin27_1020"))
    return mne.Epochs(raw, np.array(events), 1, 0, 0.03, baseline=None, reject={"eeg": 1e3})


@pytest.mark.parametrize("cues", [False, True])
def test_rejected_epochs_keep_the_others_in_place(cues):
    result, signals = study()
    signals[:, 0, [2, 11], 0, 0] = 1e6
    with mne.use_log_level("error"):
        epochs = {n + 1: epochs_of(signals[n].values[~result.padding[n].values], cues) for n in (2, 0, 1)}
        epochs[2].info["bads"] = ["Cz"]
        found = sp.regress(result, epochs)
        with pytest.raises(sp.InputError, match=r"subject '01' number 38.*36 trials"):
            sp.regress(result, [epochs[2]] * 3)
    signals[:, 0, [2, 11]], signals[1, :, :, 1] = np.nan, np.nan
    xr.testing.assert_allclose(found, sp.regress(result, signals[[2, 0, 1]]))


def test_the_cluster_test_against_every_flip_of_signs():
    result, signals = study(subjects=7)
    regression = sp.regress(result, signals, "shannon")
    slopes = np.random.default_rng(3).normal(size=(7, 3, 4))
    slopes[:, :2, 1:3] += 2.5
    regression["slope"][0] = slopes
    chain = np.eye(3) + np.eye(3, k=1) + np.eye(3, k=-1)
    found = sp.cluster_test(regression, adjacency=chain).isel(output=0)

    def masses(values):
        t = stats.ttest_1samp(values, 0).statistic
        labelled = [ndimage.label(sign * t > stats.t.isf(0.025, 6)) for sign in (1, -1)]
        return [0, *(abs(t[own == n + 1].sum()) for own, count in labelled for n in range(count))]

    null = [max(masses(slopes * (2 * np.array(flips) - 1)[:, None, None])) for flips in np.ndindex(*[2] * 7)]
    assert_allclose(found.t, stats.ttest_1samp(slopes, 0).statistic)
    assert (found.cluster[:2, 1:3] == 1).all() and (found.p_value.values[found.cluster == 0] == 1).all()
    assert_allclose(found.p_value[0, 1], np.mean(np.array(null) >= max(masses(slopes)) - 1e-9))
    apart = sp.cluster_test(regression).cluster[0]
    assert apart[0, 1] == apart[0, 2] != apart[1, 1]
    assert (sp.cluster_test(regression, tail=-1).cluster[0, :2, 1:3] == 0).all()

    regression["slope"][0, 0, 0] = np.nan
    info = mne.create_info(["Oz", "Pz", "Cz", "Fz"], 100.0, "eeg").set_montage("colin27_1020")
    found = sp.cluster_test(regression, adjacency=info).isel(output=0)
    assert_allclose(found.t[0], stats.ttest_1samp(slopes[1:, 0], 0).statistic)
    assert (found.cluster[:2, 1:3] == 1).all()


@pytest.mark.parametrize("outcome", [None, 2])
def test_averages_by_pattern(outcome, tmp_path):
    result, signals = study(trials=60)
    result.x[1, 0, 7] = np.nan
    signals[:, :, 5] = np.nan
    found = sp.pattern_averages(result, signals.drop_sel(trial=9), length=3, outcome=outcome)
    assert found.pattern.values.tolist() == ["A", "AA", "BA", "AAA", "BAA", "ABA", "BBA"]
    for subject in range(3):
        members = {}
        for run, trial, length in np.ndindex(2, 60, 3):
            window = result.x.values[subject, run, max(trial - length, 0) : trial + 1]
            if (
                len(window) > length
                and not np.isnan(window).any()
                and outcome in (None, window[-1])
                and trial not in (5, 9)
            ):
                pattern = "".join("A" if own == window[-1] else "B" for own in window)
                members.setdefault(pattern, []).append(signals.values[subject, run, trial])
        for pattern, values in members.items():
            assert_allclose(found["mean"].sel(pattern=pattern)[subject], np.mean(values, axis=0))
            assert_array_equal(found["trials"].sel(pattern=pattern)[subject], len(values))
    with pytest.raises(sp.InputError, match="can't show 'channel', 'time'"):
        sp.plot.plot_pattern_tree(found, path=tmp_path / "tree.png")
    with pytest.raises(sp.InputError, match="a few outcomes"):
        sp.pattern_averages(result, signals, column="shannon")

    averages = sp.pattern_averages(result, "shannon", length=2)
    figure = sp.plot.plot_pattern_tree(averages, path=tmp_path / "tree.png")
    branches = [line.get_ydata() for line in figure.axes[0].lines if len(line.get_ydata()) == 2]
    assert_allclose(branches, averages["mean"].mean("subject").values[[[0, 1], [0, 2]]])


def test_one_subjects_time_frequency_epochs():
    result = study()[0].sel(subject="02")
    values = np.random.default_rng(0).normal(size=(40, 3, 100))
    with mne.use_log_level("error"):
        epochs = mne.EpochsArray(values, mne.create_info(NAMES, 100.0, "eeg")).drop([3])
        power = epochs.compute_tfr("morlet", [20.0, 30.0], n_cycles=2, decim=25)
        power.info["bads"] = ["Fz"]
        found = sp.regress(result, power, "shannon").slope.sel(output="shannon", channel="Pz", frequency=30.0)
    line = stats.linregress(np.delete(result.shannon.values.ravel(), 3), power.data[:, 2, 1, 2])
    assert_allclose(found[2], line.slope)
