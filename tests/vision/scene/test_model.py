"""What the scene model's maps do, on generated films."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import surprise_ppl as sp
from surprise_ppl.errors import InputError
from surprise_ppl.vision import surprise_maps
from surprise_ppl.vision.scene import (
    Dinov2,
    Features,
    Filters,
    NoBelief,
    Observer,
    Scene,
    SceneBelief,
    SceneFilters,
    Shared,
)
from tests.vision.films import noise

HEIGHT, WIDTH = 360, 640


def leaves(seed, height=HEIGHT, width=WIDTH):
    """Overlapping greenish discs, whose statistics are the same everywhere."""
    rng = np.random.default_rng(seed)
    picture = np.zeros((height, width, 3), np.uint8)
    for x, y, radius, *colour in rng.integers(
        [-30, -30, 5, 30, 90, 30], [width + 30, height + 30, 25, 110, 200, 110], (height * width // 120, 6)
    ).tolist():
        cv2.circle(picture, (x, y), radius, colour, -1)
    return picture


def with_ball(picture, x, y):
    picture = cv2.circle(picture.copy(), (x, y), 28, (230, 30, 40), -1)
    return cv2.circle(picture, (x, y), 12, (250, 250, 250), -1)


def miss(one_map, x, y):
    peak = one_map.isel(one_map.argmax(...))
    return np.hypot(float(peak.x) - x, float(peak.y) - y)


@pytest.fixture(params=["filters", pytest.param("network", marks=pytest.mark.slow)])
def model(request):
    if request.param == "network":
        request.getfixturevalue("pretrained")
    return Scene() if request.param == "network" else SceneFilters()


@pytest.fixture
def tiny(tiny_folder):
    return Scene(Dinov2(patches=30), weights=tiny_folder)


def test_no_map_depends_on_a_later_frame(tiny):
    film = np.stack([with_ball(leaves(0), 100 + 9 * k, 200) for k in range(20)])
    whole = surprise_maps(film, tiny)
    for seen in (1, 7, 17):
        np.testing.assert_array_equal(surprise_maps(film[:seen], tiny), whole[:seen])
    film[6:] = leaves(1)
    altered = surprise_maps(film[:7], tiny)
    np.testing.assert_array_equal(altered[:6], whole[:6])
    assert not np.allclose(altered[6], whole[6])


@pytest.mark.parametrize("grey", [0, 128])
def test_a_blank_film_has_flat_maps(tiny, grey):
    maps = surprise_maps(np.full((8, HEIGHT, WIDTH, 3), grey, np.uint8), [tiny, "scene_filters"])
    assert (maps > 0).all()
    np.testing.assert_allclose(maps.max(("y", "x")), maps.min(("y", "x")), rtol=1e-5)


@pytest.mark.parametrize("kind", ["leaves", "snow"])
def test_no_region_is_favoured(model, kind):
    film = noise(24, HEIGHT, WIDTH) if kind == "snow" else np.stack([leaves(seed) for seed in range(24)])
    for mean in surprise_maps(film, model, channels=True, frame_rate=5, grid=(48, 27)).mean("frame").values:
        mean = mean / mean.mean()
        ninths = mean.reshape(3, 9, 3, 16).mean(axis=(1, 3))
        rim = np.concatenate([mean[0], mean[-1], mean[:, 0], mean[:, -1]]).mean()
        np.testing.assert_allclose([*ninths.flat, rim], 1, atol=0.1)


def test_an_odd_thing_is_found_wherever_it_is(model):
    for x, y in [(320, 180), (50, 50), (590, 310), (320, 45), (45, 300)]:
        found = surprise_maps(with_ball(leaves(0), x, y)[None], model)[0]
        elsewhere = found.where(np.hypot(found.x - x, found.y - y) > 70)
        assert found.sel(x=x, y=y, method="nearest") > 1.5 * elsewhere.max()


def test_a_cut_surprises_and_then_fades(model):
    film = np.stack([leaves(0)] * 6 + [255 - leaves(1) // 2 - noise(1, HEIGHT, WIDTH)[0] // 4] * 6)
    models = {"glance": model, "none": replace(model, observer=SceneBelief(glance=False))}
    maps = surprise_maps(film, models, channels=True, frame_rate=5).sel(channel="appearance")
    glanced, unprepared = maps.mean(("y", "x")).values
    assert glanced[6] > glanced[7:].max()
    assert unprepared[6] > 2 * np.delete(unprepared, 6).max()


def test_surprise_follows_a_thing_between_looks():
    world = with_ball(leaves(0, width=WIDTH + 100), 400, 180)
    film = np.stack([world[:, 8 * k : 8 * k + WIDTH] for k in range(12)])
    maps = surprise_maps(film, SceneFilters(looks_per_second=1), channels=True).sel(channel="appearance")
    assert miss(maps[-1], 400 - 88, 180) < 20


def test_change_finds_what_the_camera_tracks():
    world = leaves(0, width=WIDTH + 100)
    film = np.stack([with_ball(world[:, 6 * k : 6 * k + WIDTH], 200, 120) for k in range(6)])
    maps = surprise_maps(film, "scene_filters", channels=True).sel(channel="change")
    assert miss(maps[-1], 200, 120) < 45


def test_frame_rate_and_size_matter_little():
    background = leaves(0)
    film = np.stack([with_ball(background, 100 + 4 * k, 200) for k in range(21)])
    fast = surprise_maps(film, "scene_filters", frame_rate=50)[-1].values
    slow = surprise_maps(film[::2].repeat(2, 1).repeat(2, 2), "scene_filters", frame_rate=25)[-1].values
    assert np.corrcoef(fast.flat, slow.flat)[0, 1] > 0.97
    assert slow.max() == pytest.approx(fast.max(), rel=0.15)


@pytest.mark.parametrize("size", [(32, 32), (32, 3000), (3000, 32), (333, 101)])
def test_any_shape_of_picture(size):
    assert np.isfinite(surprise_maps(noise(2, *size), "scene_filters")).all()


class Redness(Features):
    def __init__(self):
        self.looks = 0

    def start(self, layout):
        def describe(picture):
            self.looks += 1
            return picture[4::8, 4::8, :1] / 255

        return describe


class Clock(Observer):
    def start(self):
        return lambda vectors, time: np.full(len(vectors), time)


def test_features_and_observers_can_be_replaced_and_shared():
    shared = Shared(redness := Redness())
    models = {"red": Scene(shared, NoBelief()), "clock": Scene(shared, Clock())}
    film = np.stack([with_ball(leaves(0), 500, 100 + k) for k in range(12)])
    maps = surprise_maps(film, models, channels=True, frame_rate=24).sel(channel="appearance")
    assert miss(maps.sel(model="red")[0], 500, 100) < 20
    np.testing.assert_allclose(maps.sel(model="clock")[:, 0, 0], np.arange(12) // 5 * 5 / 24, rtol=1e-5)
    assert redness.looks == 3


@pytest.mark.parametrize("name", ["scene_shannon", "scene_no_surprise"])
def test_the_ablations_differ_only_in_their_observers(name):
    ablation = sp.vision.models.resolve(name)
    assert ablation.features == Scene().features
    film = with_ball(leaves(0), 200, 100)[None]
    maps = surprise_maps(film, [type(ablation)(Filters()), "scene_filters"]).values.reshape(2, -1)
    assert not np.allclose(*maps)
    if name == "scene_shannon":  # patch by patch, both rise with the Mahalanobis distance
        assert maps[0].argmax() == maps[1].argmax()


class Flat(Features):
    def start(self, layout):
        return lambda picture: picture[..., 0]


class Total(Observer):
    def start(self):
        return lambda vectors, time: vectors.sum()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Scene(features="dinov2"), r"features must be an object such as Dinov2\(\)"),
        (lambda: Scene(looks_per_second=0), "Scene's looks_per_second must be"),
        (lambda: SceneFilters(weights="folder"), "weights are for Dinov2"),
        (lambda: Scene(Dinov2(patches=10**6)), "Dinov2's patches must be"),
        (lambda: Scene(Flat()), "the features are not finite"),
        (lambda: SceneFilters(observer=Total()), "did not give a finite score for each"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises(InputError, match=message):
        surprise_maps(noise(1), make())
