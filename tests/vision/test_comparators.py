"""The comparators, against their definitions written out."""

import numpy as np
import pytest
from scipy.fft import dctn
from scipy.stats import entropy

import surprise_ppl as sp
from benchmarks import numpy_video
from tests.vision.films import noise

FRAMES = (noise(18, 480, 640) * np.linspace(0, 1, 640)[:, None]).astype(np.uint8)


def by_patch(statistic, image):
    return [[statistic(image[y : y + 16, x : x + 16]) for x in range(0, 640, 16)] for y in range(0, 480, 16)]


@pytest.mark.parametrize(
    ("model", "statistic", "tolerance"),
    [
        ("variance", np.std, 1e-3),
        ("entropy", lambda patch: entropy(np.unique(patch.round(), return_counts=True)[1], base=2), 1e-5),
        ("dct", lambda patch: (np.abs(dctn(patch, norm="ortho")) > 10).sum(), 0.01),
    ],
)
def test_patch_statistics(model, statistic, tolerance):
    expected = by_patch(statistic, FRAMES[0].mean(axis=-1))
    assert np.abs(sp.vision.surprise_maps(FRAMES[:1], model)[0] - np.array(expected)).mean() < tolerance


def test_orientation():
    expected = by_patch(np.mean, numpy_video.orientations(FRAMES[0].mean(axis=-1)).sum(axis=0))
    np.testing.assert_allclose(sp.vision.surprise_maps(FRAMES[:1], "orientation")[0], expected, rtol=1e-3)


def test_channels():
    features = list(numpy_video.feature_maps(FRAMES[:2]))[1]
    for maps in sp.vision.surprise_maps(FRAMES[:2], ["colour", "intensity", "flicker", "motion"]):
        expected = features[numpy_video.CHANNELS[maps.model.item()]].mean(axis=(0, 1))
        np.testing.assert_allclose(maps[1], expected, atol=0.02)


def test_frame_difference_carries_across_chunks():
    maps = sp.vision.surprise_maps(FRAMES, "frame_difference")
    assert not maps[0].any()
    change = np.abs(FRAMES[16].mean(axis=-1) - FRAMES[15].mean(axis=-1))
    np.testing.assert_allclose(maps[16], by_patch(np.mean, change), atol=1e-4)


def test_central_blob():
    blob = sp.vision.surprise_maps(noise(1), "central_blob")[0]
    expected = np.exp(-0.5 * (((blob.y - 24) / 12) ** 2 + ((blob.x - 32) / 16) ** 2))
    np.testing.assert_allclose(blob, expected, rtol=1e-6)


def test_saliency_favours_one_peak_over_many():
    blank, one, many = frames = np.full((3, 480, 640, 3), 100, np.uint8)
    for y in range(80, 440, 80):
        for x in range(80, 600, 80):
            many[y - 12 : y + 12, x - 12 : x + 12] = 250
    one[148:172, 388:412] = 250
    blank, one, many = (sp.vision.surprise_maps(frame[None], "saliency")[0].values for frame in frames)
    assert not blank.any()
    assert one[10, 25] == one.max() > 3 * many.max()
    assert (one > 0).mean() < 0.1
