"""The grid engine and its settings."""

import math
from dataclasses import dataclass, replace

from jax import Array

from surprise_ppl.engines.grid.refinement import GridBeliefs
from surprise_ppl.engines.interface import Demands, Engine
from surprise_ppl.engines.nodes.engine import NodeEngine
from surprise_ppl.engines.nodes.space import Space
from surprise_ppl.errors import InputError
from surprise_ppl.model.trial import Trial

MOST_DIMENSIONS = 3
MOST_NODES = 2**24
# By the number of continuous dimensions.
_ORDERS = (2, 16, 12, 10)
_BOXES = (1, 64, 192, 384)
_MOST_BOXES = (1, 4096, 3072, 1536)


@dataclass(frozen=True)
class Grid:
    """Deterministic and differentiable quadrature.

    Args:
        tolerance: The error allowed in each box, as a share of the whole integral.
        boxes: How many boxes the mesh may use for each hypothesis. By default it suits the
            model, and `observe` raises it if it proves too few.
    """

    tolerance: float = 1e-7
    boxes: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.tolerance, float) and 1e-13 <= self.tolerance <= 1e-2):
            raise InputError(f"Grid's tolerance must be from 1e-13 to 0.01, not {self.tolerance!r}.")
        if self.boxes is not None and not (isinstance(self.boxes, int) and self.boxes >= 8):
            raise InputError(f"Grid's boxes must be a whole number, 8 or more, not {self.boxes!r}.")


def grid_obstacle(space: Space, settings: Grid) -> str | None:
    """Why the grid can't hold this model's beliefs, if it can't."""
    dimensions = len(space.extents)
    if dimensions > MOST_DIMENSIONS:
        return f"it has {dimensions} continuous dimensions, and the grid takes up to {MOST_DIMENSIONS}"
    nodes = _boxes(space, settings) * _ORDERS[dimensions] ** dimensions
    return (
        f"its grid would have {nodes:,} nodes, and the limit is {MOST_NODES:,}"
        if nodes > MOST_NODES
        else None
    )


def _boxes(space: Space, settings: Grid) -> int:
    each = settings.boxes if settings.boxes and space.extents else _BOXES[len(space.extents)]
    return each * math.prod(space.choices)


@dataclass(frozen=True)
class GridEngine(NodeEngine):
    settings: Grid
    grown: bool = False  # whether the number of boxes is the engine's own choice
    name = "grid"
    islands = 0

    @property
    def description(self) -> str:
        parts = [f"{len(self.space.extents)} continuous dimension(s)"] * bool(self.space.extents)
        parts += [f"{math.prod(self.space.choices):,} hypotheses"] * bool(self.space.choices)
        return f"a grid over {' and '.join(parts)}; {self.reason}"

    def stronger(self) -> Engine | None:
        dimensions = len(self.space.extents)
        larger = replace(self.settings, boxes=4 * (self.settings.boxes or _BOXES[dimensions]))
        may_grow = self.settings.boxes is None or (self.grown and larger.boxes <= _MOST_BOXES[dimensions])  # type: ignore[operator]
        if may_grow and not grid_obstacle(self.space, larger):
            return replace(self, settings=larger, grown=True)
        return self.fallback

    def start(self, settings: Trial, demands: Demands, seed: Array) -> GridBeliefs:
        boxes, order = _boxes(self.space, self.settings), _ORDERS[len(self.space.extents)]
        return GridBeliefs(self.space, settings, demands, boxes, order, self.settings.tolerance)
