"""The residual test names each defect, and is silent on clean data."""

import warnings

import autograd.numpy as anp
import numpy as np
import pytest
from scipy import ndimage, signal
from spike_models import distances, spots, tones

import mfldkit as mk

PLACES = np.array([[7.3, 8.6], [22.4, 6.9], [15.2, 21.7], [25.1, 24.3]])
T = np.arange(240.0)
X = np.linspace(0, 100, 160)


def frame(rng, height=60, sigma=1.3, noise=2.0):
    return spots((32, 32), PLACES, np.full(4, height), sigma) + rng.normal(100, noise, (32, 32))


def series(rng, noise=0.1):
    return tones(T, [0.083, 0.21], [1, 0.6], 0.4) + rng.normal(0, noise, len(T))


def bumps(points, width=2.0):
    return anp.exp(-(((X - points) / width) ** 2) / 2)


def peaks(rng, width=2.0, noise=0.05):
    return np.array([5, 3, 4]) @ bumps(np.array([[20.3], [48.0], [77.7]]), width) + rng.normal(
        0, noise, len(X)
    )


def recover(y, **options):
    return mk.recover(y, bumps, mk.manifold("box", 0, 100), **options)


def changed(array, where, value):
    array[where] = value
    return array


def decay(rng, rate, noise=0.02):
    return np.exp(-rate * T / len(T)) * tones(T, [0.17], [1]) + rng.normal(0, noise, len(T))


def glowing(rng, height):
    return rng.poisson(frame(rng, 400, 1.3, 0) + spots((32, 32), [[15, 17]], [height], 9))


def line_beyond_the_default_band(rng):
    t = np.sort(rng.uniform(0, 200, 200))
    return mk.line_spectrum(t, tones(t, [1.3], [1]) + rng.normal(0, 0.3, 200))


MENDED = {
    "hot pixel": ("outliers", lambda r: changed(frame(r), (3, 20), 65535)),
    "warm pixels": ("outliers", lambda r: changed(frame(r), ([3, 29, 14], [20, 12, 3]), 140)),
    "adjacent hot pixels": ("outliers", lambda r: changed(frame(r), np.s_[3, 20:22], 3000)),
    "hot pixel on a spot": ("outliers", lambda r: changed(frame(r), (8, 9), 220)),
    "hot column": ("outliers", lambda r: changed(frame(r), np.s_[:, 14], r.normal(500, 20, 32))),
    "dead pixel": ("outliers", lambda r: changed(frame(r), (3, 20), 0)),
    "saturated": ("clipping", lambda r: frame(r, 400).clip(0, 255).astype(np.uint8)),
    "saturated, in other units": ("clipping", lambda r: (frame(r, 900).clip(0, 301.5) - 120) / 7),
    "zero block": ("no data", lambda r: changed(r.poisson(frame(r)), np.s_[:6, 20:26], 0)),
    "zero margin": ("no data", lambda r: changed(frame(r), np.s_[:, :3], 0)),
    "wide margin at the mean": ("no data", lambda r: np.pad(frame(r), (0, 30), constant_values=100)),
    "glow": ("background", lambda r: glowing(r, 150)),
    "faint slope": ("background", lambda r: frame(r) + 0.12 * np.arange(32)),
}


@pytest.mark.parametrize("sigma", [1.3, None])
@pytest.mark.parametrize("name", MENDED)
def test_an_untidy_image_is_mended_with_no_warning(name, sigma):
    kind, image = MENDED[name]
    with warnings.catch_warnings(action="error"):
        fit = mk.deconvolve(image(np.random.default_rng(0)), sigma)
    assert [(finding.kind, finding.is_mended) for finding in fit.findings] == [(kind, True)]
    assert len(fit) == 4 and (distances(PLACES, fit.positions) < 4 * fit.position_errors.max(axis=1)).all()
    assert np.isnan(fit.residual).any() == (kind != "background")


