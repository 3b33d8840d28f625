"""Ways to hold a belief. Pass one as `engine=` to choose its settings."""

from surprise_ppl.engines.grid.engine import Grid
from surprise_ppl.engines.particles.engine import Particles

__all__ = ["Grid", "Particles"]
