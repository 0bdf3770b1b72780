"""A broken promise is reported, and a gap means what it says."""

import dataclasses

import autograd.numpy as anp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfldkit as mk
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.kinds import kind_of
from mfldkit._finish.stalls import cause_of_stall

UNIT = mk.manifold("box", 0, 1)
TIMES = np.linspace(0, 1, 50)


def bumps(points):
    return anp.exp(-100 * (points - TIMES) ** 2)


SIGNAL = np.array([0.6, 0.4]) @ bumps(np.array([[0.3], [0.7]])) + 0.02 * np.sin(40 * TIMES)


def fit(features=bumps, target=SIGNAL, loss=None, **attributes):
    def squares(prediction):
        return anp.sum((prediction - np.asarray(target)) ** 2) / 2

    members = {"features": staticmethod(features), "loss": staticmethod(loss or squares), **attributes}
    return type("Fit", (mk.FeatureObjective,), members)()


def powers(count):
    return lambda points: points ** np.arange(1, count + 1)


def refuted(problem, cause, **options):
    with pytest.warns(mk.ConvergenceWarning, match=cause):
        result = mk.solve(problem, seed=0, **options)
    assert not result.converged and not result.gap_is_proven
    assert (result.lower_bound, result.gap) == (-np.inf, np.inf)
    assert "failed check" in repr(result)
    return result


@pytest.mark.parametrize("penalty", [None, mk.TV(0.1), mk.SquaredTV(0.1)], ids=repr)
def test_a_value_below_least_value_is_reported(penalty):
    refuted(mk.Problem(fit(least_value=0.3), UNIT, penalty), "below its least_value of 0.3")


def test_certify_reports_it_too(tmp_path):
    with pytest.warns(mk.ConvergenceWarning, match="least_value"):
        result = mk.certify(mk.Problem(fit(least_value=0.3), UNIT), [0.3, 0.7], [0.6, 0.4])
    result.save(tmp_path / "result")
    assert not result.converged and mk.load(tmp_path / "result").failed_checks == result.failed_checks


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [
        (lambda z: -anp.sum(z**2), None),
        (lambda z: anp.sum(anp.log1p(400 * (z - SIGNAL - (TIMES > 0.9)) ** 2)), mk.TV(1.0)),
        (lambda z: anp.sum(1 - anp.exp(-30 * (z - 2 * SIGNAL) ** 2)), mk.SquaredTV(1.0)),
    ],
    ids=["concave", "Cauchy", "Welsch"],
)
def test_a_loss_that_is_not_convex_is_reported(loss, penalty):
    refuted(mk.Problem(fit(loss=loss), UNIT, penalty), "not convex")


def test_a_wrong_conjugate_is_reported():
    objective = fit(dual=lambda self, slope: 1.0 - slope @ (SIGNAL + slope / 2))
    refuted(mk.Problem(objective, UNIT, mk.TV(0.1)), "above the value.*dual", init=[0.1])


def test_features_that_depend_on_their_batch_are_reported():
    def features(points):
        return np.asarray(bumps(points)) * (1 + 0.01 * np.std(np.asarray(points)))

    refuted(mk.Problem(fit(features, least_value=0.0), UNIT, mk.TV(0.1)), "batch")


@pytest.mark.parametrize("least_value", [0.0, None])
@pytest.mark.parametrize("reach", [3, 50])
def test_the_gap_is_relative_to_the_value_however_bad_other_measures_are(reach, least_value):
    objective = fit(powers(6), [0.2, 1, 0.1, 0.4, 1, 3], least_value=least_value)
    problem = mk.Problem(objective, mk.manifold("box", -reach, reach))
    poor = mk.certify(problem, [-1, 1], [0.4, 0.6])
    assert not poor.converged and poor.gap == pytest.approx(1 - poor.lower_bound / poor.value)
    best = mk.solve(problem, seed=0)
    assert best.value > 0.01 and best.value - best.lower_bound <= 1e-7 * best.value


@pytest.mark.parametrize("least_value", [0.0, None])
@pytest.mark.parametrize(("count", "seed"), [(5, 0), (7, 1), (9, 2), (9, 3), (11, 4)])
def test_an_exact_fit_converges_on_few_atoms(count, seed, least_value):
    moments = [1 / (power + 1) if power % 2 == 0 else 0 for power in range(1, count + 1)]
    objective = fit(powers(count), moments, least_value=least_value)
    result = mk.solve(mk.Problem(objective, mk.manifold("box", -1, 1)), seed=seed)
    assert result.converged and result.value < 1e-20 and len(result.weights) <= count + 1


@pytest.mark.parametrize("power", [2, 4])
def test_an_energy_whose_minimum_is_zero_converges(power):
    objective = mk.objective("potential", lambda points: anp.sum((points - 0.3) ** power, axis=1))
    result = mk.solve(mk.Problem(objective, mk.manifold("box", [0, 0], [1, 1])), seed=0)
    assert result.converged and result.value < 1e-20


