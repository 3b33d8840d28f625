"""Simulated tasks, as Datasets that `sp.observe` takes.

A variable with the attribute `truth_of` holds the true value of the latent site that it names. The attributes
`start_mean`, `start_sd`, `classes`, `arms` and `rooms` describe the observer's starting belief.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate

import numpy as np
import xarray as xr

from surprise_ppl.checks import Checks, is_finite

TRUTH_OF = "truth_of"
MOST_CLASSES = 256
_GAUSSIAN = Checks("The Gaussian task's {}")
_CATEGORICAL = Checks("The categorical task's {}")
_MAZE = Checks("The maze task's {}")
_DOORS = 4
_LONGEST_SIDE = 16
_MAZE_DIMS = {"true_p": ("trial", "from_room", "class"), "layouts": ("layout", "from_room", "class")}

type Seed = int | Iterable[int]
type Sequence = dict[str, np.ndarray]


def truths(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return the true value of each latent site that has one, by the site's name."""
    return {
        variable.attrs[TRUTH_OF]: dataset[name]
        for name, variable in dataset.variables.items()
        if TRUTH_OF in variable.attrs
    }


def gaussian_jumps(
    trials: int = 1000,
    *,
    hazard: float = 0.066,
    noise: float = 4.0,
    low: float = -20.0,
    high: float = 20.0,
    seed: Seed = 0,
) -> xr.Dataset:
    """Outcomes `x` ~ Normal(`true_mean`, `noise`), where the mean is drawn from Uniform(`low`, `high`).

    Before each trial but the first, the mean is drawn afresh with probability `hazard`; `change` marks
    those trials. A list of seeds gives a `seed` dimension. A sequence depends on its own seed alone, and
    a longer one starts with the shorter one.
    """
    _GAUSSIAN.require(is_finite(low), "low", low, "a finite number")
    _GAUSSIAN.require(is_finite(high) and high > low, "high", high, f"a finite number above low ({low})")
    return _jumps(trials, hazard, noise, seed, lambda rng, count: rng.uniform(low, high, count)).assign_attrs(
        task=f"gaussian_jumps(hazard={hazard}, noise={noise}, low={low}, high={high})",
        start_mean=(low + high) / 2,
        start_sd=float(noise),
    )


def volatile_gaussian(
    trials: int = 1000, hazard: float = 0.01, noise: float = 1.0, seed: Seed = 0
) -> xr.Dataset:
    """As `gaussian_jumps`, but the mean is drawn from Normal(0, 1) (Liakoni et al. 2021)."""
    return _jumps(trials, hazard, noise, seed, lambda rng, count: rng.standard_normal(count)).assign_attrs(
        task=f"volatile_gaussian(hazard={hazard}, noise={noise})", start_mean=0.0, start_sd=1.0
    )


def _jumps(
    trials: int,
    hazard: float,
    noise: float,
    seed: Seed,
    draw_means: Callable[[np.random.Generator, int], np.ndarray],
) -> xr.Dataset:
    _GAUSSIAN.whole(1, trials=trials)
    _GAUSSIAN.probability(hazard=hazard)
    _GAUSSIAN.positive(noise=noise)

    def draw(rng: np.random.Generator) -> Sequence:
        changes, means, errors = rng.spawn(3)
        change = change_points(changes, trials, hazard)
        mean = held(draw_means(means, change.sum() + 1), change)
        return {"x": errors.normal(mean, noise), "true_mean": mean, "change": change}

    return for_each_seed(draw, seed, _GAUSSIAN).assign(noise=float(noise))


