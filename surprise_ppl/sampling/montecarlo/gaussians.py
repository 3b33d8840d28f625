"""Gaussian and Student-t approximations, in NumPy. Leading axes hold several of them."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

_SHRINKAGES = (1e-9, 0.03, 0.2, 0.6, 1.0)


class Gaussian(NamedTuple):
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
