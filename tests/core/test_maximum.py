"""Maxima of objectives and bounds on them, against closed forms and against cvxpy on a fine grid."""

# ruff: noqa: SIM300 (a comparison builds a constraint here)

import pickle

import autograd.numpy as anp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfldkit as mk

UNIT = mk.manifold("box", 0, 1)
TIMES = np.linspace(0, 1, 20)
GRID = np.linspace(0, 1, 601)[:, None]
MEAN = mk.Integral(lambda x: x[:, 0], name="mean")


def bumps(points):
    return anp.exp(-40 * (points - TIMES) ** 2)


SIGNALS = np.array([[0.9, 0.1, 0.4], [0.1, 0.8, 0.0]]) @ bumps(np.array([[0.2], [0.5], [0.85]]))


class Fit(mk.FeatureObjective):
    least_value = 0.0

    def __init__(self, signal):
        self.signal = signal

    def features(self, points):
        return bumps(points)

    def loss(self, prediction):
        return anp.sum((prediction - self.signal) ** 2) / 2


FIRST, SECOND = map(Fit, SIGNALS)


def solved(objective, space=UNIT, penalty=None, constraints=(), **options):
    problem = mk.Problem(objective, space, penalty, constraints=constraints)
    result = mk.solve(problem, seed=0, **{"prove": False, **options})
    assert result.converged
    return result


def on_the_grid(cp, penalty):
    """Weights, the two misfits, the penalty, and the constraints that make the weights feasible."""
    weights = cp.Variable(len(GRID), nonneg=penalty is None)
    misfits = [cp.sum_squares(bumps(GRID).T @ weights - signal) / 2 for signal in SIGNALS]
    if penalty is None:
        return weights, misfits, 0, [cp.sum(weights) == 1]
    return weights, misfits, penalty.strength / penalty.power * cp.norm1(weights) ** penalty.power, []


def design(degree, criterion="D", **options):
    return mk.objective("optimal_design", lambda x: x ** np.arange(degree + 1), criterion, **options)


@pytest.mark.parametrize(
    ("penalty", "has_row"), [(None, True), (mk.TV(0.2), False), (mk.SquaredTV(0.3), False)]
)
def test_a_maximum_agrees_with_cvxpy(penalty, has_row):
    cp = pytest.importorskip("cvxpy")
    worst = mk.maximum([FIRST, SECOND], offsets=[0, 0.1])
    result = solved(2 * worst + 0.1 * MEAN, UNIT, penalty, [MEAN == 0.45] * has_row)
    weights, misfits, cost, limits = on_the_grid(cp, penalty)
    top, mean = cp.Variable(), GRID[:, 0] @ weights
    below = [misfits[0] <= top, misfits[1] + 0.1 <= top]
    peer = cp.Problem(cp.Minimize(2 * top + 0.1 * mean + cost), below + limits + [mean == 0.45] * has_row)
    best = peer.solve(cp.CLARABEL)
    assert result.lower_bound <= best + 1e-7 and result.value == pytest.approx(best, rel=1e-4)
    assert_allclose(result.least_favourable, np.ravel([each.dual_value for each in below]) / 2, atol=1e-3)


