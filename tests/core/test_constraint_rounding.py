"""Constraints whose rows, or right-hand sides, have lost digits to rounding."""

import warnings

import autograd.numpy as anp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import mfldkit as mk

mass, mean, square = (mk.Integral(lambda x, k=k: x[:, 0] ** k) for k in range(3))
# Over laws of mean c and variance 4, the mean of max(x − c − 2, 0) is at most this.
SCARF = 2**0.5 - 1


def scarf(centre, form="equations"):
    second = centre**2 + 4
    plain = mk.Integral(lambda x: np.c_[np.asarray(x), np.asarray(x) ** 2])
    constraints = {
        "equations": [mean == centre, square == second],
        "differenced": [plain == [centre, second]],
        "inequalities": [square <= second, mean >= centre],
        "signed": [mass == 1, mean == centre, square == second],
    }[form]
    payoff = mk.Integral(lambda x: anp.maximum(x[:, 0] - centre - 2, 0))
    penalty = mk.TV(0.1, nonnegative=True) if form == "signed" else None
    space = mk.manifold("box", centre - 9, centre + 11)
    return mk.Problem(-payoff, space, penalty, constraints=constraints)


@pytest.mark.parametrize("form", ["equations", "differenced", "inequalities", "signed"])
@pytest.mark.parametrize(("centre", "error"), [(3e3, 1e-7), (2e5, 1e-5)])
def test_moments_about_a_far_origin(centre, error, form):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*rounding could move the value")
        result = mk.solve(scarf(centre, form), seed=0)
    assert result.value == pytest.approx(0.1 * (form == "signed") - SCARF, abs=error)
    assert result.weights @ (result.positions[:, 0] - centre) ** 2 == pytest.approx(4, abs=100 * error)
    assert result.converged == (error <= 1e-7)


def test_the_multipliers_of_raw_moments_are_in_their_units():
    result = mk.solve(scarf(2e6), tol=1e-2, seed=0)
    per_variance = -1 / (4 * 8**0.5)
    assert result.converged and abs(result.value + SCARF) <= result.gap * SCARF
    assert_allclose(np.ravel(result.multipliers), [-4e6 * per_variance, per_variance], rtol=2e-2)


def test_five_raw_moments_give_the_gauss_hermite_rule():
    places, shares = 80 + 3**0.5 * np.arange(-1, 2), np.array([1, 4, 1]) / 6
    moments = mk.Integral(lambda x: x ** np.arange(1, 6))
    sixth = mk.Integral(lambda x: (x[:, 0] - 80) ** 6)
    constraint = moments == shares @ moments.function(places[:, None])
    result = mk.solve(mk.Problem(sixth, mk.manifold("box", 75, 86), constraints=constraint), tol=1e-5, seed=0)
    assert result.converged and result.value == pytest.approx(9, rel=1e-5)


@pytest.mark.parametrize("form", ["equations", "signed"])
@pytest.mark.parametrize("centre", [3e7, 2e8, 1e10])
def test_a_moment_that_rounding_hides_is_not_converged(centre, form):
    with pytest.warns(mk.ConvergenceWarning, match="rounding"):
        assert not mk.solve(scarf(centre, form), seed=0).converged


def test_a_range_for_a_far_mean_is_not_taken_for_a_hidden_row():
    space = mk.manifold("box", 2e9, 2e9 + 100)
    cost = mk.Integral(lambda x: (x[:, 0] - 2e9) ** 2)
    problem = mk.Problem(cost, space, constraints=[mean >= 2e9 + 30, mean <= 2e9 + 40])
    result = mk.solve(problem, tol=1e-6, seed=0)
    assert result.converged and result.value == pytest.approx(900, rel=1e-6)


def test_a_violation_that_is_small_beside_the_moments_is_not_certified():
    centre = 2e4
    too_wide = mk.certify(scarf(centre), centre + np.array([-2, 10]), [5 / 6, 1 / 6])
    assert too_wide.value < -SCARF and not too_wide.converged


