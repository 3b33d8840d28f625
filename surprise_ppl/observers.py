"""Built-in observers. Each is an ordinary NumPyro function that describes one trial.

Arguments that depend on the scale of the data have no defaults: give them in `params` or in the data.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from surprise_ppl.errors import InputError
from surprise_ppl.numerics.circle import PeriodicVonMises

__all__ = [
    "bernoulli",
    "categorical",
    "gaussian",
    "gaussian_unknown_variance",
    "logistic",
    "maze",
    "poisson",
    "student_t",
    "transitions",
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
    if int(rooms) != rooms or rooms < 3:
        raise InputError(f"The observer's `rooms` must be a whole number, 3 or more, not {rooms!r}.")
    with numpyro.plate("from_room", int(rooms)):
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


def _per_class(concentration: ArrayLike, classes: int | None) -> jnp.ndarray:
    values = jnp.asarray(concentration, float)
    if classes is None:
        if not values.ndim:
            raise InputError(
                "Give the observer `classes`, or a `concentration` for each class in sp.fixed([...])."
            )
        return values
    if int(classes) != classes or classes < 2:
        raise InputError(f"The observer's `classes` must be a whole number, 2 or more, not {classes!r}.")
    if values.ndim and values.shape[-1] != classes:
        raise InputError(f"The observer has {classes} classes, but {values.shape[-1]} concentrations.")
    return jnp.broadcast_to(values, (*values.shape[:-1], int(classes)))
