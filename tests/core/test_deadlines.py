"""max_time, on a clock that ticks once for each call of the objective."""

import autograd.numpy as anp
import numpy as np
import pytest

import mfldkit as mk
from mfldkit._support import deadline

X = np.random.default_rng(0).standard_normal((60, 5))


class Ticking(mk.FeatureObjective):
    least_value = 0.0
    calls = 0

    def __init__(self, is_smooth):
        self.is_smooth = is_smooth

    def features(self, points):
        Ticking.calls += 1
        inputs = anp.dot(points, X.T)
        return anp.tanh(3 * inputs) if self.is_smooth else anp.maximum(inputs, 0)

    def loss(self, prediction):
        return anp.mean((prediction - np.sin(3 * X[:, 0])) ** 2)


@pytest.fixture(params=[True, False], ids=["smooth", "kinked"])
def problem(request, monkeypatch):
    posed = mk.Problem(Ticking(request.param), mk.manifold("sphere", 5), mk.SquaredTV(1e-4))
    monkeypatch.setattr(deadline, "clock", lambda: Ticking.calls)
    Ticking.calls = 0
    return posed


@pytest.mark.parametrize("limit", [60, 130, 250, 400])
def test_solve_keeps_its_deadline_and_its_bound_stays_true(problem, limit):
    with pytest.warns(mk.ConvergenceWarning, match="reached max_time"):
        result = mk.solve(problem, max_time=limit, tol=1e-12, seed=0)
    assert 0.8 * limit <= Ticking.calls <= 1.3 * limit
    assert len(result.weights) <= len(X) + 1
    assert 0 <= result.lower_bound <= mk.solve(problem, init=result, tol=0.05, seed=1).value


def test_a_search_that_is_cut_short_gives_no_bound(problem):
    rough = mk.solve(problem, tol=0.5, seed=0)
    assert rough.lower_bound > 0
    assert mk.certify(problem, rough.positions, rough.weights, max_time=5).lower_bound == 0


def test_a_path_has_one_deadline(problem):
    with pytest.warns(mk.ConvergenceWarning, match="reached max_time"):
        results = mk.path(problem, count=30, max_time=600, seed=0)
    assert len(results) < 30 and Ticking.calls <= 1.3 * 600


def test_simulate_says_how_far_it_came(problem):
    with pytest.warns(mk.ConvergenceWarning, match=r"after \d+ of 1,000 steps"):
        run = mk.simulate(problem, step_size=1e-3, n_steps=1000, n_particles=10, max_time=50, seed=0)
    assert 0 < run.step == len(run.history) - 1 and Ticking.calls <= 1.3 * 50


def test_listing_a_large_finite_space_stops_at_the_deadline_and_proves_nothing(monkeypatch):
    scored = [0]

    def cost(points):
        scored[0] += len(points)
        return anp.cos(anp.dot(points, np.arange(1.0, 13)))

    problem = mk.Problem(mk.Integral(cost), mk.manifold("product", [mk.manifold("categorical", 3)] * 12))
    monkeypatch.setattr(deadline, "clock", lambda: scored[0])
    with pytest.warns(mk.ConvergenceWarning, match="reached max_time"):
        result = mk.solve(problem, max_time=100_000, seed=0)
    assert scored[0] < 130_000 < 3**12 and not result.gap_is_proven
