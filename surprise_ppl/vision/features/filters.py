"""Separable filters on the last two axes.

Along one axis a chain of blurs and decimations is one banded matrix, edge handling included. So no
level of a pyramid is computed unless it is wanted for itself.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import binom

from surprise_ppl.numerics.lanes import held

compiled: Callable = partial(jax.jit, compiler_options={"xla_cpu_prefer_vector_width": 512})

_LONGEST_DENSE = 100  # on a longer axis, shifted slices beat a matrix product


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


def separable(images: Array, matrix_for: Callable[[int], np.ndarray]) -> Array:
    """Filters the columns and then the rows, each by the matrix for its length."""
    for axis in (images.ndim - 2, images.ndim - 1):
        images = _along(images, matrix_for(images.shape[axis]).astype(np.float32), axis)
    return images


def blurred(images: Array, taps: int) -> Array:
    return separable(images, partial(blur_matrix, taps=taps))


def reduced(images: Array, taps: int, octaves: int = 1) -> Array:
    return separable(images, partial(reduction_matrix, taps=taps, octaves=octaves)) if octaves else images


def _along(images: Array, matrix: np.ndarray, axis: int) -> Array:
    count, size = matrix.shape
    last = axis == images.ndim - 1
    rows, columns = np.nonzero(matrix)
    step = size // count
    reach = int(np.abs(columns - step * rows).max())
    if size <= _LONGEST_DENSE or 4 * reach > size:
        return jnp.matmul(*((images, matrix.T) if last else (matrix, images)), precision="highest")
    bands = np.zeros((2 * reach + 1, count), np.float32)
    bands[columns - step * rows + reach, rows] = matrix[rows, columns]
    margins = [(reach, reach) if other == axis else (0, 0) for other in range(images.ndim)]
    padded = held(jnp.pad(images, margins))
    terms = [
        lax.slice_in_dim(padded, shift, shift + step * count, step, axis) * (band if last else band[:, None])
        for shift, band in enumerate(bands)
    ]
    return held(sum(terms[1:], terms[0]))
