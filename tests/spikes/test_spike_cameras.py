"""Images as cameras give them: the estimator, fitted and measured blurs, uneven light, and whole movies."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares, linear_sum_assignment
from scipy.spatial.distance import cdist

import mfldkit as mk
from mfldkit._fields.images import frame_copies
from mfldkit._inference.thresholds import false_alarm_level

pytestmark = pytest.mark.filterwarnings("error::mfldkit.ResidualWarning")


def gaussians(shape, places, heights, sigma):
    offsets = (np.indices(shape).reshape(len(shape), -1).T[:, None] - np.asarray(places)) / sigma
    return (np.exp(-(offsets**2).sum(axis=2) / 2) @ np.broadcast_to(heights, len(places))).reshape(shape)


def camera(seed, shape=(40, 48), count=12, sigma=1.3, height=600, level=40):
    rng = np.random.default_rng(seed)
    places = rng.uniform(2, np.subtract(shape, 3), (count, len(shape)))
    return rng.poisson(level + gaussians(shape, places, height, sigma)).astype(float), places


def matched(found, truth, radius=1.0):
    """The indices of the pairs that lie within `radius`, in the axes that `truth` has."""
    distances = cdist(found[:, : truth.shape[1]], truth)
    ours, theirs = linear_sum_assignment(np.minimum(distances, radius))
    is_close = distances[ours, theirs] < radius
    return ours[is_close], theirs[is_close]


def jaccard(found, truth):
    count = len(matched(found, truth)[0])
    return count / (len(found) + len(truth) - count)


# The estimator, against independent references.


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((40, 48), {}),
        ((40, 48), {"loss": "poisson", "gain": 2.0, "offset": 100.0}),
        ((40, 48), {"background": "linear", "false_alarm": 1e-5}),
        ((40, 48), {"background": "smooth", "background_scale": 30}),
        ((400,), {}),
        ((14, 16, 18), {}),
    ],
    ids=str,
)
def test_the_table_is_that_of_the_convex_problem_after_its_refit(shape, options):
    image, _ = camera(1, shape, count=8)
    image = options.get("gain", 1) * image + options.get("offset", 0)
    image.flat[::37] = np.nan
    local = mk.deconvolve(image, 1.3, **options)
    assert "result" not in vars(local)
    full = mk.deconvolve(image, 1.3, penalty=local.penalty, **options)
    ours, theirs = matched(local.positions, full.positions)
    assert len(ours) == len(local) == len(full) >= 7
    assert (np.abs(local.positions[ours] - full.positions[theirs]) < 0.1 * full.position_errors[theirs]).all()
    for name in ("amplitudes", "fluxes", "local_backgrounds"):
        assert_allclose(getattr(local, name)[ours], getattr(full, name)[theirs], rtol=0.01)
    for name in ("position_errors", "amplitude_errors"):
        assert_allclose(getattr(local, name)[ours], getattr(full, name)[theirs], rtol=0.08)
    assert_array_equal(local.unresolved[ours], full.unresolved[theirs])
    assert_allclose(local.noise, full.noise, rtol=0.05)
    assert_allclose(local.model, full.model, rtol=0.01)
    assert local.result.gap_is_proven and local.result.gap <= 1e-6


def least_squares_fit(image, places, heights, sigma, weights=1.0):
    """SciPy's, from those spots on a constant, in each channel: positions, amplitudes, errors and χ²."""
    shape, count = image.shape[: places.shape[1]], len(places)
    pixels = image.reshape(np.prod(shape), -1)

    def residual(p):
        units = np.transpose(
            [gaussians(shape, [place], 1, sigma).ravel() for place in p[: places.size].reshape(places.shape)]
        )
        return (
            np.sqrt(weights)
            * (np.c_[units, np.ones(len(pixels))] @ p[places.size :].reshape(count + 1, -1) - pixels)
        ).ravel()

    joint = least_squares(
        residual, np.r_[places.ravel(), np.ravel(heights), np.median(pixels, axis=0)], xtol=1e-12
    )
    variance = 2 * joint.cost / (image.size - len(joint.x))
    errors = np.sqrt(variance * np.linalg.inv(joint.jac.T @ joint.jac).diagonal())
    split = places.size, places.size + np.size(heights)
    return *np.split(joint.x, split)[:2], *np.split(errors, split)[:2], 2 * joint.cost


