"""Frames in small stacks, decoded on another thread while the last stack is being used."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import numpy as np

from surprise_ppl.vision.video.base import Size, Video

CHUNK_FRAMES = 16


class Chunk(NamedTuple):
    times: np.ndarray
    end: float  # when the last frame leaves the screen
    pictures: dict[Size, np.ndarray]  # (frame, height, width, 3)


def chunks(video: Video, sizes: Sequence[Size]) -> Generator[Chunk]:
    frames = video.frames(sizes)

    def read() -> Chunk | None:
        if not (some := list(islice(frames, CHUNK_FRAMES))):
            return None
        pictures = {size: np.array([frame.pictures[size] for frame in some]) for size in sizes}
        return Chunk(np.array([frame.time for frame in some]), some[-1].time + some[-1].duration, pictures)

    with ThreadPoolExecutor(1) as decoder:
        coming = decoder.submit(read)
        while (chunk := coming.result()) is not None:
            coming = decoder.submit(read)
            yield chunk