def test_a_path_on_a_confined_space_reaches_as_far_as_each_penalty_allows():
    def wide(points):
        return anp.exp(-(((points - np.linspace(-300, 300, 120)) / 10) ** 2))

    objective = mk.objective("blasso", 500 * wide(np.array([[-220.0], [5.0]])).sum(axis=0), wide)
    strong, weak = (mk.Problem(objective, mk.manifold("euclidean", 1), mk.SquaredTV(s)) for s in (1e10, 0.1))
    assert mk.path(strong, [1e10, 0.1], seed=0)[-1].value == pytest.approx(mk.solve(weak, seed=0).value)


def test_prepare_needs_no_call_of_super():
    class Plain(mk.Objective):
        def prepare(self):
            self.centre = self.manifold.length_scale / 4

        def value(self, points, weights):
            return weights @ self.first_variation(points, weights, points)

        def first_variation(self, points, weights, at):
            return 1 + (at[:, 0] - self.centre) ** 2

    assert_allclose(mk.solve(mk.Problem(Plain(), UNIT), seed=0).positions, UNIT.length_scale / 4)
    prepared = fit(prepare=lambda self: None)
    assert mk.solve(mk.Problem(prepared, UNIT, mk.TV(0.1)), seed=0).converged


def test_a_frozen_dataclass_is_an_objective():
    @dataclasses.dataclass(frozen=True)
    class Frozen(mk.FeatureObjective):
        target: float

        def features(self, points):
            return points

        def loss(self, prediction):
            return 1 + anp.sum((prediction - self.target) ** 2)

    result = mk.solve(mk.Problem(Frozen(0.3), UNIT), seed=0)
    assert result.weights @ result.positions[:, 0] == pytest.approx(0.3)


def test_vector_weights_need_a_penalty():
    with pytest.raises(mk.IncompatibleError, match="scalar weights"):
        mk.Problem(fit(target=np.ones((50, 2)), amplitude_shape=(2,)), UNIT)


@pytest.mark.parametrize(
    ("penalty", "size"),
    [
        (None, anp.abs),
        (mk.SquaredTV(0.1), anp.abs),
        (mk.TV(0.1), lambda r: anp.sqrt(r**2)),
        (None, lambda r: np.abs(np.asarray(r))),
    ],
    ids=["probability", "squared TV", "NaN at the kink", "differenced"],
)
def test_a_loss_with_a_kink_ends_with_a_warning_and_a_true_bound(penalty, size):
    problem = mk.Problem(fit(loss=lambda z: anp.sum(size(z - SIGNAL)), least_value=0.0), UNIT, penalty)
    with pytest.warns(mk.ConvergenceWarning, match="kink"):
        result = mk.solve(problem, seed=0)
    assert result.lower_bound <= mk.certify(problem, [0.3, 0.7], [0.6, 0.4]).value


def test_a_kink_is_named_even_if_no_atom_has_entered():
    def cause(objective):
        kind = kind_of(mk.Problem(objective, UNIT, mk.TV(0.1)).objective, mk.TV(0.1))
        return cause_of_stall(kind, Atoms(np.empty((0, 1)), np.empty((0, 1)), value=1.0))

    assert "kink" in cause(fit(loss=lambda z: anp.sum(anp.abs(z - SIGNAL))))
    assert cause(fit()) is None


def test_a_fit_is_a_warm_start():
    noise = np.random.default_rng(0).normal(0, 0.02, len(TIMES))
    found = mk.recover(bumps(np.array([[0.3], [0.7]])).sum(axis=0) + noise, bumps, UNIT, n_atoms=2)
    assert mk.solve(found.problem, init=found, seed=0).value <= found.result.value * (1 + 1e-9)


def test_a_loss_that_is_straight_at_the_start_is_solved():
    def pseudo_huber(prediction):
        return anp.sum(anp.sqrt((prediction - 1e9 * SIGNAL - 1e8) ** 2 + 1e14))

    def huber(prediction):
        sizes = anp.abs(prediction - SIGNAL - 0.1)
        return anp.sum(anp.where(sizes < 0.02, sizes**2 / 0.04, sizes - 0.01))

    for loss in (huber, pseudo_huber):
        assert mk.solve(mk.Problem(fit(loss=loss), UNIT, mk.TV(0.1)), seed=0).converged


@pytest.mark.parametrize("factor", [0, -1])
def test_a_wrong_first_variation_does_not_converge_on_no_atoms(factor):
    class Wrong(mk.Objective):
        least_value = 0.0

        def value(self, points, weights):
            return np.sum((weights @ bumps(points) - SIGNAL) ** 2) / 2

        def first_variation(self, points, weights, at):
            return factor * anp.dot(bumps(at), weights @ bumps(points) - SIGNAL)

    with pytest.warns(mk.ConvergenceWarning):
        result = mk.solve(mk.Problem(Wrong(), UNIT, mk.TV(0.1, nonnegative=True)), seed=0)
    assert result.failed_checks and not result.converged
