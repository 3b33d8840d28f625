"""Small versions of the poster's presets, against formulas and plain loops."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import surprise_ppl as sp
from surprise_ppl.experiments.claims import Finding, Interval, across
from surprise_ppl.experiments.poster.maze_runs import steps_to_reach, steps_to_sustain

SMALL_EM = "job.em.memory=[100,1000] job.em.growth=[0,1] job.em.switching=[0.01] job.em.jitter=[0.03]"


def read(name):
    return pd.read_csv(f"out/{name}.tsv", sep="\t")


def verdict(start):
    claims = read("summary")
    return claims.verdict[claims.claim.str.startswith(start)].item()


def looped_rmse(seed, rate_of):
    task, mean, errors = sp.tasks.gaussian_jumps(1000, seed=seed), 0.0, []
    for x, truth in zip(task.x.values, task.true_mean.values, strict=True):
        mean += rate_of((x - mean) ** 2 / 32) * (x - mean)
        errors.append(mean - truth)
    return np.sqrt(np.mean(np.square(errors)))


def smile_rmse(seed, m):
    return looped_rmse(seed, lambda surprise: np.sqrt(m * surprise / (1 + m * surprise)))


def test_gaussian(command, tmp_path):
    size = "job.trials=1000 job.seeds=4 job.tuning_seeds=4 job.rates=5 job.hazards=[0.5] job.ms=[0.01,0.2]"
    done = command(f"experiment=gaussian {size} seed=10 hydra.run.dir=out", figures=True)
    assert "over seeds 10 to 13. Settings were tuned on seeds 14 to 17" in done.out
    assert {file.name for file in tmp_path.glob("out/*.png")} == {"surprise.png", "tracking.png", "delta.png"}
    result = sp.load("out")

    single, errors = result["one_trial"], result["errors"].sel(hazard=0.066)
    sd = single.prior_sd
    np.testing.assert_allclose(single.surprise_by_sd, np.log(4 / sd) + (sd**2 + 64) / 32 - 0.5)
    wide = single.sel(belief="wide")
    np.testing.assert_allclose(wide.surprise_after, 2 * (1 - wide.rate) ** 2, atol=1e-12)
    assert (wide.bound.item(), wide.smile_gamma.item()) == pytest.approx((1 / 3, 6**-0.5))

    assert errors.smile.sel(m=0.1, seed=12).item() == pytest.approx(smile_rmse(12, 0.1))
    assert errors.delta.sel(rate=0.4, seed=11).item() == pytest.approx(looped_rmse(11, lambda _: 0.4))
    assert errors.tuned_m == min([0.01, 0.1, 0.2], key=lambda m: sum(smile_rmse(s, m) for s in range(14, 18)))
    assert (errors.change_point < errors.tuned).all()
    assert verdict("SMiLe outperforms") == "holds"
    assert verdict("The same at other") == "holds for hazard 0.066; does not hold for hazard 0.5"
    assert verdict("Surprise decreases") == "does not hold below sd 4"


def counted(task):
    """Naive Bayes's matrix after each step, as the poster reads it out."""
    counts = np.zeros((task.sizes["trial"], 16, 16))
    counts[np.arange(len(counts)), task.room, task.next_room] = 1
    counts = counts.cumsum(axis=0) + 1e-12 * (1 - np.eye(16))
    return counts / counts.sum(axis=-1, keepdims=True)