@pytest.mark.parametrize("shape", [(150,), (26, 30), (10, 12, 14)], ids=str)
@pytest.mark.parametrize("kind", ["bright", "signed", "channels", "weighted"])
def test_the_table_is_that_of_least_squares_from_the_truth(shape, kind):
    rng = np.random.default_rng(3)
    truth = rng.uniform(1, np.subtract(shape, 2), (6, len(shape)))
    heights = rng.uniform(1, 2, (6, 3 if kind == "channels" else 1))
    if kind in ("signed", "channels"):
        heights *= rng.choice([-1, 1], heights.shape)
    weights = rng.uniform(0.3, 3, (np.prod(shape), 1)) if kind == "weighted" else 1.0
    image = np.stack([gaussians(shape, truth, channel, 1.3).ravel() for channel in heights.T], axis=1)
    image = (image + 5 + rng.normal(0, 0.02, image.shape) / np.sqrt(weights)).reshape(*shape, -1)
    options = {"nonnegative": False} if kind == "signed" else {}
    options |= {"sample_weight": weights.reshape(shape)} if kind == "weighted" else {}
    fit = mk.deconvolve(image, 1.3, channels=True, **options)

    places, sizes, place_errors, size_errors, _ = least_squares_fit(image, truth, heights, 1.3, weights)
    order = cdist(places.reshape(truth.shape), fit.positions).argmin(axis=1)
    assert len(fit) == 6
    assert (np.abs(fit.positions[order].ravel() - places) < 0.02 * place_errors).all()
    assert (np.abs(fit.amplitudes[order].ravel() - sizes) < 0.02 * size_errors).all()
    assert_allclose(fit.position_errors[order].ravel(), place_errors, rtol=0.01)
    assert_allclose(fit.amplitude_errors[order].ravel(), size_errors, rtol=0.01)


def test_a_complex_image_is_two_channels():
    rng = np.random.default_rng(0)
    truth, heights = np.array([(6.2, 7.1), (8.0, 9.3), (15.5, 4.8)]), np.array([2j, 1 + 1j, -1.2])
    image = gaussians((20, 16), truth, heights, 1.2) + rng.normal(1, 0.02, (20, 16, 2)) @ [1, 1j]
    fit, parts = (
        mk.deconvolve(image, 1.2),
        mk.deconvolve(np.dstack([image.real, image.imag]), 1.2, channels=True),
    )
    assert_allclose(fit.amplitudes, heights, atol=0.1)
    assert_allclose(fit.amplitudes, parts.amplitudes @ [1, 1j])
    assert_allclose(fit.amplitude_errors[[0, 2]], parts.amplitude_errors[[0, 2], [1, 0]], rtol=0.03)
    assert_allclose(fit.model, parts.model @ [1, 1j])
    assert fit.background == pytest.approx([1 + 1j], abs=0.01) and fit.result.gap <= 1e-6


def test_a_spot_at_the_threshold_is_kept_by_its_likelihood_ratio():
    truth = np.array([(11.3, 12.6)])
    level = false_alarm_level(1e-3, np.full(2, 24 / (1.3 * np.sqrt(2))), 1, one_sided=True)
    found, expected = [], []
    for seed in range(12):
        image = gaussians((24, 24), truth, 1.9, 1.3) + np.random.default_rng(seed).standard_normal((24, 24))
        found.append(len(mk.deconvolve(image, 1.3)))
        chi_square = least_squares_fit(image, truth, [1.9], 1.3)[-1]
        expected.append((image.size - 4) * np.log(image.size * image.var() / chi_square) > level)
    assert np.sum(np.not_equal(found, expected)) <= 1  # one may be significant only without photon weights
    assert 2 <= sum(found) <= 10


def test_a_crowded_frame():
    image, truth = camera(0, (64, 64), count=120, sigma=1.0, height=1000)
    assert jaccard(mk.deconvolve(image, 1.0).positions, truth) > 0.9


