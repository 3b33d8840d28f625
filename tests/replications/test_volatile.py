"""The comparison of all rules, and how the command treats a job that has no observer."""

import numpy as np
import pytest

import surprise_ppl as sp

SMALL = (
    "experiment=volatile job.trials=400 job.seeds=2 job.tuning_seeds=1 job.tuning_rounds=2 "
    "'job.hazards=[0.05]' 'job.noises=[0.5]' 'job.concentrations=[0.25]' 'job.components=[5]'"
)


@pytest.mark.costly
def test_a_small_comparison(command, tmp_path):
    command(f"{SMALL} hydra.run.dir=run", figures=True)
    result = sp.load("run")
    assert list(result.task.values) == ["gaussian", "categorical"]
    assert (tmp_path / "run" / "volatile.png").exists()
    assert (result.ratio.drop_sel(learner="ChangePoint(5)") > 1).all()

    # The leak that won on seed 2, scored on seeds 0 and 1 by its own recursion.
    cell = result.sel(learner="Leaky").isel(cell=0)

    def error(leak, seed):
        task = sp.tasks.volatile_gaussian(400, 0.05, 0.5, seed=seed)
        kept = np.tril((1 - leak) ** np.abs(np.subtract.outer(*[np.arange(400)] * 2)))
        return np.mean((kept @ task.x.values / (kept.sum(axis=1) + 0.25) - task.true_mean.values) ** 2)

    leak = cell.tuned.item()
    np.testing.assert_allclose(cell.mse, [error(leak, 0), error(leak, 1)], rtol=1e-6)
    assert error(leak, 2) <= min(error(leak * factor, 2) for factor in (10 ** (-1 / 3), 10 ** (1 / 3)))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rule.m=0.3", "rule.m=0.3 has no effect on this job"),
        ("job.seeds=0", "job.seeds must be a whole number"),
    ],
)
def test_settings_that_it_cannot_use_are_refused(command, setting, message):
    assert message in command(f"experiment=volatile {setting}", succeeds=False).err