@pytest.mark.parametrize(
    ("penalty", "has_row"), [(None, False), (mk.TV(0.2), True), (mk.SquaredTV(0.3), False)]
)
def test_a_bound_agrees_with_cvxpy(penalty, has_row):
    cp = pytest.importorskip("cvxpy")
    result = solved(FIRST, UNIT, penalty, [FIRST <= 100, *[MEAN == 0.45] * has_row, SECOND <= 0.4])
    weights, misfits, cost, limits = on_the_grid(cp, penalty)
    limits += [GRID[:, 0] @ weights == 0.45] * has_row + [misfits[1] <= 0.4]
    best = cp.Problem(cp.Minimize(misfits[0] + cost), limits).solve(cp.CLARABEL)
    assert result.lower_bound <= best + 1e-7 and result.value == pytest.approx(best, rel=1e-4)
    assert SECOND.loss(result.integrate(bumps)) <= 0.4 + 1e-13 and result.violations[-1] <= 1e-13
    assert result.multipliers[0] == 0
    assert result.multipliers[-1] == pytest.approx(-limits[-1].dual_value[0], rel=2e-3)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_the_rows_of_an_integral_in_any_units(unit):
    """The centre of the least circle around three points, which is as good as any mixture."""
    corners = np.array([[0.0, 0.0], [1.0, 0.0], [0.5, 0.8], [0.5, 0.3]])
    squares = mk.Integral(lambda x: unit * anp.sum((x[:, None] - corners) ** 2, axis=2))
    result = solved(mk.maximum(squares), mk.manifold("box", [0, 0], [1, 1]), prove=None)
    height = (0.64 - 0.25) / 1.6
    assert result.value == pytest.approx(unit * (0.25 + height**2), rel=1e-7) and result.gap_is_proven
    assert_allclose(result.least_favourable @ corners, [0.5, height], atol=1e-5)
    assert result.least_favourable[3] == 0


def test_a_bound_on_a_maximum_is_a_bound_on_each_term():
    together = solved(MEAN, constraints=mk.maximum([FIRST, SECOND]) <= 1.2)
    apart = solved(MEAN, constraints=[FIRST <= 1.2, 1.2 >= SECOND])
    assert together.value == pytest.approx(apart.value, rel=1e-6) and together.least_favourable is None
    assert together.multipliers[0] == pytest.approx(sum(apart.multipliers), rel=1e-4)


@pytest.mark.parametrize("unit", [1e-5, 1e5])
def test_a_bound_on_the_misfit_gives_the_penalised_fit(unit):
    fit = mk.objective("blasso", unit * SIGNALS[0], bumps)
    penalised = solved(fit, UNIT, mk.TV(0.01 * unit), tol=1e-10)
    size = np.abs(penalised.weights).sum()
    result = solved(None, UNIT, mk.TV(1), fit <= penalised.value - 0.01 * unit * size)
    assert result.value == pytest.approx(size, rel=1e-6)
    assert result.multipliers[0] == pytest.approx(-100 / unit, rel=1e-3)


def test_terms_that_need_stand_ins_of_their_own():
    """Half the runs at each end give a line's slope the variance 1, and no design gives less."""
    space, slope = mk.manifold("box", -1, 1), design(1, "c", c=[0, 1])
    # The quadratic's design with the share s at the ends has the determinant s² (1 − s).
    result = solved(design(2), space, constraints=slope <= 1.25)
    assert result.value == pytest.approx(-np.log(0.8**2 * 0.2), abs=1e-5)
    # The variances of the slope and of the curvature are 1 / s and 1 / (s − s²).
    result = solved(mk.maximum([slope, design(2, "c", c=[0, 0, 1]) / 10]), space)
    assert result.value == pytest.approx(1 / 0.9, rel=1e-5)


@pytest.mark.parametrize(
    ("penalty", "constraints", "conflicting"),
    [
        (None, [FIRST <= 0.3, SECOND <= 0.3, FIRST <= 50], (0, 1)),
        (None, [MEAN >= 0.9, SECOND <= 0.3], (0, 1)),
        (mk.TV(1, nonnegative=True), [Fit(-SIGNALS[0]) <= 0.1], (0,)),
        (mk.TV(2), [FIRST <= -1], (0,)),
        (None, [MEAN >= 0.8, mk.maximum(mk.Integral(lambda x: -bumps(x))) <= -0.2], (0, 1)),
    ],
)
def test_bounds_that_cannot_be_met_are_named(penalty, constraints, conflicting):
    with pytest.raises(mk.InfeasibleError, match=r"\((Fit|Maximum) <= ") as caught:
        solved(MEAN, UNIT, penalty, constraints)
    assert caught.value.conflicting == conflicting


