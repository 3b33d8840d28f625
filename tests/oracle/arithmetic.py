"""Numbers of 100 digits, in NumPy arrays of objects."""

import mpmath
import numpy as np

# A context of its own leaves mpmath's global precision alone.
mp = mpmath.mp.clone()
mp.dps = 100

# What is left of a true zero after cancellation among terms of up to 1e40.
NEGLIGIBLE = mp.mpf(10) ** -55

_convert = np.frompyfunc(mp.convert, 1, 1)


def exact(values):
    """The same values, with no rounding."""
    with np.errstate(invalid="ignore"):  # converting a NaN raises the processor's flag
        return _convert(np.asarray(values, object))


def identity(size):
    return exact(np.eye(size))


def inverse_and_determinant(matrix):
    """Gauss–Jordan elimination, which needs no pivoting for a positive definite matrix."""
    size = len(matrix)
    rows, determinant = np.hstack([matrix, identity(size)]), 1
    for i in range(size):
        if rows[i, i] <= NEGLIGIBLE * matrix[i, i]:
            raise ValueError("The matrix is not positive definite.")
        determinant *= rows[i, i]
        rows[i] = rows[i] / rows[i, i]
        for j in set(range(size)) - {i}:
            rows[j] = rows[j] - rows[i] * rows[j, i]
    return rows[:, size:], determinant


def inverse(matrix):
    return inverse_and_determinant(matrix)[0]
