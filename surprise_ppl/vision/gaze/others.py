"""What the other observers say about a landing: how many agree, and the map of their gaze."""

import numpy as np
from scipy.stats import hypergeom

from surprise_ppl.vision.gaze.landings import Landings
from surprise_ppl.vision.gaze.screen import STANDARD_GRID, Screen
from surprise_ppl.vision.grid import cell_centres

OTHER_OBSERVERS = "other_observers"


def agreement_weights(landings: Landings, panel: int) -> np.ndarray:
    """(level, landing): the chance that at least 1, 2, … of a panel look within the landing's disc.

    The panel is the saccade's own observer and others drawn at random, so a level means the same
    however many people watched. A panel that holds everybody gives weights of 0 and 1.
    """
    distance = np.linalg.norm(landings.others - landings.position[:, None], axis=-1)
    counts = np.stack([np.isfinite(distance).sum(axis=1), (distance <= landings.radius).sum(axis=1)])
    (watching, near), kind = np.unique(counts, axis=1, return_inverse=True)
    chance = hypergeom(np.maximum(watching, 1), near, np.minimum(panel - 1, watching))
    return chance.sf(np.arange(panel)[:, None] - 1)[:, kind]


def gaze_density(gaze: np.ndarray, screen: Screen, shape: tuple[int, int] = STANDARD_GRID) -> np.ndarray:
    """(moment, y, x): a Gaussian one cell wide at each known position of `gaze`, (moment, recording, 2)."""

    def bumps(centres: np.ndarray, length: float, cells: int) -> np.ndarray:
        offsets = cell_centres(cells, length) - centres[..., None]
        return np.nan_to_num(np.exp(-0.5 * (offsets / screen.cell) ** 2))

    down, across = bumps(gaze[..., 1], screen.height, shape[0]), bumps(gaze[..., 0], screen.width, shape[1])
    return down.swapaxes(1, 2) @ across
