"""Observers, which hold one belief about the whole scene and score each patch against it.

The belief about the mean μ and precision Λ of Gaussian vectors in D dimensions is Normal–Wishart. If it is
worth n vectors with mean m and covariance C, then Λ ~ Wishart(n, (nC)⁻¹) and μ | Λ ~ N(m, (nΛ)⁻¹). By
Bartlett's decomposition, each of its KL divergences is a sum of divergences between Gamma distributions.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln

from surprise_ppl.checks import Checks
from surprise_ppl.engines.conjugate.gamma import Gamma
from surprise_ppl.engines.interface import BELIEF, SCALED_LIKELIHOOD, Blend
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.smile import bounded_step
from surprise_ppl.vision.itti_baldi import bayesian, shannon

# Called on each look, in order, with (patches, dimensions) vectors and the time in seconds.
# It returns one score for each patch. It is never told where a patch lies.
type Scorer = Callable[[np.ndarray, float], Any]
_OF_COUNTS = {"bayesian": jax.jit(bayesian), "shannon": jax.jit(shannon)}

_STILL = 0.02  # grey levels; a scene that changes less than this is taken to change this much


def check_ranges(owner: object, **ranges: tuple[float, float]) -> None:
    """Each named attribute must be a number in its closed range."""
    checks = Checks(f"{type(owner).__name__}'s {{}}")
    for name, (low, high) in ranges.items():
        checks.within(low, high, **{name: getattr(owner, name)})


class Moments(NamedTuple):
    mean: Array
    covariance: Array

    @classmethod
    def of(cls, vectors: Array, ridge: float) -> Self:
        """The sample mean and covariance, with `ridge` added to each variance."""
        mean = vectors.mean(axis=0)
        centred = vectors - mean[None]
        return cls(mean, centred.T @ centred / len(vectors) + ridge * jnp.eye(len(mean)))

    def towards(self, other: Moments, gamma: Array) -> Moments:
        """The moments of the belief ∝ self^(1−γ)·other^γ, where both are worth equally many vectors."""
        step = other.mean - self.mean
        within = (1 - gamma) * self.covariance + gamma * other.covariance
        return Moments(self.mean + gamma * step, within + gamma * (1 - gamma) * jnp.outer(step, step))


def _distances(belief: Moments, vectors: Array) -> tuple[Array, Array]:
    """Squared Mahalanobis distances, and log det C."""
    root = jnp.linalg.cholesky(belief.covariance)
    whitened = solve_triangular(root, (vectors - belief.mean[None]).T, lower=True)
    return (whitened**2).sum(axis=0), 2 * jnp.log(jnp.diag(root)).sum()


def _update_divergence(before: Gamma, shape: Array | float, rate: Array | float) -> Array:
    """KL(after ‖ before), for a Gamma whose shape and rate grow by these amounts."""
    *start, shape, rate = jnp.broadcast_arrays(*before, shape, rate)
    return Gamma(start[0] + shape, start[1] + rate).divergence(Gamma(*start), Gamma(-shape, -rate))


def bayesian_surprise(belief: Moments, count: Array, vectors: Array) -> Array:
    """KL(posterior ‖ belief) for each vector alone. With d its distance, about (d⁴ − 2d² + D)/4n."""
    dimensions = len(belief.mean)
    stretch = _distances(belief, vectors)[0] / (count + 1)
    along = _update_divergence(Gamma(count / 2, jnp.ones(())), 0.5, stretch)
    across = _update_divergence(
        Gamma((count - jnp.arange(1.0, dimensions)) / 2, jnp.ones(())), 0.5, 0.0
    ).sum()
    narrowing = dimensions * (jnp.log1p(1 / count) - 1 / (count + 1))
    return along + across + (narrowing + stretch / (1 + stretch)) / 2


def shannon_surprise(belief: Moments, count: Array, vectors: Array) -> Array:
    """−log of each vector's predictive density, a Student t. About d²/2 plus a constant."""
    dimensions = len(belief.mean)
    distances, log_determinant = _distances(belief, vectors)
    volume = (dimensions * jnp.log(jnp.pi * (count + 1)) + log_determinant) / 2
    tails = gammaln((count + 1 - dimensions) / 2) - gammaln((count + 1) / 2)
    return volume + tails + (count + 1) / 2 * jnp.log1p(distances / (count + 1))


class _GeometricPath(NamedTuple):
    """The beliefs ∝ belief^(1−γ)·likelihood^γ, with the divergences that SMiLe's solver needs.

    On the axes that diagonalise the second moments of (1, x) under both ends, only the Gammas' rates differ.
    """

    shape: Array
    ratios: Array  # (axes, 1): the frame's second moments over the belief's

    def _at(self, blend: Blend) -> Gamma:
        return Gamma(jnp.full_like(self.ratios, self.shape), blend.belief + blend.likelihood * self.ratios)

    def _step(self, length: Array | float) -> Gamma:
        return Gamma(jnp.zeros_like(self.ratios), length * (self.ratios - 1))

    def divergence(self, first: Blend, second: Blend) -> Array:
        step = self._step(second.likelihood - first.likelihood)
        return self._at(first).divergence(self._at(second), step).sum(axis=0)

    def curvature(self, point: Blend) -> Array:
        return self._at(point).curvature(self._step(1)).sum(axis=0)