def test_a_count_keeps_a_bright_blend_before_faint_spots():
    truth = np.array([(8, 8), (8.4, 9.3), (8, 24), (24, 8), (24, 24), (16, 16)])
    image = gaussians((32, 32), truth, [10, 10, 3, 2, 2, 2], 1.3)
    with pytest.warns(mk.ResidualWarning):
        fit = mk.deconvolve(image + np.random.default_rng(0).normal(0, 0.03, image.shape), 1.3, n_atoms=2)
    assert_allclose(fit.positions, [(8.2, 8.65), (8, 24)], atol=0.1)


def test_one_unresolved_blend_does_not_pass_for_photon_noise():
    rng = np.random.default_rng(5)
    truth = rng.uniform(0, 39, (30, 2))
    image = rng.poisson(20 + gaussians((40, 40), truth, 300, 0.6))
    assert jaccard(mk.deconvolve(image, 0.6).positions, truth) > 0.95


def test_the_proof_survives_pickling_and_is_not_made_by_printing():
    fit = mk.deconvolve(camera(0, count=3)[0], 1.3)
    assert "first read" in repr(fit) and "first read" in fit._repr_html_()
    unproven = pickle.loads(pickle.dumps(fit))
    assert_allclose(fit.certificate(fit.result.positions), 1, rtol=1e-4)
    assert "proven" in repr(fit)
    assert unproven.result.value == pickle.loads(pickle.dumps(fit)).result.value == fit.result.value


# Noise.


def test_blank_frames_give_their_noise_and_few_false_spots():
    blanks = np.random.default_rng(0).standard_normal((600, 24, 24))
    fit = mk.deconvolve(blanks, 1.3, stack=True, false_alarm=0.05)
    assert 15 <= len(np.unique(fit.frames)) <= 45
    assert fit.noise.min() > 0.85 and fit.noise.mean() == pytest.approx(1, abs=0.01)


def test_the_errors_of_very_bright_spots_cover_the_truth():
    scores = []
    for seed in range(30):
        image, truth = camera(seed, (32, 32), count=2, height=1e4, level=5)
        fit = mk.deconvolve(image, 1.3)
        ours, theirs = matched(fit.positions, truth)
        assert len(fit) == len(ours) == 2
        scores.append((fit.positions[ours] - truth[theirs]) / fit.position_errors[ours])
    assert np.std(scores) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("options", [{}, {"n_atoms": 3}])
def test_a_mask_of_weights_keeps_the_allowance_for_photon_noise(options):
    image, _ = camera(0, count=3)
    mask = np.random.default_rng(0).random(image.shape) > 0.05
    masked = mk.deconvolve(image, 1.3, sample_weight=mask.astype(float), **options)
    missing = mk.deconvolve(np.where(mask, image, np.nan), 1.3, **options)
    assert_allclose(masked.position_errors, missing.position_errors, rtol=1e-4)


def test_a_forgotten_gain_is_named():
    with pytest.warns(mk.ResidualWarning, match="gain or offset"):
        mk.deconvolve(20 * camera(0)[0] + 100, 1.3, loss="poisson")


@pytest.mark.parametrize("level", [0.01, 0.05, 0.5])
def test_dark_counts(level):
    rng = np.random.default_rng(0)
    assert len(mk.deconvolve(rng.poisson(level, (40, 24, 24)), 1.3, loss="poisson", stack=True)) <= 1
    truth = np.array([(6.2, 7.7), (17.4, 15.1)])
    image = rng.poisson(level + gaussians((24, 24), truth, 12, 1.3))
    assert jaccard(mk.deconvolve(image, 1.3, loss="poisson").positions, truth) == 1


def test_the_penalty_for_counts_on_black_is_that_of_one_count():
    image, _ = camera(0, count=3, level=0)
    fit = mk.deconvolve(image, 1.3, loss="poisson", background=None)
    assert 3 < fit.penalty / np.sqrt(np.pi * 1.3**2) < 5 and len(fit.result.weights) >= len(fit) == 3


