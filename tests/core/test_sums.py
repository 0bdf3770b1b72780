"""Sums and multiples of objectives, against the same problem written as one."""

import copy
import functools
import pickle

import autograd.numpy as anp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfldkit as mk
from mfldkit import testing

UNIT = mk.manifold("box", 0, 1)
TIMES = np.linspace(0, 1, 40)
TRUTH = np.array([[0.25], [0.7]])


def bumps(points):
    return anp.exp(-80 * (points - TIMES) ** 2)


def waves(points):
    return anp.cos(points * np.arange(1, 9))


def position(points):
    return points[:, 0]


FIRST = np.array([1.0, 0.6]) @ bumps(TRUTH) + 0.05 * np.sin(31 * TIMES)
SECOND = np.array([0.9, 0.7]) @ waves(TRUTH)


class Plain(mk.Objective):
    """The second fit, with no fast path."""

    def value(self, points, weights):
        return np.sum((weights @ waves(points) - SECOND) ** 2) / 2

    def first_variation(self, points, weights, at):
        return anp.dot(waves(at), weights @ waves(points) - SECOND)


class Joint(mk.FeatureObjective):
    def features(self, points):
        return anp.concatenate([bumps(points), waves(points), points], axis=1)

    def loss(self, z):
        return anp.sum((z[:40] - FIRST) ** 2) / 2 + 3 * anp.sum((z[40:48] - SECOND) ** 2) / 2 - 0.1 * z[48]


@pytest.mark.parametrize("penalty", [mk.TV(0.3), mk.SquaredTV(0.3, nonnegative=True)], ids=repr)
@pytest.mark.parametrize("second", [mk.objective("blasso", SECOND, waves), Plain()], ids=["blasso", "plain"])
def test_a_sum_has_the_optimum_of_the_joint_objective(second, penalty):
    parts = mk.objective("blasso", FIRST, bumps) + 3 * second - mk.Integral(position) / 10
    problem = pickle.loads(pickle.dumps(mk.Problem(parts, UNIT, penalty)))
    result, joint = mk.solve(problem, seed=0), mk.solve(mk.Problem(Joint(), UNIT, penalty), seed=0)
    assert result.converged and result.value == pytest.approx(joint.value, rel=1e-9)
    assert_allclose(result.positions, joint.positions, atol=1e-5)


def test_a_sum_keeps_the_contract():
    testing.check_objective(sum([Plain(), 2 * Joint(), mk.Integral(position)]), UNIT)


def test_a_multiple_keeps_its_proof():
    image = np.exp(-((np.arange(30) - 11.3) ** 2) / 8) + 0.01 * np.sin(np.arange(30))
    blur, space = mk.objective("blasso", image, operator="gaussian", sigma=2), mk.manifold("box", 0, 29)
    once = mk.solve(mk.Problem(blur, space, mk.TV(0.1)), seed=0)
    for scaled in (5 * blur, 2 * blur + 3 * blur):
        result = mk.solve(mk.Problem(scaled, space, mk.TV(0.5)), seed=0)
        assert result.value == pytest.approx(5 * once.value, rel=1e-7)
    assert mk.solve(mk.Problem(5 * blur, space, mk.TV(0.5)), seed=0).gap_is_proven


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: Joint() - Plain(), ValueError, "not be convex"),
        (lambda: -2 * Joint(), ValueError, "not be convex"),
        (lambda: np.float64(0) * Joint(), ValueError, "must be positive"),
        (lambda: np.nan * mk.Integral(position), ValueError, "factor"),
        (lambda: Joint() * Plain(), TypeError, "unsupported"),
        (lambda: Joint() + 1, TypeError, "a number cannot be added"),
        (
            lambda: mk.objective("blasso", FIRST, bumps) + mk.objective("optimal_design", waves),
            mk.IncompatibleError,
            "no measure",
        ),
        (
            lambda: mk.Problem(mk.objective("blasso", np.c_[FIRST, FIRST], bumps) + Plain(), UNIT, mk.TV(1)),
            mk.IncompatibleError,
            "weights of one form",
        ),
    ],
)
def test_a_sum_that_means_nothing_is_refused(build, error, text):
    with pytest.raises(error, match=text):
        build()


def distance_to(centre, points):
    return (points[:, 0] - centre) ** 2


@pytest.mark.parametrize("is_linear", [True, False])
def test_a_sum_may_be_longer_than_the_stack_is_deep(is_linear):
    centres = np.linspace(0.1, 0.5, 3000)
    terms = [mk.Integral(functools.partial(distance_to, centre)) for centre in centres]
    total = sum(terms, 0 if is_linear else mk.objective("blasso", np.zeros(40), bumps) * 1e-30)
    total = pickle.loads(pickle.dumps(copy.deepcopy(2 * total)))
    assert len(repr(total)) < 300
    bound = total.bind(UNIT)
    assert bound.value(np.array([[0.9]]), np.ones(1)) == pytest.approx(2 * np.sum((0.9 - centres) ** 2))


def test_the_calls_of_each_term_do_not_grow_with_the_sum():
    def calls_of_one_term(count):
        calls = []
        counted = mk.Integral(lambda x: calls.append(1) or x[:, 0])
        fit = mk.objective("blasso", bumps(TRUTH).sum(axis=0), bumps)
        total = sum((mk.Integral(lambda x: 0 * x[:, 0]) for _ in range(count)), fit + 0.01 * counted)
        mk.solve(mk.Problem(total, UNIT, mk.TV(0.1)), seed=0)
        return len(calls)

    assert calls_of_one_term(30) <= 1.05 * calls_of_one_term(1)
