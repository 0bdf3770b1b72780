"""Sums and multiples of objectives, against the same problem written as one."""

import copy
import functools
import inspect
import pickle

import autograd.numpy as anp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfldkit as mk
from mfldkit import testing
from mfldkit._finish.kinds import kind_of
from mfldkit._finish.loop import Goal
from mfldkit._runs.finishes import finish_for
from mfldkit.interfaces import Restriction, Variation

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


# Members of the contract that a sum does not take from its terms, with the reason.
LEFT_OUT = {
    mk.Objective: {
        "value": "the default goes through `restrict`",
        "first_variation": "the default goes through `restrict`",
        "prepare": "`bind` prepares each term",
        "of": "it treats the sum as a whole",
        "programme": "the solver calls that of the first term, with all the terms",
        "example": "a sum is no plugin",
    },
    Restriction: {"downdated": "it only builds a matrix"},
    Variation: {
        "lower_bound": "it holds for a term's own peak, which is not the sum's",
        "supremum": "the terms' ceilings add up to a loose one, and `enclose` gives a tight one",
        "peaks": "the sum's peaks are not its terms'",
    },
}


def public_members(kind):
    return {name for name in [*vars(kind), *inspect.get_annotations(kind)] if not name.startswith("_")}


def own_members(item, contract):
    """What `item` and its classes define, short of the contract's defaults."""
    owners = [item, *(kind for kind in type(item).__mro__ if kind is not contract)]
    return {name for owner in owners for name in vars(owner)}


def layers_of(objective):
    restriction = objective.restrict(TRUTH)
    variation = restriction.variation(np.ones((2, 1)))
    return {mk.Objective: objective, Restriction: restriction, Variation: variation}


@pytest.mark.parametrize("contract", LEFT_OUT)
@pytest.mark.parametrize("is_constrained", [False, True])
def test_every_member_of_the_contract_is_forwarded_or_left_out_on_purpose(contract, is_constrained):
    fit = mk.objective("blasso", y=FIRST, features=bumps)
    objective = (fit + Plain()).bind(UNIT)
    if is_constrained:
        problem = mk.Problem(fit, UNIT, mk.TV(0.1), constraints=[mk.Integral(position) <= 1])
        objective = finish_for(problem, kind_of(problem.objective, problem.penalty), Goal(1e-7, 0.0))
        objective = objective.smooth_kind.objective
    forwarded = own_members(layers_of(objective)[contract], contract)
    assert public_members(contract) - forwarded == LEFT_OUT[contract].keys()


def test_a_multiple_keeps_even_the_peaks_and_the_proof():
    objective = (2 * mk.objective("blasso", y=FIRST, features=bumps)).bind(UNIT)
    assert public_members(Variation) <= own_members(layers_of(objective)[Variation], Variation)


def halves_of_a_network():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((4000, 4))
    y = np.abs(X[:, 0]) + 0.1 * rng.standard_normal(4000)
    whole = mk.objective("least_squares", X=X, y=y)
    first, second = (mk.objective("least_squares", X=X[part::2], y=y[part::2]) for part in (0, 1))
    sphere = mk.manifold("sphere", 4)
    return whole.bind(sphere), ((first + second) / 2).bind(sphere), sphere.sample(rng, 6)


def test_a_sum_of_networks_has_the_fast_paths_of_the_whole():
    whole, halves, points = halves_of_a_network()
    weights = np.array([[1.0], [-0.5], [0.3], [0.8], [-0.2], [0.4]])
    (rough,) = halves.approximations()
    assert rough.precision > halves.precision
    exact = whole.restrict(points)
    wanted = exact.value_and_slopes(weights, weights)
    for got, own in zip(rough.restrict(points).value_and_slopes(weights, weights), wanted, strict=True):
        assert_allclose(got, own, atol=1e-4)

    masses, options = np.full(6, 1 / 6), {"start": 0 * weights, "nonnegative": False, "rtol": 0.1}
    assert_allclose(*(each.ridge(masses, 1e-3, **options)[0] for each in (halves.restrict(points), exact)))
    solves = [each.preconditioner(weights, np.full(6, 1e-3)) for each in (halves.restrict(points), exact)]
    got, own = (solve(*wanted[1:])[1] for solve in solves)
    assert np.linalg.norm(got - own) < 0.3 * np.linalg.norm(own)


def test_a_term_keeps_its_exact_hessian_beside_one_that_has_none():
    blur = mk.objective("blasso", y=FIRST, operator="gaussian", sigma=3.0)
    objective = (blur + mk.Integral(lambda x: anp.sin(x[:, 0]))).bind(mk.manifold("box", 0, 39))
    points, weights = 39 * TRUTH, np.array([[1.0], [-0.5]])
    variation = objective.restrict(points).variation(weights)
    values = [variation.values(points + step) for step in (-1e-3, 0, 1e-3)]
    wanted = weights * np.diff(values, 2, axis=0)[0] / 1e-6
    assert_allclose(variation.hessian(points, weights, np.ones((2, 1, 1)))[:, 0], wanted, rtol=1e-4)


def test_ascents_on_a_sum_of_networks_follow_its_own_gradient_on_raw_inputs(regression):
    X, y = regression(200, 6)
    X = X * np.geomspace(30, 0.3, 6) + 2
    sphere = mk.manifold("sphere", 6)
    first, second = (mk.objective("least_squares", X=X[part::2], y=y[part::2]) for part in (0, 1))
    points = sphere.sample(np.random.default_rng(0), 5)
    variation = (first + 3 * second).bind(sphere).restrict(points).variation(np.zeros((5, 1)))
    _, followed = variation.follower(points, np.ones((5, 1)))(points, np.full(5, 1e-9), 0.0)
    expected = -((X @ points.T > 0).T * y * np.tile([1, 3], 100)) @ X / 100
    assert_allclose(followed, expected, rtol=1e-3, atol=1e-4)
    assert np.linalg.eigvalsh(variation.step_shape(points)).min() > 0