def volatile_categorical(
    trials: int = 1000, hazard: float = 0.01, concentration: float = 1.0, classes: int = 5, seed: Seed = 0
) -> xr.Dataset:
    """Outcomes `x` ~ Categorical(`true_p`), where p ~ Dirichlet(`concentration`) (Liakoni et al. 2021).

    Before each trial but the first, p is drawn afresh with probability `hazard`; `change` marks those trials.
    """
    _CATEGORICAL.whole(1, trials=trials)
    _CATEGORICAL.probability(hazard=hazard)
    _CATEGORICAL.positive(concentration=concentration)
    _CATEGORICAL.whole(2, MOST_CLASSES, classes=classes)

    def draw(rng: np.random.Generator) -> Sequence:
        changes, probabilities, outcomes = rng.spawn(3)
        change = change_points(changes, trials, hazard)
        p = _dirichlet(probabilities, concentration, (change.sum() + 1, classes))
        uniform = outcomes.random(trials)
        x = np.zeros(trials, int)
        for edge in p.cumsum(axis=1).T[:-1]:
            x += uniform >= held(edge, change)
        return {"x": x, "true_p": held(p, change), "change": change}

    task = for_each_seed(draw, seed, _CATEGORICAL, {"true_p": ("trial", "class")})
    return task.assign(concentration=float(concentration)).assign_attrs(
        task=f"volatile_categorical(hazard={hazard}, concentration={concentration}, classes={classes})",
        classes=classes,
    )


def _dirichlet(rng: np.random.Generator, concentration: float, shape: tuple[int, int]) -> np.ndarray:
    """Draw from a symmetric Dirichlet, without the underflow of whole rows that a small c could cause.

    It uses Gamma(c) = Gamma(c + 1) × exp(−Exponential / c), and rescales each row.
    """
    gammas, powers = rng.spawn(2)
    exponentials = powers.standard_exponential(shape)
    exponentials -= exponentials.min(axis=1, keepdims=True)
    weights = gammas.standard_gamma(concentration + 1, shape) * np.exp(-exponentials / concentration)
    return weights / weights.sum(axis=1, keepdims=True)


def changing_volatility(
    trials: int = 1000,
    *,
    omega2: float = -4.0,
    omega3: float = -6.0,
    kappa: float = 1.0,
    noise: float | None = None,
    seed: Seed = 0,
) -> xr.Dataset:
    """Outcomes `x` from the world of `sp.observers.volatility`, with `true_tendency` and `true_volatility`.

    They are 0 or 1, or Normal if `noise` is given. The parameters are columns, so they feed that observer.
    """
    checks, settings = (
        Checks("The volatility task's {}"),
        {"omega2": omega2, "omega3": omega3, "kappa": kappa},
    )
    checks.whole(1, trials=trials)
    for name, value in settings.items():
        checks.require(is_finite(value), name, value, "a finite number")
    if noise is not None:
        checks.positive(noise=noise)
        settings["noise"] = noise

    def draw(rng: np.random.Generator) -> Sequence:
        upper, lower, outcomes = rng.spawn(3)
        volatility = upper.normal(1) + upper.normal(0, np.exp(omega3 / 2), trials).cumsum()
        tendency = lower.normal() + lower.normal(0, np.exp((kappa * volatility + omega2) / 2)).cumsum()
        x = (
            (outcomes.logistic(tendency) > 0).astype(int)
            if noise is None
            else outcomes.normal(tendency, noise)
        )
        return {"x": x, "true_tendency": tendency, "true_volatility": volatility}

    shown = ", ".join(f"{name}={value}" for name, value in settings.items())
    task = for_each_seed(draw, seed, checks).assign({name: float(value) for name, value in settings.items()})
    return task.assign_attrs(task=f"changing_volatility({shown})")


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
    chance = min(probability / (1 - gap * probability), 1)  # It is that of a deviant, where one is allowed.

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
    """Count the trials since the latest event. Until there is one, the count starts at `first`."""
    trial = np.arange(len(event))
    return trial - np.maximum.accumulate(np.where(event, trial, -first))


def random_walk(
    trials: int = 1000, *, step: float = 0.3, noise: float = 1.0, start_sd: float = 3.0, seed: Seed = 0
) -> xr.Dataset:
    """Outcomes `x` ~ Normal(`true_mean`, `noise`), where the mean drifts.

    It is drawn from Normal(0, `start_sd`), and takes a Normal(0, `step`) before each trial.
    """
    checks = Checks("The random walk's {}")
    checks.whole(1, trials=trials)
    checks.nonnegative(step=step)
    checks.positive(noise=noise, start_sd=start_sd)

    def draw(rng: np.random.Generator) -> Sequence:
        steps, errors = rng.spawn(2)
        mean = steps.normal(0, start_sd) + steps.normal(0, step, trials).cumsum()
        return {"x": errors.normal(mean, noise), "true_mean": mean}

    task = for_each_seed(draw, seed, checks).assign(step=float(step), noise=float(noise))
    name = f"random_walk(step={step}, noise={noise}, start_sd={start_sd})"
    return task.assign_attrs(task=name, start_mean=0.0, start_sd=float(start_sd))