@pytest.mark.parametrize("kind", ["outliers", "clipping", "no data"])
def test_a_defect_in_one_late_frame_is_mended(kind):
    movie = np.stack([camera(seed, (64, 64), count=4)[0] for seed in range(12)])
    assert mk.deconvolve(movie, 1.3, stack=True).findings == ()
    if kind == "outliers":
        movie[11, 30, 2] += 400
    elif kind == "clipping":
        movie[11] = movie[11].clip(max=400)
    else:
        movie[11, :, :12] = 0
    fit = mk.deconvolve(movie, 1.3, stack=True)
    assert [(finding.kind, finding.is_mended) for finding in fit.findings] == [(kind, True)]
    assert np.sum(fit.frames == 11) <= 4 and (fit.gaps <= 1e-6).all()


# The width.


@pytest.mark.parametrize(
    ("shape", "count", "sigma"),
    [((48, 48), 6, [0.8, 0.8]), ((64, 64), 60, [1.2, 1.7]), ((96, 96), 5, [4.0, 4.0]), ((500,), 8, [2.5])],
)
def test_a_width_is_fitted_for_each_axis(shape, count, sigma):
    image, truth = camera(2, shape, count, np.array(sigma))
    fit = mk.deconvolve(image)
    assert (np.abs(fit.sigma - sigma) < 4 * fit.sigma_errors).all() and (
        fit.sigma_errors < 0.03 * fit.sigma
    ).all()
    assert jaccard(fit.positions, truth) > 0.85
    assert "fitted sigma" in repr(fit)


def test_the_errors_of_widths_and_spots_are_those_of_a_joint_fit():
    truth = np.array([(8.3, 9.1), (12.2, 11.4), (20.6, 17.8)])
    image = (
        5 + gaussians((28, 28), truth, 30, [1.4, 1.9]) + np.random.default_rng(0).standard_normal((28, 28))
    )
    fit = mk.deconvolve(image)

    def residual(p):
        return (gaussians(image.shape, p[:6].reshape(3, 2), p[6:9], p[9:11]) + p[11] - image).ravel()

    start = np.r_[fit.positions.ravel(), fit.amplitudes, fit.sigma, fit.background]
    joint = least_squares(residual, start, xtol=1e-14, ftol=1e-14)
    errors = np.sqrt(np.linalg.inv(joint.jac.T @ joint.jac).diagonal() * 2 * joint.cost / (image.size - 12))
    assert (np.abs(joint.x - start) < 0.01 * errors).all()
    reported = np.r_[fit.position_errors.ravel(), fit.amplitude_errors, fit.sigma_errors]
    assert_allclose(reported, errors[:11], rtol=0.01)


@pytest.mark.parametrize("container", [np.stack, iter])
def test_a_stack_pools_its_width(container):
    movie = [camera(seed, (24, 24), count=1)[0] for seed in range(16)]
    pooled, single = mk.deconvolve(container(movie), stack=True), mk.deconvolve(movie[0])
    assert_array_equal(pooled.frames, np.arange(16))
    assert (np.abs(pooled.sigma - 1.3) < 4 * pooled.sigma_errors).all()
    assert_allclose(pooled.sigma_errors, single.sigma_errors / 4, rtol=0.4)


@pytest.mark.parametrize(
    ("shape", "count", "sigma", "height", "level"),
    [
        ((48, 48), 4, 1.3, 5e4, 100),
        ((48, 48), 4, 1.3, 5e4, 5),
        ((9, 9), 1, 1.3, 500, 30),
        ((40, 40), 4, 0.5, 2000, 30),
    ],
)
def test_a_fitted_width_does_not_split_bright_spots(shape, count, sigma, height, level):
    for seed in range(4):
        image, truth = camera(seed, shape, count, sigma, height, level)
        fit = mk.deconvolve(image)
        assert (
            jaccard(fit.positions, truth) == 1 and (np.abs(fit.sigma - sigma) < 4.5 * fit.sigma_errors).all()
        )


def test_hot_pixels_do_not_set_the_width():
    image, _ = camera(0)
    image[[5, 20, 33], [40, 2, 9]] = 5000
    assert_allclose(mk.deconvolve(image).sigma, 1.3, rtol=0.03)


