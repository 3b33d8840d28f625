"""Finding a density's peaks by Newton's method, which is indifferent to the scale of the data."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from surprise_ppl.errors import InputError
from surprise_ppl.sampling.montecarlo.density import Density
from surprise_ppl.sampling.montecarlo.gaussians import Gaussian

MOST_COORDINATES = 200  # beyond this, Hessians cost more than they save
_LEAST_CURVATURE = 1e-12  # of a Hessian scaled to a unit diagonal
_SETTLED = 1e-4  # the squared distance left to the peak, in its own widths
_ROUNDING = 1e-13  # of a log density
_BACKTRACKS = 30
_STARTS = 12
_PROBES = 64
_MOST_PEAKS = 4
_NEGLIGIBLE = 10.0  # nats of mass below the greatest peak


class Summits(NamedTuple):
    points: np.ndarray
    logs: np.ndarray
    laplace: Gaussian  # over the coordinates that were free
    settled: np.ndarray


def climb(density: Density, starts: np.ndarray, free: np.ndarray | None = None, steps: int = 100) -> Summits:
    """Ascend from each start. `free` lists the coordinates that may move, for all starts or for each."""
    points, logs = starts.copy(), density.log(starts)
    free = np.arange(points.shape[1]) if free is None else free
    free = np.broadcast_to(free, (len(points), free.shape[-1]))
    factors = np.tile(np.eye(free.shape[1]), (len(points), 1, 1))
    settled = np.zeros(len(points), bool)
    active = np.flatnonzero(np.isfinite(logs) & bool(free.size))
    for _ in range(steps):
        if not len(active):
            break
        gradients, hessians = density.derivatives(points[active])
        rows, own = np.arange(len(active))[:, None], free[active]
        factors[active] = _widths(hessians[rows[..., None], own[:, :, None], own[:, None]])
        with np.errstate(all="ignore"):
            whitened = gradients[rows, own][:, None] @ factors[active]
            settled[active] = np.square(whitened).sum(axis=(1, 2)) < _SETTLED + _ROUNDING * np.abs(
                logs[active]
            )
            moves = np.zeros_like(gradients)
            moves[rows, own] = (whitened @ factors[active].mT)[:, 0]
        going = ~settled[active] & np.isfinite(moves).all(axis=1)
        active = _advance(density, points, logs, active[going], moves[going])
    return Summits(points, logs, Gaussian(np.take_along_axis(points, free, axis=1), factors), settled)


def _widths(hessians: np.ndarray) -> np.ndarray:
    """A square root of |H|⁻¹. The absolute value turns Newton's step uphill in a convex tail."""
    hessians = np.where(np.isfinite(hessians), hessians, 0)
    scales = np.sqrt(np.abs(np.diagonal(hessians, axis1=1, axis2=2)))
    scales = np.where(scales > 1e-100, scales, 1)[..., None]
    with np.errstate(over="ignore"):
        values, vectors = np.linalg.eigh(np.clip(hessians / scales / scales.mT, -1e12, 1e12))
    floor = _LEAST_CURVATURE * np.maximum(np.abs(values).max(axis=1, keepdims=True), 1)
    return (vectors / np.sqrt(np.maximum(np.abs(values), floor))[:, None]) @ vectors.mT / scales


def _advance(
    density: Density, points: np.ndarray, logs: np.ndarray, rows: np.ndarray, moves: np.ndarray
) -> np.ndarray:
    """Shorten each move until it gains, and make it in place. Returns the rows that moved."""
    waiting = np.ones(len(rows), bool)
    for backtrack in range(_BACKTRACKS):
        if not waiting.any():
            break
        trying = rows[waiting]
        tried = points[trying] + moves[waiting] / 2 ** (backtrack * (1 + backtrack / 20))
        reached = density.log(tried)
        gains = (reached > logs[trying]) & np.isfinite(reached)
        points[trying[gains]], logs[trying[gains]] = tried[gains], reached[gains]
        waiting[waiting] = ~gains
    return rows[~waiting]


def find_peaks(density: Density, scattered: np.ndarray, rng: np.random.Generator) -> list[Gaussian]:
    """An approximation at each peak that holds much mass, the greatest first."""
    logs = density.log(scattered)
    usable = np.flatnonzero(np.isfinite(logs))
    if not len(usable):
        raise InputError(
            f"The density is zero or NaN at each of {len(scattered)} points drawn from the prior, so there "
            "is nowhere to start sampling. Check that the prior allows the data."
        )
    low, middle, high = np.quantile(scattered[usable], [0.16, 0.5, 0.84], axis=0)
    broad = Gaussian(middle, np.diag(np.where(high > low, (high - low) / 2, 1)))
    if len(middle) > MOST_COORDINATES:
        return [broad]

    best = usable[np.argsort(-logs[usable])]
    summits = climb(density, scattered[np.union1d(best[: _STARTS // 3], usable[: 2 * _STARTS // 3])])
    means, factors, _ = summits.laplace
    fits = [Gaussian(means[index], factors[index]) for index in np.flatnonzero(summits.settled)]
    masses = np.array([_log_mass(density, fit, rng) for fit in fits])
    # A funnel has no peak and a kink has no curvature. There the prior's widths must serve.
    rough = [broad, broad._replace(mean=summits.points[summits.logs.argmax()])]
    rough_masses = np.array([_log_mass(density, fit, rng) for fit in rough])
    if rough_masses.max() >= masses.max(initial=-np.inf) + _NEGLIGIBLE / 2:
        return [rough[rough_masses.argmax()]]
    peaks: list[Gaussian] = []
    for index in np.argsort(-masses):
        if masses[index] > masses.max() - _NEGLIGIBLE and _is_apart(fits[index], peaks):
            peaks.append(fits[index])
    return peaks[:_MOST_PEAKS]


def _log_mass(density: Density, fit: Gaussian, rng: np.random.Generator) -> float:
    """By importance sampling, so a poor fit gives too little."""
    with np.errstate(all="ignore"):
        points = fit.draw(_PROBES, rng)
        mass = logsumexp(density.log(points) - fit.log(points)) - np.log(_PROBES)
    return float(mass) if np.isfinite(mass) else -np.inf


def _is_apart(fit: Gaussian, peaks: list[Gaussian]) -> bool:
    return all(np.linalg.norm(peak.whitened(fit.mean[None])) > 2 for peak in peaks)
