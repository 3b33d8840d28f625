"""`itti_baldi` on 640×480 frames in memory, beside the same model in plain NumPy and SciPy.

The two must agree. Times are the best of several warm runs; NumPy is timed on 24 of the frames.
The second table gives every model's speed, and that of a whole run from an H.264 file.
"""

import tempfile
from pathlib import Path

import av
import numpy as np

import surprise_ppl as sp
from benchmarks import numpy_video
from benchmarks.timing import best_of, machine, print_header, print_row, timed

NUMPY_FRAMES = 24
OTHER_MODELS = "outlier saliency motion variance orientation entropy dct frame_difference"


def encode(frames, path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode(None))


def main():
    frames = sp.vision.demo_clip().repeat(2, axis=1).repeat(2, axis=2)

    def speed(video, model):
        return len(frames) / best_of(lambda: sp.vision.surprise_maps(video, model), 3)

    first_call, _ = timed(lambda: sp.vision.surprise_maps(frames[:1]))
    across_the_cut = frames[108 : 108 + NUMPY_FRAMES]
    np.testing.assert_allclose(
        sp.vision.surprise_maps(across_the_cut), numpy_video.itti_baldi(across_the_cut), atol=2e-3
    )
    ours, plain = (
        speed(frames, "itti_baldi"),
        NUMPY_FRAMES / best_of(lambda: numpy_video.itti_baldi(across_the_cut), 3),
    )
    print_header("model", "frames/s", "NumPy, frames/s", "× NumPy", "first call, s")
    print_row("itti_baldi", f"{ours:.0f}", f"{plain:.1f}", f"{ours / plain:.1f}", f"{first_call:.1f}")

    print_header("model", "frames/s")
    with tempfile.TemporaryDirectory() as folder:
        encode(frames, file := Path(folder, "clip.mp4"))
        print_row("itti_baldi, with decoding", f"{speed(file, 'itti_baldi'):.0f}")
    for model in OTHER_MODELS.split():
        print_row(model, f"{speed(frames, model):.0f}")


if __name__ == "__main__":
    print(machine())
    main()
