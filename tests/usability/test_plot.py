"""The plots draw the right numbers, on the axes that they are given."""

import dataclasses

import autograd.numpy as anp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mfldkit as mk

pytest.importorskip("matplotlib")

from matplotlib import pyplot
from matplotlib.figure import Figure

from mfldkit import plot

pyplot.switch_backend("Agg")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((20, 6))
Y = np.abs(X[:, 0]) - X[:, 1]


@pytest.fixture
def ax():
    """Axes that pyplot does not know, which must render, with no other figure opened."""
    figure, before = Figure(figsize=(3, 2), dpi=40), pyplot.get_fignums()
    yield figure.add_subplot()
    figure.draw_without_rendering()
    assert pyplot.get_fignums() == before


def network(dim, y=Y, penalty=None):
    objective = mk.objective("least_squares", X=X[:, :dim], y=y, activation="softplus")
    return mk.Problem(objective, mk.manifold("sphere", ambient_dim=dim), penalty or mk.SquaredTV(0.05))


def simulated(problem, count=30):
    return mk.simulate(problem, step_size=0.01, n_steps=4, n_particles=count, seed=0)


def drawn(ax, label):
    """The (x, y) rows of the line or the markers with that label."""
    (artist,) = [child for child in ax.get_children() if child.get_label() == label]
    return artist.get_xydata() if hasattr(artist, "get_xydata") else np.asarray(artist.get_offsets())


def mapped(ax):
    """The centres and the values of a map's cells, less the blank ones."""
    mesh = ax.collections[0]
    corners, values = np.asarray(mesh.get_coordinates()), mesh.get_array()
    shown = ~np.ma.getmaskarray(values)
    return ((corners[1:, 1:] + corners[:-1, :-1]) / 2)[shown], np.asarray(values)[shown]


def dual(dim, result, points):
    """|G'| / (λ ‖ν‖), written out."""
    residual = np.logaddexp(X[:, :dim] @ result.positions.T, 0) @ result.weights - Y
    slopes = np.logaddexp(points @ X[:, :dim].T, 0) @ residual / len(Y)
    return np.abs(slopes) / (0.05 * np.abs(result.weights).sum())


def test_convergence_ends_at_the_gap(ax):
    result = mk.solve(network(6), tol=1e-3, seed=0)
    assert plot.convergence(result, ax=ax) is ax
    times, excess = drawn(ax, "value − final lower bound").T
    assert_array_equal(times, result.history.time)
    assert excess[0] == pytest.approx((result.history.value[0] - result.lower_bound) / result.value)
    assert drawn(ax, "gap")[-1, 1] == pytest.approx(result.gap, abs=1e-12)


def test_simulations_are_compared_by_step(ax):
    runs = {"few": simulated(network(3), 5), "many": simulated(network(3))}
    for label, run in runs.items():
        plot.convergence(run, ax=ax, label=label)
        assert_array_equal(drawn(ax, label), np.c_[np.arange(5), run.history.value])


def test_particles_in_a_plane_are_split_by_sign(ax):
    run = simulated(network(6))
    plot.particles(run, ax=ax, coordinates=(4, 0))
    assert_array_equal(drawn(ax, "positive"), run.positions[run.weights > 0][:, [4, 0]])
    assert_array_equal(drawn(ax, "negative"), run.positions[run.weights < 0][:, [4, 0]])


def test_many_particles_on_a_line_keep_their_mass(ax):
    run = simulated(network(2), 300)
    plot.particles(run, ax=ax, coordinates=0)
    assert sum(bar.get_height() for bar in ax.patches) == pytest.approx(run.weights.sum())


def test_three_coordinates_get_a_new_three_dimensional_figure():
    ax = plot.particles(simulated(network(3)))
    pyplot.close(ax.figure)
    assert ax.name == "3d"
    assert sum(len(markers.get_offsets()) for markers in ax.collections) == 30


def test_the_certificate_on_a_circle(ax):
    result = mk.solve(network(2), seed=0)
    degrees, values = plot.certificate(result, network(2), ax=ax).lines[0].get_xydata().T
    angles = np.radians(degrees)
    assert_allclose(values, dual(2, result, np.c_[np.cos(angles), np.sin(angles)]), atol=1e-9)
    assert_allclose(drawn(ax, "atoms")[:, 1], 1, atol=1e-5)


