"""The kernels of the local path against plain NumPy, both as machine code and as Python runs them."""

import itertools

import numpy as np
import pytest
from scipy import ndimage, sparse
from scipy.special import xlogy
from spike_models import distances, gaussians, spots

import mfldkit as mk
from mfldkit._fields.spikes import frames
from mfldkit._fields.spikes.blurs import Blur
from mfldkit._fields.spikes.local import banded, columns, compiled, groups, ordering, peaks, stamps
from mfldkit._fields.spikes.local.joint import JointSystem
from mfldkit._fields.spikes.local.scene import Scene, WeightedFrame
from mfldkit._fields.spikes.local.stencils import Optics
from mfldkit._support import deadline
from mfldkit_plugins.objectives.blasso.blur_spline import BlurSpline

SHAPES = [(60,), (18, 23), (8, 11, 9)]


def run_uncompiled(monkeypatch):
    monkeypatch.setattr(compiled.Kernel, "__call__", lambda kernel, *given: kernel.uncompiled(*given))


@pytest.fixture(params=["compiled", "uncompiled"])
def either_way(request, monkeypatch):
    if request.param == "uncompiled":
        run_uncompiled(monkeypatch)


def random_spots(rng, shape, count):
    table = np.zeros((count, 4))
    table[:, 0] = rng.uniform(1, 3, count)
    table[:, -len(shape) :] = rng.uniform(-0.4, np.array(shape) - 0.6, (count, len(shape)))
    return table


def jacobian(shape, table, widths):
    """Of the Gaussians' light in each one's amplitude and coordinates, (pixels, unknowns)."""
    positions = table[:, -len(shape) :]
    units = gaussians(shape, positions, widths)[:, None]
    rates = (np.indices(shape).reshape(len(shape), -1) - positions[:, :, None]) / widths[:, None] ** 2
    return np.concatenate([units, table[:, :1, None] * units * rates], axis=1).reshape(-1, units.shape[2]).T


@pytest.mark.parametrize("shape", SHAPES)
def test_a_gaussian_stamp_has_the_light_and_slopes_of_its_formula(shape, either_way):
    widths = np.array([1.1, 1.6, 0.8])[: len(shape)]
    optics = Optics(Blur(widths), shape)
    for spot in random_spots(np.random.default_rng(0), shape, 5):
        light, slopes = np.ones(np.prod(shape)), np.zeros((1 + len(shape), np.prod(shape)))
        stamps.stamp(optics.stencil(1e-14), spot, optics.box, -1.0, light, slopes)
        expected = jacobian(shape, spot[None], widths)
        np.testing.assert_allclose(light, 1 - spot[0] * expected[:, 0], atol=1e-12)
        np.testing.assert_allclose(slopes, expected.T, atol=1e-12)


@pytest.mark.parametrize("share", [1e-2, 1e-5])
def test_a_stencil_cuts_off_only_what_is_below_its_share(share, either_way):
    optics = Optics(Blur(np.array([1.2, 2.0])), (40, 40))
    light = np.zeros(1600)
    stamps.paint(optics.stencil(share), np.array([[1.0, 0, 19.3, 20.6]]), optics.box, 1.0, light)
    lost = gaussians((40, 40), [19.3, 20.6], optics.blur.widths)[0] - light
    assert share / 100 < np.abs(lost).max() <= share


def test_a_measured_stamp_is_the_cubic_spline_through_its_samples(either_way):
    offsets = np.arange(-16, 17) / 2
    psf = np.exp(-(offsets[:, None] ** 2 + offsets[:, None] * offsets + offsets**2) / 3)
    optics = Optics(Blur.measured(BlurSpline.checked(psf, 2, None)), (20, 22))
    pixels = np.indices((20, 22)).reshape(2, -1)

    def expected(spot):
        return spot[0] * ndimage.map_coordinates(
            psf, 16 + 2 * (pixels - spot[2:, None]), mode="grid-constant"
        )

    spot = np.array([2.0, 0.0, 3.3, 12.8])
    light, slopes = np.zeros(440), np.zeros((3, 440))
    stamps.stamp(optics.stencil(1e-12), spot, optics.box, 1.0, light, slopes)
    np.testing.assert_allclose(light, expected(spot), atol=1e-6)
    for row, step in zip(slopes, 1e-5 * np.eye(4)[[0, 2, 3]], strict=True):
        np.testing.assert_allclose(row, (expected(spot + step) - expected(spot - step)) / 2e-5, atol=1e-5)


