"""Reading video files and arrays as upright RGB frames with their times."""

import heapq
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surprise_ppl.errors import InputError, suggest
from surprise_ppl.vision import require
from surprise_ppl.vision.containers import is_cut_short

type Size = tuple[int, int]  # width, height
# Both kinds have a `name`, the `width` and `height` as displayed, a mean `frame_rate`, `expected_frames`, the
# `faults` that were passed over so far, and a method that yields the `frames` in the order of display.
type Video = ArrayVideo | FileVideo

_LEAST_SIDE = 32

_USUAL_RATE = 30.0

# FFmpeg's codes for colour matrices, which are those of ITU-T H.273, and for the limited range.
_BT709, _UNTAGGED, _UNSUPPORTED = 1, (2, 3), (8, *range(10, 18))
_LIMITED_RANGE = 1

_SLACK = 0.25  # seconds; whole files differ this much from their headers, through padding and rounding
_MICROSECOND = 1e-6
_STATE_THEIR_DURATION = ("mov", "matroska", "flv", "asf", "mxf")  # for the rest, FFmpeg estimates one

_REORDER_DEPTH = 17  # no codec moves a frame further from its place
_LEAST_GAP = 1e-6  # seconds

CHUNK_FRAMES = 16


class Frame(NamedTuple):
    time: float  # seconds since playback began
    duration: float  # as the source states it; only the last frame's is not implied by the times
    pictures: dict[Size, np.ndarray]  # (height, width, 3) uint8 RGB, at each size that was asked for


def open_video(video: Any, frame_rate: float | None = None, times: Any = None, strict: bool = True) -> Video:
    opened: Video
    if not isinstance(video, str | PathLike):
        opened = ArrayVideo(video, frame_rate, times)
    elif frame_rate is None and times is None:
        opened = FileVideo(video, strict)
    else:
        raise InputError(f"frame_rate and times are for arrays of frames. {video} carries its own times.")
    if min(opened.width, opened.height) < _LEAST_SIDE:
        raise InputError(
            f"The pictures in {opened.name} are too small to map: {opened.width}×{opened.height} pixels, "
            f"where each side needs at least {_LEAST_SIDE}."
        )
    return opened


def require_other_file(video: Any, path: str | PathLike[str]) -> None:
    target = Path(path).expanduser()
    if isinstance(video, str | PathLike) and target.exists() and target.samefile(Path(video).expanduser()):
        raise InputError(f"Writing {path} would overwrite the video. Name another file.")


class ArrayVideo:
    name = "the array of frames"

    def __init__(self, frames: Any, frame_rate: float | None, times: Any) -> None:
        self._frames = _checked_frames(frames)
        self.faults: list[str] = []
        self.expected_frames, self.height, self.width = self._frames.shape[:3]
        self._times, self.frame_rate = _timing(self.expected_frames, frame_rate, times)

    def frames(self, sizes: Sequence[Size]) -> Iterator[Frame]:
        for time, picture in zip(self._times, self._frames, strict=True):
            yield Frame(time, 1 / self.frame_rate, {size: _resized(picture, size) for size in sizes})


def _checked_frames(given: Any) -> np.ndarray:
    expected = "Expected the path of a video, or a (frame, height, width, 3) array of uint8 RGB values"
    try:
        frames = np.asarray(given)
    except ValueError as error:
        raise InputError(f"{expected}, but the frames differ in shape.") from error
    if frames.ndim == 0:
        raise InputError(f"{expected}, not {type(given).__name__}.")
    if frames.ndim != 4 or frames.shape[-1] != 3:
        grey = frames.ndim == 3 and frames.shape[-1] > 4
        cure = " For grey frames use np.stack([frames] * 3, axis=-1)." if grey else ""
        raise InputError(f"{expected}, not an array of shape {frames.shape}.{cure}")
    if frames.dtype != np.uint8:
        raise InputError(f"{expected}, not {frames.dtype}. Scale them to 0–255 and use .astype('uint8').")
    if not len(frames):
        raise InputError("The array of frames is empty.")
    return frames


