"""The video that a user's argument stands for."""

from os import PathLike
from typing import Any

from surprise_ppl.errors import InputError
from surprise_ppl.vision.video.arrays import ArrayVideo
from surprise_ppl.vision.video.base import Video
from surprise_ppl.vision.video.files import FileVideo

_LEAST_SIDE = 32


def open_video(video: Any, frame_rate: float | None = None, times: Any = None) -> Video:
    opened: Video
    if not isinstance(video, str | PathLike):
        opened = ArrayVideo(video, frame_rate, times)
    elif frame_rate is None and times is None:
        opened = FileVideo(video)
    else:
        raise InputError(f"frame_rate and times are for arrays of frames. {video} carries its own times.")
    if min(opened.width, opened.height) < _LEAST_SIDE:
        raise InputError(
            f"The pictures in {opened.name} are too small to map: {opened.width}×{opened.height} pixels, "
            f"where each side needs at least {_LEAST_SIDE}."
        )
    return opened
