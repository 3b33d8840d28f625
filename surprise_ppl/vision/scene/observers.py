"""Observers, which hold one belief about the whole scene and score each patch against it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import numpy as np

from surprise_ppl.engines.conjugate.families.gamma import Gamma
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.vision.models import cascade
from surprise_ppl.vision.scene import normal_wishart
from surprise_ppl.vision.scene.normal_wishart import Moments
from surprise_ppl.vision.scene.settings import check_ranges

# Called on each look, in order, with (patches, dimensions) vectors and the time in seconds.
# It returns one score for each patch. It is never told where a patch lies.
type Scorer = Callable[[np.ndarray, float], Any]

_OF_VECTORS = {
    "bayesian": jax.jit(normal_wishart.bayesian_surprise),
    "shannon": jax.jit(normal_wishart.shannon_surprise),
}
_OF_COUNTS = {"bayesian": jax.jit(cascade.bayesian), "shannon": jax.jit(cascade.shannon)}
_moments, _towards = jax.jit(Moments.of), jax.jit(Moments.towards)

_STILL = 0.02  # grey levels; a scene that changes less than this is taken to change this much


class Observer(ABC):
    """It holds settings only, so one object can serve many videos."""

    @abstractmethod
    def start(self) -> Scorer:
        """A scorer that has seen nothing yet."""


@dataclass(frozen=True)
class _Surprised(Observer):
    _: KW_ONLY
    measure: str = "bayesian"

    def __post_init__(self) -> None:
        if self.measure not in tuple(_OF_VECTORS):
            raise InputError(f"There is no measure {self.measure!r}. {suggest(self.measure, _OF_VECTORS)}")


@dataclass(frozen=True, kw_only=True)
class SceneBelief(_Surprised):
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
        """`gap` and `age` are the seconds since the last look and the first. Early looks are averaged."""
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
        return normal_wishart.smile_rate(belief, frame, count, float(self.m))


@dataclass(frozen=True, kw_only=True)
class ChangeBelief(_Surprised):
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
                prior = Gamma(np.full_like(counts, self.shape), np.ones_like(counts))
                return np.asarray(_OF_COUNTS[self.measure](prior, counts))

        return score


@dataclass(frozen=True)
class NoBelief(Observer):
    """No surprise stage: each vector's length, over the frame's mean length."""

    def start(self) -> Scorer:
        return lambda vectors, time: _relative_length(vectors)


def _relative_length(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(np.asarray(vectors, np.float64), axis=1)
    return lengths / (lengths.mean() + _STILL)
