"""Each score against its definition, computed landing by landing."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter
from scipy.stats import entropy, mannwhitneyu

import surprise_ppl as sp


def landings(gaze):
    steps = gaze.groupby(["clip", "observer"])[["x", "y"]].diff()
    kept = gaze[(np.hypot(steps.x, steps.y) >= 60) & (gaze.time >= 0.3)]
    return kept.assign(
        frame=((kept.time - 0.03) * 10).astype(int),
        row=(kept.y // 16).astype(int),
        column=(kept.x // 16).astype(int),
    )


def ranks(maps, table, blur=0):
    found = []
    for one in table.itertuples():
        frame, others = (
            gaussian_filter(maps[one.clip].values[one.frame], blur),
            table[table["clip"] != one.clip],
        )
        own, rest = frame[one.row, one.column], frame[others.row, others.column]
        found.append(np.mean((own > rest) + 0.5 * (own == rest)))
    return pd.Series(found, table.index)


def positions_of_others(gaze, one):
    earlier = gaze[(gaze["clip"] == one.clip) & (gaze.observer != one.observer) & (gaze.time <= one.time)]
    return earlier.groupby("observer")[["x", "y"]].last().to_numpy()


def test_scores_match_their_definitions(study):
    maps, gaze = study
    scores, table = sp.vision.score_gaze(maps, gaze, resamples=0).isel(model=0), landings(gaze)
    rows, columns = np.divmod(np.arange(1200), 40)
    discs = np.hypot(rows[:, None] - rows, columns[:, None] - columns) <= 4
    normalised, human, random = [], [], []
    for one in table.itertuples():
        frame, cell = maps[one.clip].values[one.frame].ravel(), 40 * one.row + one.column
        normalised.append((frame[cell] - frame.mean()) / frame.std())
        peaks = np.max(np.broadcast_to(frame, discs.shape), axis=1, where=discs, initial=0) / frame.max()
        human.append(peaks[cell])
        random.extend(peaks)
    edges = np.arange(11) / 10
    p, q = np.histogram(human, edges)[0] + 0.5, np.histogram(random, edges)[0] / 1200 + 0.5

    assert scores.landings[0] == len(table) > 80
    assert_allclose(scores.shuffled_auc, ranks(maps, table).mean())
    assert_allclose(
        scores.by_clip.sel(score="shuffled_auc"), ranks(maps, table).groupby(table["clip"]).mean()
    )
    assert_allclose(scores.nss, np.mean(normalised))
    assert_allclose(scores.above_average, np.mean(np.greater(normalised, 0)))
    assert_allclose(scores.kl, (entropy(p, q) + entropy(q, p)) / 2)
    assert_allclose(scores.auc, mannwhitneyu(human, random).statistic / len(human) / len(random), atol=5e-4)


def test_blur_is_chosen_without_the_clip_that_it_scores(study):
    maps, gaze = study
    table, blurs = landings(gaze), [0, 1.5]
    # Only this clip gains from blurring, and by much: its peaks lie beside the landings.
    beside = np.zeros(maps["a"].shape)
    for one in table[table["clip"] == "a"].itertuples():
        beside[one.frame, one.row, max(one.column - 1, 0)] = 1
    maps["a"].values[:] = beside
    scores = sp.vision.score_gaze(maps, gaze, blur=blurs, resamples=0).isel(model=0)

    chosen = {
        c: max(blurs, key=lambda blur: ranks(maps, table[table["clip"] != c], blur).mean()) for c in maps
    }
    by_blur = {blur: ranks(maps, table, blur) for blur in blurs}
    assert scores.blur.to_series().to_dict() == chosen
    assert chosen["a"] == 0 and len(set(chosen.values())) == 2
    assert_allclose(scores.by_blur, [own.mean() for own in by_blur.values()])
    assert_allclose(scores.shuffled_auc, np.mean([by_blur[chosen[c]][at] for at, c in table["clip"].items()]))


def test_agreement_averages_over_every_panel(study):
    maps, gaze = study
    table = landings(gaze)
    weights = []
    for one in table.itertuples():
        near = np.hypot(*(positions_of_others(gaze, one) - [one.x, one.y]).T) <= 64
        agreeing = np.array([1 + sum(panel) for panel in combinations(near, min(2, len(near)))])
        weights.append([np.mean(agreeing >= level) for level in (1, 2, 3)])
    scores = sp.vision.score_gaze(maps, gaze, panel=3, resamples=0)
    assert_allclose(scores.landings, np.sum(weights, axis=0))
    assert_allclose(
        scores.by_agreement.sel(score="shuffled_auc", statistic="estimate")[0],
        ranks(maps, table).to_numpy() @ weights / np.sum(weights, axis=0),
    )


def test_the_ceiling_leaves_out_the_observer_who_is_scored(study):
    maps, gaze = study
    y, x = 16 * (np.indices((30, 40)) + 0.5)
    expected = []
    for one in landings(gaze).itertuples():
        bumps = [np.exp(-((x - a) ** 2 + (y - b) ** 2) / 512) for a, b in positions_of_others(gaze, one)]
        expected.append((sum(bumps)[one.row, one.column] - sum(bumps).mean()) / sum(bumps).std())
    # A second viewing by the same observer is no other observer.
    again = gaze[gaze.observer == "s0"]
    twice = pd.concat([again.assign(viewing=1), again.assign(viewing=2)])
    assert_allclose(sp.vision.score_gaze(maps, gaze, "other_observers", resamples=0).nss, np.mean(expected))
    with pytest.raises(sp.InputError, match="needs two observers"):
        sp.vision.score_gaze(maps, twice, "other_observers")


def test_the_ceiling_as_a_map_model():
    gaze = pd.DataFrame({"observer": [1, 2], "time": 0.0, "x": [20, 140], "y": [30, 90]})
    frames = np.zeros((3, 120, 160, 3), np.uint8)
    maps = sp.vision.surprise_maps(frames, sp.vision.OtherObservers(gaze, leave_out=1))[-1]
    assert maps.sel(x=140, y=90, method="nearest") > 0.8
    assert maps.sel(x=20, y=30, method="nearest") < 1e-6


def test_intervals_resample_whole_clips_and_differences_are_paired(study):
    maps, gaze = study
    rescaled = {clip: own.copy(data=3 * own.values + 1) for clip, own in maps.items()}
    scores = sp.vision.score_gaze({"one": maps, "same": rescaled}, gaze, resamples=4000)
    each, count = (
        scores.by_clip.sel(score="nss", model="one").values,
        landings(gaze).groupby("clip").size().values,
    )
    samples = np.indices((4,) * 4).reshape(4, -1)  # every possible sample of four clips
    means = (each * count)[samples].sum(axis=0) / count[samples].sum(axis=0)
    low, high = scores.nss_low[0].item(), scores.nss_high[0].item()
    assert np.mean(means < low - 1e-9) < 0.035 and np.mean(means <= low + 1e-9) > 0.015
    assert np.mean(means > high + 1e-9) < 0.035 and np.mean(means >= high - 1e-9) > 0.015
    assert_allclose(
        scores.difference.sel(score=["nss", "shuffled_auc"], model="one", versus="same", agreement=1),
        0,
        atol=1e-9,
    )


def test_flat_maps_score_chance_on_any_grid(study, as_maps):
    flat = {clip: as_maps(np.full((40, 17, 23), 0.1)) for clip in study[0]}
    scores = sp.vision.score_gaze(flat, study[1], blur=1, resamples=0).isel(model=0)
    assert_allclose(
        [scores[name] for name in ("shuffled_auc", "auc", "nss", "kl")], [0.5, 0.5, 0, 0], atol=1e-12
    )


def test_blur_and_disc_mean_the_same_on_a_finer_grid(study, as_maps):
    maps, gaze = study
    fine = {clip: as_maps(own.values.repeat(2, axis=1).repeat(3, axis=2)) for clip, own in maps.items()}
    scores = sp.vision.score_gaze({"coarse": maps, "fine": fine}, gaze, blur=2, resamples=0)
    assert abs(scores.nss[0] - scores.nss[1]) < 0.05 * scores.nss[0]
    assert abs(scores.auc[0] - scores.auc[1]) < 0.015


@pytest.mark.slow
def test_frame_difference_on_the_public_clips(shared):
    folder = shared / "data/hevc_gaze"
    maps = {
        v.stem: sp.vision.surprise_maps(v, "frame_difference", grid=(40, 30)) for v in folder.glob("*.avi")
    }
    with pytest.warns(UserWarning, match="1 outside the clip's time"):
        scores = sp.vision.score_gaze(maps, folder / "*.csv", blur=[0, 1, 2])
    assert scores.landings[0] == 7896
    assert_allclose(scores.by_blur[0], [0.622, 0.643, 0.640], atol=0.005)