@pytest.mark.parametrize("is_poisson", [False, True])
def test_the_loss_has_its_value_and_slope(is_poisson, either_way):
    rng = np.random.default_rng(0)
    model, weights = rng.uniform(0.5, 4, 50), rng.random(50)
    data = rng.poisson(model).astype(float)
    terms = model - data + xlogy(data, data / model) if is_poisson else (data - model) ** 2 / 2
    assert stamps.expand_loss(data, weights, is_poisson, model)[0] == pytest.approx(weights @ terms)

    model[::3] -= 4  # below 0, Poisson's loss goes on as a parabola
    _, pulls, curvatures = stamps.expand_loss(data, weights, is_poisson, model)
    step = 1e-6 * rng.normal(size=50)
    ahead, behind = (stamps.expand_loss(data, weights, is_poisson, model + each)[0] for each in (step, -step))
    assert (behind - ahead) / 2 == pytest.approx(pulls @ step, rel=1e-5) and (curvatures > 0).all()


@pytest.mark.parametrize("sides", [(1, 1, 7), (1, 5, 1), (3, 5, 3), (5, 9, 15)])
def test_the_matched_filter_is_a_correlation(sides, either_way):
    rng = np.random.default_rng(0)
    image, kernel = rng.normal(size=(4, 8, 6)), rng.normal(size=sides)
    expected = ndimage.correlate(image, kernel, mode="constant")
    np.testing.assert_allclose(peaks.correlate(image, kernel), expected, atol=1e-12)


def test_peaks_are_the_local_maxima_whose_fall_is_enough(either_way):
    rng = np.random.default_rng(0)
    filtered, curvatures = 5 * rng.normal(size=(1, 20, 24)), rng.uniform(0.9, 1.1, (1, 20, 24))
    squares, is_lit = gaussians((5, 5), [2, 2], 0.6).reshape(1, 5, 5), rng.random((1, 20, 24)) < 0.5
    pixels, falls = peaks.peak_falls(filtered, curvatures, squares, is_lit, (9.0, 2.0))
    expected = filtered**2 / (2 * ndimage.correlate(curvatures, squares, mode="constant"))
    around = np.pad(filtered[0], 1)
    highest = np.max([around[2:, 1:-1], around[:-2, 1:-1], around[1:-1, 2:], around[1:-1, :-2]], axis=0)
    is_peak = (filtered > np.maximum(highest, 0)) & (expected > np.where(is_lit, 2, 9))
    assert len(pixels) > 10 and pixels.tolist() == np.flatnonzero(is_peak).tolist()
    np.testing.assert_allclose(falls, expected[is_peak])


def test_products_with_the_background_are_those_of_its_matrix(either_way):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(30, 5)) * np.repeat(rng.random((10, 5)) < 0.5, 3, axis=0)
    packed, image, coefficients = (
        columns.sparse_columns(sparse.csr_array(matrix)),
        rng.random(30),
        rng.random(5),
    )
    np.testing.assert_allclose(columns.column_sum(packed, coefficients), matrix @ coefficients)
    np.testing.assert_allclose(columns.column_products(packed, image), image @ matrix)
    np.testing.assert_allclose(columns.column_gram(packed, image), matrix.T * image @ matrix)


def test_the_band_of_an_inverse(either_way):
    rng = np.random.default_rng(0)
    lower = np.triu(np.tril(rng.normal(size=(12, 12))), -3) + 4 * np.eye(12)

    def band(matrix):
        return np.column_stack([np.pad(matrix.diagonal(-below), (0, below)) for below in range(4)])

    np.testing.assert_allclose(banded.inverse_band(band(lower)), band(np.linalg.inv(lower @ lower.T)))


def test_the_order_lists_every_pair_that_overlaps(either_way):
    table = random_spots(np.random.default_rng(0), (50, 120), 40)
    stencil = Optics(Blur(np.ones(2)), (50, 120)).stencil(1e-3)
    order, pairs = ordering.band_order(stencil, table, 2)
    places = table[order, 1:]
    is_near = (np.abs(places[:, None] - places) <= stencil.overlap).all(axis=2)
    assert sorted(pairs.tolist()) == np.argwhere(np.triu(is_near)).tolist()


def noisy_scene(shape, count):
    """Spots so wide that all of them interact, on a sloping background."""
    rng = np.random.default_rng(0)
    size, widths = np.prod(shape), np.array(shape) / 6
    optics, table = Optics(Blur(widths), shape), random_spots(rng, shape, count)
    background = np.c_[np.ones(size), np.linspace(-1, 1, size)]
    frame = WeightedFrame(
        data=spots(shape, table[:, -len(shape) :], table[:, 0], widths).ravel() + rng.normal(1, 0.01, size),
        weights=rng.uniform(0.5, 2, size),
        columns=columns.sparse_columns(sparse.csr_array(background)),
        has_glow=False,
        is_poisson=False,
        noise=0.01,
        least_noise=0.0,
        n_present=size,
    )
    scene = Scene(
        frame=frame,
        optics=optics,
        stencil=optics.stencil(1e-14),
        spots=table,
        coefficients=np.array([1.0, 0]),
    )
    return scene, background


