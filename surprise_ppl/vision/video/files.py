"""Decoding a video file."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.vision.extra import require
from surprise_ppl.vision.video.base import Frame, Size
from surprise_ppl.vision.video.orientation import orientation_of
from surprise_ppl.vision.video.survey import survey

_REORDER_DEPTH = 17  # no codec moves a frame further from its place


class FileVideo:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path, self.name = _existing(Path(path).expanduser()), str(path)
        with self._opened() as (container, stream):
            self.expected_frames, self.frame_rate = survey(container, stream, self.name)
        with self._opened() as (container, stream):
            if (first := next(container.decode(stream), None)) is None:
                raise InputError(f"No frame of {self.name} can be decoded.")
            self._orientation = orientation_of(first, self.name)
            stretched = round(first.width * (stream.sample_aspect_ratio or 1))
            self.width, self.height = self._orientation.turned((stretched, first.height))

    def frames(self, sizes: Sequence[Size]) -> Iterator[Frame]:
        return _from_zero(_with_sorted_times(self._decoded(sizes)))

    def _decoded(self, sizes: Sequence[Size]) -> Iterator[Frame]:
        scalers = {size: require("av.video.reformatter").VideoReformatter() for size in sizes}
        count, time = 0, -1 / self.frame_rate
        with self._opened() as (container, stream):
            for count, frame in enumerate(container.decode(stream)):
                if frame.is_corrupt:
                    raise InputError(f"{self.name} is damaged at frame {count}. Copy or download it again.")
                time = time + 1 / self.frame_rate if frame.pts is None else frame.time
                stated = float((frame.duration or 0) * stream.time_base)
                pictures = {size: self._picture(frame, size, scaler) for size, scaler in scalers.items()}
                yield Frame(time, stated or 1 / self.frame_rate, pictures)

    def _picture(self, frame: Any, size: Size, scaler: Any) -> Any:
        stored = self._orientation.turned(size)
        scaled = scaler.reformat(frame, *stored, "rgb24", src_color_range=frame.color_range, threads=1)
        return self._orientation.upright(scaled.to_ndarray())

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        av = require("av")
        try:
            # An absolute path is never taken for an address, and a playlist may name only local files.
            with av.open(str(self.path.absolute()), options={"protocol_whitelist": "file"}) as container:
                cover = av.stream.Disposition.attached_pic
                streams = [stream for stream in container.streams.video if not stream.disposition & cover]
                if not streams:
                    holds = "only sound" if container.streams.audio else "no pictures"
                    raise InputError(f"{self.name} has no video: it holds {holds}.")
                yield container, streams[0]
        except av.FFmpegError as error:
            raise InputError(
                f"{self.name} cannot be read as a video ({error.strerror}). "
                "It may be truncated, damaged or another kind of file."
            ) from error


def _existing(path: Path) -> Path:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give one video file.")
    if not path.is_file():
        beside = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
        raise InputError(f"There is no file {path}. {suggest(path.name, beside) if beside else ''}".strip())
    return path


def _with_sorted_times(frames: Iterable[Frame]) -> Iterator[Frame]:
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


def _from_zero(frames: Iterable[Frame]) -> Iterator[Frame]:
    origin = None
    for frame in frames:
        origin = frame.time if origin is None else origin
        yield frame._replace(time=round(frame.time - origin, 9))
