"""Decoding a video file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.vision.extra import require
from surprise_ppl.vision.video.base import Frame, Size
from surprise_ppl.vision.video.clock import on_one_clock
from surprise_ppl.vision.video.orientation import orientation_of
from surprise_ppl.vision.video.survey import survey

# FFmpeg's codes for colour matrices, which are those of ITU-T H.273, and for the limited range.
_BT709, _UNTAGGED, _UNSUPPORTED = 1, (2, 3), (8, *range(10, 18))
_LIMITED_RANGE = 1


class FileVideo:
    """Damage raises an error if `strict`. Otherwise it is listed in `faults`, and the rest is decoded."""

    def __init__(self, path: str | PathLike[str], strict: bool = True) -> None:
        self.path, self.name, self._strict = _existing(Path(path).expanduser()), str(path), strict
        self.faults: list[str] = []
        with self._opened() as (container, stream):
            found = survey(container, stream, self.path, self.name)
        self.expected_frames, self.frame_rate, truncation, self._sound_start = found
        if truncation:
            self._found(truncation)
        with self._opened() as (container, stream):
            if (first := next(self._decoded(container, stream), None)) is None:
                raise InputError(f"No frame of {self.name} can be decoded.")
            if first.colorspace in _UNSUPPORTED:
                raise InputError(
                    f"{self.name} uses colour matrix {first.colorspace} of ITU-T H.273, which cannot be "
                    "converted to RGB. Encode it again with the matrix of BT.709."
                )
            self._orientation = orientation_of(first, self.name)
            stretched = round(first.width * (stream.sample_aspect_ratio or 1))
            self.width, self.height = self._orientation.turned((stretched, first.height))

    def frames(self, sizes: Sequence[Size]) -> Iterator[Frame]:
        return on_one_clock(self._stamped(sizes), self._sound_start)

    def _stamped(self, sizes: Sequence[Size]) -> Iterator[Frame]:
        scalers = {size: require("av.video.reformatter").VideoReformatter() for size in sizes}
        time = 0.0
        with self._opened() as (container, stream):
            stream.codec_context.thread_type = "AUTO"
            for frame in self._decoded(container, stream):
                time = time + 1 / self.frame_rate if frame.pts is None else frame.time
                stated = float((frame.duration or 0) * stream.time_base)
                pictures = {size: self._picture(frame, size, scaler) for size, scaler in scalers.items()}
                yield Frame(time, stated or 1 / self.frame_rate, pictures)

    def _decoded(self, container: Any, stream: Any) -> Iterator[Any]:
        count = 0
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except require("av").InvalidDataError:
                self._found(f"is damaged near frame {count}")
                continue
            for frame in frames:
                if frame.is_corrupt or frame.decode_error_flags:
                    self._found(f"is damaged near frame {count}")
                count += 1
                yield frame

    def _found(self, fault: str) -> None:
        if self._strict:
            raise InputError(
                f"{self.name} {fault}. Copy or download it again, or turn `strict` off to map what is left."
            )
        self.faults.append(f"{self.name} {fault}.")

    def _picture(self, frame: Any, size: Size, scaler: Any) -> Any:
        stored = self._orientation.turned(size)
        # Players take untagged video that is larger than standard definition to be BT.709, and the rest to
        # be BT.601, which is FFmpeg's default.
        if frame.colorspace in _UNTAGGED and (frame.width >= 1280 or frame.height > 576):
            frame.colorspace = _BT709
        scaled = scaler.reformat(frame, *stored, "rgb24", src_color_range=frame.color_range, threads=1)
        picture = scaled.to_ndarray()
        if frame.format.name.startswith("gray") and frame.color_range == _LIMITED_RANGE:
            # FFmpeg's scaler takes every grey picture to have the full range.
            picture = np.clip((picture - 16.0) * 255 / 219, 0, 255).round().astype(np.uint8)
        return self._orientation.upright(picture)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        av = require("av")
        try:
            # An absolute path is never taken for an address, and a playlist may name only local files.
            with av.open(str(self.path.absolute()), options={"protocol_whitelist": "file"}) as container:
                cover = av.stream.Disposition.attached_pic
                streams = [stream for stream in container.streams.video if not stream.disposition & cover]
                if not streams or container.format.name == "tty":  # which draws a text file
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
