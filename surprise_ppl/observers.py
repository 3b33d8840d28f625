"""Built-in observers. Each is an ordinary NumPyro function that describes one trial.

Arguments that depend on the scale of the data have no defaults: give them in `params` or in the data.
"""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from surprise_ppl.errors import InputError
from surprise_ppl.model.states import state
from surprise_ppl.numerics.circle import PeriodicVonMises

__all__ = [
    "bernoulli",
    "categorical",
    "gaussian",
    "gaussian_unknown_variance",
    "hidden_markov",
    "logistic",
    "maze",
    "poisson",
    "random_walk",
    "restless_bandit",
    "student_t",
    "transitions",
    "volatility",
    "von_mises",
]


def gaussian(x: ArrayLike | None = None, *, prior_mean: float, prior_sd: float, noise: float) -> None:
    """Learns the `mean` of outcomes whose standard deviation, `noise`, is known."""
    mean = numpyro.sample("mean", dist.Normal(prior_mean, prior_sd))
    numpyro.sample("x", dist.Normal(mean, noise), obs=x)


def gaussian_unknown_variance(
    x: ArrayLike | None = None,
    *,
    prior_mean: float,
    prior_sd: float,
    prior_noise: float,
    noise_trials: float = 4.0,
) -> None:
    """Learns the `mean` and the `variance` of outcomes.

    `prior_noise` is a guess at their standard deviation, worth `noise_trials` observations. `prior_sd`
    is the mean's prior standard deviation if that guess is right. Rules and outputs that use the scaled
    likelihood need `reference="prior"`.
    """
    shape = noise_trials / 2
    variance = numpyro.sample("variance", dist.InverseGamma(shape, shape * prior_noise**2))
    noise = jnp.sqrt(variance)
    mean = numpyro.sample("mean", dist.Normal(prior_mean, noise * prior_sd / prior_noise))
    numpyro.sample("x", dist.Normal(mean, noise), obs=x)


def bernoulli(
    x: ArrayLike | None = None, *, concentration1: float = 1.0, concentration0: float = 1.0
) -> None:
    """Learns the probability `p` that an outcome is 1, or the second of two labels."""
    p = numpyro.sample("p", dist.Beta(concentration1, concentration0))
    numpyro.sample("x", dist.Bernoulli(p), obs=x)


def categorical(
    x: ArrayLike | None = None, *, classes: int | None = None, concentration: ArrayLike = 1.0
) -> None:
    """Learns the probabilities `p` of the classes. `concentration` is one number, or one for each class."""
    p = numpyro.sample("p", dist.Dirichlet(_per_class(concentration, classes)))
    numpyro.sample("x", dist.Categorical(p), obs=x)


def transitions(
    x: ArrayLike | None = None,
    previous: ArrayLike = 0,
    *,
    classes: int | None = None,
    concentration: ArrayLike = 1.0,
) -> None:
    """Learns the probabilities `p[previous, class]` of each class following each other.

    `concentration` is one number, one for each class, or a matrix.
    """
    rows = _per_class(concentration, classes)
    with numpyro.plate("previous", rows.shape[-1]):
        p = numpyro.sample("p", dist.Dirichlet(rows))
    numpyro.sample("x", dist.Categorical(p[previous]), obs=x)


def maze(x: ArrayLike | None = None, *, room: ArrayLike, rooms: int, concentration: ArrayLike = 1.0) -> None:
    """Learns the probabilities `p[from_room, class]` of going from each `room` to each of the other `rooms`.

    `x` numbers the room reached among those others: it is one less than that room's number if that is
    above `room`. `sp.tasks.between_rooms` makes square matrices of `p`.
    """
    with numpyro.plate("from_room", _count("rooms", rooms, 3)):
        p = numpyro.sample("p", dist.Dirichlet(_per_class(concentration, rooms - 1)))
    numpyro.sample("x", dist.Categorical(p[room]), obs=x)


def poisson(x: ArrayLike | None = None, *, shape: float, rate: float, exposure: float = 1.0) -> None:
    """Learns the `intensity` of events per unit of `exposure`, from a Gamma(`shape`, `rate`) prior."""
    intensity = numpyro.sample("intensity", dist.Gamma(shape, rate))
    numpyro.sample("x", dist.Poisson(intensity * exposure), obs=x)


def student_t(
    x: ArrayLike | None = None, *, prior_mean: float, prior_sd: float, noise: float, degrees: float = 4.0
) -> None:
    """Learns the `mean` of outcomes with outliers: Student-t noise of scale `noise` and these `degrees`."""
    mean = numpyro.sample("mean", dist.Normal(prior_mean, prior_sd))
    numpyro.sample("x", dist.StudentT(degrees, mean, noise), obs=x)


def von_mises(
    x: ArrayLike | None = None,
    *,
    concentration: float,
    period: float,
    prior_mean: float = 0.0,
    prior_concentration: float = 0.0,
) -> None:
    """Learns the `mean` of angles. `period` is a full turn in their unit: 360 for degrees, 2π for radians.

    By default the prior is uniform. Angles are reported from 0 to `period`.
    """
    mean = numpyro.sample("mean", PeriodicVonMises(prior_mean, prior_concentration, period))
    numpyro.sample("x", PeriodicVonMises(mean, concentration, period), obs=x)


