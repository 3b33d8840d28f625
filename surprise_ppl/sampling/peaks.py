"""Finding every peak of a density, and approximating the density by a mixture with a component at each.

The search takes nothing from an engine. Newton's method climbs in each configuration of the discrete sites,
from draws of the prior. If the model may hide peaks, it also climbs from the model's guides and from scans
along each axis through the peaks found so far, until a round finds nothing new.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import gammaln, logsumexp, softmax

from surprise_ppl.errors import InputError
from surprise_ppl.model.guides import TETHER, WHOLE, find_guides, guide_score
from surprise_ppl.model.intervals import PointFunction
from surprise_ppl.numerics import newton
from surprise_ppl.sampling.space import Density, Space, Traced, in_chunks

MOST_COORDINATES = 200  # Beyond this, Hessians cost more than they save.
_SETTLED = 5e-5  # A climb has arrived when a step promises fewer nats than this.
_PROBES = 64  # So many draws estimate a peak's mass.
_UNRECORDED, _NEGLIGIBLE = (
    40.0,
    14.0,
)  # A peak this many nats below the greatest is forgotten, or not sampled.
_DISTINCT = 4.0  # Gaussians are distinct if their two KL divergences sum to this, as they do 2 sds apart.
_MOST_PEAKS, _MOST_ROUNDS, _MOST_EXPLORED = 1024, 8, 16
_EFFORT = 2**26  # A scan or a set of climbs computes about this many numbers.
_SHRINKAGES = (1e-9, 0.03, 0.2, 0.6, 1.0)


class Gaussian(NamedTuple):
    """A Gaussian or a Student-t, in NumPy. Leading axes hold several of them."""

    mean: np.ndarray  # (..., size)
    factor: np.ndarray  # (..., size, size), any square root of the covariance
    freedom: float = np.inf  # a Student-t's degrees of freedom

    @classmethod
    def fitted(cls, points: np.ndarray) -> Gaussian:
        """The points' moments. Correlations are shrunk as far as held-out points favour."""
        first, second = np.array_split(points, 2)
        best = max(_SHRINKAGES, key=lambda amount: cls._shrunk(first, amount).log(second).mean())
        return cls._shrunk(points, best)

    @classmethod
    def _shrunk(cls, points: np.ndarray, amount: float) -> Gaussian:
        mean, spread = points.mean(axis=0), points.std(axis=0)
        spread = np.where(spread > 0, spread, 1)
        standard = (points - mean) / spread
        correlation = (1 - amount) * standard.T @ standard / len(points) + amount * np.eye(len(mean))
        return cls(mean, spread[:, None] * np.linalg.cholesky(correlation))

    @property
    def log_volume(self) -> np.ndarray:
        return np.linalg.slogdet(self.factor)[1]

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(..., count, size)."""
        noise = rng.standard_normal((*self.mean.shape[:-1], count, self.mean.shape[-1]))
        if np.isfinite(self.freedom):
            noise /= np.sqrt(rng.chisquare(self.freedom, (*noise.shape[:-1], 1)) / self.freedom)
        return self.mean[..., None, :] + noise @ self.factor.mT

    def whitened(self, points: np.ndarray) -> np.ndarray:
        return (points - self.mean[..., None, :]) @ np.linalg.inv(self.factor).mT

    def log(self, points: np.ndarray) -> np.ndarray:
        size, freedom = self.mean.shape[-1], self.freedom
        squares = np.square(self.whitened(points)).sum(axis=-1)
        if np.isinf(freedom):
            logs = -0.5 * (squares + size * np.log(2 * np.pi))
        else:
            constant = gammaln((freedom + size) / 2) - gammaln(freedom / 2)
            logs = constant - size / 2 * np.log(freedom * np.pi)
            logs = logs - (freedom + size) / 2 * np.log1p(squares / freedom)
        return logs - self.log_volume[..., None]

    def given(self, known: np.ndarray, points: np.ndarray) -> Gaussian:
        """For each point, the distribution of the other coordinates given its `known` ones."""
        count = known.sum()
        factor = np.linalg.qr(np.vstack([self.factor[known], self.factor[~known]]).T, mode="r").T
        noise = np.linalg.solve(factor[:count, :count], (points - self.mean)[:, known].T).T
        return self._replace(
            mean=self.mean[~known] + noise @ factor[count:, :count].T, factor=factor[count:, count:]
        )


class Mixture(NamedTuple):
    components: list[Gaussian]
    weights: np.ndarray

    def log_joint(self, points: np.ndarray) -> np.ndarray:
        """Each component's log weight plus its log density, on a new last axis."""
        return np.stack([one.log(points) for one in self.components], axis=-1) + np.log(self.weights)

    def log(self, points: np.ndarray) -> np.ndarray:
        return logsumexp(self.log_joint(points), axis=-1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        counts = zip(self.components, rng.multinomial(count, self.weights), strict=True)
        return np.vstack([one.draw(share, rng) for one, share in counts])


class Summits(NamedTuple):
    """Where each climb ended."""

    points: Any
    logs: Any
    precision_factors: Any
    settled: Any

    def laplace(self, free: np.ndarray) -> Gaussian:
        """Laplace's approximation over these coordinates, in the square root nearest to the axes."""
        factors = self.precision_factors[:, free[:, None], free]
        factors = np.where(np.isfinite(factors).all(axis=(1, 2), keepdims=True), factors, np.eye(len(free)))
        scales = np.linalg.norm(factors, axis=-1, keepdims=True)
        vectors, values, _ = np.linalg.svd(factors / scales)
        return Gaussian(self.points[:, free], (vectors / values[:, None]) @ vectors.mT / scales)


class _Rows(NamedTuple):
    """One function, with a setting and a mask of the free coordinates for each row, as Newton's densities."""

    function: Density | Traced
    settings: Any
    free: Array

    def log_density(self, position: Array) -> Array:
        def at(point: Array, setting: Any, free: Array) -> Array:
            return self.function(jnp.where(free, point, jax.lax.stop_gradient(point)), setting)

        logs = jax.vmap(jax.vmap(at, (1, None, None)), (1, 0, 0))(position, self.settings, self.free)
        return jnp.where(jnp.isfinite(logs), logs, -jnp.inf)

    def log_density_and_slope(self, position: Array) -> tuple[Array, Array]:
        logs, pull_back = jax.vjp(self.log_density, position)
        return logs, pull_back(jnp.ones_like(logs))[0]


@jax.jit
def _climb(function: Density | Traced, steps: Array, starts: Array, settings: Any, free: Array) -> Summits:
    rows = _Rows(function, settings, free)
    position, logs, factors, gain = newton.climb(
        rows, starts.T[..., None], _SETTLED, steps, newton.factor_of_magnitude
    )
    return Summits(
        position[..., 0].T, logs[:, 0], factors[:, 0], (gain[:, 0] <= _SETTLED) & (logs[:, 0] > -jnp.inf)
    )


def climb(
    function: Density | Traced, starts: np.ndarray, settings: Any = None, free: Any = True, steps: int = 100
) -> Summits:
    """Maximise `function(point, setting)` from each start, over the coordinates that `free` flags."""
    cost = function.cost
    if isinstance(function, Density) and settings is not None:
        cost, settings = function.terms.cost, settings if len(function.configurations) > 1 else None
    rows = starts, settings, np.broadcast_to(free, starts.shape)
    return in_chunks(functools.partial(_climb, function, steps), rows, cost, copies=max(32, starts.shape[1]))


class Peak(NamedTuple):
    fit: Gaussian
    configuration: int
    log_mass: float


class Landscape(NamedTuple):
    """A density's peaks, the greatest first, and the mixture that approximates the whole density."""

    peaks: list[Peak]
    mixture: Mixture


def find_peaks(
    density: Density, space: Space, rng: np.random.Generator, known: np.ndarray | None = None
) -> Landscape:
    """`known` are points at which the density is known to have mass, such as a user's draws."""
    scattered = space.scattered(rng) if known is None else np.vstack([space.scattered(rng), known])
    joint = density.log_joint(scattered)
    usable = np.flatnonzero(np.isfinite(joint.max(axis=1)))
    if not len(usable):
        raise InputError(
            f"The density is zero or NaN at each of {len(scattered)} points drawn from the prior, so there "
            "is nowhere to start sampling. Check that the prior allows the data."
        )
    low, middle, high = np.quantile(scattered[usable], [0.16, 0.5, 0.84], axis=0)
    broad = Gaussian(middle, np.diag(np.where(high > low, (high - low) / 2, 1)))
    if space.size > MOST_COORDINATES:
        return Landscape([], Mixture([broad], np.ones(1)))

    search = _Search(density, broad, rng)
    best = usable[np.argsort(-joint[usable].max(axis=1))]
    rows = np.union1d(best[:4], usable[: search.climbs // 4 if space.may_hide_peaks else 8])
    starts = scattered[np.concatenate([rows, joint.argmax(axis=0)])]
    summits = search.climb_from(starts, np.concatenate([joint[rows].argmax(axis=1), density.configurations]))
    if space.may_hide_peaks:
        search.explore(scattered[usable])

    # A funnel has no peak. There the prior's widths must serve.
    peaks = search.peaks
    rough = [broad, broad._replace(mean=summits.points[summits.logs.argmax()])]
    masses = [_log_masses(density, fit, None, rng) for fit in rough]
    greatest = logsumexp([peak.log_mass for peak in peaks]) if peaks else -np.inf
    fits = _distinct([peak.fit for peak in peaks if peak.log_mass > greatest - _NEGLIGIBLE])
    if max(masses) >= greatest + 5 and len(fits) < 2:
        return Landscape([], Mixture([rough[np.argmax(masses)]], np.ones(1)))
    if len(fits) == 1:
        return Landscape(peaks, Mixture(fits, np.ones(1)))
    return Landscape(peaks, _fitted_mixture(density, _distinct([*fits, broad]), rng))


class _Search:
    """The peaks found so far, the greatest first. Each configuration has its own."""

    def __init__(self, density: Density, broad: Gaussian, rng: np.random.Generator) -> None:
        self.density, self.broad, self.rng = density, broad, rng
        self.peaks: list[Peak] = []
        self.climbs = int(np.clip(_EFFORT // (64 * density.terms.cost * (len(broad.mean) + 8)), 32, 256))

    def climb_from(self, starts: np.ndarray, configurations: np.ndarray) -> Summits:
        summits = climb(self.density, starts, configurations)
        means, factors, _ = summits.laplace(np.arange(starts.shape[1]))
        found = [
            (Gaussian(means[row], factors[row]), configurations[row])
            for row in np.flatnonzero(summits.settled)
        ]
        if found := self._new(found):
            (means, factors), owners = (
                _stacked([fit for fit, _ in found]),
                np.array([one for _, one in found]),
            )
            fits = _narrowed(self.density, Gaussian(means, factors), owners)
            masses = _log_masses(self.density, fits, owners[:, None], self.rng)
            for row in np.argsort(-masses):
                if self._new([(fit := Gaussian(fits.mean[row], fits.factor[row]), owners[row])]):
                    self.peaks.append(Peak(fit, owners[row], masses[row]))
        self.peaks.sort(key=lambda peak: -peak.log_mass)
        greatest = {peak.configuration: peak.log_mass for peak in reversed(self.peaks)}
        self.peaks = [
            peak for peak in self.peaks if peak.log_mass > greatest[peak.configuration] - _UNRECORDED
        ]
        return summits

    def _new(self, found: list[tuple[Gaussian, int]]) -> list[tuple[Gaussian, int]]:
        new = []
        for configuration in dict.fromkeys(owner for _, owner in found):
            known = [peak.fit for peak in self.peaks if peak.configuration == configuration]
            fits = _distinct([fit for fit, owner in found if owner == configuration], known)
            new += [(fit, configuration) for fit in fits]
        return new

    def explore(self, scattered: np.ndarray) -> None:
        """Search from each new peak that matters, which also finds the combinations of separate peaks."""
        function = PointFunction(
            lambda point, one: [self.density(point, one)], scattered[0], jnp.zeros((), int)
        )
        explored: set[bytes] = set()
        centres = [Peak(self.broad, 0, -np.inf)]
        for round_ in range(_MOST_ROUNDS):
            new = [peak for peak in self.peaks if peak.fit.mean.tobytes() not in explored]
            new = [peak for peak in new if not round_ or peak.log_mass > self.peaks[0].log_mass - _NEGLIGIBLE]
            # On a line, the first round's scan through each configuration has covered everything.
            if round_ and not (new and scattered.shape[1] > 1):
                return
            centres = new[:_MOST_EXPLORED] or centres
            explored.update(peak.fit.mean.tobytes() for peak in centres)
            starts = [*self._scanned(centres), *self._guided(function, centres, scattered)]
            if starts:
                self.climb_from(*map(np.concatenate, zip(*starts, strict=True)))

    def _scanned(self, centres: list[Peak]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The highest local maxima along each axis through each peak. Points are densest near the peak."""
        size = len(self.broad.mean)
        count = min(_EFFORT // max(self.density.terms.cost, 2**8), 2**17 * len(centres)) // (
            size * len(centres)
        )
        if count < 32:
            return
        for fit, configuration, _ in centres:
            reach = 6 * np.diagonal(self.broad.factor)
            even = self.broad.mean + reach * np.linspace(-1, 1, count * 3 // 4)[:, None]
            near = np.linalg.norm(fit.factor, axis=1)
            fanned = np.sinh(np.arcsinh(10 * reach / near) * np.linspace(-1, 1, count // 4)[:, None])
            lines = np.sort(np.vstack([even, fit.mean + near * fanned]), axis=0)
            points = np.where(np.eye(size, dtype=bool), lines[:, None], fit.mean)
            logs = self.density.log(points, configuration)
            tops = (
                (logs[1:-1] > logs[:-2]) & (logs[1:-1] >= logs[2:]) & (np.abs(lines - fit.mean) > near)[1:-1]
            )
            highest = np.argsort(-logs[1:-1][tops])[: self.climbs // len(centres)]
            if len(highest):
                yield points[1:-1][tops][highest], np.full(len(highest), configuration)

    def _guided(
        self, function: PointFunction, centres: list[Peak], scattered: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Where the guides lead from the peaks and from the prior's draws."""
        if not (guides := find_guides(function)):
            return
        rng, count, widths = self.rng, self.climbs, np.diagonal(self.broad.factor)

        def score(point: Array, setting: tuple[Array, ...]) -> Array:
            start, *choice = setting
            return (
                guide_score(function, point, *choice)
                - 0.5 * (((point - start) / (TETHER * widths)) ** 2).sum()
            )

        # Every guide is followed as a whole, and then its elements take turns in a random order.
        orders = [[WHOLE, *rng.permutation(guide.size)[:count]] for guide in guides]
        plan = [
            (g, order[rank]) for rank in range(count) for g, order in enumerate(orders) if rank < len(order)
        ]
        chosen, elements = np.resize(plan, (count, 2)).T
        picked, at_peak = rng.integers(len(centres), size=count), rng.random(count) < 0.7
        starts = np.where(
            at_peak[:, None],
            _stacked([peak.fit for peak in centres])[0][picked],
            rng.choice(scattered, count),
        )
        owners = np.array([peak.configuration for peak in centres])[picked]
        owners = np.where(at_peak, owners, rng.choice(self.density.configurations, count))
        settings = starts, owners, chosen, elements, rng.uniform(0.3, 2, count) * rng.choice([-1, 1], count)
        traced = Traced.of(score, starts[0], tuple(column[0] for column in settings))
        yield climb(traced, starts, settings, steps=30).points, owners


def _stacked(fits: list[Gaussian]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([fit.mean for fit in fits]), np.array([fit.factor for fit in fits])


def _distinct(fits: list[Gaussian], known: list[Gaussian] | None = None) -> list[Gaussian]:
    """Those that differ in place or in width from the known ones and from all before them."""
    every, first = [*(known or []), *fits], len(known or [])
    if len(every) < 2:
        return fits
    means, factors = _stacked(every)
    inverses, kept = np.linalg.inv(factors), list(range(first))
    for row in range(first, len(every)):
        gaps = (means[kept] - means[row])[..., None]
        parts = (
            inverses[kept] @ gaps,
            inverses[row] @ gaps,
            inverses[kept] @ factors[row],
            inverses[row] @ factors[kept],
        )
        if (sum(np.square(part).sum(axis=(1, 2)) for part in parts) / 2 - means.shape[1] > _DISTINCT).all():
            kept.append(row)
    return [every[row] for row in kept[first : first + _MOST_PEAKS]]


def _narrowed(density: Density, fits: Gaussian, configurations: np.ndarray) -> Gaussian:
    """Shrink each fit to where the density has fallen by a nat. Curvature overstates a kink or a flat top."""
    ladder = np.geomspace(2.0**-32, 2, 67)
    means, factors = fits.mean.copy(), fits.factor.copy()
    for row, configuration in enumerate(configurations):
        steps = np.multiply.outer(np.outer([-1, 1], ladder), factors[row].T)
        logs = density.log(
            np.vstack([means[row], means[row] + steps.reshape(-1, means.shape[1])]), configuration
        )
        fallen = (logs[1:] < logs[0] - 1).reshape(steps.shape[:-1])
        below, above = ladder[np.where(fallen.any(axis=1), fallen.argmax(axis=1), -1)]
        too_wide = below + above < 1.4
        means[row] += factors[row] @ np.where(too_wide, (above - below) / 4, 0)
        factors[row] *= np.where(too_wide, (below + above) / 3, 1)
    return Gaussian(means, factors)


def _log_masses(density: Density, fits: Gaussian, configurations: Any, rng: np.random.Generator) -> Any:
    """The mass under each fit, by importance sampling. A poor fit gives too little."""
    with np.errstate(all="ignore"):
        points = fits.draw(_PROBES, rng)
        masses = logsumexp(density.log(points, configurations) - fits.log(points), axis=-1) - np.log(_PROBES)
    return np.where(np.isfinite(masses), masses, -np.inf)


def _fitted_mixture(density: Density, fits: list[Gaussian], rng: np.random.Generator) -> Mixture:
    """Fit a mixture of Student-t's to the density by importance-weighted EM (Cappé et al. 2008)."""
    size = len(fits[0].mean)
    freedom, count = 4.0 + 2 * size, max(8, 8192 // len(fits))
    fits, weights = [fit._replace(freedom=freedom) for fit in fits], np.full(len(fits), 1 / len(fits))
    for _ in range(4):
        points = np.vstack([fit.draw(count, rng) for fit in fits])
        logs = np.stack([fit.log(points) for fit in fits])
        importance = softmax(density.log(points) - logsumexp(logs, axis=0))
        # The weights are iterated alone first, since they can be far from right where components overlap.
        relative = np.exp(logs - logs.max(axis=0))
        for _ in range(20):
            weights = np.maximum(weights * (relative @ (importance / (weights @ relative))), 1e-12)
        shares = weights[:, None] * relative * (importance / (weights @ relative))
        for index, (fit, share) in enumerate(zip(fits, shares, strict=True)):
            if share.sum() ** 2 > 50 * size * np.square(share).sum() > 0:
                pull = share * (freedom + size) / (freedom + np.square(fit.whitened(points)).sum(axis=1))
                mean = pull @ points / pull.sum()
                standard = fit._replace(mean=mean).whitened(points)
                stretch = np.linalg.cholesky(
                    (standard.T * pull) @ standard / share.sum() + 1e-6 * np.eye(size)
                )
                fits[index] = Gaussian(mean, fit.factor @ stretch, freedom)
    kept = [index for index in np.argsort(-weights) if weights[index] > np.exp(-_NEGLIGIBLE)]
    return Mixture([fits[index] for index in kept], weights[kept] / weights[kept].sum())
