"""A quick pass over a file's packets, so that a file cut short is found before any work is done."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from surprise_ppl.errors import InputError
from surprise_ppl.vision.video.containers import is_cut_short

_SLACK = 0.25  # seconds; whole files differ this much from their headers, through padding and rounding
_MICROSECOND = 1e-6
_STATE_THEIR_DURATION = ("mov", "matroska", "flv", "asf", "mxf")  # for the rest, FFmpeg estimates one


class Survey(NamedTuple):
    frames: int
    frame_rate: float
    truncation: str  # in words; empty for a whole file
    sound_start: float  # the time stamp at which the sound begins, or infinity for a silent file


def survey(container: Any, stream: Any, path: Path, name: str) -> Survey:
    count, first, last, end, cut = 0, math.inf, -math.inf, -math.inf, False
    kind, last_packet, guessed = container.format.name.partition(",")[0], (0, 0), False
    for packet in container.demux():
        if not packet.size:
            continue
        mine = packet.stream.index == stream.index
        if mine and not count:
            guessed = kind == "avi" and packet.pts != packet.dts
        last_packet = max(last_packet, (packet.pos or 0, packet.size))
        count += mine and not packet.is_discard
        cut = packet.is_corrupt if mine else cut
        if (tick := packet.dts if packet.pts is None else packet.pts) is not None:
            time = float(tick * packet.time_base)
            end = max(end, time + float((packet.duration or 0) * packet.time_base))
            if mine and not packet.is_discard:
                first, last = min(first, time), max(last, time)
    if not count:
        raise InputError(f"{name} holds no frames. It may be truncated: copy or download it again.")
    rate = (count - 1) / (last - first) if last > first else float(stream.guessed_rate or 25)
    promised = _promised_seconds(container, stream)
    sounds = [own for own in container.streams.audio if own.start_time is not None]
    sound_start = min((float(own.start_time * own.time_base) for own in sounds), default=math.inf)
    if guessed:  # AVI stores no time stamps, and those that FFmpeg guesses for H.264 are one frame late.
        sound_start += float(stream.time_base)
    cut = cut or is_cut_short(path, kind, last_packet)
    if cut or (last >= first and end + max(_SLACK, 2 / rate) < promised):
        of = f" of {promised:.2f} s" if promised > end else ""
        return Survey(count, rate, f"is truncated: it breaks off at {max(end, 0):.2f} s{of}", sound_start)
    return Survey(count, rate, "", sound_start)


def _promised_seconds(container: Any, stream: Any) -> float:
    if container.format.name == "avi":  # FFmpeg shortens an AVI's duration to suit the size of the file
        return float(stream.frames * stream.time_base)
    stated = container.format.name.partition(",")[0] in _STATE_THEIR_DURATION
    return (container.duration or 0) * _MICROSECOND if stated else 0