def restless_bandit(
    trials: int = 300,
    *,
    arms: int = 4,
    step: float = 2.8,
    noise: float = 4.0,
    decay: float = 0.0164,
    start_mean: float = 50.0,
    start_sd: float = 15.0,
    seed: Seed = 0,
) -> xr.Dataset:
    """The `rewards` of arms whose `true_mean` drifts, with the defaults of Daw et al. (2006).

    The means start from Normal(`start_mean`, `start_sd`). Before each trial, each moves the share `decay` of
    the way to `start_mean`, and takes a Normal(0, `step`). `x` is the reward of an `arm` chosen at random.
    """
    checks = Checks("The restless bandit's {}")
    checks.whole(1, trials=trials)
    checks.whole(2, MOST_CLASSES, arms=arms)
    checks.nonnegative(step=step)
    checks.positive(noise=noise, start_sd=start_sd)
    checks.probability(decay=decay)
    checks.require(is_finite(start_mean), "start_mean", start_mean, "a finite number")

    def draw(rng: np.random.Generator) -> Sequence:
        steps, errors, choices = rng.spawn(3)
        start, moves = steps.normal(0, start_sd, arms), steps.normal(0, step, (trials, arms))
        mean = (
            start_mean
            + np.array([*accumulate(moves, lambda at, by: (1 - decay) * at + by, initial=start)])[1:]
        )
        rewards, arm = errors.normal(mean, noise), choices.integers(arms, size=trials)
        return {"x": rewards[np.arange(trials), arm], "arm": arm, "rewards": rewards, "true_mean": mean}

    task = for_each_seed(draw, seed, checks, dict.fromkeys(("rewards", "true_mean"), ("trial", "option")))
    name = f"restless_bandit(arms={arms}, step={step}, noise={noise}, decay={decay})"
    return task.assign(step=float(step), noise=float(noise), decay=float(decay)).assign_attrs(
        task=name, start_mean=float(start_mean), start_sd=float(start_sd), arms=arms
    )


def hidden_markov(
    trials: int = 1000, *, switch: float = 0.05, confusion: float = 0.2, classes: int = 2, seed: Seed = 0
) -> xr.Dataset:
    """Outcomes `x` that name the hidden `true_regime`, or with probability `confusion` any other class.

    Before each trial but the first, the regime becomes another with probability `switch`; `change` marks
    those trials.
    """
    checks = Checks("The hidden Markov task's {}")
    checks.whole(1, trials=trials)
    checks.probability(switch=switch, confusion=confusion)
    checks.whole(2, MOST_CLASSES, classes=classes)

    def draw(rng: np.random.Generator) -> Sequence:
        changes, regimes, errors, others = rng.spawn(4)
        change = change_points(changes, trials, switch)
        regime = (
            regimes.integers(classes) + (change * regimes.integers(1, classes, trials)).cumsum()
        ) % classes
        x = (regime + (errors.random(trials) < confusion) * others.integers(1, classes, trials)) % classes
        return {"x": x, "true_regime": regime, "change": change}

    task = for_each_seed(draw, seed, checks).assign(switch=float(switch), confusion=float(confusion))
    name = f"hidden_markov(switch={switch}, confusion={confusion}, classes={classes})"
    return task.assign_attrs(task=name, classes=classes)


