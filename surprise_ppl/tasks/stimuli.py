"""The stimulus sequences of mismatch experiments."""

import numpy as np
import xarray as xr

from surprise_ppl.checks import Checks
from surprise_ppl.tasks.categorical import MOST_CLASSES
from surprise_ppl.tasks.sequences import Seed, Sequence, change_points, for_each_seed


def oddball(
    trials: int = 1000, *, probability: float = 0.2, gap: int = 0, hazard: float = 0.0, seed: Seed = 0
) -> xr.Dataset:
    """Two stimuli `x`, of which the `deviant` makes up a share `probability` in the long run.

    At least `gap` standards precede each deviant. The deviant is stimulus 1 at first, and before each later
    trial the two swap roles with probability `hazard`; `change` marks those trials. `true_p` is the
    probability that `x` is 1, given the roles and the trials before.
    """
    checks = Checks("The oddball task's {}")
    checks.whole(1, trials=trials)
    checks.whole(0, 10**6, gap=gap)
    checks.probability(probability=probability, hazard=hazard)
    fits = probability <= 1 / (gap + 1)
    checks.require(fits, "probability", probability, f"at most 1/{gap + 1} with a gap of {gap}")
    chance = min(probability / (1 - gap * probability), 1)  # of a deviant, where one is allowed

    def draw(rng: np.random.Generator) -> Sequence:
        changes, deviants = rng.spawn(2)
        change = change_points(changes, trials, hazard)
        hits = np.flatnonzero(deviants.random(trials) < chance)
        places = hits + gap * np.arange(1, len(hits) + 1)
        deviant = np.isin(np.arange(trials), places)
        standards_before = np.append(0, _since(deviant, first=1)[:-1])
        p = np.where(standards_before >= gap, chance, 0.0)
        swapped = change.cumsum() % 2 == 1
        x = (deviant ^ swapped).astype(int)
        return {"x": x, "deviant": deviant, "true_p": np.where(swapped, 1 - p, p), "change": change}

    return for_each_seed(draw, seed, checks).assign_attrs(
        task=f"oddball(probability={probability}, gap={gap}, hazard={hazard})", classes=2
    )


def roving(
    trials: int = 1000,
    *,
    slow: float = 0.1,
    fast: float = 0.4,
    hazard: float = 0.01,
    classes: int = 2,
    seed: Seed = 0,
) -> xr.Dataset:
    """Trains of one stimulus `x`, each of which starts with a `deviant`: any other of the `classes`.

    A train ends with probability `slow` in `regime` 0, and `fast` in regime 1. The sequence starts in 0, and
    before each later trial the two swap with probability `hazard`; `change` marks those trials. `repetition`
    counts from 0 within a train, and `true_p[previous, class]` is the transition matrix in force.
    """
    checks = Checks("The roving task's {}")
    checks.whole(1, trials=trials)
    checks.probability(slow=slow, fast=fast, hazard=hazard)
    checks.whole(2, MOST_CLASSES, classes=classes)
    ending = np.array([slow, fast], float)
    matrices = np.stack([np.where(np.eye(classes), 1 - end, end / (classes - 1)) for end in ending])

    def draw(rng: np.random.Generator) -> Sequence:
        changes, ends, stimuli = rng.spawn(3)
        change = change_points(changes, trials, hazard)
        regime = change.cumsum() % 2
        deviant = change_points(ends, trials, ending[regime])
        first = stimuli.integers(classes)
        return {
            "x": (first + (deviant * stimuli.integers(1, classes, trials)).cumsum()) % classes,
            "deviant": deviant,
            "repetition": _since(deviant, first=0),
            "regime": regime,
            "true_p": matrices[regime],
            "change": change,
        }

    return for_each_seed(draw, seed, checks, {"true_p": ("trial", "previous", "class")}).assign_attrs(
        task=f"roving(slow={slow}, fast={fast}, hazard={hazard}, classes={classes})", classes=classes
    )


def _since(event: np.ndarray, first: int) -> np.ndarray:
    """Trials since the latest event. Until there is one, the count starts at `first`."""
    trial = np.arange(len(event))
    return trial - np.maximum.accumulate(np.where(event, trial, -first))