def transport(left, right, relation):
    cost = np.random.default_rng(1).random((len(left), len(right)))
    space = mk.manifold("product", [mk.manifold("categorical", size) for size in cost.shape])
    sides = [mk.Integral(lambda x, j=j: x[:, j : j + 1] == np.arange(cost.shape[j])) for j in range(2)]
    constraints = [getattr(side, relation)(shares) for side, shares in zip(sides, (left, right), strict=True)]
    objective = mk.Integral(lambda x: cost[x[:, 0].astype(int), x[:, 1].astype(int)])
    return cost, mk.Problem(objective, space, constraints=constraints)


@pytest.mark.parametrize("relation", ["__eq__", "__ge__", "__le__"])
@pytest.mark.parametrize("holder", ["array", "list", "pandas", "torch"])
def test_shares_in_single_precision(holder, relation):
    left, right = np.full(3, 1 / 3), np.array([0.1, 0.2, 0.3, 0.4 - 1 / 7, 1 / 7])
    hold = {
        "array": np.asarray,
        "list": np.ndarray.tolist,
        "pandas": lambda shares: pytest.importorskip("pandas").Series(shares),
        "torch": lambda shares: pytest.importorskip("torch").tensor(shares),
    }[holder]
    cost, problem = transport(hold(left.astype(np.float32)), hold(right.astype(np.float32)), relation)
    result = mk.solve(problem, seed=0)
    sums = np.vstack([np.kron(np.eye(3), np.ones(5)), np.kron(np.ones(3), np.eye(5))])
    best = linprog(cost.ravel(), A_eq=sums, b_eq=np.r_[left, right]).fun
    assert result.converged and result.value == pytest.approx(best, abs=1e-6)
    assert max(violations.max() for violations in result.violations) < 3e-7


def test_a_run_with_moved_shares_resumes(tmp_path):
    _, problem = transport(np.full(3, 1 / 3, np.float32), np.full(5, 1 / 5), "__eq__")
    first = mk.solve(problem, seed=0, checkpoint=tmp_path / "run")
    again = mk.solve(problem, seed=0, checkpoint=tmp_path / "run")
    assert again.converged and again.value == pytest.approx(first.value)
    assert mk.certify(problem, first.positions, first.weights).converged


@pytest.mark.parametrize("left", [np.float32([0.3, 0.7001]), [0.3, 0.7000001]])
def test_a_conflict_beyond_the_rounding_is_still_one(left):
    with pytest.raises(mk.InfeasibleError):
        mk.solve(transport(left, [0.5, 0.5], "__eq__")[1], seed=0)


def test_basis_pursuit_on_data_in_single_precision():
    bumps = mk.Integral(lambda x: anp.exp(-40 * (x - np.linspace(0, 1, 30)) ** 2))
    data = (np.array([2.0, -0.7]) @ bumps.function(np.array([[0.25], [0.7]]))).astype(np.float32)
    result = mk.solve(mk.Problem(None, mk.manifold("box", 0, 1), mk.TV(1), constraints=bumps == data), seed=0)
    assert result.converged and result.value == pytest.approx(2.7, rel=1e-6)


def most_entropy(centre, form):
    problem = scarf(centre, form)
    stated = mk.Problem(None, problem.manifold, constraints=problem.constraints)
    return mk.equilibrate(stated, beta=1, n_particles=4000, seed=0)


@pytest.mark.parametrize("form", ["equations", "differenced", "signed"])
@pytest.mark.parametrize("centre", [1e6, 7e6])
def test_raw_moments_give_the_normal_law(centre, form):
    state = most_entropy(centre, form)
    assert state.converged
    assert state.masses @ (state.positions[:, 0] - centre) ** 2 == pytest.approx(4, abs=0.01)
    assert state.free_energy == pytest.approx(np.log(20) - np.log(2 * np.pi * np.e * 4) / 2, abs=0.05)
    assert np.ravel(state.multipliers[-1])[-1] == pytest.approx(-1 / 8, rel=0.1)


@pytest.mark.parametrize(
    ("centre", "form"),
    [(1e5, "inequalities"), (2e7, "inequalities"), (2e8, "equations"), (1e10, "equations")],
)
def test_a_law_that_misses_a_raw_moment_is_not_converged(centre, form):
    with pytest.warns(mk.ConvergenceWarning, match="far origin"):
        assert not most_entropy(centre, form).converged
