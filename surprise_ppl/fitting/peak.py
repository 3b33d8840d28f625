"""Climbing to the posterior's peak by Newton steps, which each subject damps as it needs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize

from surprise_ppl.errors import InputError
from surprise_ppl.fitting.design_matrix import Layout
from surprise_ppl.fitting.likelihood import Likelihood, by_subject
from surprise_ppl.fitting.population import Laplace, Population, Quadratic, negative_log_marginal, positive
from surprise_ppl.sampling.threads import Progress, in_threads, jitted

_MOST_STEPS, _MOST_RETRIES = 60, 12
_STARTS = (-2.0, -1.0, 1.0, 2.0)  # standard values that each subject tries for each parameter
_FARTHEST = 4.0  # that a quadratic's own peak may lie
_ARRIVED, _NEAR = 0.02, 0.3  # posterior sds; steps about a kink in the likelihood never shrink
_SLACK = 0.05  # nats by which a step may fall short of what is promised

type _Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Peak(NamedTuple):
    laplace: Laplace
    coefficients: np.ndarray
    information: np.ndarray  # (subjects, rows): the share of the prior's variance that the data remove
    moving: np.ndarray  # the subjects that had not arrived when the search ended


def _with_slopes(likelihood: Likelihood, population: Population, coefficients: Array) -> tuple[Array, Array]:
    values, pull_back = jax.vjp(functools.partial(by_subject, likelihood, population), coefficients)
    return values, pull_back(jnp.ones_like(values))[0]


def find_peak(likelihood: Likelihood, population: Population, layout: Layout, progress: Progress) -> Peak:
    def evaluate(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, slopes = jax.device_get(jitted(_with_slopes)(likelihood, population, coefficients))
        valid = np.isfinite(values) & np.isfinite(slopes).all(axis=1)
        return np.where(valid, values, -np.inf), np.where(valid[:, None], slopes, np.nan)

    population = jax.device_put(population)
    progress("Finding the peak", 0, _MOST_STEPS)
    point = _start(evaluate, population, layout)
    values, slopes = evaluate(point)
    hyper, damping, widths = np.zeros(population.hyper_size), np.zeros(len(point)), np.full(point.shape, 0.02)
    identity = np.eye(point.shape[1])
    for step in range(_MOST_STEPS):
        curvature = _curvature(evaluate, point, slopes, widths)
        quadratic = Quadratic(point, slopes, positive(curvature, functools.partial(_bounded, slopes)))
        widths = np.diagonal(quadratic.precision + identity, axis1=1, axis2=2) ** -0.5
        for _ in range(_MOST_RETRIES):
            added = (damping[:, None] / widths**2)[..., None] * identity
            damped = quadratic._replace(precision=quadratic.precision + added)
            hyper, target = _marginal_peak(population, damped, hyper)
            reached, new_slopes = evaluate(target)
            bend = ((target - point) * slopes).sum(axis=1) - damped.gain(target)
            short = ~(reached - values >= damped.gain(target) - 0.7 * bend - _SLACK)
            if not short.any():
                break
            damping = np.where(short, np.maximum(4 * damping, 0.5), damping)
        strides = (np.abs(target - point) / widths).max(axis=1)
        if np.isfinite(reached).all():
            point, values, slopes = target, reached, new_slopes
        damping = np.where(damping > 0.1, damping / 3, 0)
        progress("Finding the peak", step + 1, _MOST_STEPS)
        if strides.max() < _ARRIVED:
            break
    progress("Finding the peak", _MOST_STEPS, _MOST_STEPS)
    hyper = _marginal_peak(population, quadratic, hyper)[0]
    own = positive(curvature, lambda values, _: np.maximum(values, 0))
    information = 1 - np.diagonal(np.linalg.inv(own + identity), axis1=1, axis2=2)
    laplace = Laplace(quadratic, hyper, _hyper_factor(population, quadratic, hyper))
    return Peak(laplace, point, information, strides > _NEAR)


def _start(evaluate: _Evaluate, population: Population, layout: Layout) -> np.ndarray:
    """The best of a few values for each coefficient in turn, lest a lesser peak trap a subject."""
    point = np.zeros(population.loadings.shape[:2])
    best = evaluate(point)[0]
    for row in reversed(range(len(population.weights))):
        tried = [np.where(np.arange(point.shape[1]) == row, value, point) for value in _STARTS]
        for other, (values, _) in zip(tried, in_threads(evaluate, tried), strict=True):
            gains = values - 0.5 * other[:, row] ** 2 > best - 0.5 * point[:, row] ** 2
            if row not in population.own_rows:
                gains[:] = values.sum() > best.sum()
            point, best = np.where(gains[:, None], other, point), np.where(gains, values, best)
    if not np.isfinite(best).all():
        raise InputError(
            f"The responses of {layout.named(~np.isfinite(best))} are impossible under the model, or their "
            "likelihood has no gradient, at every value that was tried. Check the model and its priors."
        )
    return point


def _curvature(evaluate: _Evaluate, point: np.ndarray, slopes: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """From the slopes on either side, at about the posterior's width, so that fine ripples don't count."""
    steps = [0.5 * widths * unit for unit in np.eye(point.shape[1])]
    sides = in_threads(evaluate, [point + sign * step for step in steps for sign in (-1, 1)])
    around = np.array([np.where(np.isnan(side), slopes, side) for _, side in sides])
    return (around[::2] - around[1::2]).transpose(1, 0, 2) / widths[..., None]


def _bounded(slopes: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(values), np.abs(np.einsum("sr,sre->se", slopes, vectors)) / _FARTHEST)


def _marginal(population: Population, quadratic: Quadratic, hyper: np.ndarray) -> Any:
    return jax.device_get(jitted(negative_log_marginal)(population, quadratic, hyper))


def _marginal_peak(
    population: Population, quadratic: Quadratic, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    quadratic = jax.device_put(quadratic)

    def objective(hyper: np.ndarray) -> tuple[float, np.ndarray]:
        (value, _), slope = _marginal(population, quadratic, hyper)
        return (value, slope) if np.isfinite(value) else (np.inf, np.zeros_like(slope))

    hyper = minimize(objective, start, jac=True, method="BFGS", tol=1e-3).x if len(start) else start
    return hyper, _marginal(population, quadratic, hyper)[0][1]


def _hyper_factor(population: Population, quadratic: Quadratic, hyper: np.ndarray) -> np.ndarray:
    steps = 1e-4 * np.eye(len(hyper))
    sides = [[_marginal(population, quadratic, hyper + sign * step)[1] for step in steps] for sign in (-1, 1)]
    precision = np.subtract(sides[1], sides[0]).reshape(steps.shape) / 2e-4
    return np.linalg.cholesky(positive(precision, lambda values, _: 1 / np.maximum(np.abs(values), 0.1)))