def _timing(count: int, frame_rate: float | None, times: Any) -> tuple[np.ndarray, float]:
    if times is None:
        rate = _USUAL_RATE if frame_rate is None else frame_rate
        if not (isinstance(rate, Real) and 0 < rate < math.inf):
            raise InputError(f"frame_rate must be a positive number of frames a second, not {rate!r}.")
        return np.arange(count) / rate, float(rate)
    if frame_rate is not None:
        raise InputError("Give frame_rate or times, not both.")
    seconds = np.asarray(times)
    if seconds.shape != (count,) or seconds.dtype.kind not in "fiu":
        raise InputError(f"times must hold one number of seconds for each of the {count} frames.")
    seconds = seconds.astype(float)
    if (wrong := ~(np.isfinite(seconds) & (np.diff(seconds, prepend=-np.inf) > 0))).any():
        raise InputError(f"times must increase, but frame {wrong.argmax()} has {seconds[wrong.argmax()]:g}.")
    return seconds, float((count - 1) / np.ptp(seconds)) if count > 1 else _USUAL_RATE


def _resized(picture: np.ndarray, size: Size) -> np.ndarray:
    if picture.shape[1::-1] == size:
        return picture
    frame = require("av").VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
    return frame.reformat(*size, threads=1).to_ndarray()


class FileVideo:
    """A video file. Damage raises an error if `strict`, and is otherwise listed in `faults` and skipped."""

    def __init__(self, path: str | PathLike[str], strict: bool = True) -> None:
        self.path, self.name, self._strict = _existing(Path(path).expanduser()), str(path), strict
        self.faults: list[str] = []
        with self._opened() as (container, stream):
            found = _scan_packets(container, stream, self.path, self.name)
        self.expected_frames, self.frame_rate, truncation, self._sound_start = found
        if truncation:
            self._report(truncation)
        with self._opened() as (container, stream):
            if (first := next(self._decoded(container, stream), None)) is None:
                raise InputError(f"No frame of {self.name} can be decoded.")
            if first.colorspace in _UNSUPPORTED:
                raise InputError(
                    f"{self.name} uses colour matrix {first.colorspace} of ITU-T H.273, which cannot be "
                    "converted to RGB. Encode it again with the matrix of BT.709."
                )
            self._orientation = _orientation_of(first, self.name)
            stretched = round(first.width * (stream.sample_aspect_ratio or 1))
            self.width, self.height = self._orientation.turned((stretched, first.height))

    def frames(self, sizes: Sequence[Size]) -> Iterator[Frame]:
        return _on_playback_clock(self._stamped(sizes), self._sound_start)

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
                self._report(f"is damaged near frame {count}")
                continue
            for frame in frames:
                if frame.is_corrupt or frame.decode_error_flags:
                    self._report(f"is damaged near frame {count}")
                count += 1
                yield frame

    def _report(self, fault: str) -> None:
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
                if not streams or container.format.name == "tty":  # This format renders a text file.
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


class _PacketSummary(NamedTuple):
    frames: int
    frame_rate: float
    truncation: str  # describes the cut, or is empty for a whole file
    sound_start: float  # the time stamp at which the sound begins, or infinity for a silent file