def test_an_iterator_may_reuse_its_array():
    movie = np.stack([camera(seed, (24, 24), count=2)[0] for seed in range(3)])
    buffer = np.empty((24, 24))
    reused = mk.deconvolve(np.copyto(buffer, frame) or buffer for frame in movie)
    assert_array_equal(reused.positions, mk.deconvolve(movie, stack=True).positions)


def test_a_deadline_is_not_taken_for_a_blank_image():
    with pytest.warns(mk.ConvergenceWarning, match="fit of sigma"):
        mk.deconvolve(camera(0)[0], max_time=1e-6)


def test_a_width_needs_a_bright_spot():
    with pytest.raises(ValueError, match="no spot stands out"):
        mk.deconvolve(np.random.default_rng(0).standard_normal((32, 32)))
    with pytest.raises(ValueError, match="only to bright spots"):
        mk.deconvolve(camera(0)[0], nonnegative=False)


# Uneven light.


@pytest.mark.parametrize("shape", [(600,), (72, 72), (24, 28, 28)], ids=str)
def test_spots_on_a_glow(shape):
    rng = np.random.default_rng(0)
    truth = rng.uniform(3, np.subtract(shape, 4), (10, len(shape)))
    floor = 40 + gaussians(shape, [0.4 * np.array(shape)], 120, 0.25 * max(shape))
    image = rng.poisson(floor + gaussians(shape, truth, 400, 1.1))
    fit = mk.deconvolve(image, 1.1, background="smooth")
    assert jaccard(fit.positions, truth) >= 0.9
    assert_allclose(fit.local_backgrounds, floor[tuple(np.rint(fit.positions).astype(int).T)], rtol=0.15)
    if len(shape) < 3:  # in a volume, the carpet of false spots takes long to fit
        with pytest.warns(mk.ResidualWarning, match='background="smooth"'):
            mk.deconvolve(image, 1.1, background="constant")
    assert jaccard(mk.deconvolve(image, 1.1).positions, truth) >= 0.9


@pytest.mark.parametrize("level", [0.02, 0.3])
def test_a_smooth_background_of_few_counts_gives_no_false_spots(level):
    blanks = np.random.default_rng(0).poisson(level, (20, 48, 48))
    assert len(mk.deconvolve(blanks, 1.3, loss="poisson", background="smooth", stack=True)) == 0


# Measured blurs.


def comet(rows, columns):
    return np.exp(-(rows**2 + columns**2) / 2.4) + 0.3 * np.exp(-((rows + 1) ** 2 + (columns - 2) ** 2) / 3)


def astigmatic(rows, columns, depth):
    tall, wide = 1.1 * np.exp(0.4 * depth), 1.1 * np.exp(-0.4 * depth)
    return np.exp(-((rows / tall) ** 2 + (columns / wide) ** 2) / 2)


@pytest.mark.parametrize(("oversampling", "options"), [(1, {}), (3, {}), (3, {"n_atoms": 6})])
def test_a_measured_blur(oversampling, options):
    rng, (rows, columns) = np.random.default_rng(0), np.indices((36, 36))
    truth, heights = rng.uniform(4, 31, (6, 2)), rng.uniform(300, 900, 6)
    image = rng.poisson(
        30 + sum(h * comet(rows - r, columns - c) for h, (r, c) in zip(heights, truth, strict=True))
    )
    fine = np.arange(-8 * oversampling, 8 * oversampling + 1) / oversampling
    psf = comet(fine[:, None], fine)
    fit = mk.deconvolve(image, psf=psf, oversampling=oversampling, **options)
    ours, theirs = matched(fit.positions, truth)
    assert len(ours) == len(fit) == 6 and fit.sigma is None
    assert (np.abs(fit.positions[ours] - truth[theirs]) < 4 * fit.position_errors[ours]).all()
    assert_allclose(fit.fluxes[ours], heights[theirs] * np.pi * 3.3, rtol=0.15)
    assert not fit.result.gap_is_proven and "estimated" in repr(fit)


