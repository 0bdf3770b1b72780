"""Shared parameters, named coordinates, many snapshots, and the false-alarm probability as an option."""

import pickle
from functools import partial

import autograd.numpy as anp
import numpy as np
import pytest
from scipy.optimize import curve_fit

import mfldkit as mk

pytestmark = pytest.mark.filterwarnings("error::mfldkit.ResidualWarning")

X = np.linspace(0, 50, 150)
LINE = mk.manifold("box", 0, 50)


def mixed_peaks(points, width, share=1.0):
    squares = ((X - points) / width) ** 2
    return share / (1 + squares) + (1 - share) * anp.exp(-squares)


def two_peaks(width=2.2, share=1.0, noise=0.03):
    clean = np.array([5, 3]) @ mixed_peaks(np.array([[20.0], [24.5]]), width, share)
    return 1 + clean + np.random.default_rng(0).normal(0, noise, len(X))


def test_shared_parameters_and_all_errors_match_curve_fit():
    y = two_peaks(share=0.4)
    shared = {"width": (0.3, 12), "share": (0, 1)}
    fit = mk.recover(y, mixed_peaks, LINE, shared=shared, names=["centre"], background="constant")

    def model(_, first, second, height, other_height, width, share, level):
        return level + np.array([height, other_height]) @ mixed_peaks(np.c_[[first, second]], width, share)

    best, covariance = curve_fit(model, X, y, [20, 24.5, 5, 3, 2.2, 0.4, 1])
    ours = np.r_[fit.positions[:, 0], fit.amplitudes, list(fit.shared.values())]
    errors = np.r_[fit.position_errors[:, 0], fit.amplitude_errors, list(fit.shared_errors.values())]
    assert ours == pytest.approx(best[:6], abs=1e-5)
    assert errors == pytest.approx(np.sqrt(covariance.diagonal())[:6], rel=1e-3)
    assert fit.certificate(fit.result.positions) == pytest.approx(1, abs=1e-3)
    assert "conditional on the shared" in repr(fit) and "centre_error" in repr(fit)
    assert pickle.loads(pickle.dumps(fit)).shared == fit.shared


def test_a_parameter_on_its_bound_warns_and_no_atoms_leave_it_unknown():
    options = {"shared": {"width": (2.3, 9)}, "background": "constant", "n_atoms": 2}
    with pytest.warns(mk.ResidualWarning, match="width ended on its bound, 2.3"):
        mk.recover(two_peaks(), mixed_peaks, LINE, **options)
    blank = mk.recover(np.random.default_rng(0).normal(size=150), mixed_peaks, LINE, shared={"width": (1, 4)})
    assert len(blank) == 0 and np.isnan(blank.shared["width"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": {"width": 3}}, r"shared\['width'\] must be \(lowest, highest\)"),
        ({"shared": ["width"]}, "shared must map names to bounds"),
        ({"shared": {"sigma": (1, 2)}}, r"features\(points, sigma=...\)"),
        ({"names": ["a", "b"]}, "names has 2 entries"),
        ({"names": ["amplitude"]}, "names must differ"),
        ({"false_alarm": 5}, "false_alarm must be a probability"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mk.recover(X, mixed_peaks, LINE, **options)


def test_many_snapshots_match_a_joint_least_squares_fit():
    rng = np.random.default_rng(0)
    weights = np.array([1, 2, 1, 1, 3])

    def steering(sines):
        return anp.exp(1j * np.pi * sines * np.arange(5))

    def white(rows):
        return rng.normal(size=(rows, 12, 2)) @ [1, 1j]

    y = steering(np.c_[[-0.3, 0.4]]).T @ white(2) + 0.1 * white(5)
    fit = mk.recover(y, steering, mk.manifold("box", -0.9, 0.9), sample_weight=weights)

    def model(_, *unknowns):
        sizes, phases = np.reshape(unknowns[2:], (2, 2, 12))
        return (steering(np.c_[list(unknowns[:2])]).T @ (sizes * np.exp(1j * phases))).view(float).ravel()

    start = np.r_[fit.positions[:, 0], np.abs(fit.amplitudes).ravel(), np.angle(fit.amplitudes).ravel()]
    best, covariance = curve_fit(model, None, y.view(float).ravel(), start + 1e-3, weights.repeat(24) ** -0.5)
    assert start == pytest.approx(best, abs=1e-5)
    errors = np.r_[fit.position_errors[:, 0], fit.amplitude_errors.ravel()]
    assert errors == pytest.approx(np.sqrt(covariance.diagonal()[:26]), rel=1e-3)
    assert fit.certificate(fit.result.positions) == pytest.approx(1, abs=1e-3)


def test_false_alarm_sets_the_threshold_of_every_fit():
    t = np.arange(150.0)
    noise = np.random.default_rng(1).normal(size=150)
    bump = 4 * np.exp(-((t - 70) ** 2) / 8) + noise
    for call in (
        partial(mk.deconvolve, bump, 2),
        partial(mk.recover, bump, lambda w: anp.exp(-((t - 3 * w) ** 2) / 8), LINE),
        partial(mk.line_spectrum, t, np.cos(t) + noise),
    ):
        assert [len(call()), len(call(false_alarm=1e-30))] == [1, 0]