def test_maze(command, tmp_path):
    size = f"job.trials=3000 job.seeds=6 job.tuning_seeds=6 job.m=0.1 job.ms=[0.01] {SMALL_EM}"
    command(f"experiment=maze {size} hydra.run.dir=out", figures=True)
    assert {file.stem for file in tmp_path.glob("out/*.png")} == {"course", "switches", "matrices", "em"}
    result = sp.load("out")
    assert result.attrs["tuned_m"] == 0.01
    assert len(read("tuning_em")) == 8

    seed = result["example"].seed.item()
    task = sp.tasks.maze(3000, seed=seed)
    naive, truth = counted(task), sp.tasks.between_rooms(task.true_p).values
    error = np.square(naive - truth).mean(axis=(1, 2))
    np.testing.assert_allclose(result["errors"].error.sel(learner="naive Bayes", seed=seed), error, rtol=1e-8)

    change = task.change.values
    starts = [t for t in range(100, 2801) if change[t] and change[t - 99 : t + 200].sum() == 1]
    near = result["switches"].sel(learner="naive Bayes", seed=seed)
    assert near.error_to_new.sel(lag=100).item() == pytest.approx(error[np.add(starts, 99)].mean())
    assert near.error_to_old.sel(lag=0).item() == pytest.approx(error[np.add(starts, -1)].mean())
    into_b = max(t for t in starts if task.environment[t]) + 99
    matrices = result["matrices"].p.isel(layout=1)
    np.testing.assert_allclose(matrices.sel(learner="naive Bayes"), naive[into_b], atol=1e-9)
    np.testing.assert_array_equal(matrices.sel(learner="truth"), truth[into_b])

    for claim in ("Surprise rises", "So does γ", "Naive Bayes averages", "In the long run", "EM infers"):
        assert verdict(claim).startswith("holds")
    assert verdict("Online EM gets there").startswith("does not hold")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("experiment=maze job.hazard=0 job.trials=1000 job.seeds=2", "No seed has a switch"),
        ("experiment=maze job.em.memory=[0.5]", "job.em.memory must be above 1"),
        ("experiment=maze job.em.step=[0.5]", "job.em must be lists of memory"),
        ("experiment=gaussian job.hazards=[2]", "job.hazards must be a number from 0 to 1"),
        ("experiment=gaussian seed=[1,2]", "seed must be one number"),
        ("dataset=maze dataset.trials=1000000000", "would take 2,0"),
    ],
)
def test_mistakes_are_named(command, line, message):
    assert message in command(line, succeeds=False).err


@pytest.mark.parametrize(
    ("dataset", "filled"),
    [
        ("volatile_gaussian dataset.noise=5", {"prior_mean": 0, "prior_sd": 1}),
        ("volatile_categorical dataset.concentration=0.01 dataset.hazard=0", {"classes": 5}),
        ("maze dataset.side=3", {"rooms": 9}),
        ("oddball", {}),
        ("roving dataset.classes=3", {"classes": 3}),
    ],
)
def test_each_task_is_a_dataset_with_its_own_observer_and_scales(command, dataset, filled):
    done = command(f"dataset={dataset} dataset.trials=20 rule=bayes outputs=shannon job=summarise")
    assert ": 20 trials\n" in done.out
    assert "RMSE" in done.out
    for name, value in filled.items():
        assert f"observer.{name}={value}" in done.out


def test_intervals_and_verdicts():
    values = xr.DataArray([1.0, 2.5, 2.0, 4.0], dims="seed")
    interval = Interval.of_mean(values)
    assert interval[1:] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert [interval.above(level) for level in (0, 2, 5)] == ["holds", "undecided", "does not hold"]
    assert [interval.below(level) for level in (0, 2, 5)] == ["does not hold", "undecided", "holds"]
    assert Interval.of_median(values).above(0) == "undecided"  # four seeds bound no median
    times = xr.DataArray([3.0, 1, 2, 5, 4, np.inf, np.inf], dims="seed")
    assert f"{Interval.of_median(times):.0f}" == "4 (1 to never)"
    assert across({"a": Finding("1", "holds"), "b": Finding("2", "holds")}) == ("a: 1; b: 2", "holds")


def test_a_dip_reaches_the_target_but_does_not_sustain_it():
    error = xr.DataArray(np.full(4000, 0.0041), {"trial": np.arange(4000)})
    error[10], error[2000:] = 0, 0
    assert (steps_to_reach(error), steps_to_sustain(error)) == (11, 2513)  # 487 × 0.0041 < 2 < 488 × 0.0041
    assert steps_to_sustain(error[19::20]) == 2520
    assert steps_to_sustain(error[:2000]) == np.inf
