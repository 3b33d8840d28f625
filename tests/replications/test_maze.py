"""The poster's maze at a small size, against plain counting."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import surprise_ppl as sp
from surprise_ppl.replications.maze import steps_to_reach, steps_to_sustain

SMALL_EM = "job.em.memory=[100,1000] job.em.growth=[0,1] job.em.switching=[0.01] job.em.jitter=[0.03]"


def read(name):
    return pd.read_csv(f"out/{name}.tsv", sep="\t")


def verdict(start):
    claims = read("summary")
    return claims.verdict[claims.claim.str.startswith(start)].item()


def counted(task):
    """Naive Bayes's matrix after each step, as the poster reads it out."""
    counts = np.zeros((task.sizes["trial"], 16, 16))
    counts[np.arange(len(counts)), task.room, task.next_room] = 1
    counts = counts.cumsum(axis=0) + 1e-12 * (1 - np.eye(16))
    return counts / counts.sum(axis=-1, keepdims=True)


@pytest.mark.costly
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


def test_a_dip_reaches_the_target_but_does_not_sustain_it():
    error = xr.DataArray(np.full(4000, 0.0041), {"trial": np.arange(4000)})
    error[10], error[2000:] = 0, 0
    assert (steps_to_reach(error), steps_to_sustain(error)) == (11, 2513)  # 487 × 0.0041 < 2 < 488 × 0.0041
    assert steps_to_sustain(error[19::20]) == 2520
    assert steps_to_sustain(error[:2000]) == np.inf
