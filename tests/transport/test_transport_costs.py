"""The "transport" objective: its plans, and the barycentres that sums of it give."""

import pickle
from types import SimpleNamespace

import autograd.numpy as anp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from transport_references import cheapest, entropic, even

import mfldkit as mk
from mfldkit.testing import check_objective
from mfldkit_plugins.objectives.transport import sinkhorn

SQUARE = mk.manifold("box", [-2, -2], [2, 2])


def value_at(term, points, weights, space=SQUARE):
    return mk.Problem(term, space).objective.value(points, weights)


def random_pair(n_points, n_targets):
    rng = np.random.default_rng(0)
    points, sample = rng.uniform(-1, 1, (n_points, 2)), rng.normal(0, 0.5, (n_targets, 2))
    return points, rng.dirichlet(np.full(n_points, 3.0)), sample, rng.dirichlet(np.full(n_targets, 3.0))


@pytest.mark.parametrize("sizes", [(12, 30), (30, 12), (130, 110)])
def test_the_entropic_cost_and_plan_are_those_of_plain_sweeps(sizes):
    points, masses, sample, demands = random_pair(*sizes)
    term = mk.objective("transport", sample=sample, epsilon=0.3, sample_weight=5 * demands)
    value, plan = entropic(cdist(points, sample, "sqeuclidean"), masses, demands, 0.3, sweeps=100)
    assert value_at(term, points, masses) == pytest.approx(value, rel=1e-10)
    assert np.allclose(term.plan(SimpleNamespace(positions=points, weights=masses), SQUARE), plan, atol=1e-10)


@pytest.mark.parametrize("epsilon", [0, 1e-9, 1e-4])
def test_little_or_no_entropy_gives_the_linear_programmes_cost(epsilon):
    points, masses, sample, demands = random_pair(25, 40)
    costs = cdist(points, sample, "sqeuclidean")
    term = mk.objective("transport", sample=sample, epsilon=epsilon, sample_weight=demands)
    excess = value_at(term, points, masses) - cheapest(costs, masses, demands)
    assert -1e-11 < excess < 1e-11 + epsilon * np.log(25)
    plan = term.plan(SimpleNamespace(positions=points, weights=masses), SQUARE)
    assert np.allclose(plan.sum(axis=1), masses) and np.allclose(plan.sum(axis=0), demands, atol=1e-7)


def test_a_kernel_that_is_too_large_to_keep_gives_the_same_cost(monkeypatch):
    points, masses, sample, _ = random_pair(700, 400)
    term = mk.objective("transport", sample=sample, epsilon=1.0)
    whole = value_at(term, points, masses)
    monkeypatch.setattr(sinkhorn, "MOST_KEPT", 1)
    assert value_at(term, points, masses) == pytest.approx(whole, rel=1e-10)


@pytest.mark.parametrize("cost", [None, lambda x, y: -anp.dot(x, y.T)], ids=["default", "own"])
def test_the_objective_keeps_its_contract(cost):
    sphere = mk.manifold("sphere", 3)
    sample = sphere.sample(np.random.default_rng(1), 8)
    check_objective(mk.objective("transport", sample=sample, epsilon=0.5, cost=cost), sphere, n_atoms=10)


def test_the_default_cost_goes_the_short_way_round_a_torus():
    term = mk.objective("transport", sample=[0.95])
    assert value_at(term, np.array([[0.05]]), np.ones(1), mk.manifold("torus", 1)) == pytest.approx(0.01)


def test_an_exact_barycentre_is_the_optimum_over_all_triples():
    rng = np.random.default_rng(2)
    samples = [rng.normal(centre, 0.4, (count, 2)) for centre, count in [(-0.5, 6), (0, 8), (0.5, 5)]]
    shares = np.array([0.2, 0.3, 0.5])
    triples = np.stack([sample[index] for sample, index in zip(samples, np.indices((6, 8, 5)), strict=True)])
    costs = np.tensordot(shares, ((triples - np.tensordot(shares, triples, 1)) ** 2).sum(axis=-1), 1)
    truth = cheapest(costs, even(6), even(8), even(5))

    terms = [
        share * mk.objective("transport", sample=each) for share, each in zip(shares, samples, strict=True)
    ]
    problem = mk.Problem(sum(terms), SQUARE)
    result = mk.solve(problem, tol=1e-7, seed=0)
    assert result.converged and result.gap_is_proven and len(result.weights) <= 17
    assert result.lower_bound <= truth + 1e-12 and result.value == pytest.approx(truth, rel=1e-9)
    other = mk.certify(problem, samples[1], even(8), prove=False)
    assert other.lower_bound == pytest.approx(truth, rel=1e-5) and not other.converged


