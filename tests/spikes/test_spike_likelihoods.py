"""`recover` with the user's own likelihood, against direct maximisation and the built-in losses."""

import pickle

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

import mfldkit as mk

pytestmark = pytest.mark.filterwarnings("error::mfldkit.ResidualWarning")

X = np.linspace(0, 60, 150)
LINE = mk.manifold("box", 0, 60)
CENTRES = np.array([18.0, 41.0])


def bumps(points, width=3.0):
    return np.exp(-(((X - points) / width) ** 2) / 2)


def signal(heights=(3, 2)):
    return np.array(heights) @ bumps(CENTRES[:, None])


def poisson(mean, y):
    return mean - y * np.log(mean)


LIKELIHOODS = {
    "binomial": (lambda r: r.binomial(30, expit(signal() - 1)), lambda p, y: 30 * np.logaddexp(0, p) - y * p),
    "log counts": (lambda r: r.poisson(np.exp(signal() + 3)), lambda p, y: np.exp(p) - y * p),
    "gamma": (lambda r: r.gamma(20, np.exp(signal()) / 20), lambda p, y: 20 * (y * np.exp(-p) + p)),
    "counts": (lambda r: r.poisson(100 * signal() + 4), poisson),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_atoms_a_shared_width_and_their_errors_are_those_of_maximum_likelihood(name):
    draw, loss = LIKELIHOODS[name]
    y = draw(np.random.default_rng(0))
    fit = mk.recover(y, bumps, LINE, loss=loss, background="constant", shared={"width": (1, 10)})
    ours = np.r_[fit.positions[:, 0], fit.amplitudes, fit.shared["width"], fit.background]
    errors = np.r_[fit.position_errors[:, 0], fit.amplitude_errors, fit.shared_errors["width"]]
    scales = np.append(errors, errors[2])

    def model(p):
        return p[2:4] @ bumps(p[:2, None], p[4]) + p[5]

    best = minimize(
        lambda z: loss(model(ours + scales * z), y).sum(),
        np.ones(6),
        method="Nelder-Mead",
        tol=1e-9,
        options={"maxfev": 20000},
    )
    assert np.abs(best.x).max() < 0.01
    jacobian = np.array([model(ours + step) - model(ours - step) for step in 1e-4 * np.diag(scales)]) / 2e-4
    step = 1e-3
    curvatures = (loss(fit.model + step, y) + loss(fit.model - step, y) - 2 * loss(fit.model, y)) / step**2
    covariance = np.linalg.inv(jacobian * curvatures @ jacobian.T)
    assert np.sqrt(covariance.diagonal())[:5] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_a_gaussian_likelihood_in_any_unit_gives_least_squares(unit):
    y = unit * (signal() + np.random.default_rng(1).normal(0, 0.1, len(X)))
    own = mk.recover(y, bumps, LINE, loss=lambda p, y: ((p - y) / (0.1 * unit)) ** 2 / 2)
    plain = mk.recover(y, bumps, LINE, noise=0.1 * unit)
    for name in ("positions", "amplitudes", "position_errors", "amplitude_errors"):
        assert getattr(own, name) == pytest.approx(getattr(plain, name), rel=1e-5), name


@pytest.mark.parametrize("background", [None, "constant"])
def test_a_loss_that_ends_at_zero_needs_no_background_light(background):
    y = np.random.default_rng(2).poisson(50 * signal()).astype(float)
    y[7] = np.nan
    own = mk.recover(y, bumps, LINE, loss=poisson, background=background, nonnegative=True)
    built_in = mk.recover(y, bumps, LINE, loss="poisson", background=background, nonnegative=True)
    assert own.positions == pytest.approx(built_in.positions, abs=0.01) and len(own) == 2
    assert own.amplitudes == pytest.approx(built_in.amplitudes, rel=1e-3)


def test_the_errors_cover_under_a_loss_with_a_kink():
    scores = []
    for seed in range(20):
        y = signal() + np.random.default_rng(seed).laplace(0, 0.1, len(X))
        fit = mk.recover(y, bumps, LINE, loss=lambda p, y: np.abs(p - y) / 0.1)
        assert len(fit) == 2
        scores.append((fit.positions[:, 0] - CENTRES) / fit.position_errors[:, 0])
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.5


def test_the_penalised_problem_has_the_same_loss_and_survives_pickling():
    draw, loss = LIKELIHOODS["binomial"]
    fit = mk.recover(draw(np.random.default_rng(0)), bumps, LINE, loss=loss, background="constant")
    loaded = pickle.loads(pickle.dumps(fit))
    assert loaded.result.converged and loaded.certificate(loaded.result.positions) == pytest.approx(
        1, abs=1e-3
    )
    assert loaded.problem.objective.value(
        fit.positions, fit.amplitudes * loaded.problem.objective.norms(fit.positions)
    ) == pytest.approx(loss(fit.model, fit.data).sum())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda p, y: np.sum((p - y) ** 2)}, "a real number for each sample"),
        ({"loss": lambda p, y: np.log1p(((p - y) / 0.1) ** 2)}, "must be convex"),
        ({"loss": lambda p, y: np.nan * p}, "not finite"),
        ({"loss": poisson, "noise": 1}, "noise goes with"),
        ({"loss": poisson, "gain": 2}, "gain and offset go with"),
    ],
)
def test_a_loss_that_cannot_serve_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        mk.recover(signal() + 1, bumps, LINE, **options)


@pytest.mark.parametrize("loss", [poisson, "poisson"])
def test_stretches_with_no_counts_are_no_defect(loss):
    for seed in range(6):
        fit = mk.recover(
            np.random.default_rng(seed).poisson(signal((50, 30))), bumps, LINE, loss=loss, nonnegative=True
        )
        assert fit.positions[:, 0] == pytest.approx(CENTRES, abs=0.6)
    assert len(mk.recover(np.zeros(len(X)), bumps, LINE, loss="poisson", background="constant")) == 0
