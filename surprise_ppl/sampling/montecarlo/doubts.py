"""Saying when draws can't support an answer."""

import warnings
from collections.abc import Iterable

import numpy as np
from numpyro.diagnostics import split_gelman_rubin
from scipy.special import ndtri
from scipy.stats import rankdata

from surprise_ppl.sampling.montecarlo.estimates import effective_size
from surprise_ppl.sampling.montecarlo.nuts import Draws

FEWEST_EFFECTIVE = 100
_GREATEST_R_HAT = 1.02


class DrawsWarning(UserWarning):
    """The draws may not support the numbers, or their standard errors."""


def doubts_about(name: str, draws: Draws, owners: np.ndarray) -> list[str]:
    """What is wrong with these chains. `owners` names the site of each coordinate."""
    doubts = []
    if divergences := int(np.sum(draws.stats.get("diverging", 0))):
        doubts.append(
            f"{divergences} of the {len(draws.rows)} draws of the {name} diverged, so part of it may be "
            "missed. Reparameterise the model; for a hierarchy, try the non-centred form."
        )
    if not draws.points.shape[-1]:
        return doubts
    bulk = _normal_scores(draws.points)
    tails = _normal_scores(np.abs(draws.points - np.median(draws.rows, axis=0)))
    with np.errstate(all="ignore"):
        r_hat = np.nan_to_num(np.fmax(split_gelman_rubin(bulk), split_gelman_rubin(tails)), nan=1.0)
    sizes = effective_size(bulk)
    if r_hat.max() > _GREATEST_R_HAT:
        doubts.append(
            f"The chains of the {name} disagree: R-hat is {r_hat.max():.3g} at site "
            f"'{owners[r_hat.argmax()]}'. Take more draws, or reparameterise the model."
        )
    if sizes.min() < FEWEST_EFFECTIVE:
        doubts.append(
            f"The draws of the {name} have an effective sample size of {sizes.min():.0f} at site "
            f"'{owners[sizes.argmin()]}'. Take more draws."
        )
    return doubts


def _normal_scores(points: np.ndarray) -> np.ndarray:
    """Rank normalisation (Vehtari et al. 2021), which makes the diagnostics hold for heavy tails."""
    ranks = rankdata(points.reshape(-1, points.shape[-1]), axis=0)
    return ndtri((ranks - 0.375) / (len(ranks) + 0.25)).reshape(points.shape)


def voiced(doubts: Iterable[str]) -> str:
    """Warn the caller of a public function of each doubt, and return them as one attribute."""
    distinct = list(dict.fromkeys(doubts))
    for doubt in distinct:
        warnings.warn(doubt, DrawsWarning, stacklevel=3)
    return "\n".join(distinct)
