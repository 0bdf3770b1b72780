"""On the circle, a conic solver on a fine grid bounds the optimum from above, and closely."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfldkit as mk

cp = pytest.importorskip("cvxpy")

ACTIVATIONS = {"relu": lambda z: np.maximum(z, 0), "tanh": np.tanh}
PENALTIES = [
    mk.SquaredTV(1e-2),
    mk.TV(2e-2),
    mk.SquaredTV(1e-2, nonnegative=True),
    mk.TV(2e-2, nonnegative=True),
]


def grid_optimum(X, activation, loss, penalty, q=1):
    kinks = np.arctan2(X[:, 0], -X[:, 1])
    angles = np.concatenate([np.linspace(0, 2 * np.pi, 1200, endpoint=False), kinks, kinks + np.pi])
    table = ACTIVATIONS[activation](X @ [np.cos(angles), np.sin(angles)])
    weights = cp.Variable((len(angles), q), nonneg=penalty.nonnegative)
    mass = cp.sum(cp.norm(weights, axis=1)) if q > 1 else cp.norm1(weights)
    cost = penalty.strength * (mass if isinstance(penalty, mk.TV) else cp.square(mass) / 2)
    return cp.Problem(cp.Minimize(loss(table @ weights) / len(X) + cost)).solve(solver="CLARABEL")


def assert_agrees(problem, reference):
    result = mk.solve(problem, tol=1e-5, seed=0)
    assert result.lower_bound <= reference * (1 + 1e-7)
    assert_allclose(result.value, reference, rtol=3e-5)
    assert result.gap_is_proven == problem.objective.is_smooth
    return result


@pytest.mark.parametrize("penalty", PENALTIES, ids=repr)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_regression(activation, penalty, regression, network):
    X, y = regression(12, 2)
    reference = grid_optimum(X, activation, lambda z: cp.sum_squares(z[:, 0] - y) / 2, penalty)
    result = assert_agrees(network(X, y, penalty, activation=activation), reference)
    assert len(result.weights) <= 13
    assert not penalty.nonnegative or result.weights.min() > 0


@pytest.mark.parametrize("penalty", PENALTIES[:2], ids=repr)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_several_outputs(activation, penalty, regression, network):
    X, y = regression(10, 2, q=2)
    reference = grid_optimum(X, activation, lambda z: cp.sum_squares(z - y) / 2, penalty, q=2)
    assert len(assert_agrees(network(X, y, penalty, activation=activation), reference).weights) <= 21


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_logistic(activation, regression, network):
    X, y = regression(12, 2)
    signs = np.sign(y - np.median(y))
    reference = grid_optimum(
        X, activation, lambda z: cp.sum(cp.logistic(-cp.multiply(signs, z[:, 0]))), PENALTIES[0]
    )
    labels = np.where(signs > 0, "yes", "no")
    result = assert_agrees(
        network(X, labels, PENALTIES[0], "classification", activation=activation), reference
    )
    assert (ACTIVATIONS[activation](X @ result.positions.T) @ result.weights) @ signs > 0


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_softmax(activation, regression, network):
    X, y = regression(12, 2)
    labels = np.argsort(np.argsort(y)) // 4

    def loss(z):
        return cp.sum(cp.log_sum_exp(z, axis=1)) - cp.sum(cp.multiply(np.eye(3)[labels], z))

    reference = grid_optimum(X, activation, loss, PENALTIES[1], q=3)
    assert_agrees(network(X, labels, PENALTIES[1], "classification", activation=activation), reference)


def test_certify_bounds_the_optimum_from_any_measure(regression, network):
    X, y = regression(12, 2)
    rng = np.random.default_rng(0)
    for penalty in PENALTIES:
        reference = grid_optimum(X, "relu", lambda z: cp.sum_squares(z[:, 0] - y) / 2, penalty)
        problem = network(X, y, penalty)
        best = mk.solve(problem, seed=0)
        measures = [(best.positions, best.weights * factor) for factor in (0, 0.9, 0.999, 1.1)]
        for positions, weights in [*measures, (problem.manifold.sample(rng, 4), rng.random(4))]:
            score = mk.certify(problem, positions, weights)
            assert score.lower_bound <= reference * (1 + 1e-7) < score.value * (1 + 1e-5)