@pytest.mark.parametrize("width", [1e3, 1e5])
def test_a_wide_box_does_not_loosen_the_gap(width):
    first, second = np.random.default_rng(7).normal(0, 0.5, (2, 9, 2))
    truth = cheapest(cdist(first, second, "sqeuclidean"), even(9), even(9)) / 2
    total = mk.objective("transport", sample=first) + mk.objective("transport", sample=second)
    result = mk.solve(mk.Problem(total, mk.manifold("box", [-width] * 2, [width] * 2)), prove=False, seed=0)
    assert result.converged and [result.lower_bound, result.value] == pytest.approx([truth] * 2, rel=1e-5)


def test_no_start_lies_on_the_sample_where_a_cost_may_be_undefined():
    sample = np.random.default_rng(8).normal(0, 0.5, (5, 2))
    term = mk.Problem(mk.objective("transport", sample=sample), SQUARE).objective
    assert cdist(term.starts(np.random.default_rng(0), 100), sample).min() > 0


def test_distant_samples_on_a_line_meet_at_their_mean_quantiles():
    rng = np.random.default_rng(3)
    samples = np.sort(rng.normal(size=(2, 7)) + np.array([[-300], [500]]), axis=1)
    total = (
        0.75 * mk.objective("transport", sample=samples[0]) + mk.objective("transport", sample=samples[1]) / 4
    )
    result = mk.solve(mk.Problem(total, mk.manifold("box", -1000, 1000)), tol=1e-10, prove=False, seed=0)
    assert np.allclose(np.sort(result.positions[:, 0]), [0.75, 0.25] @ samples)


def test_an_integral_and_a_confinement_pull_each_point_of_the_sample():
    sample = np.array([-1.0, 0.5, 2.0])
    total = mk.objective("transport", sample=sample) + mk.Integral(lambda x: 3 * x[:, 0])
    result = mk.solve(mk.Problem(total, mk.manifold("euclidean", 1)), prove=False, seed=0)
    # Each atom minimises (x − y)² + 3 x + x² / 2.
    assert np.allclose(np.sort(result.positions[:, 0]), (2 * sample - 3) / 3, atol=1e-5)


def test_a_constraint_on_the_mean_shifts_the_sample():
    sample = np.array([-1.0, 0.2, 0.8])
    shifted = mk.Integral(lambda x: x[:, 0]) == 0.5
    problem = mk.Problem(
        mk.objective("transport", sample=sample), mk.manifold("box", -2, 2), constraints=shifted
    )
    result = mk.solve(problem, prove=False, seed=0)
    assert result.lower_bound <= 0.25 + 1e-12 and result.value == pytest.approx(0.25, rel=1e-5)


def test_an_entropic_barycentre_has_the_value_of_plain_sweeps():
    samples = [np.array([[-1.0], [0.0], [0.4]]), np.array([[0.1], [1.2]])]
    problem = mk.Problem(
        sum(mk.objective("transport", sample=each, epsilon=0.4) for each in samples),
        mk.manifold("box", -2, 2),
    )
    result = mk.solve(problem, seed=0)

    def value(points, weights):
        return sum(entropic((points - each.T) ** 2, weights, even(len(each)), 0.4)[0] for each in samples)

    assert result.converged and result.value == pytest.approx(
        value(result.positions, result.weights), rel=1e-9
    )
    assert result.lower_bound <= value(np.linspace(-0.45, 0.8, 3)[:, None], even(3))
    again = mk.solve(problem, seed=0)
    assert np.array_equal(again.positions, result.positions)  # no warm start outlives its run
    assert mk.certify(pickle.loads(pickle.dumps(problem)), result.positions, result.weights).converged


def test_little_entropy_leaves_a_barycentre_near_the_exact_one():
    samples = np.sort(np.random.default_rng(6).normal(0, 0.5, (2, 5)), axis=1)
    terms = [mk.objective("transport", sample=each, epsilon=1e-4) for each in samples]
    result = mk.solve(mk.Problem(sum(terms), mk.manifold("box", -2, 2)), prove=False, seed=0)
    exact = np.mean((samples[0] - samples[1]) ** 2) / 2
    assert result.converged and exact < result.value <= exact + 2e-4 * np.log(5) + 1e-5 * exact


def test_equal_weights_reach_the_fixed_point_methods_value():
    rng = np.random.default_rng(4)
    samples = [rng.uniform(-1, 1, (80, 2)), rng.normal(0, 0.4, (60, 2))]
    points = samples[0][:10]
    for _ in range(10):
        solved = [entropic(cdist(points, y, "sqeuclidean"), even(10), even(len(y)), 0.1, 60) for y in samples]
        points = np.mean([10 * plan @ y for (_, plan), y in zip(solved, samples, strict=True)], axis=0)
    target = sum(value for value, _ in solved)

    problem = mk.Problem(sum(mk.objective("transport", sample=y, epsilon=0.1) for y in samples), SQUARE)
    result = mk.solve(problem, n_atoms=10, equal_weights=True, target=target, seed=0)
    costs = [cdist(result.positions, y, "sqeuclidean") for y in samples]
    value = sum(entropic(each, even(10), even(each.shape[1]), 0.1)[0] for each in costs)
    assert result.value == pytest.approx(value, rel=1e-9) and value <= target


