"""The video that a user's argument stands for."""

from os import PathLike
from pathlib import Path
from typing import Any

from surprise_ppl.errors import InputError
from surprise_ppl.vision.video.arrays import ArrayVideo
from surprise_ppl.vision.video.base import Video
from surprise_ppl.vision.video.files import FileVideo

_LEAST_SIDE = 32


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