DEFECTS = {
    "hot patch": (
        "outliers",
        lambda r: mk.deconvolve(changed(frame(r), np.s_[2:4, 19:22], r.normal(900, 200, (2, 3))), 1.3),
    ),
    "one axis too narrow": ("width", lambda r: mk.deconvolve(frame(r, 100, np.array([1.3, 1.6]), 1), 1.3)),
    "absorbed baseline": ("background", lambda r: recover(peaks(r) + 1)),
    "smoothed": (
        "correlation",
        lambda r: mk.deconvolve(ndimage.gaussian_filter(r.normal(size=(28, 28)), 0.8), 1.3),
    ),
    "narrow sigma": ("width", lambda r: mk.deconvolve(frame(r), 1.1)),
    "narrow sigma, bright": ("width", lambda r: mk.deconvolve(frame(r, 1000), 1.1)),
    "wide sigma": ("width", lambda r: mk.deconvolve(frame(r, 200), 1.6)),
    "glow": ("background", lambda r: mk.deconvolve(glowing(r, 150), 1.3, background="constant")),
    "faint slope": (
        "background",
        lambda r: mk.deconvolve(frame(r) + 0.12 * np.arange(32), 1.3, background="constant"),
    ),
    "noisy half": ("unequal noise", lambda r: mk.deconvolve(frame(r, noise=np.repeat([1, 3], 16)), 1.3)),
    "noisy channel": (
        "unequal noise",
        lambda r: mk.deconvolve(np.dstack([frame(r), frame(r, noise=6)]), 1.3, channels=True),
    ),
    "noise too small": ("noise level", lambda r: mk.deconvolve(frame(r), 1.3, noise=1.2)),
    "noise too large": ("noise level", lambda r: mk.deconvolve(frame(r), 1.3, noise=5)),
    "wrong gain": (
        "noise level",
        lambda r: mk.deconvolve(2 * r.poisson(frame(r, 300, noise=0)), 1.3, loss="poisson"),
    ),
    "too few spots": ("leftover", lambda r: mk.deconvolve(frame(r), 1.3, n_atoms=3)),
    "glitch": ("outliers", lambda r: mk.line_spectrum(T, changed(series(r), 77, 9))),
    "clipped wave": ("clipping", lambda r: mk.line_spectrum(T, series(r).clip(-1.1, 1.1))),
    "dropout": ("no data", lambda r: mk.line_spectrum(T, changed(series(r), np.s_[90:120], 0))),
    "blue noise": (
        "correlation",
        lambda r: mk.line_spectrum(T, series(r, 0) + signal.lfilter([0.1], [1, 0.6], r.normal(size=240))),
    ),
    "trend": ("background", lambda r: mk.line_spectrum(T, series(r) + T / 100, background="constant")),
    "slow decay": ("unsteady lines", lambda r: mk.line_spectrum(T, decay(r, 0.4))),
    "decay": ("unsteady lines", lambda r: mk.line_spectrum(T, decay(r, 2))),
    "fast decay": ("unsteady lines", lambda r: mk.line_spectrum(T, decay(r, 12))),
    "chirp": (
        "unsteady lines",
        lambda r: mk.line_spectrum(T, np.cos(T + 4e-4 * T**2) + r.normal(0, 0.1, 240)),
    ),
    "noisy stretch": ("unequal noise", lambda r: mk.line_spectrum(T, series(r, np.repeat([0.1, 0.4], 120)))),
    "too few lines": ("leftover", lambda r: mk.line_spectrum(T, series(r), n_lines=1)),
    "line outside band": ("band", lambda r: mk.line_spectrum(T, series(r), band=(0.05, 0.15))),
    "line beyond the default band": ("band", line_beyond_the_default_band),
    "wide features": ("shape", lambda r: recover(peaks(r, 1.4), nonnegative=True)),
    "narrow features": ("shape", lambda r: recover(peaks(r, 2.6))),
    "spike among peaks": ("outliers", lambda r: recover(changed(peaks(r), 100, 2))),
    "baseline": ("background", lambda r: recover(peaks(r) - 0.2, nonnegative=True)),
}


@pytest.mark.parametrize("name", DEFECTS)
def test_a_defect_gives_one_warning_that_names_it(name):
    kind, call = DEFECTS[name]
    with pytest.warns(mk.ResidualWarning) as caught:
        fit = call(np.random.default_rng(0))
    assert [finding.kind for finding in fit.findings if not finding.is_mended] == [kind]
    assert [(str(each.message), each.filename) for each in caught] == [(str(fit.findings[0]), __file__)]
    assert fit.findings[0].cause in repr(fit)


def scattered(rng, count, height, side=20):
    places = rng.uniform(1, side - 2, (count, 2))
    return spots((side, side), places, height * rng.uniform(0.5, 1.5, count), 1.1)


def weighted(rng):
    deviations = rng.uniform(0.5, 4, (20, 20))
    return mk.deconvolve(scattered(rng, 3, 60) + rng.normal(0, deviations), 1.1, sample_weight=deviations**-2)


def with_gaps(rng, data):
    return np.where(rng.random(data.shape) < 0.2, np.nan, data)


def irregular(rng):
    t = rng.uniform(0, 100, 90)
    errors = rng.uniform(0.1, 0.5, 90)
    return mk.line_spectrum(
        t, tones(t, rng.uniform(0.03, 0.3, 2), [1, 0.7]) + rng.normal(0, errors), errors=errors
    )


