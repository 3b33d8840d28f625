"""From a file's time stamps to the times at which a player shows its frames."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator

from surprise_ppl.vision.video.base import Frame

_REORDER_DEPTH = 17  # no codec moves a frame further from its place
_LEAST_GAP = 1e-6  # seconds


def on_one_clock(frames: Iterable[Frame], sound_start: float) -> Iterator[Frame]:
    """Frames with increasing times, which count from the first frame or sound, whichever is earlier."""
    origin, time = None, -math.inf
    for frame in _sorted(_without_restarts(frames)):
        origin = min(frame.time, sound_start) if origin is None else origin
        time = max(round(frame.time - origin, 9), time + _LEAST_GAP)
        yield frame._replace(time=time)


def _without_restarts(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Where recordings were joined end to end, the stamps jump back and the film goes on."""
    offset, latest, last_duration = 0.0, -math.inf, 0.0
    for frame in frames:
        if frame.time + offset < latest - _REORDER_DEPTH * frame.duration:
            offset = latest + last_duration - frame.time
        latest, last_duration = max(latest, frame.time + offset), frame.duration
        yield frame._replace(time=frame.time + offset)


def _sorted(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Decoders give pictures in the order of display, but AVI stamps them in the order of storage."""
    waiting: deque[Frame] = deque()
    times: list[float] = []
    for frame in frames:
        waiting.append(frame)
        heapq.heappush(times, frame.time)
        if len(waiting) > _REORDER_DEPTH:
            yield waiting.popleft()._replace(time=heapq.heappop(times))
    for frame in waiting:
        yield frame._replace(time=heapq.heappop(times))