def test_the_certificate_on_a_sphere(ax):
    result = mk.solve(network(3), seed=0)
    degrees, values = mapped(plot.certificate(result, network(3), ax=ax))
    east, north = np.radians(degrees).T
    points = np.c_[np.cos(east) * np.cos(north), np.sin(east) * np.cos(north), np.sin(north)]
    assert_allclose(values, dual(3, result, points), atol=1e-9)


def test_a_poor_measure_shows_above_the_limit_in_any_dimension(ax):
    best = mk.solve(network(6), seed=0)
    assert drawn(plot.certificate(best, network(6), ax=ax), "sampled points")[:, 1].max() < 1 + 1e-5
    ax.clear()
    poor = mk.certify(network(6), best.positions[:1], best.weights[:1])
    assert drawn(plot.certificate(poor, network(6), ax=ax), "sampled points")[:, 1].max() > 1.5


def test_the_certificate_of_a_probability(ax):
    problem = mk.Problem(
        mk.objective("potential", energy=lambda w: anp.cos(w[:, 0])), mk.manifold("box", 0, 5)
    )
    x, values = plot.certificate(mk.solve(problem, seed=0), problem, ax=ax).lines[0].get_xydata().T
    assert_allclose(values, -1 - np.cos(x), atol=1e-6)


@pytest.mark.parametrize("dim", [2, 3, 6])
@pytest.mark.parametrize("penalty", [mk.TV(1e3), mk.SquaredTV(1)], ids=repr)
def test_a_result_with_no_atoms_can_be_drawn(ax, dim, penalty):
    problem = network(dim, Y if isinstance(penalty, mk.TV) else 0 * Y, penalty)
    result = mk.solve(problem, seed=0)
    assert len(drawn(plot.certificate(result, problem, ax=ax), "atoms")) == 0
    ax.clear()
    assert not plot.particles(result, ax=ax, coordinates=(0, 1)).collections
    assert plot.convergence(result, ax=ax).lines


@pytest.fixture(scope="module")
def spot():
    rows, columns = np.indices((10, 16))
    image = np.exp(-((rows - 3.2) ** 2 + (columns - 11.6) ** 2) / 2)
    return mk.deconvolve(image + 0.01 * np.random.default_rng(0).standard_normal(image.shape), sigma=1.0)


def test_rings_lie_on_the_spots(ax, spot):
    plot.atoms(spot, ax=ax)
    assert_array_equal(ax.images[0].get_array(), spot.data)
    assert_allclose(drawn(ax, "atoms"), [[11.6, 3.2]], atol=0.05)


def test_an_images_certificate_lies_as_the_image_does(ax, spot):
    centres, values = mapped(plot.certificate(spot, ax=ax))
    assert_allclose(centres[values.argmax()], [11.6, 3.2], atol=0.15)
    assert values.max() == pytest.approx(1, abs=0.01)
    assert ax.yaxis_inverted()


def test_a_result_over_a_signal_with_gaps_and_over_a_volume(ax, spot):
    result = dataclasses.replace(spot.result, positions=np.array([[2.5]]), weights=np.array([-3.0]))
    plot.atoms(result, np.ma.masked_equal([1, 9, 3], 9), x=[2, 3, 4], ax=ax)
    assert_array_equal(drawn(ax, "data"), [[2, 1], [3, np.nan], [4, 3]])
    assert_array_equal(drawn(ax, "atoms"), [[2.5, -3]])
    ax.clear()
    volume = RNG.random((3, 4, 5))
    plot.atoms(dataclasses.replace(result, positions=np.array([[1.0, 2, 3]])), volume, ax=ax)
    assert_array_equal(ax.images[0].get_array(), volume.max(axis=0))
    assert_array_equal(drawn(ax, "atoms"), [[3, 2]])
    ax.clear()
    coloured = dataclasses.replace(result, positions=np.array([[1.0, 2]]), weights=np.ones((1, 5)))
    assert_allclose(plot.atoms(coloured, volume, ax=ax).images[0].get_array() ** 2, (volume**2).sum(axis=2))


WAVES = {
    "real": np.cos,
    "complex": lambda phase: np.exp(1j * phase),
    "channels": lambda phase: np.c_[0.6 * np.cos(phase), 0.8 * np.sin(phase)],
}