def maze(trials: int = 1000, *, hazard: float = 0.005, side: int = 4, seed: Seed = 0) -> xr.Dataset:
    """A random walk through `side` × `side` rooms on a torus, each with four doors (Faraji et al.).

    `environment` 1 is environment 0 with its rooms permuted. The walk starts in 0, and before each later
    trial the two swap with probability `hazard`; `change` marks those trials. A trial leads from `room` to
    `next_room`, and `x` numbers that among the other rooms. `layouts` holds both environments' probabilities
    of `x`, and `true_p` those in force.
    """
    _MAZE.whole(1, trials=trials)
    _MAZE.probability(hazard=hazard)
    _MAZE.whole(3, _LONGEST_SIDE, side=side)
    rooms = int(side) ** 2

    def draw(rng: np.random.Generator) -> Sequence:
        changes, plan, choices = rng.spawn(3)
        change = change_points(changes, trials, hazard)
        environment = change.cumsum() % 2
        torus, names = _torus(side), plan.permutation(rooms)
        doors = np.stack([torus, names[torus][names.argsort()]])
        # With a table for each door of each environment, a step is one look-up.
        tables = doors.transpose(0, 2, 1).reshape(-1, rooms).tolist()
        taken = (environment * _DOORS + choices.integers(_DOORS, size=trials)).tolist()
        walk = np.array(
            [*accumulate(taken, lambda room, door: tables[door][room], initial=plan.integers(rooms))]
        )
        layouts = np.zeros((2, rooms, rooms - 1), np.float32)  # It holds quarters exactly.
        np.put_along_axis(layouts, _among_others(doors, np.arange(rooms)[:, None]), 1 / _DOORS, axis=-1)
        return {
            "x": _among_others(walk[1:], walk[:-1]),
            "room": walk[:-1],
            "next_room": walk[1:],
            "environment": environment,
            "change": change,
            "true_p": layouts[environment],
            "layouts": layouts,
        }

    task = for_each_seed(draw, seed, _MAZE, _MAZE_DIMS)
    return task.assign_attrs(task=f"maze(hazard={hazard}, side={side})", rooms=rooms, classes=rooms - 1)


def between_rooms(p: xr.DataArray) -> xr.DataArray:
    """Spread probabilities over the other rooms into square matrices [`from_room`, `to_room`]."""
    p = p.transpose(..., "from_room", "class")
    rooms = p.sizes["from_room"]
    square = np.zeros((*p.shape[:-1], rooms), p.dtype)
    square[..., ~np.eye(rooms, dtype=bool)] = p.values.reshape(*p.shape[:-2], -1)
    coordinates = {name: values for name, values in p.coords.items() if "class" not in values.dims}
    return xr.DataArray(square, coordinates, (*p.dims[:-1], "to_room"))


def _torus(side: int) -> np.ndarray:
    """Return the room behind each door of each room."""
    grid = np.arange(side**2).reshape(side, side)
    return np.stack([np.roll(grid, by, axis).ravel() for axis in (0, 1) for by in (-1, 1)], axis=1)


def _among_others(reached: np.ndarray, left: np.ndarray) -> np.ndarray:
    return reached - (reached > left)


def change_points(rng: np.random.Generator, trials: int, hazard: float | np.ndarray) -> np.ndarray:
    change = rng.random(trials) < hazard
    change[0] = False
    return change


def held(values: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Repeat the first of `values` until the first change, the second until the next, and so on."""
    return np.repeat(values, np.diff(np.flatnonzero(change), prepend=0, append=len(change)), axis=0)


def for_each_seed(
    draw: Callable[[np.random.Generator], Sequence],
    seed: Seed,
    checks: Checks,
    dims: Mapping[str, tuple[str, ...]] | None = None,
) -> xr.Dataset:
    """Stack the arrays that `draw` returns for each seed. They lie along `trial` unless `dims` names them.

    `draw` spawns a random stream for each kind of draw, so that the number of trials does not shift them.
    """
    seeds = checks.seeds(seed)
    arrays: Sequence = {}
    for row, one in enumerate(seeds):
        for name, values in draw(np.random.default_rng(one)).items():
            if not row:
                arrays[name] = np.empty((len(seeds), *values.shape), values.dtype)
            arrays[name][row] = values
    task = xr.Dataset(
        {name: (("seed", *(dims or {}).get(name, ["trial"])), values) for name, values in arrays.items()},
        {"seed": seeds, "trial": np.arange(arrays["x"].shape[1])},
    )
    for site in ("mean", "p", "regime", "tendency", "volatility"):
        if f"true_{site}" in task:
            task[f"true_{site}"].attrs[TRUTH_OF] = site
    return task if isinstance(seed, Iterable) else task.isel(seed=0)