def test_certify_scores_the_true_maximum_and_reports_a_broken_bound():
    either = mk.maximum([MEAN, -MEAN], offsets=[0, 1])
    assert mk.certify(mk.Problem(either, UNIT), [0.7], [1]).gap == pytest.approx(0.2 / 0.7, rel=1e-6)
    with pytest.warns(mk.ConvergenceWarning, match=r"violates constraints\[0\].*by up to 0.1"):
        assert not mk.certify(mk.Problem(MEAN, UNIT, constraints=either <= 0.6), [0.7], [1]).converged


def test_a_term_that_is_not_convex_is_found_out():
    class Concave(Fit):
        least_value = None

        def loss(self, prediction):
            return -super().loss(prediction)

    with pytest.warns(mk.ConvergenceWarning, match="not convex"):
        mk.solve(mk.Problem(mk.maximum([Concave(SIGNALS[0]), MEAN], offsets=[9, 0]), UNIT), seed=0)


def test_results_problems_and_checkpoints_are_stored(tmp_path):
    def problem(limit):
        return mk.Problem(mk.maximum([FIRST, 3 * FIRST], offsets=[1, 0]), UNIT, constraints=SECOND <= limit)

    options = {"seed": 0, "prove": False, "checkpoint": tmp_path / "run"}
    whole = mk.solve(pickle.loads(pickle.dumps(problem(0.4))), seed=0, prove=False)
    whole.save(tmp_path / "result")
    assert_allclose(mk.load(tmp_path / "result").least_favourable, whole.least_favourable, rtol=0)
    assert "least favourable" in repr(whole)
    assert mk.solve(problem(0.4), callback=lambda now: now.gap < 1, **options).stopped_by == "callback"
    assert mk.solve(problem(0.4), **options).value == pytest.approx(whole.value, rel=1e-12)
    with pytest.raises(ValueError, match="another problem"):
        mk.solve(problem(0.5), **options)


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: max([FIRST, SECOND]), TypeError, "mfldkit.maximum"),
        (lambda: max(MEAN, -MEAN), TypeError, "mfldkit.maximum"),
        (lambda: FIRST >= 1, ValueError, "convex set"),
        (lambda: MEAN <= FIRST, ValueError, "convex set"),
        (lambda: FIRST <= SECOND, ValueError, "not be convex"),
        (lambda: FIRST <= np.nan, ValueError, "limit must be finite"),
        (lambda: mk.Problem(MEAN, UNIT, constraints=FIRST == 1), TypeError, "not be convex"),
        (
            lambda: mk.Problem(MEAN, UNIT, mk.TV(1), constraints=design(1) <= 1),
            mk.IncompatibleError,
            "signed",
        ),
        (lambda: mk.maximum([]), ValueError, "empty"),
        (lambda: mk.maximum([FIRST, 0]), TypeError, r"objectives\[1\]"),
        (lambda: mk.Problem(mk.maximum([FIRST, MEAN], offsets=[1, 2, 3]), UNIT), ValueError, "each of 2"),
        (
            lambda: mk.equilibrate(mk.Problem(MEAN, UNIT, constraints=FIRST <= 1), beta=1),
            mk.IncompatibleError,
            "not linear",
        ),
    ],
)
def test_bad_uses_are_refused(build, error, text):
    with pytest.raises(error, match=text):
        build()


def test_a_broken_bound_comes_with_what_meeting_it_must_cost():
    problem = mk.Problem(None, UNIT, mk.TV(1), constraints=[FIRST <= 0.1])
    least = mk.solve(problem, seed=0).value
    with pytest.warns(mk.ConvergenceWarning, match=f"violates .* a value of at least {least:.3g}"):
        mk.certify(problem, [0.5], [1e-3])


def test_a_limit_below_the_least_value_is_named_as_such():
    with pytest.raises(mk.InfeasibleError, match="below its objective's least_value"):
        solved(MEAN, UNIT, mk.TV(2), [FIRST <= -1])
