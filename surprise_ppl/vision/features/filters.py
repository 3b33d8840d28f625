"""Separable filters on the last two axes.

Along one axis a chain of blurs and decimations is one banded matrix, edge handling included. So no
level of a pyramid is computed unless it is wanted for itself.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import binom

from surprise_ppl.numerics.lanes import held

compiled: Callable = partial(jax.jit, compiler_options={"xla_cpu_prefer_vector_width": 512})

_product = partial(jnp.matmul, precision="highest")
_WIDEST_DENSE = 100  # on a wider image, shifted slices beat a matrix product


def blur_matrix(size: int, taps: int) -> np.ndarray:
    """A binomial blur. Taps that fall outside are dropped, and the rest weighted up."""
    offsets = np.subtract.outer(np.arange(size), np.arange(size))
    weights = np.where(np.abs(offsets) <= taps // 2, binom(taps - 1, np.abs(offsets) + taps // 2), 0)
    return weights / weights.sum(axis=1, keepdims=True)


def reduction_matrix(size: int, taps: int, octaves: int) -> np.ndarray:
    """Blur and keep every second sample, `octaves` times over."""
    matrix = np.eye(size)
    for _ in range(octaves):
        matrix = blur_matrix(len(matrix), taps)[:-1:2] @ matrix
    return matrix


def separable(images: Array, matrix_for: Callable[[int], np.ndarray], dense: bool = False) -> Array:
    """Filters each axis by the matrix for its length, which must be banded unless `dense`."""
    *stack, height, width = images.shape
    down, across = (matrix_for(size).astype(np.float32) for size in (height, width))
    if dense or width <= _WIDEST_DENSE:
        return _product(down, _product(images, across.T))
    tall = _filtered_down(held(images).reshape(-1, width), down)
    return _filtered_across(tall, across).reshape(*stack, len(down), len(across))


def blurred(images: Array, taps: int) -> Array:
    return separable(images, partial(blur_matrix, taps=taps))


def reduced(images: Array, taps: int, octaves: int = 1) -> Array:
    return separable(images, partial(reduction_matrix, taps=taps, octaves=octaves)) if octaves else images


def _bands(matrix: np.ndarray) -> tuple[np.ndarray, int, int]:
    """The weights as (tap, output), how far the taps reach, and the step between outputs."""
    rows, columns = np.nonzero(matrix)
    step = matrix.shape[1] // len(matrix)
    reach = int(np.abs(columns - step * rows).max())
    bands = np.zeros((2 * reach + 1, len(matrix)), np.float32)
    bands[columns - step * rows + reach, rows] = matrix[rows, columns]
    return bands, reach, step


def _filtered_down(rows: Array, matrix: np.ndarray) -> Array:
    """Of images laid one under another, with a blank row added at each end.

    Nothing is padded, since XLA does not vectorise padding. A tap that leaves its image has no weight.
    """
    (bands, reach, step), (count, size) = _bands(matrix), matrix.shape
    centres = np.add.outer(np.arange(0, len(rows), size), step * np.arange(count)).ravel()
    terms = []
    for shift, band in enumerate(bands, -reach):
        # Blank rows may read any row. If two filters read the same ones, XLA stores them, which is slower.
        sources = np.pad(np.clip(centres + shift, 0, len(rows) - 1), 1, constant_values=reach)
        weights = np.pad(np.resize(band, len(centres)), 1)
        terms.append(
            weights[:, None] * rows.at[sources].get(mode="promise_in_bounds", wrap_negative_indices=False)
        )
    return held(reduce(jnp.add, terms))


def _filtered_across(rows: Array, matrix: np.ndarray) -> Array:
    """Taps run on into the next row, or into a blank one at either end, where they have no weight."""
    (bands, reach, step), (count, width) = _bands(matrix), matrix.shape
    terms = [
        band
        * rows.ravel()[width + shift : rows.size - width + shift].reshape(-1, width)[:, : step * count : step]
        for shift, band in enumerate(bands, -reach)
    ]
    return held(reduce(jnp.add, terms))
