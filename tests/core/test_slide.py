"""The slide's model, its steps and its damping, against the objective's own values."""

import dataclasses

import autograd.numpy as anp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfldkit as mk
from mfldkit._finish.kinds import kind_of
from mfldkit._finish.slide import damping, slide
from mfldkit._finish.slide.model import model_at
from mfldkit._finish.slide.stepper import Stepper

# `solve` runs these functions with floating-point warnings off.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TIMES = np.linspace(-3, 3, 40)
PLACES, SIZES = np.array([[-1.0], [0.2], [1.4]]), np.array([[0.5], [0.2], [0.3]])


class Bumps(mk.FeatureObjective):
    def __init__(self, channels=1):
        self.amplitude_shape = () if channels == 1 else (channels,)
        self.y = self.features(PLACES).T @ (SIZES[:, 0] if channels == 1 else SIZES * [1, -2])

    def features(self, points):
        return anp.exp(-2 * (points - TIMES) ** 2)

    def loss(self, prediction):
        return 10 * anp.sum((prediction - self.y) ** 2)


def kind_named(name):
    box, line = mk.manifold("box", -3, 3), mk.manifold("euclidean", 1)
    problem = mk.Problem(
        *{
            "probability": (Bumps(), box),
            "tv": (Bumps(), box, mk.TV(0.5)),
            "squared tv": (Bumps(), box, mk.SquaredTV(0.5)),
            "vector tv": (Bumps(2), box, mk.TV(0.5)),
            "confined probability": (Bumps(), line),
            "confined squared tv": (Bumps(), line, mk.SquaredTV(5.0)),
        }[name]
    )
    return kind_of(problem.objective, problem.penalty)


@pytest.fixture(
    scope="module",
    params=["probability", "tv", "squared tv", "vector tv", "confined probability", "confined squared tv"],
)
def optimum(request):
    kind = kind_named(request.param)
    weights = SIZES * [1, -2][: kind.objective.n_channels]
    return kind, slide(kind, kind.atoms(PLACES, weights), 200)


def stepper_near(kind, atoms, distance):
    rng = np.random.default_rng(0)
    points = atoms.points + distance * rng.uniform(-1, 1, atoms.points.shape)
    weights = kind.feasible(atoms.weights * (1 + distance * rng.uniform(-1, 1, atoms.weights.shape)))
    return Stepper(kind, model_at(kind, kind.atoms(points, weights)), exact=True)


def test_no_small_change_improves_the_end_of_a_slide(optimum):
    kind, best = optimum
    rng = np.random.default_rng(1)
    for _ in range(50):
        points = best.points + 1e-5 * rng.standard_normal(best.points.shape)
        weights = kind.feasible(best.weights + 1e-5 * rng.standard_normal(best.weights.shape))
        assert kind.atoms(points, weights).value > best.value


def test_an_undamped_step_gains_what_the_model_predicts_and_is_newtons(optimum):
    kind, best = optimum
    stepper = stepper_near(kind, best, 1e-3)
    step = stepper.propose(np.zeros(len(best.points)))
    trial = stepper.take(step, step.gains.sum())
    excess = stepper.atoms.value - best.value
    assert step.gains.sum() == pytest.approx(stepper.atoms.value - trial.value, rel=5e-3)
    assert trial.value - best.value < 1e-4 * excess


def test_damping_shortens_the_step(optimum):
    stepper = stepper_near(*optimum, 1e-2)
    lengths = [np.linalg.norm(stepper.propose(np.full(3, each)).change) for each in (0, 1, 1e3, 1e4)]
    assert lengths == sorted(lengths, reverse=True)
    assert lengths[2] / lengths[3] == pytest.approx(10, rel=0.01)


def test_a_step_keeps_unit_mass_by_itself():
    kind = kind_named("probability")
    stepper = stepper_near(kind, kind.atoms(PLACES, SIZES), 0.1)
    changes = stepper.model.weight_changes(stepper.propose(np.full(3, 0.1)).change)
    assert abs(changes.sum()) < 1e-12 * np.abs(changes).sum()


def test_a_weight_that_would_change_sign_stops_at_zero():
    kind = kind_named("tv")
    start = kind.atoms(np.r_[PLACES, [[2.6]]], np.r_[SIZES, [[1e-3]]])
    stepper = Stepper(kind, model_at(kind, start), exact=False)
    step = stepper.propose(np.full(4, 1e-4))
    trial = stepper.take(step, step.gains.sum())
    assert step.removed.tolist() == [False, False, False, True]
    assert trial.weights[3] == 0 and trial.value < start.value


def test_damping_falls_after_a_good_step_and_rises_after_a_bad_one(optimum):
    stepper = stepper_near(*optimum, 1e-3)
    step = stepper.propose(np.full(3, 1e-2))
    good = stepper.take(step, step.gains.sum())
    poor = dataclasses.replace(good, value=stepper.atoms.value - 0.1 * step.gains.sum())
    assert (damping.adapted(stepper, step, good) < 1e-2).all()
    assert (damping.adapted(stepper, step, poor) > 1e-2).all()


@pytest.fixture(scope="module")
def many_spots():
    """A stepper at many far-apart spots, all nearly right."""
    places = 10.3 + 20 * np.indices((12, 12)).reshape(2, -1).T
    rows, columns = (np.exp(-((np.arange(240) - axis[:, None]) ** 2) / 2) for axis in places.T)
    objective = mk.objective("blasso", rows.T @ columns, operator="gaussian", sigma=1.0)
    problem = mk.Problem(objective, mk.manifold("box", [0, 0], [239, 239]), mk.TV(0.01))
    kind = kind_of(problem.objective, problem.penalty)
    start = kind.atoms(places + 0.05, np.ones((len(places), 1)))
    return Stepper(kind, model_at(kind, start), exact=False)


def test_only_the_atom_that_spoils_a_step_is_damped_more(many_spots):
    stepper, kind = many_spots, many_spots.kind
    step = stepper.propose(np.full(len(stepper.atoms.points), 1e-4))
    trial = stepper.take(step, step.gains.sum())
    points = trial.restriction.points.copy()
    points[7] += 0.4
    restriction = kind.objective.restrict(points)
    spoilt = dataclasses.replace(trial, restriction=restriction, value=kind.value(restriction, trial.weights))
    assert np.flatnonzero(damping.adapted(stepper, step, spoilt) > 1e-2).tolist() == [7]
    assert_allclose(stepper.rises(spoilt).sum(), spoilt.value - stepper.atoms.value, rtol=1e-8)
