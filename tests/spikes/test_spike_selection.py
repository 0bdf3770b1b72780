"""The loop that chooses atoms: easy fits never meet the convex problem, and traps do not hold it."""

import pickle
import threading

import numpy as np
import pytest
from spike_models import tones

import mfldkit as mk
from mfldkit._inference.convex import ConvexProblem

pytestmark = pytest.mark.filterwarnings("error::mfldkit.ResidualWarning")

X = np.linspace(0, 100, 200)
LINE = mk.manifold("box", 0, 100)
SHAPES = mk.manifold("box", [0, 1], [100, 15])


def peaks(points):
    return np.exp(-(((X - points[:, :1]) / points[:, 1:]) ** 2) / 2)


def bumps(points, width=4.0):
    return np.exp(-(((X - points) / width) ** 2) / 2)


def is_as_good(fit, count, noise):
    """Whether the fit has no more atoms than the truth, and leaves no more than the noise that was added."""
    return len(fit) <= count and np.sum(np.abs(fit.residual) ** 2) < (1 + 20 / len(noise)) * noise @ noise


def test_the_convex_problem_is_solved_only_when_it_is_read(monkeypatch):
    rng = np.random.default_rng(0)
    with monkeypatch.context() as patch:
        patch.setattr(ConvexProblem, "afresh", None)
        patch.setattr(ConvexProblem, "solved", None)
        fits = [
            mk.recover(
                [5, 3] @ peaks(np.array([[30, 4], [47, 6]])) + rng.normal(0, 0.05, 200), peaks, SHAPES
            ),
            mk.line_spectrum(X, tones(X, [0.13, 0.31], [2, 1]) + rng.normal(0, 0.2, 200)),
        ]
        assert all(len(fit) == 2 and "first read" in repr(fit) for fit in fits)
        fits += pickle.loads(pickle.dumps(fits))
    for fit in fits:
        assert fit.certificate(fit.result.positions) == pytest.approx(1, abs=1e-3)
        assert fit.result.converged and "first read" not in repr(fit)


def test_features_that_have_changed_since_the_fit_pose_no_wrong_problem():
    settings = {"width": 4.0}
    y = bumps(np.array([[40.0]]))[0] + np.random.default_rng(0).normal(0, 0.01, 200)
    fit = mk.recover(y, lambda points: bumps(points, settings["width"]), LINE)
    settings["width"] = 5.0
    with pytest.raises(ValueError, match="no longer gives the atoms"):
        fit.result  # noqa: B018


def test_the_result_outlives_features_that_cannot_be_pickled():
    lock = threading.Lock()
    y = bumps(np.array([[40.0]]))[0] + np.random.default_rng(0).normal(0, 0.01, 200)
    loaded = pickle.loads(pickle.dumps(mk.recover(y, lambda points: lock and bumps(points), LINE)))
    assert loaded.result.positions[0] == pytest.approx([40], abs=0.1)


@pytest.mark.parametrize("seed", range(100, 106))
def test_overlapping_peaks_of_their_own_widths(seed):
    rng = np.random.default_rng(seed)
    truth = np.c_[20 + np.cumsum(rng.uniform(7, 10, 6)), rng.uniform(2.5, 4.5, 6)]
    noise = rng.normal(0, 0.02, 200)
    fit = mk.recover(rng.uniform(1, 4, 6) @ peaks(truth) + noise, peaks, SHAPES, nonnegative=True)
    assert is_as_good(fit, 6, noise)


