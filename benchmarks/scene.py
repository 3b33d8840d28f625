"""The scene model's speed on 640×480 frames at 30 a second, in memory and from an H.264 file.

Times are the best of three warm runs, each of which loads the weights. The first run may download them.
"""

import tempfile
from functools import partial
from pathlib import Path

import surprise_ppl as sp
from benchmarks.timing import best_of, machine, print_header, print_row
from benchmarks.video import encode


def main():
    frames = sp.vision.demo_clip().repeat(2, axis=1).repeat(2, axis=2)
    print_header("model", "frames/s", "with decoding, frames/s")
    with tempfile.TemporaryDirectory() as folder:
        encode(frames, file := Path(folder, "clip.mp4"))
        for model in ("scene", "scene_filters"):
            sp.vision.surprise_maps(frames[:8], model)
            times = [best_of(partial(sp.vision.surprise_maps, video, model), 3) for video in (frames, file)]
            print_row(model, *(f"{len(frames) / seconds:.0f}" for seconds in times))


if __name__ == "__main__":
    print(machine())
    main()
