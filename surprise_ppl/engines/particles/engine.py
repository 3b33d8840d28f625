"""The particle engine and its settings."""

import math
from dataclasses import dataclass

import jax
from jax import Array

from surprise_ppl.engines.interface import Demands
from surprise_ppl.engines.nodes.engine import NodeEngine
from surprise_ppl.engines.nodes.space import Space
from surprise_ppl.engines.particles.sampling import ParticleBeliefs
from surprise_ppl.errors import InputError
from surprise_ppl.model.trial import Trial

MOST_DIMENSIONS = 200
MOST_HYPOTHESES = 16
_ISLANDS = 16
_FEWEST_DRAWS, _MOST_DRAWS = 2**10, 2**22


@dataclass(frozen=True)
class Particles:
    """Adaptive importance sampling, with a standard error for every output.

    Args:
        draws: How many for each trial, rounded up to a power of two. They are shared among 16
            independent islands, whose spread gives the standard errors.
    """

    draws: int = 2**14

    def __post_init__(self) -> None:
        if not (isinstance(self.draws, int) and _FEWEST_DRAWS <= self.draws <= _MOST_DRAWS):
            raise InputError(
                f"Particles' draws must be a whole number from {_FEWEST_DRAWS:,} to {_MOST_DRAWS:,}, "
                f"not {self.draws!r}."
            )


def particle_obstacle(space: Space) -> str | None:
    """Why particles can't hold this model's beliefs, if they can't."""
    if not space.extents:
        return "it has only discrete latent sites, which the grid enumerates exactly"
    if (hypotheses := math.prod(space.choices)) > MOST_HYPOTHESES:
        return (
            f"its discrete latent sites have {hypotheses:,} joint values, and particles take up to "
            f"{MOST_HYPOTHESES}. Sum those sites out with a mixture"
        )
    if len(space.extents) > MOST_DIMENSIONS:
        return f"it has {len(space.extents):,} dimensions, and particles take up to {MOST_DIMENSIONS}"
    return None


@dataclass(frozen=True)
class ParticleEngine(NodeEngine):
    settings: Particles
    name = "particles"
    islands = _ISLANDS

    @property
    def description(self) -> str:
        return f"particles in {len(self.space.extents)} dimension(s); {self.reason}"

    def start(self, settings: Trial, demands: Demands, seed: Array) -> ParticleBeliefs:
        draws = 2 ** (self.settings.draws - 1).bit_length() // _ISLANDS
        return ParticleBeliefs(self.space, settings, demands, draws, _ISLANDS, jax.random.key(seed))
