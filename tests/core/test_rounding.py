"""Rounding in a user's objective is neither a kink nor a broken promise."""

import autograd.numpy as anp
import numpy as np
import pytest

import mfldkit as mk
from mfldkit import testing


def expanded_squares(left, right):
    return anp.sum(left**2, axis=1)[:, None] + anp.sum(right**2, axis=1) - 2 * anp.dot(left, right.T)


class Kernels(mk.FeatureObjective):
    def __init__(self, profile, offset=0, seed=0):
        self.profile = profile
        self.centres = offset + np.random.default_rng(seed).random((30, 3))
        self.space = mk.manifold("box", [offset] * 3, [offset + 1] * 3)

    def features(self, points):
        return self.profile(expanded_squares(points, self.centres))

    def loss(self, prediction):
        return anp.sum((prediction - 1) ** 2)


def cap(squares):
    return anp.maximum(0.3 - squares, 0)


@pytest.mark.parametrize("offset", [0, 50, 2000])
@pytest.mark.parametrize(
    ("profile", "is_smooth"),
    [
        (lambda squares: anp.exp(-squares / 0.02**2), True),
        (lambda squares: np.exp(-squares / 0.02**2).astype(np.float32), True),
        (cap, False),
        (lambda squares: anp.exp(-squares) + cap(squares) / 50, False),
        (lambda squares: squares + (squares < 0.3), False),
    ],
    ids=["narrow", "narrow in float32", "kink", "slight kink", "jump"],
)
def test_kinks_are_told_from_the_rounding_of_an_expanded_square(profile, is_smooth, offset):
    for seed in range(4):
        objective = Kernels(profile, offset, seed)
        assert mk.Problem(objective, objective.space).objective.is_smooth == is_smooth


def test_a_declared_is_smooth_stands_for_its_own_term_alone():
    class Declared(Kernels):
        is_smooth = True

    declared, silent, marked = Declared(cap), Kernels(cap), Kernels(cap)
    marked.is_smooth = True
    for objective in (declared, marked, declared + 2 * marked):
        bound = mk.Problem(objective, silent.space).objective
        assert bound.is_smooth and bound.default_tol == 1e-7
    assert not mk.Problem(declared + silent, silent.space).objective.is_smooth


class Discrepancy(mk.Objective):
    least_value = 0

    def __init__(self, sample, unit=1.0):
        self.sample, self.unit = sample, unit

    def kernel(self, left, right):
        flat = [anp.reshape(points, (len(points), -1)) for points in (left, right)]
        return self.unit * anp.exp(-expanded_squares(*flat))

    def value(self, points, weights):
        attraction = weights @ self.kernel(points, self.sample).mean(axis=1)
        constant = self.kernel(self.sample, self.sample).mean()
        return weights @ self.kernel(points, points) @ weights - 2 * attraction + constant

    def first_variation(self, points, weights, at):
        return 2 * anp.dot(self.kernel(at, points), weights) - 2 * anp.mean(self.kernel(at, self.sample), 1)

    @classmethod
    def example(cls, manifold, rng):
        return cls(manifold.sample(rng, 5))


@pytest.mark.parametrize(("count", "unit", "tol"), [(1, 1, None), (3, 1e8, None), (3, 1e-8, 1e-12)])
@pytest.mark.parametrize("seed", range(2))
def test_an_optimum_of_zero_may_round_to_either_side(count, unit, tol, seed):
    sphere = mk.manifold("sphere", 3)
    problem = mk.Problem(Discrepancy(sphere.sample(np.random.default_rng(seed), count), unit), sphere)
    result = mk.solve(problem, tol=tol, seed=0)
    assert result.converged and len(result.weights) == count
    assert result.lower_bound <= result.value < 1e-14 * unit


def test_a_least_value_that_is_slightly_wrong_is_still_caught():
    objective = Discrepancy(np.array([[0.0], [2.0]]))
    objective.least_value = 1e-9
    with pytest.warns(mk.ConvergenceWarning, match="below its least_value"):
        mk.certify(mk.Problem(objective, mk.manifold("box", -1, 3)), objective.sample, [0.5, 0.5])


def test_a_discrepancy_that_reshapes_its_atoms_passes_the_matrix(monkeypatch):
    plugin_class = testing._matrix._plugin_class
    monkeypatch.setattr(
        testing._matrix,
        "_plugin_class",
        lambda kind, name: Discrepancy if name == "mmd" else plugin_class(kind, name),
    )
    outcomes = testing._matrix.Case("sphere", "mmd", (None, "bilevel"), ("adaptive",)).check()
    assert sum(outcome.refusal is None for outcome in outcomes) >= 3


class Transport(mk.Objective):
    """The exact cost of moving a probability on a line to equal shares at the `targets`."""

    measures = ("probability",)
    least_value = 0

    def __init__(self, targets):
        self.targets = np.sort(targets)

    def potentials(self, points, weights):
        """The function on the line that solves the dual problem, with the targets' potentials centred."""
        order = np.argsort(points[:, 0])
        shares = np.arange(1, len(self.targets)) / len(self.targets)
        split = points[order[np.searchsorted(np.cumsum(weights[order]) / weights.sum(), shares)], 0]
        own = np.r_[0, np.cumsum((split - self.targets[1:]) ** 2 - (split - self.targets[:-1]) ** 2)]
        return lambda at: anp.min((at - self.targets) ** 2 - own + own.mean(), axis=1)

    def value(self, points, weights):
        return weights @ self.potentials(points, weights)(points)

    def first_variation(self, points, weights, at):
        return self.potentials(points, weights)(at) - self.value(points, weights)


@pytest.mark.parametrize("seed", range(4))
def test_a_transport_cost_whose_differenced_curvature_is_negative_returns_its_measure(seed):
    rng = np.random.default_rng(seed)
    problem = mk.Problem(Transport(rng.random(4)), mk.manifold("box", 0, 1))
    start = rng.random((12, 1)), rng.dirichlet([3] * 12)
    result = mk.solve(problem, init=start, target=1, seed=0)
    assert 0 <= result.value <= problem.objective.value(*start) + 1e-12
    assert result.weights.sum() == pytest.approx(1)
