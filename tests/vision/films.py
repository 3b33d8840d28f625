"""Small video files for the tests, and a model that shows what it was given."""

from fractions import Fraction

import av
import numpy as np

import surprise_ppl as sp


def write_film(
    path, frames, rate=30, times=None, codec="libx264", prepare=None, options=None, full_range=False
):
    """`times` are whole milliseconds, and `prepare` may change the stream before anything is written."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames.shape[1:3]
        encoder.pix_fmt, encoder.thread_count, encoder.color_range = "yuv420p", 1, 1 + full_range
        encoder.time_base = 1 / Fraction(rate if times is None else 1000)
        if prepare:
            prepare(stream)
        for index, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame = frame.reformat(format="yuv420p", dst_color_range=1 + full_range)
            frame.pts, frame.time_base = index if times is None else times[index], encoder.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def brightening(count, height=48, width=64):
    """Frame k has the grey level 4·k."""
    return np.broadcast_to(
        4 * np.arange(count, dtype=np.uint8)[:, None, None, None], (count, height, width, 3)
    )


def noise(count, height=48, width=64):
    return np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)


class Seen(sp.vision.MapModel):
    """The picture itself, with a pixel for each cell."""

    name = "seen"
    channels = ("red", "green", "blue")

    def frame_size(self, layout):
        return layout.columns, layout.rows

    def start(self, layout):
        return lambda frames, times: np.moveaxis(frames, -1, 1)


def seen(video, **options):
    return sp.vision.surprise_maps(video, Seen(), **options)


def encoded(path, codec, pictures, *, pixels="yuv420p", options=None, delay=0, sound=None, sound_delay=0):
    """A film at 25 frames a second, whose pictures and sound each begin after a delay in frames."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt, encoder.thread_count = *pictures.shape[1:3], pixels, 1
        if sound:
            track = container.add_stream(sound, 48000, layout="mono")
            silence = np.zeros((1, 1920 * (len(pictures) + delay)), np.int16)
            frame = av.AudioFrame.from_ndarray(silence, format="s16", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = 48000, 1920 * sound_delay, Fraction(1, 48000)
            container.mux(track.encode(frame) + track.encode(None))
        for index, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture))
            frame.pts, frame.time_base = index + delay, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
