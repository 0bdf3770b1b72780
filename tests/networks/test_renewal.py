"""Thousands of rows, on which the finish slides by quasi-Newton steps and makes few searches."""

import logging
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

import mfldkit as mk
from mfldkit_plugins.objectives.networks import kernels

KINDS = ["relu", "leaky_relu", "tanh", "softplus", "outputs", "logistic", "softmax", "plain", "positive"]


@pytest.fixture(scope="module")
def problem_of(regression, network):
    """Make a problem of one of the `KINDS`, from rows that are repeated `copies` times."""

    def make(kind, n, copies=1, convert=np.asarray):
        X, y = regression(n, 3, q=2 if kind == "outputs" else None)
        options = {"activation": kind} if kind in KINDS[:4] else {}
        if kind in ("logistic", "softmax"):
            y = np.digitize(y, [0] if kind == "logistic" else [-0.4, 0.4])
            options["name"] = "classification"
        penalty = {"plain": mk.TV(1e-2), "positive": mk.SquaredTV(1e-2, nonnegative=True)}.get(kind, 1e-2)
        rows = np.tile(np.arange(n), copies)
        return network(convert(X[rows]), y[rows], penalty, sample_weight=1 + rows % 3, **options)

    return make


def messages(caplog, start):
    return [record.getMessage() for record in caplog.records if record.getMessage().startswith(start)]


@pytest.mark.parametrize("kind", KINDS)
def test_repeated_rows_have_the_optimum_of_the_few(kind, problem_of, caplog):
    few = problem_of(kind, 100)
    best = mk.solve(few, tol=1e-4, seed=0)
    with caplog.at_level(logging.DEBUG, "mfldkit"):
        result = mk.solve(problem_of(kind, 100, copies=20), tol=1e-2, seed=0)
    assert messages(caplog, "renewal")
    assert result.lower_bound <= best.value * (1 + 1e-12) and result.value <= best.value * (1 + 2e-3)
    assert_allclose(mk.certify(few, result.positions, result.weights).value, result.value, rtol=1e-12)


@pytest.mark.parametrize("kind", KINDS[:7])
def test_the_fused_pass_and_the_preconditioner(kind, problem_of):
    objective, rng = problem_of(kind, 2000).objective, np.random.default_rng(0)
    points = objective.manifold.sample(rng, 5)
    weights, cotangents = rng.standard_normal((2, 5, objective.n_channels))
    restriction = objective.restrict(points)
    value, by_weight, by_position = restriction.value_and_slopes(weights, cotangents)
    assert_allclose(value, restriction.value(weights))
    assert_allclose(by_weight, restriction.gradient(weights))
    assert_allclose(by_position, restriction.pullback(weights, cotangents))

    def random_slope():
        return rng.standard_normal(weights.shape), objective.manifold.noise(rng, points)

    def paired(slope, step):
        return np.vdot(slope[0], step[0]) + np.vdot(slope[1], step[1])

    precondition = restriction.preconditioner(weights, rng.uniform(0.01, 1, 5))
    one, other = random_slope(), random_slope()
    assert paired(one, precondition(*one)) > 0
    assert_allclose(paired(one, precondition(*other)), paired(other, precondition(*one)))


def test_a_target_is_met_with_no_search_and_certify_adds_a_bound(regression, network, caplog):
    problem = network(*regression(6000, 4), 1e-4)
    best = mk.solve(problem, tol=0.03, seed=1)
    with caplog.at_level(logging.DEBUG, "mfldkit"):
        result = mk.solve(problem, target=1.002 * best.value, tol=1e-9, seed=0)
    assert result.stopped_by == "target" and not messages(caplog, "search")
    assert (
        result.lower_bound
        == 0
        < mk.certify(problem, result.positions, result.weights).lower_bound
        <= best.value
    )
    assert np.isfinite(result.history.beta).sum() < problem.objective.exploration_steps


def test_subsamples_only_prepare_the_slide_on_all_the_rows(problem_of):
    few, many = problem_of("relu", 1001), problem_of("relu", 1001, copies=100)
    assert len(many.objective.approximations()) == 2
    best = mk.solve(few, tol=1e-2, seed=0)
    result = mk.solve(many, target=1.001 * best.value, n_particles=30, seed=0)
    assert result.converged and result.lower_bound == 0
    assert_allclose(mk.certify(few, result.positions, result.weights).value, result.value, rtol=1e-12)


def test_a_warm_start_is_not_lost_to_a_subsample(regression, network):
    X, y = regression(100_000, 2)
    y[::8] += 3  # the subsample sees only these
    problem = network(X, y)
    one_round = {"tol": 1.0, "seed": 0}
    start = mk.solve(problem, n_particles=10, **one_round)
    assert mk.solve(problem, init=start, **one_round).value <= start.value * (1 + 1e-9)


def test_raw_columns_of_very_different_sizes_are_left_to_the_searches(regression, network):
    X, y = regression(2000, 5)
    assert network(X, y).objective.approximations()
    assert network(X * [0, 0, 0, 1, 1], y).objective.approximations()
    assert not network(X * [1e3, 1, 1, 1, 1], y).objective.approximations()


def test_the_threads_share_the_passes_and_change_nothing(regression, network, monkeypatch):
    problem, names, kernel = network(*regression(20_000, 3)), set(), kernels.loss_and_slopes

    def recorded(*arguments):
        names.add(threading.current_thread().name)
        return kernel(*arguments)

    monkeypatch.setattr(kernels, "loss_and_slopes", recorded)
    start = np.random.default_rng(0).standard_normal((60, 3)), np.full(60, 1e-2)
    start = (start[0] / np.linalg.norm(start[0], axis=1, keepdims=True), start[1])
    results = []
    for n_threads in (1, 2):
        with threadpool_limits(n_threads):
            results.append(mk.solve(problem, tol=0.5, init=start, seed=0))
        assert len(names) == n_threads
    assert_array_equal(results[0].weights, results[1].weights)
    assert not any(thread.name.startswith("mfldkit") for thread in threading.enumerate())


@pytest.mark.parametrize("stop_at", [10, 25, -2])
def test_a_resumed_run_is_the_uninterrupted_one(stop_at, regression, network, tmp_path):
    problem, options = network(*regression(3000, 4), 1e-4), {"tol": 0.05, "seed": 0}
    whole = mk.solve(problem, **options)
    last = stop_at % len(whole.history.value)
    path = tmp_path / "run.npz"
    part = mk.solve(problem, checkpoint=path, callback=lambda now: len(now.history.value) > last, **options)
    assert part.stopped_by == "callback"
    assert_array_equal(mk.solve(problem, checkpoint=path, **options).weights, whole.weights)


@pytest.mark.parametrize("kind", ["relu", "softmax"])
def test_tensors_and_dask_arrays_slide_too(kind, problem_of, caplog):
    torch, dask, da = (pytest.importorskip(name) for name in ("torch", "dask", "dask.array"))
    pytest.importorskip("array_api_compat")
    local = problem_of(kind, 2000)
    target = 1.002 * mk.solve(local, tol=0.02, seed=0).value
    for convert in (torch.tensor, lambda X: da.from_array(X, chunks=1200)):
        caplog.clear()
        with dask.config.set(scheduler="synchronous"), caplog.at_level(logging.DEBUG, "mfldkit"):
            problem = problem_of(kind, 2000, convert=convert)
            result = mk.solve(problem, target=target, n_particles=6, n_steps=1, seed=0)
        assert result.stopped_by in ("target", "tol") and not messages(caplog, "weights")
        assert_allclose(mk.certify(local, result.positions, result.weights).value, result.value, rtol=1e-12)