def test_depth_from_planes_in_any_order():
    rng, (rows, columns), fine = np.random.default_rng(0), np.indices((48, 48)), np.arange(-14, 15) / 2
    truth = np.c_[rng.uniform(4, 43, (8, 2)), rng.uniform(-0.8, 0.8, 8)]
    image = rng.poisson(20 + 800 * sum(astigmatic(rows - r, columns - c, z) for r, c, z in truth))
    depths = rng.permutation(np.linspace(-1, 1, 11))
    fit = mk.deconvolve(
        image, psf=astigmatic(fine[:, None], fine, depths[:, None, None]), oversampling=2, depths=depths
    )
    ours, theirs = matched(fit.positions, truth[:, :2])
    assert len(ours) == len(fit) == 8
    assert (np.abs(fit.positions[ours] - truth[theirs]) < 4 * fit.position_errors[ours]).all()
    assert fit.position_errors[:, 2].max() < 0.1
    pytest.importorskip("pandas")
    table = fit.to_frame(pixel_size=[100, 110])
    assert_allclose(table[["position_0", "position_1", "position_2"]], fit.positions * [100, 110, 1])
    assert_allclose(table["position_error_1"], 110 * fit.position_errors[:, 1])
    assert_array_equal(table[["flux", "local_background"]], np.c_[fit.fluxes, fit.local_backgrounds])


def test_a_blur_that_is_cut_short_is_reported():
    with pytest.warns(mk.ResidualWarning, match="31% of its peak at the edge"):
        mk.deconvolve(camera(0)[0], psf=gaussians((5, 5), [(2, 2)], 1, 1.3))


def test_a_wrong_measured_blur_is_reported():
    rng, (rows, columns), fine = np.random.default_rng(0), np.indices((48, 48)), np.arange(-8.0, 9)
    image = rng.poisson(30 + 3000 * sum(comet(rows - r, columns - c) for r, c in rng.uniform(4, 43, (8, 2))))
    with pytest.warns(mk.ResidualWarning, match="another shape"):
        mk.deconvolve(image, psf=comet(fine[:, None], fine).T)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 1, "psf": np.eye(5)}, "not both"),
        ({"sigma": 1, "depths": [0, 1, 2]}, "go with psf"),
        ({"psf": gaussians((5, 5, 5), [(2, 2, 2)], 1, 1)}, "pass depths"),
        ({"psf": -gaussians((5, 5), [(2, 2)], 1, 1)}, "bright spot"),
        ({"psf": np.ones((3, 5, 5)), "depths": [0, 1]}, "with 2 depths"),
        ({"sigma": 1, "background_scale": 20}, "goes with"),
        ({"sigma": 2, "background": "smooth", "background_scale": 3}, "would absorb the spots"),
        ({"sigma": 1, "n_jobs": 0}, "n_jobs"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        mk.deconvolve(camera(0)[0], **options)


# Movies.


def test_jobs_give_the_table_of_one_process():
    movie = [camera(seed, (24, 24), count=2)[0] for seed in range(70)]
    movie[66] = np.zeros(3)
    with pytest.warns(UserWarning, match="frame 66"):
        one, two = (mk.deconvolve(iter(movie), 1.3, n_jobs=n_jobs) for n_jobs in (1, 2))
    assert_array_equal(one.frames, two.frames)
    assert_array_equal(one.positions, two.positions)
    assert list(two.failures) == [66]


@pytest.mark.parametrize("container", [np.stack, list, iter])
def test_the_gaps_of_a_stack_are_found_on_demand(container):
    movie = [camera(seed, (24, 24), count=2)[0] for seed in range(3)]
    fit = mk.deconvolve(container(movie), 1.3, stack=True)
    assert "gaps" not in vars(fit)
    assert (pickle.loads(pickle.dumps(fit)).gaps <= 1e-6).all() and (fit.gaps <= 1e-6).all()


def test_only_the_start_of_a_long_iterator_is_kept_for_its_gaps(monkeypatch):
    monkeypatch.setattr(frame_copies, "_MOST_BYTES", 2 * 8 * 24**2)
    fit = mk.deconvolve((camera(seed, (24, 24), count=2)[0] for seed in range(3)), 1.3)
    assert np.isnan(fit.gaps).tolist() == [False, False, True] and not fit.failures
