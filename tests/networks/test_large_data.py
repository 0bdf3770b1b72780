import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfldkit as mk

NO_NOISE = mk.annealer("constant", beta=np.inf)


@pytest.mark.parametrize("name", ["least_squares", "classification"])
def test_slices_add_up_to_the_whole(name, regression, network):
    """Rows repeated until their features are no longer stored state the same problem."""
    X, y = regression(400, 4)
    y = y if name == "least_squares" else y > 0
    small, large = (
        mk.simulate(
            network(np.tile(X, (copies, 1)), np.tile(y, copies), 0.1, name),
            annealer=NO_NOISE,
            n_particles=220,
            step_size=0.1,
            n_steps=1,
            seed=0,
        )
        for copies in (1, 100)
    )
    assert_allclose(large.positions, small.positions, atol=1e-8)
    assert_allclose(large.history.value, small.history.value, rtol=1e-7)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_minibatches_end_at_the_optimum_of_all_the_data(activation, regression, network):
    X, y = regression(150, 3)
    best = mk.solve(network(X, y, activation=activation), tol=1e-4, seed=0)
    # Sorted by y, so that a batch of neighbouring rows would be far from typical.
    order = np.repeat(np.argsort(y), 70)
    result = mk.solve(network(X[order], y[order], activation=activation), tol=2e-3, seed=0)
    assert result.lower_bound <= best.value * (1 + 1e-12) and result.value <= best.value * (1 + 2e-3)
    assert_allclose(
        mk.certify(network(X, y, activation=activation), result.positions, result.weights).value, result.value
    )


def test_memory_does_not_grow_as_samples_times_particles(regression, network):
    n, count = 200_000, 250
    X, y = regression(n, 3)
    tracemalloc.start()
    try:
        mk.simulate(network(X, y), annealer=NO_NOISE, n_particles=count, step_size=0.1, n_steps=1, seed=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * n * count / 8


def test_certifying_a_large_cloud_takes_little_memory():
    rng, sphere = np.random.default_rng(0), mk.manifold("sphere", 2)
    X, y, cloud = rng.standard_normal((10, 2)), rng.standard_normal(10), sphere.sample(rng, 2000)
    problem = mk.Problem(mk.objective("least_squares", X, y, "tanh"), sphere, mk.TV(0.01))
    tracemalloc.start()
    score = mk.certify(problem, cloud, np.zeros(2000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e8
    assert_allclose(score.lower_bound, mk.certify(problem, [], []).lower_bound, rtol=1e-9)


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("name", ["least_squares", "classification"])
def test_an_xarray_gives_what_its_array_gives(name, is_chunked, regression):
    xarray = pytest.importorskip("xarray")
    X, y = regression(40, 3)

    def labelled(array):
        return xarray.DataArray(array).chunk(20) if is_chunked else xarray.DataArray(array)

    def value(convert):
        objective = mk.objective(
            name, X=convert(X), y=convert(1.0 * (y > 0)), sample_weight=convert(1 + y**2)
        )
        return objective.bind(mk.manifold("sphere", 3)).value(np.eye(3), np.ones(3))

    assert value(labelled) == pytest.approx(value(np.asarray), rel=1e-12)
