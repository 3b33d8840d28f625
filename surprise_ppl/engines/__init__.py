"""Ways to hold a belief. Pass one as `engine=` to choose its settings."""

from surprise_ppl.engines.grid.refinement import Grid
from surprise_ppl.engines.particles.importance import Particles

__all__ = ["Grid", "Particles"]
