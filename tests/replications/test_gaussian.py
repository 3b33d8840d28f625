"""The poster's Gaussian experiments at a small size, against formulas and plain loops."""

import numpy as np
import pandas as pd
import pytest

import surprise_ppl as sp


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


@pytest.mark.costly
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
