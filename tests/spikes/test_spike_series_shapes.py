"""Decaying lines, overtones, a count of lines, and how often noise alone gives a line."""

import warnings

import numpy as np
import pytest
from scipy.optimize import curve_fit
from scipy.signal import lfilter
from scipy.stats import binom

import mfldkit as mk

pytestmark = pytest.mark.filterwarnings("error::mfldkit.ResidualWarning")


def decays(t, lines):
    """Each row of `lines` holds a frequency, a rate, an amplitude and a phase."""
    frequencies, rates, amplitudes, phases = np.reshape(lines, (-1, 4)).T
    return np.exp(np.outer(t, 2j * np.pi * frequencies - rates)) @ (amplitudes * np.exp(1j * phases))


def complex_noise(level, count):
    return np.random.default_rng(0).normal(0, level, (count, 2)) @ [1, 1j]


@pytest.mark.parametrize("is_complex", [False, True])
def test_damped_lines_and_their_errors_match_curve_fit(is_complex):
    t = np.arange(400) / 100
    truth = np.array([[11.0, 1.5, 3, 0.5], [12.1, 0.8, 2, -1], [31.0, 4, 1, 2]])
    y = decays(t, truth) + complex_noise(0.03, 400)
    lines = mk.line_spectrum(t, y if is_complex else y.real, damped=True, background=None)

    def as_real(values):
        return np.r_[values.real, values.imag] if is_complex else values.real

    best, covariance = curve_fit(lambda _, *p: as_real(decays(t, p)), None, as_real(y), truth.ravel())
    ours = np.c_[lines.frequencies, lines.decay_rates, lines.amplitudes, lines.phases]
    errors = np.c_[
        lines.frequency_errors, lines.decay_rate_errors, lines.amplitude_errors, lines.phase_errors
    ]
    assert ours.ravel() == pytest.approx(best, abs=1e-4)
    assert errors.ravel() == pytest.approx(np.sqrt(covariance.diagonal()), rel=0.02)
    assert lines.to_frame()["width"].to_numpy() == pytest.approx(best[1::4] / np.pi, abs=1e-4)
    assert lines.predict(t) == pytest.approx(lines.model)


def test_decaying_lines_fitted_as_steady_ones_point_to_damped():
    t = np.arange(400) / 100
    y = decays(t, [11, 1.5, 3, 0.5]) + complex_noise(0.03, 400)
    with pytest.warns(mk.ResidualWarning, match="damped=True"):
        mk.line_spectrum(t, y)


@pytest.mark.parametrize("is_complex", [False, True])
def test_a_narrow_band_is_unharmed_by_far_stronger_lines_outside(is_complex):
    t = np.arange(16384) / 4000
    doublet = np.array([[702.0, 2, 1, 0], [705.5, 3, 0.7, 1]])
    y = decays(t, [*doublet, [300, 5, 2000, 0], [900, 9, 500, 2]]) + complex_noise(0.05, len(t))
    lines = mk.line_spectrum(t, y if is_complex else y.real, damped=True, band=(690, 720))
    assert len(lines) == 2
    assert np.all(np.abs(lines.frequencies - doublet[:, 0]) < 4 * lines.frequency_errors)
    assert np.all(np.abs(lines.decay_rates - doublet[:, 1]) < 4 * lines.decay_rate_errors)
    assert lines.amplitudes == pytest.approx(doublet[:, 2], abs=0.03)
    assert lines.noise == pytest.approx(0.05, rel=0.15)


def test_harmonics_give_the_fundamental_when_an_overtone_is_stronger():
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 60, 200))
    heights = np.array([0.4, 1, 0.25])
    y = np.cos(2 * np.pi * 0.83 * np.outer(t, [1, 2, 3]) + [0, 1, 2]) @ heights + rng.normal(0, 0.05, 200)
    lines = mk.line_spectrum(t, y, band=(0.2, 3), harmonics=3)
    assert lines.frequencies == pytest.approx([0.83], abs=3e-4)
    assert lines.amplitudes[0] == pytest.approx(heights, abs=0.02)
    assert lines.predict(t) == pytest.approx(lines.model)


@pytest.mark.parametrize("damped", [False, True])
def test_a_count_of_lines_is_met_even_if_some_are_noise(damped):
    t = np.arange(200.0)
    y = decays(t, [[0.11, 0, 2, 0], [0.3, 0, 1, 1]]).real + complex_noise(0.1, 200).real
    lines = mk.line_spectrum(t, y, n_lines=4, damped=damped)
    assert len(lines) == 4
    is_real = lines.false_alarms < 1e-6
    assert lines.frequencies[is_real] == pytest.approx([0.11, 0.3], abs=3e-4)


def test_false_alarm_admits_just_the_lines_of_a_lower_probability():
    t = np.arange(300.0)
    y = 0.3 * np.cos(1.3 * t) + np.random.default_rng(3).normal(size=300)
    (probability,) = mk.line_spectrum(t, y, n_lines=1).false_alarms
    assert 1e-8 < probability < 0.3
    assert len(mk.line_spectrum(t, y, false_alarm=2 * probability)) == 1
    assert len(mk.line_spectrum(t, y, false_alarm=probability / 2)) == 0


def test_a_line_in_a_quiet_part_of_red_noise_is_not_traded_for_a_higher_peak_of_it():
    rng = np.random.default_rng(0)
    t = np.arange(700) + rng.uniform(-0.1, 0.1, 700)
    y = lfilter([1], [1, -0.9], rng.normal(0, 0.45, 700)) + 0.38 * np.cos(2 * np.pi * 0.3 * t)
    lines = mk.line_spectrum(t, y)
    assert [(finding.kind, finding.is_mended) for finding in lines.findings] == [("correlation", True)]
    assert lines.frequencies == pytest.approx([0.3], abs=2e-4)


@pytest.mark.parametrize("memory", [0, 0.5, 0.9], ids=["white", "pink", "red"])
def test_noise_gives_lines_at_no_more_than_the_stated_rate(memory):
    trials, rate = 60, 0.1
    shocks = np.random.default_rng(0).normal(size=(trials, 400))
    noises = lfilter([1], [1, -memory], shocks)[:, 100:]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mk.ResidualWarning)  # red noise is rightly called correlated
        false = sum(len(mk.line_spectrum(np.arange(300), y, false_alarm=rate)) > 0 for y in noises)
    fewest, most = binom.interval(0.98, trials, rate)
    assert false <= most
    assert memory or false >= fewest
