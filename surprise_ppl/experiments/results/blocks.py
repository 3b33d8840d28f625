"""Going through an array that need not fit in memory."""

import itertools
from collections.abc import Iterator, Sequence

BLOCK_VALUES = 2**21


def blocks(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Indices that cover the array in contiguous pieces of bounded size."""
    steps, room = [], BLOCK_VALUES
    for size in reversed(shape):
        steps.append(max(min(size, room), 1))
        room //= max(size, 1)
    along = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, reversed(steps), strict=True)
    ]
    return itertools.product(*along)
