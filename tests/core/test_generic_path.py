"""What the solver learns of a user's own features, and the work that it saves by that."""

import gc
import tracemalloc

import autograd.numpy as anp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfldkit as mk

UNIT = mk.manifold("box", 0, 1)


class Mixture(mk.FeatureObjective):
    def __init__(self, count):
        rng = np.random.default_rng(0)
        self.samples = rng.choice([0.2, 0.7], count) + 0.03 * rng.standard_t(6, count)
        self.batches = []
        self.traced = []

    def features(self, points):
        self.batches.append(len(points))
        if not isinstance(points, np.ndarray):
            self.traced.append(len(points))
        return anp.exp(-(((points - self.samples) / 0.04) ** 2) / 2)

    def loss(self, prediction):
        return -anp.mean(anp.log(prediction))


def test_many_features_on_a_line_need_no_exploration_and_come_in_blocks():
    mixture = Mixture(4000)
    problem = mk.Problem(mixture, UNIT)
    result = mk.solve(problem, seed=0)
    assert max(mixture.batches) * 4000 <= 500_000
    evaluated = sum(mixture.batches)

    explored = mk.solve(problem, n_steps=40, seed=0)
    assert sum(mixture.batches) - evaluated > 3 * evaluated
    assert result.converged and result.value == pytest.approx(explored.value, rel=1e-7)
    grid = np.linspace(0, 1, 1001)[:, None]
    assert (mixture.features(grid) / result.integrate(mixture.features)).mean(axis=1).max() < 1 + 1e-6


def test_confirming_an_optimum_on_a_line_takes_no_gradient_of_the_features():
    mixture = Mixture(4000)
    problem = mk.Problem(mixture, UNIT)
    optimum = mk.solve(problem, seed=0)
    mixture.traced.clear()
    assert mk.solve(problem, init=optimum, seed=1, prove=False).converged
    assert not mixture.traced  # a checked spline stands in for them


@pytest.mark.parametrize(
    ("activation", "is_smooth"),
    [
        (lambda z: anp.maximum(z, 0), False),
        (lambda z: np.abs(np.asarray(z)), False),
        (anp.tanh, True),
        (lambda z: anp.logaddexp(0, 30 * z), True),
    ],
    ids=["ReLU", "untraced absolute value", "tanh", "sharp softplus"],
)
@pytest.mark.parametrize("name", ["least_squares", "blasso"])
def test_kinks_in_features_are_noticed(name, activation, is_smooth):
    X = np.random.default_rng(0).standard_normal((40, 5))
    objective = mk.objective(name, y=np.sin(X[:, 0]), features=lambda w: activation(w @ X.T))
    assert mk.Problem(objective, mk.manifold("sphere", 5), mk.TV(0.01)).objective.is_smooth == is_smooth


def test_a_callback_sees_every_step_and_can_stop_the_run():
    problem = mk.Problem(Mixture(50), UNIT)
    seen = []
    whole = mk.solve(problem, seed=0, callback=seen.append)
    assert_allclose([now.value for now in seen], whole.history.value)
    assert whole.value == mk.solve(problem, seed=0).value

    stopped = mk.solve(problem, seed=0, n_steps=10, callback=lambda now: len(now.history.value) >= 3)
    assert stopped.stopped_by == "callback" and stopped.weights.sum() == pytest.approx(1)


def test_integrate_takes_functions_of_any_shape():
    result = mk.certify(mk.Problem(Mixture(50), UNIT), [0.2, 0.7], [0.25, 0.75])
    assert result.integrate(lambda x: x[:, 0]) == pytest.approx(0.575)
    assert_allclose(result.integrate(mk.Integral(lambda x: x ** np.arange(3))), [1, 0.575, 0.3775])
    with pytest.raises(ValueError, match="one row for each point"):
        result.integrate(lambda x: 1.0)


@pytest.mark.parametrize("prove", [False, None], ids=["no proof", "a proof that is given up"])
def test_a_loop_of_solves_holds_no_tables_for_the_collector(prove):
    mixture = Mixture(20_000)
    mk.solve(mk.Problem(mixture, UNIT), prove=prove, seed=0)
    gc.disable()
    tracemalloc.start()
    try:
        mk.solve(mk.Problem(mixture, UNIT), prove=prove, seed=0)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < peak / 20