def complex_lines(rng):
    waves = np.exp(2j * np.pi * np.outer(T[:80], rng.uniform(-0.5, 0.5, 3))) @ rng.normal(1, 0.3, (3, 2))
    return mk.line_spectrum(T[:80], waves + rng.normal(0, 0.1, (80, 2, 2)) @ [1, 1j])


CLEAN = {
    "gaussian": lambda r: mk.deconvolve(scattered(r, 3, 50) + r.normal(0, 1, (20, 20)), 1.1),
    "given noise": lambda r: mk.deconvolve(scattered(r, 3, 50) + r.normal(0, 2, (20, 20)), 1.1, noise=2),
    "blank": lambda r: mk.deconvolve(r.normal(size=(20, 20)), 1.1),
    "photons": lambda r: mk.deconvolve(r.poisson(5 + scattered(r, 3, 2000)), 1.1),
    "poisson loss": lambda r: mk.deconvolve(r.poisson(0.5 + scattered(r, 2, 100)), 1.1, loss="poisson"),
    "no background": lambda r: mk.deconvolve(r.poisson(scattered(r, 2, 100)), 1.1),
    "dark": lambda r: mk.deconvolve(r.poisson(0.05, (20, 20)), 1.1),
    "dark with read noise": lambda r: mk.deconvolve(
        r.poisson(0.3, (32, 32)) + r.normal(0, 0.2, (32, 32)), 1.1
    ),
    "large and rounded": lambda r: mk.deconvolve(np.rint(r.normal(100, 2, (120, 120))), 1.1),
    "rounded": lambda r: mk.deconvolve(np.rint(scattered(r, 2, 30) + r.normal(10, 0.4, (20, 20))), 1.1),
    "crowded": lambda r: mk.deconvolve(r.poisson(50 + scattered(r, 14, 800)), 1.1),
    "exact": lambda r: mk.deconvolve(3 + scattered(r, 2, 1), 1.1),
    "missing pixels": lambda r: mk.deconvolve(with_gaps(r, r.poisson(20 + scattered(r, 3, 200))), 1.1),
    "weights": weighted,
    "tiny image": lambda r: mk.deconvolve(scattered(r, 1, 30, 5) + r.normal(size=(5, 5)), 1.1),
    "n_atoms": lambda r: mk.deconvolve(frame(r), 1.3, n_atoms=4),
    "lines": lambda r: mk.line_spectrum(T, with_gaps(r, series(r))),
    "doublet": lambda r: mk.line_spectrum(
        T, tones(T, [0.2, 0.204], [1, 0.7], r.uniform(0, 6, 2)) + r.normal(0, 0.05, 240)
    ),
    "counted wave": lambda r: mk.line_spectrum(T, r.poisson(4 + 2 * series(r, 0))),
    "irregular": irregular,
    "complex": complex_lines,
    "short series": lambda r: mk.line_spectrum(T[:20], series(r)[:20], n_lines=2),
    "exact lines": lambda r: mk.line_spectrum(T[:60], tones(T[:60], r.uniform(0.05, 0.45, 2), [1, 2])),
    "peaks": lambda r: recover(peaks(r)),
    "counted peaks": lambda r: recover(r.poisson(3 + 100 * peaks(r, noise=0)), background="constant"),
}


@pytest.mark.parametrize("name", CLEAN)
def test_clean_data_give_no_warning(name):
    with warnings.catch_warnings(action="error"):
        assert CLEAN[name](np.random.default_rng(0)).findings == ()


def test_a_blank_frame_reports_its_true_noise():
    for seed in range(5):
        assert mk.deconvolve(np.random.default_rng(seed).normal(size=(24, 24)), 1.3).noise == pytest.approx(
            1, abs=0.12
        )


@pytest.mark.parametrize("chunked", [False, True])
def test_a_stack_pools_evidence_that_no_frame_has_alone(chunked):
    rng = np.random.default_rng(0)
    movie = spots((14, 14), [[6.3, 7.1]], [12], 1.3) + rng.normal(size=(12, 14, 14))
    assert mk.deconvolve(movie[0], 1.17).findings == ()
    assert mk.deconvolve(movie, 1.3, stack=True).findings == ()
    if chunked:
        movie = pytest.importorskip("dask.array").from_array(movie, chunks=(5, 14, 14))
    with pytest.warns(mk.ResidualWarning, match="sigma may be too small") as caught:
        fit = mk.deconvolve(movie, 1.17, stack=True)
    assert [each.filename for each in caught] == [__file__]
    assert "sigma may be too small" in repr(fit)