def logistic(x: ArrayLike | None = None, features: ArrayLike = 1.0, *, prior_sd: ArrayLike = 1.5) -> None:
    """Learns the `weights` with which `features` set the log odds that an outcome is 1.

    Without features it learns the log odds themselves. Rules and outputs that use the scaled likelihood
    need `reference="prior"`.
    """
    weights = numpyro.sample("weights", dist.Normal(jnp.zeros(jnp.shape(features)), prior_sd).to_event())
    numpyro.sample("x", dist.Bernoulli(logits=jnp.sum(weights * features)), obs=x)


def random_walk(
    x: ArrayLike | None = None,
    *,
    prior_mean: float,
    prior_sd: float,
    step: float,
    noise: float,
    elapsed: float = 1.0,
) -> None:
    """Tracks a `mean` that drifts, by steps of standard deviation `step` in each unit of `elapsed` time."""
    initial = dist.Normal(prior_mean, prior_sd)
    mean = state("mean", initial, lambda last: dist.Normal(last, step * jnp.sqrt(elapsed)))
    numpyro.sample("x", dist.Normal(mean, noise), obs=x)


def restless_bandit(
    x: ArrayLike | None = None,
    *,
    arm: ArrayLike,
    arms: int,
    prior_mean: float,
    prior_sd: float,
    step: float,
    noise: float,
    decay: float = 0.0,
) -> None:
    """Tracks the `mean` reward of each of the `arms`, from the reward `x` of the `arm` that was chosen.

    Before each trial, every mean moves the share `decay` of the way to `prior_mean`, and takes a step of
    standard deviation `step` (Daw et al. 2006).
    """
    with numpyro.plate("arm", _count("arms", arms, 2)):
        initial = dist.Normal(prior_mean, prior_sd)
        mean = state("mean", initial, lambda last: dist.Normal(last + decay * (prior_mean - last), step))
    numpyro.sample("x", dist.Normal(mean[arm], noise), obs=x)


def hidden_markov(
    x: ArrayLike | None = None, *, switch: ArrayLike, confusion: ArrayLike, classes: int | None = None
) -> None:
    """Tracks a hidden `regime`, which is one of the `classes`. At first all are equally likely.

    Before each trial it becomes another with probability `switch`. The outcome names it, or with probability
    `confusion` names another. Either may instead be a matrix, with a row of probabilities for each regime.
    """
    sizes = [jnp.shape(given)[0] for given in (switch, confusion) if jnp.ndim(given)]
    if not (sizes or classes):
        raise InputError("Give the observer `classes`, or a matrix for `switch` or `confusion`.")
    count = sizes[0] if sizes else _count("classes", classes, 2)
    transition, emission = _rows("switch", switch, count), _rows("confusion", confusion, count)
    initial = dist.Categorical(jnp.full(count, 1 / count))
    regime = state("regime", initial, lambda last: dist.Categorical(transition[last]))
    numpyro.sample("x", dist.Categorical(emission[regime]), obs=x)


def _rows(name: str, given: ArrayLike, count: int) -> jnp.ndarray:
    """A matrix as it is, or one whose rows spread this probability evenly off the diagonal."""
    values = jnp.asarray(given, float)
    if not values.ndim:
        return jnp.where(jnp.eye(count, dtype=bool), 1 - values, values / (count - 1))
    if values.ndim != 2 or len(values) != count:
        raise InputError(
            f"The observer's `{name}` must be one number, or a matrix with a row for each regime."
        )
    return values


def _count(name: str, value: Any, least: int) -> int:
    if int(value) != value or value < least:
        raise InputError(f"The observer's `{name}` must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def volatility(
    x: ArrayLike | None = None,
    *,
    omega2: float = -4.0,
    omega3: float = -6.0,
    kappa: float = 1.0,
    noise: float | None = None,
) -> None:
    """Tracks a `tendency` and its `volatility`: the world that the hierarchical Gaussian filter approximates.

    The volatility takes steps of variance exp(`omega3`), and the tendency of variance exp(`kappa`·volatility
    + `omega2`). The tendency is the log odds that an outcome is 1, or with `noise` the mean of a Normal one.
    """
    level = state("volatility", dist.Normal(1.0, 1.0), lambda last: dist.Normal(last, jnp.exp(omega3 / 2)))
    step = jnp.exp((kappa * level + omega2) / 2)
    tendency = state("tendency", dist.Normal(0.0, 1.0), lambda last: dist.Normal(last, step))
    outcome = dist.Bernoulli(logits=tendency) if noise is None else dist.Normal(tendency, noise)
    numpyro.sample("x", outcome, obs=x)


def _per_class(concentration: ArrayLike, classes: int | None) -> jnp.ndarray:
    values = jnp.asarray(concentration, float)
    if classes is None:
        if not values.ndim:
            raise InputError(
                "Give the observer `classes`, or a `concentration` for each class in sp.fixed([...])."
            )
        return values
    classes = _count("classes", classes, 2)
    if values.ndim and values.shape[-1] != classes:
        raise InputError(f"The observer has {classes} classes, but {values.shape[-1]} concentrations.")
    return jnp.broadcast_to(values, (*values.shape[:-1], classes))