@pytest.mark.parametrize("seed", range(100, 106))
def test_one_wide_atom_does_not_stand_for_several_of_a_shared_width(seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(0, 0.02, 200)
    y = rng.uniform(1, 4, 5) @ bumps(20 + np.cumsum(rng.uniform(4, 8, (5, 1)), axis=0), 2.5) + noise
    fit = mk.recover(y, bumps, LINE, shared={"width": (0.5, 15)}, background="constant")
    assert is_as_good(fit, 5, noise) and abs(fit.shared["width"] - 2.5) < 4 * fit.shared_errors["width"]


@pytest.mark.parametrize(("count", "length"), [(16, 160), (120, 1500)])
def test_equal_lines_that_hide_one_another(count, length):
    rng, t = np.random.default_rng(0), np.arange(length)
    frequencies = np.linspace(0.02, 0.48, count) + rng.uniform(-0.5, 0.5, count) / length
    y = tones(t, frequencies, np.ones(count), rng.uniform(0, 6, count)) + rng.normal(0, 0.05, length)
    assert np.sort(mk.line_spectrum(t, y).frequencies) == pytest.approx(frequencies, abs=0.03 / length)


@pytest.mark.parametrize("seed", range(100, 104))
def test_three_lines_among_the_aliases_of_fifty_nights(seed):
    rng = np.random.default_rng(seed)
    t = rng.choice(300, 50, replace=False) + rng.uniform(0, 0.25, 50)
    frequencies = np.sort(rng.uniform(0.1, 3, 3))
    y = tones(t, frequencies, [1, 0.9, 0.8], rng.uniform(0, 6, 3)) + rng.normal(0, 0.03, 50)
    assert np.sort(mk.line_spectrum(t, y, band=(0.02, 3.2)).frequencies) == pytest.approx(
        frequencies, abs=2e-4
    )


@pytest.mark.parametrize(("features", "space"), [(bumps, LINE), (peaks, SHAPES)])
def test_noise_gives_own_atoms_at_about_the_stated_rate(features, space):
    noises = np.random.default_rng(0).normal(size=(200, 200))
    false = sum(len(mk.recover(y, features, space, false_alarm=0.1)) > 0 for y in noises)
    assert 6 <= false <= 32


def test_atoms_on_a_space_with_levels():
    space = mk.manifold("product", [LINE, mk.manifold("categorical", ["narrow", "wide"])])

    def features(points):
        return bumps(points[:, :1], 2 + 4 * points[:, 1:])

    truth = np.array([[30.0, 1], [70.0, 0]])
    y = [2, 1] @ features(truth) + np.random.default_rng(0).normal(0, 0.01, 200)
    assert mk.recover(y, features, space).positions == pytest.approx(truth, abs=0.05)


@pytest.mark.parametrize("count", [12, 15, 20])
@pytest.mark.parametrize("n_lines", [None, 2])
def test_two_equal_lines_do_not_hide_each_other_in_a_short_series(count, n_lines):
    t = np.arange(float(count))
    y = tones(t, [0.13, 0.31], [1, 1], 1.0) + np.random.default_rng(count).normal(0, 0.002, count)
    assert np.sort(mk.line_spectrum(t, y, n_lines=n_lines).frequencies) == pytest.approx(
        [0.13, 0.31], abs=2e-4
    )


def test_a_weak_penalty_keeps_the_strong_lines():
    t = np.arange(300.0)
    y = tones(t, [0.11, 0.27], [2, 0.5], 1.0) + np.random.default_rng(2).normal(0, 0.1, 300)
    assert mk.line_spectrum(t, y, penalty=0.3).frequencies == pytest.approx([0.11, 0.27], abs=2e-4)


def test_data_below_zero_hold_no_nonnegative_atom():
    y = np.random.default_rng(0).normal(-0.1, 0.1, 200)
    with pytest.warns(mk.ResidualWarning, match="background"):
        assert len(mk.recover(y, bumps, LINE, nonnegative=True)) == 0


@pytest.mark.parametrize("seed", [2, 6, 8])
def test_a_pure_tone_is_not_the_aliased_overtone_of_another(seed):
    t = np.arange(300.0)
    y = tones(t, [0.0731], [1], 1.0) + np.random.default_rng(seed).normal(0, 0.1, 300)
    assert mk.line_spectrum(t, y, harmonics=3).frequencies == pytest.approx([0.0731], abs=1e-4)


def test_too_few_atoms_are_not_blamed_on_the_background():
    y = [5, 3] @ bumps(np.array([[30.0], [62]])) + np.random.default_rng(0).normal(0, 0.1, 200)
    with pytest.warns(mk.ResidualWarning, match="n_atoms is too small"):
        mk.recover(y, bumps, LINE, n_atoms=1)


@pytest.mark.parametrize("seed", [4, 9, 14, 23])
def test_peaks_under_a_likelihood_are_not_taken_for_the_gaps_in_a_carpet(seed):
    signal = [5, 3] @ bumps(np.array([[30.0], [62]]))
    counts = np.random.default_rng(seed).poisson(signal + 0.1)
    waits = np.random.default_rng(seed).exponential(np.exp(signal))
    for y, loss in [(counts, "poisson"), (waits, lambda log_mean, y: log_mean + y * np.exp(-log_mean))]:
        fit = mk.recover(y, bumps, LINE, loss=loss, background="constant")
        assert np.sort(fit.positions[:, 0]) == pytest.approx([30, 62], abs=2)