def _scan_packets(container: Any, stream: Any, path: Path, name: str) -> _PacketSummary:
    """Read the packets without decoding them, so that a cut is found before any maps are made."""
    count, first, last, end, cut = 0, math.inf, -math.inf, -math.inf, False
    kind, last_packet, guessed = container.format.name.partition(",")[0], (0, 0), False
    for packet in container.demux():
        if not packet.size:
            continue
        is_video = packet.stream.index == stream.index
        if is_video and not count:
            guessed = kind == "avi" and packet.pts != packet.dts
        last_packet = max(last_packet, (packet.pos or 0, packet.size))
        count += is_video and not packet.is_discard
        cut = packet.is_corrupt if is_video else cut
        if (tick := packet.dts if packet.pts is None else packet.pts) is not None:
            time = float(tick * packet.time_base)
            end = max(end, time + float((packet.duration or 0) * packet.time_base))
            if is_video and not packet.is_discard:
                first, last = min(first, time), max(last, time)
    if not count:
        raise InputError(f"{name} holds no frames. It may be truncated: copy or download it again.")
    rate = (count - 1) / (last - first) if last > first else float(stream.guessed_rate or 25)
    stated = _stated_duration(container, stream)
    sounds = [own for own in container.streams.audio if own.start_time is not None]
    sound_start = min((float(own.start_time * own.time_base) for own in sounds), default=math.inf)
    if guessed:  # AVI stores no time stamps, and those that FFmpeg guesses for H.264 are one frame late.
        sound_start += float(stream.time_base)
    cut = cut or is_cut_short(path, kind, last_packet)
    if cut or (last >= first and end + max(_SLACK, 2 / rate) < stated):
        of = f" of {stated:.2f} s" if stated > end else ""
        return _PacketSummary(
            count, rate, f"is truncated: it breaks off at {max(end, 0):.2f} s{of}", sound_start
        )
    return _PacketSummary(count, rate, "", sound_start)


def _stated_duration(container: Any, stream: Any) -> float:
    if container.format.name == "avi":  # FFmpeg shortens an AVI's duration to suit the size of the file
        return float(stream.frames * stream.time_base)
    stated = container.format.name.partition(",")[0] in _STATE_THEIR_DURATION
    return (container.duration or 0) * _MICROSECOND if stated else 0


class _Orientation(NamedTuple):
    """The transposition and mirroring, in that order, that turn a stored picture into the displayed one."""

    transposed: bool = False
    step_x: int = 1  # −1 mirrors
    step_y: int = 1

    def turned(self, size: Size) -> Size:
        return (size[1], size[0]) if self.transposed else size

    def upright(self, picture: np.ndarray) -> np.ndarray:
        return (picture.swapaxes(0, 1) if self.transposed else picture)[:: self.step_y, :: self.step_x]


def _orientation_of(frame: Any, name: str) -> _Orientation:
    """Read the display matrix, which sends the stored point (p, q) to (a·p + c·q, b·p + d·q)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _Orientation()
    (a, b), (c, d) = np.sign(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]).tolist()
    if a and d and not (b or c):
        return _Orientation(False, a, d)
    if b and c and not (a or d):
        return _Orientation(True, c, b)
    raise InputError(
        f"{name} asks to be shown turned by {frame.rotation}°, and only quarter turns are supported. "
        "Encode it again as it is shown."
    )


def _on_playback_clock(frames: Iterable[Frame], sound_start: float) -> Iterator[Frame]:
    """Make the times increase, counting from the first frame or the first sound, whichever is earlier."""
    origin, time = None, -math.inf
    for frame in _sorted(_without_restarts(frames)):
        origin = min(frame.time, sound_start) if origin is None else origin
        time = max(round(frame.time - origin, 9), time + _LEAST_GAP)
        yield frame._replace(time=time)


def _without_restarts(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Continue the times where the stamps jump back, as they do between recordings that were joined."""
    offset, latest, last_duration = 0.0, -math.inf, 0.0
    for frame in frames:
        if frame.time + offset < latest - _REORDER_DEPTH * frame.duration:
            offset = latest + last_duration - frame.time
        latest, last_duration = max(latest, frame.time + offset), frame.duration
        yield frame._replace(time=frame.time + offset)


def _sorted(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Sort the times alone. Decoders give pictures in display order, but AVI stamps them in storage order."""
    waiting: deque[Frame] = deque()
    times: list[float] = []
    for frame in frames:
        waiting.append(frame)
        heapq.heappush(times, frame.time)
        if len(waiting) > _REORDER_DEPTH:
            yield waiting.popleft()._replace(time=heapq.heappop(times))
    for frame in waiting:
        yield frame._replace(time=heapq.heappop(times))


class Chunk(NamedTuple):
    times: np.ndarray
    end: float  # when the last frame leaves the screen
    pictures: dict[Size, np.ndarray]  # (frame, height, width, 3)


def chunks(video: Video, sizes: Sequence[Size]) -> Generator[Chunk]:
    """Yield stacks of frames, decoding the next on another thread while the last is in use."""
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