@jax.jit
def smile_rate(belief: Moments, frame: Moments, count: Array, m: Array) -> Array:
    """SMiLe's γ, where the frame's scaled likelihood is worth as many vectors as the belief."""
    root = jnp.linalg.cholesky(belief.covariance)
    step = solve_triangular(root, frame.mean - belief.mean, lower=True)
    spread = solve_triangular(root, solve_triangular(root, frame.covariance, lower=True).T, lower=True)
    lifted = jnp.append(step, 1)
    ratios = jnp.linalg.eigvalsh(jnp.pad(spread, (0, 1)) + jnp.outer(lifted, lifted))
    path = _GeometricPath(count / 2, ratios[:, None])
    drive = jnp.where(jnp.isinf(m), m, m * path.divergence(BELIEF, SCALED_LIKELIHOOD))
    return jnp.asarray(bounded_step(path, drive).likelihood)[0]


_OF_VECTORS = {
    "bayesian": jax.jit(bayesian_surprise),
    "shannon": jax.jit(shannon_surprise),
}
_moments, _towards = jax.jit(Moments.of), jax.jit(Moments.towards)


class Observer(ABC):
    """A way to score patches. It holds settings only, so one object can serve many videos."""

    @abstractmethod
    def start(self) -> Scorer:
        """Return a new scorer for one pass over a video."""


@dataclass(frozen=True)
class _SurpriseObserver(Observer):
    _: KW_ONLY
    measure: str = "bayesian"

    def __post_init__(self) -> None:
        if self.measure not in tuple(_OF_VECTORS):
            raise InputError(f"There is no measure {self.measure!r}. {suggest(self.measure, _OF_VECTORS)}")


@dataclass(frozen=True, kw_only=True)
class SceneBelief(_SurpriseObserver):
    """A Normal–Wishart belief about the mean and covariance of the scene's vectors.

    Each look moves it a share γ of the way to that frame's scaled likelihood, as the rule `Delta` does.

    Args:
        memory: the seconds in which a frame's weight falls by e.
        ridge: the variance that is expected in every direction, beyond what has been seen.
        confidence: how many vectors the belief is worth, for each dimension.
        glance: whether the belief learns the frame as a whole before its patches are scored.
    """

    memory: float = 0.5
    ridge: float = 0.3
    confidence: float = 3.0
    glance: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, memory=(1e-3, math.inf), ridge=(1e-6, 1e6), confidence=(1, 1e6))

    def gamma(self, belief: Moments, frame: Moments, count: float, gap: float, age: float) -> Any:
        """The adaptation rate, given the seconds since the last look (`gap`) and since the first (`age`).

        It is normalised so that the earliest looks are averaged.
        """
        if math.isinf(self.memory):
            return gap / (age + gap)
        return math.expm1(-gap / self.memory) / math.expm1(-(age + gap) / self.memory)

    def start(self) -> Scorer:
        belief, first, last = None, 0.0, 0.0

        def score(vectors: np.ndarray, time: float) -> np.ndarray:
            nonlocal belief, first, last
            count, vectors = float(self.confidence * vectors.shape[1]), np.asarray(vectors, np.float64)
            with jax.enable_x64(True):
                frame = _moments(vectors, self.ridge)
                if belief is None:
                    before, belief, first = frame, frame, time
                else:
                    gamma = self.gamma(belief, frame, count, time - last, time - first)
                    before, belief = belief, _towards(belief, frame, float(gamma))
                last = time
                return np.asarray(
                    _OF_VECTORS[self.measure](belief if self.glance else before, count, vectors)
                )

        return score


@dataclass(frozen=True, kw_only=True)
class SmileBelief(SceneBelief):
    """The same belief, with γ from the rule `SMiLe`, so that it is large after a cut. `memory` is unused.

    A frame's confidence-corrected surprise is thousands of nats, so useful values of `m` are small.
    """

    m: float = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, m=(0, math.inf))

    def gamma(self, belief: Moments, frame: Moments, count: float, gap: float, age: float) -> Any:
        return smile_rate(belief, frame, count, float(self.m))


@dataclass(frozen=True, kw_only=True)
class ChangeBelief(_SurpriseObserver):
    """A Gamma belief about the rate of change, whose mean is the frame's. A cell's change is a Poisson count.

    Counts are scaled so that the belief is Gamma(`shape`, 1). A small shape expects most of the scene
    to be still, so that stillness is no surprise.
    """

    shape: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, shape=(1e-3, 1e3))

    def start(self) -> Scorer:
        def score(vectors: np.ndarray, time: float) -> np.ndarray:
            counts = self.shape * _relative_length(vectors)
            with jax.enable_x64(True):
                prior = Gamma(jnp.full_like(counts, self.shape), jnp.ones_like(counts))
                return np.asarray(_OF_COUNTS[self.measure](prior, counts))

        return score


@dataclass(frozen=True)
class NoBelief(Observer):
    """A control with no surprise stage, which scores each vector's length over the frame's mean length."""

    def start(self) -> Scorer:
        return lambda vectors, time: _relative_length(vectors)


def _relative_length(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(np.asarray(vectors, np.float64), axis=1)
    return lengths / (lengths.mean() + _STILL)
