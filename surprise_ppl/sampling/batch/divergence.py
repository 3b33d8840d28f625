"""KL divergence between two sampled densities, over all latent sites or the marginal of some."""

from collections.abc import Collection

import numpy as np
from scipy.special import softmax

from surprise_ppl.errors import InputError, listed
from surprise_ppl.sampling.batch.densities import Factors, Sampled, product
from surprise_ppl.sampling.batch.question import tail_doubts
from surprise_ppl.sampling.montecarlo.estimates import Estimate
from surprise_ppl.sampling.montecarlo.marginals import Kept, Marginal, marginal
from surprise_ppl.sampling.montecarlo.nuts import Effort
from surprise_ppl.sampling.montecarlo.space import Space

_THINNING = 2  # each draw costs an integral
_GREATEST_BIAS = 0.02


def divergence(
    first: Sampled, second: Sampled, space: Space, sites: Collection[str] | None, effort: Effort
) -> tuple[Estimate, list[str]]:
    """KL(first ‖ second), and any doubts about it. Discrete sites are summed over exactly."""
    sites = list(sites or space.latents)
    kept = Kept(np.isin(space.owners, sites), space.groups(sites))
    points, source = first.draws.points, first.name
    if not kept.coordinates.all():
        points, source = (
            points[:, :: _THINNING * (4 if first.is_prior else 1)],
            f"{first.name} of {listed(sites)}",
        )
    rows = points.reshape(points.shape[0] * points.shape[1], space.size)
    own, other = (_marginal(one, space, sites, kept, rows, effort) for one in (first, second))

    shares = softmax(own.logs, axis=1)
    with np.errstate(invalid="ignore"):
        ratios = np.where(shares > 0, shares * (own.logs - other.logs), 0).sum(axis=1)
    mean = Estimate.mean(source, ratios.reshape(points.shape[:2]))
    bias = float((shares * (own.corrections + other.corrections)).sum(axis=1).mean())
    doubts = tail_doubts(mean, source)
    if bias > _GREATEST_BIAS:
        doubts.append(
            f"The sites other than {listed(sites)} could not be integrated out accurately, so the divergence "
            "may be biased. Reparameterise them; for a hierarchy, try the non-centred form."
        )
    return mean + Estimate(0.0, bias=bias) - first.log_normaliser + second.log_normaliser, doubts


def _marginal(
    of: Sampled, space: Space, sites: list[str], kept: Kept, points: np.ndarray, effort: Effort
) -> Marginal:
    if kept.coordinates.all():
        logs = kept.summed(of.density.log_joint(points))
        return Marginal(logs, np.zeros_like(logs))
    shuffled = np.where(kept.coordinates, points, points[::-1])
    before, after = space.values(points), space.values(shuffled)
    if moved := [name for name in sites if not np.allclose(before[name], after[name], rtol=1e-12, atol=0)]:
        raise InputError(
            f"The support of {listed(moved)} depends on another latent site. Add that to `sites`."
        )
    if of.is_prior:
        # Sites that have no parents among the others carry their own marginal.
        own = product(of.density.terms, Factors(prior=True), np.isin(list(space.latents), sites))
        logs = own.log_joint(points)
        first = np.unique(kept.groups, return_index=True)[1]
        if np.allclose(logs[:, first][:, kept.groups], own.log_joint(shuffled), rtol=1e-12):
            return Marginal(logs[:, first], np.zeros((len(points), len(first))))
    return marginal(of.density, of.draws.rows, points, kept, effort.rng(f"{of.name} marginal"))