@pytest.mark.parametrize("shape", SHAPES)
def test_the_joint_step_and_errors_are_those_of_the_dense_matrix(shape, either_way):
    scene, background = noisy_scene(shape, 3)
    system = JointSystem(scene)
    slopes = np.c_[jacobian(shape, system.scene.spots, scene.optics.blur.widths), background]
    weighted = slopes.T * scene.frame.weights
    covariance = np.linalg.inv(weighted @ slopes)
    step, background_step, _ = system.step(1e-11)
    expected = covariance @ weighted @ (scene.frame.data - scene.model)
    np.testing.assert_allclose(np.r_[step, background_step], expected, rtol=1e-4)
    np.testing.assert_allclose(system.variances[0].ravel(), covariance.diagonal()[:-2], rtol=1e-4)


def test_uncompiled_trials_stop_at_the_deadline(monkeypatch):
    scene, _ = noisy_scene((18, 23), 4)
    frame, table = scene.frame, scene.spots[np.argsort(scene.spots[:, 3])]
    pixels = groups.Pixels(scene.optics.box, frame.data, frame.weights, False, scene.model.copy())
    given = scene.stencil, pixels, table, table[:, 3].copy(), np.arange(4), np.full(4, 1e9), 1.0, np.zeros(0)
    monkeypatch.setattr(deadline, "clock", itertools.count().__next__)
    with deadline.time_limit(2.5):
        assert compiled.uncompiled(groups.try_spots)(*given) == 2


def crowded(seed, shape, count, floor=20):
    rng = np.random.default_rng(seed)
    positions = rng.uniform(0, np.array(shape) - 1, (count, len(shape)))
    return rng.poisson(floor + spots(shape, positions, rng.uniform(200, 500, count), 1.2)).astype(float)


OFFSETS = np.arange(-6.0, 7)
PLANES = np.exp(-((OFFSETS[:, None] / np.array([0.8, 1, 1.25])[:, None, None]) ** 2 + OFFSETS**2) / 2.88)
FITS = {
    "crowded": lambda: mk.deconvolve(crowded(0, (24, 24), 12), 1.2),
    "fitted width": lambda: mk.deconvolve(crowded(1, (24, 24), 2)),
    "dark counts": lambda: mk.deconvolve(crowded(2, (24, 24), 4, floor=0.05), 1.2, loss="poisson"),
    "glow": lambda: mk.deconvolve(crowded(3, (30, 30), 4), 1.2, background="smooth"),
    "holes": lambda: mk.deconvolve(np.ma.array(crowded(4, (24, 24), 5), mask=np.tri(24, k=-9)), 1.2),
    "no background": lambda: mk.deconvolve(crowded(5, (90,), 4) - 20, 1.2, background=None),
    "volume": lambda: mk.deconvolve(crowded(6, (9, 10, 11), 2), 1.2),
    "no spots": lambda: mk.deconvolve(crowded(7, (20, 20), 0), 1.2),
    "depths": lambda: mk.deconvolve(crowded(8, (20, 20), 2), psf=PLANES, depths=[-1, 0, 1]),
}


@pytest.mark.parametrize("name", FITS)
def test_a_fit_is_the_same_without_the_compiler(name, monkeypatch):
    warm = FITS[name]()
    run_uncompiled(monkeypatch)
    cold = FITS[name]()
    for column in ("positions", "amplitudes", "position_errors", "noise"):
        np.testing.assert_allclose(getattr(cold, column), getattr(warm, column), rtol=1e-7, atol=1e-9)


@pytest.mark.filterwarnings("ignore:the atoms add up to a smooth background")
@pytest.mark.parametrize("seed", range(3))
def test_the_local_and_the_full_path_agree_on_a_crowded_frame(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    lattice = 2.5 + 3.5 * np.indices((4, 4)).reshape(2, -1).T  # under three widths apart, so all overlap
    light = spots((16, 16), lattice + rng.uniform(-0.5, 0.5, (16, 2)), rng.uniform(1, 2, 16), 1.2)
    image = light + rng.normal(1, 0.02, light.shape)
    local = mk.deconvolve(image, 1.2)
    monkeypatch.setattr(frames, "_suits_local_path", lambda _: False)
    full = mk.deconvolve(image, 1.2)
    assert len(local) == len(full) == 16
    assert distances(local.positions, full.positions).max() < 0.1 * local.position_errors.min()
    np.testing.assert_allclose(local.position_errors, full.position_errors, rtol=0.02)