def test_an_exact_barycentre_resumes_from_a_checkpoint(tmp_path):
    rng = np.random.default_rng(5)
    problem = mk.Problem(
        sum(mk.objective("transport", sample=y) for y in rng.normal(0, 0.5, (4, 35, 2))), SQUARE
    )
    first = mk.solve(
        problem, checkpoint=tmp_path / "run", callback=lambda state: state.gap < np.inf, prove=False, seed=0
    )
    resumed = mk.solve(problem, checkpoint=tmp_path / "run", prove=False, seed=0)
    assert first.stopped_by == "callback" and resumed.converged
    assert resumed.value == pytest.approx(mk.solve(problem, prove=False, seed=1).value, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"sample": []}, ValueError, "at least one point"),
        ({"sample": [[0, np.nan]]}, ValueError, "must be finite"),
        ({"sample": np.ones((4, 3))}, mk.IncompatibleError, "give a cost"),
        ({"epsilon": -1}, ValueError, "must not be negative"),
        ({"sample_weight": [1, -1]}, ValueError, "non-negative"),
        ({"cost": "euclidean"}, TypeError, "must be a function"),
        ({"cost": lambda x, y: x[:, 0]}, ValueError, r"shape \(N, M\)"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        mk.Problem(mk.objective("transport", **{"sample": np.eye(2)} | options), SQUARE)


LINE = mk.manifold("box", -4, 4)
DRAWS = np.random.default_rng(3).uniform(-1, 1, (15, 1))
MEAN = mk.Integral(lambda x: x[:, 0])


def distance_to(sample):
    return mk.objective("transport", sample=sample, epsilon=0)


@pytest.mark.parametrize("factor", [1, 3])
def test_the_least_mean_in_a_wasserstein_ball_is_that_of_a_shift(factor):
    radius = 0.4
    ball = factor * distance_to(DRAWS) <= factor * radius**2
    result = mk.solve(mk.Problem(MEAN, LINE, constraints=[ball]), seed=0)
    assert result.converged and result.lower_bound <= DRAWS.mean() - radius + 1e-9
    assert result.value == pytest.approx(DRAWS.mean() - radius, rel=1e-5)
    assert result.multipliers[0] == pytest.approx(-1 / (2 * radius * factor), rel=1e-2)


def test_the_nearest_measure_in_a_ball_lies_on_the_geodesic():
    problem = mk.Problem(distance_to(DRAWS + 2), LINE, constraints=[distance_to(DRAWS) <= 0.5**2])
    result = mk.solve(problem, seed=0)
    assert result.converged and result.value == pytest.approx(1.5**2, rel=1e-5)


def test_a_ball_that_does_not_bind_has_no_multiplier():
    result = mk.solve(mk.Problem(MEAN, LINE, constraints=[distance_to(DRAWS) <= 100]), seed=0)
    assert result.converged and result.value == pytest.approx(-4) and result.multipliers[0] == 0


@pytest.mark.parametrize("shifts", [[10], [0, 2]], ids=["outside the space", "disjoint"])
def test_balls_that_hold_no_measure_are_named(shifts):
    balls = [distance_to(DRAWS + shift) <= 0.1 for shift in shifts]
    with pytest.raises(mk.InfeasibleError, match=r"constraints\[0\]"):
        mk.solve(mk.Problem(MEAN, LINE, constraints=balls), seed=0)


def test_an_entropic_ball_around_one_point():
    # Every plan to one point is the product of its marginals, so the entropy adds nothing.
    ball = mk.objective("transport", sample=[[1.0]], epsilon=0.1) <= 0.25
    result = mk.solve(mk.Problem(MEAN, LINE, constraints=[ball]), seed=0)
    assert result.converged and result.value == pytest.approx(0.5, rel=1e-6)


def test_an_entropic_ball_is_filled():
    term = mk.objective("transport", sample=DRAWS, epsilon=0.2)
    result = mk.solve(mk.Problem(MEAN, LINE, constraints=[term <= 0.5]), seed=0)
    assert result.converged
    # The cost is the square of the means' distance, plus a part that no shift changes.
    centred = mk.solve(mk.Problem(term, LINE), seed=0).value
    assert result.value == pytest.approx(DRAWS.mean() - np.sqrt(0.5 - centred), rel=1e-5)