def test_the_certificate_of_damped_lines_is_a_map_of_frequency_and_rate(ax):
    t = np.arange(100.0)
    y = np.cos(0.7 * t) * np.exp(-t / 30) + np.random.default_rng(0).normal(0, 0.05, 100)
    plot.certificate(mk.line_spectrum(t, y, damped=True), ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("frequency", "rate")


@pytest.mark.parametrize("kind", WAVES)
def test_a_line_meets_the_periodograms_peak(ax, kind):
    t = np.arange(200.0)
    y = 2 * WAVES[kind](2 * np.pi * 0.123 * t)
    y += 0.01 * np.random.default_rng(0).standard_normal(y.shape)
    y[7] = np.nan
    curve = drawn(plot.atoms(mk.line_spectrum(t, y, band=(0.05, 0.3)), ax=ax), "periodogram")
    assert_allclose(drawn(ax, "lines"), [[0.123, 2]], rtol=0.01)
    assert_allclose(curve[curve[:, 1].argmax()], [0.123, 2], rtol=0.02)


def test_the_sensitivity_of_a_quadratic(ax):
    design = mk.optimal_design(
        lambda x, theta: theta[0] + theta[1] * x[:, 0] + theta[2] * x[:, 0] ** 2,
        {r"cost $\in$ {$": (-1, 1)},
        theta=[1, 1, 1],
        seed=0,
    )
    x, values = plot.sensitivity(design, ax=ax).lines[0].get_xydata().T
    assert_allclose(values, 1 - 1.5 * x**2 * (1 - x**2), atol=1e-4)
    assert_allclose(sorted(drawn(ax, "design points").tolist()), [[-1, 1], [0, 1], [1, 1]], atol=1e-4)


@pytest.mark.parametrize("levels", [["old", "new"], [10, 20, 50]], ids=str)
def test_each_level_has_its_named_curve(ax, levels):
    design = mk.optimal_design(
        lambda x, theta: theta[0] + theta[1] * x[:, 0] + theta[2] * x[:, 1],
        {"dose": (-1, 1), "batch": levels},
        theta=[1, 1, 1],
        seed=0,
    )
    x, values = drawn(plot.sensitivity(design, ax=ax), f"batch = {levels[-1]}").T
    assert_allclose(values, (2 + x**2) / 3, atol=1e-4)


def test_a_mixture_is_a_triangle(ax):
    design = mk.optimal_design(lambda x, theta: x @ theta, mk.manifold("simplex", 3), theta=[1, 1, 1], seed=0)
    centres, values = mapped(plot.sensitivity(design, ax=ax))
    top = centres[:, 1] / np.sqrt(0.75)
    shares = np.c_[1 - centres[:, 0] - top / 2, centres[:, 0] - top / 2, top]
    assert shares.min() > -1e-5
    assert_allclose(values, (shares**2).sum(axis=1), atol=1e-4)


def test_a_fitted_estimator_can_be_drawn(ax):
    pytest.importorskip("sklearn")
    from mfldkit.estimators import TwoLayerRegressor

    model = TwoLayerRegressor().fit(X, Y)
    assert len(drawn(plot.convergence(model, ax=ax), "gap")) == len(model.result_.history)


def test_mistakes_are_explained(ax):
    run, scored = simulated(network(6)), mk.certify(network(2), [[1, 0]], [1])
    for call, error, message in [
        (lambda: plot.particles(run), ValueError, "6 coordinates; choose up to three"),
        (lambda: plot.particles(run, coordinates=(0, 6)), ValueError, "indices below 6"),
        (lambda: plot.particles(run, coordinates=(0, 1, 2), ax=ax), ValueError, "projection"),
        (lambda: plot.convergence(scored), ValueError, "no history"),
        (lambda: plot.convergence([1, 2]), TypeError, "run must be a Result"),
        (lambda: plot.convergence(run, ax=np.array([ax])), TypeError, "one Matplotlib Axes"),
        (lambda: plot.certificate(scored), TypeError, "problem is needed"),
        (lambda: plot.certificate(scored, network(3)), ValueError, "positions must have shape"),
        (lambda: plot.atoms(scored), TypeError, "data is needed"),
        (lambda: plot.atoms(scored, Y), ValueError, "one axis for each"),
        (lambda: plot.sensitivity(scored), TypeError, "optimal_design"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("is_twinned", [False, True])
@pytest.mark.parametrize(("sharex", "sharey"), [(True, True), (True, False), (False, True)])
def test_particles_draw_on_shared_axes(sharex, sharey, is_twinned):
    figure = Figure(figsize=(3, 2), dpi=40)
    run = simulated(network(2))
    for ax in figure.subplots(1, 2, sharex=sharex, sharey=sharey):
        if is_twinned:
            ax.twinx()
        plot.particles(run, ax=ax)
        assert is_twinned or ax.get_aspect() == 1
    figure.draw_without_rendering()
