"""The observers, against densities from SciPy and the textbook Normal–Wishart."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

from surprise_ppl.errors import InputError
from surprise_ppl.vision.scene import ChangeBelief, SceneBelief, SmileBelief

RIDGE, COUNT = 0.3, 9  # the defaults, in three dimensions
RNG = np.random.default_rng(0)
FIRST = RNG.normal(size=(40, 3)) @ RNG.normal(size=(3, 3))
SECOND = RNG.normal(size=(40, 3)) * [1, 3, 0.2] + [2, 0, 1]


class NormalWishart(NamedTuple):
    """In natural parameters: sums of 1, x and xxᵀ."""

    n: float
    sum: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, frame):
        return cls(COUNT, COUNT * frame.mean(0), COUNT * (frame.T @ frame / len(frame) + RIDGE * np.eye(3)))

    @property
    def mean(self):
        return self.sum / self.n

    @property
    def scatter(self):
        return self.squares - np.outer(self.sum, self.sum) / self.n

    def mixed(self, other, gamma):
        return NormalWishart(*((1 - gamma) * a + gamma * b for a, b in zip(self, other, strict=True)))

    def after(self, x):
        return NormalWishart(self.n + 1, self.sum + x, self.squares + np.outer(x, x))

    def log_density(self, mean, precision):
        wishart = stats.wishart(self.n, np.linalg.inv(self.scatter)).logpdf(precision)
        return wishart + stats.multivariate_normal(self.mean, np.linalg.inv(self.n * precision)).logpdf(mean)

    def kl(self, other):
        precision = self.n * np.linalg.inv(self.scatter)
        log_det = (
            special.digamma((self.n - np.arange(3)) / 2).sum() + np.linalg.slogdet(2 * precision / self.n)[1]
        )
        cross = (
            other.n / 2 * np.linalg.slogdet(other.scatter / 2)[1]
            - special.multigammaln(other.n / 2, 3)
            + (other.n - 4) / 2 * log_det
            - np.trace(other.scatter @ precision) / 2
        )
        shift, ratio = self.mean - other.mean, other.n / self.n
        means = 3 * (ratio - 1 - np.log(ratio)) + other.n * shift @ precision @ shift
        return -stats.wishart(self.n, precision / self.n).entropy() - cross + means / 2

    def surprises(self, frame):
        return [self.after(x).kl(self) for x in frame]


def second_look(observer, gap=0.2):
    score = observer.start()
    score(FIRST, 1.0)
    return score(SECOND, 1.0 + gap)


def test_bayesian_surprise_is_the_kl_from_prior_to_posterior():
    expected = NormalWishart.of(FIRST).surprises(SECOND)
    np.testing.assert_allclose(second_look(SceneBelief(glance=False)), expected, rtol=1e-9)


def test_shannon_surprise_obeys_bayes_rule():
    prior, point = NormalWishart.of(FIRST), (np.zeros(3), np.eye(3))
    likelihoods = stats.multivariate_normal(*point).logpdf(SECOND)
    expected = [prior.after(x).log_density(*point) for x in SECOND] - likelihoods - prior.log_density(*point)
    np.testing.assert_allclose(second_look(SceneBelief(glance=False, measure="shannon")), expected, rtol=1e-9)


@pytest.mark.parametrize(("memory", "gap"), [(2, 0.2), (0.5, 1), (np.inf, 0.2)])
def test_older_frames_fade_by_the_second(memory, gap):
    older = np.exp(-gap / memory)
    belief = NormalWishart.of(FIRST).mixed(NormalWishart.of(SECOND), 1 / (1 + older))
    np.testing.assert_allclose(
        second_look(SceneBelief(memory=memory), gap), belief.surprises(SECOND), rtol=1e-9
    )


@pytest.mark.parametrize("m", [1e-3, 0.1])
def test_smile_moves_the_belief_as_far_as_its_bound(m):
    before, frame = NormalWishart.of(FIRST), NormalWishart.of(SECOND)
    drive = m * before.kl(frame)
    bound = frame.kl(before) * drive / (1 + drive)
    gamma = optimize.brentq(lambda g: before.mixed(frame, g).kl(before) - bound, 0, 1)
    np.testing.assert_allclose(
        second_look(SmileBelief(m=m)), before.mixed(frame, gamma).surprises(SECOND), rtol=1e-7
    )


def test_smile_survives_a_frame_that_repeats():
    score = SmileBelief().start()
    np.testing.assert_allclose(score(FIRST, 0), score(FIRST, 0.2))


def test_surprise_at_change_is_a_gamma_poisson_kl():
    change = np.array([0, 1, 4, 30.0])
    counts = 2 * change / (change.mean() + 0.02)
    prior = stats.gamma(2)

    def kl(posterior):
        return integrate.quad(lambda r: posterior.pdf(r) * (posterior.logpdf(r) - prior.logpdf(r)), 0, 60)[0]

    expected = [kl(stats.gamma(2 + count, scale=0.5)) for count in counts]
    np.testing.assert_allclose(ChangeBelief(shape=2).start()(change[:, None], 0), expected, rtol=1e-6)


def test_more_change_is_more_surprising():
    assert (np.diff(ChangeBelief().start()(np.linspace(0.5, 9, 4)[:, None] ** 2, 0)) > 0).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SceneBelief(measure="shanon"), "Did you mean 'shannon'"),
        (lambda: SceneBelief(memory=0), "SceneBelief's memory must be"),
        (lambda: SmileBelief(m="high"), "SmileBelief's m must be"),
        (lambda: ChangeBelief(shape=np.nan), "ChangeBelief's shape must be"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
