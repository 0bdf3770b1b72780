"""Equilibria against closed forms, and against the best replies on a fine grid."""

import pickle

import autograd.numpy as anp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import mfldkit as mk
from mfldkit._support import deadline

LINE = mk.manifold("box", 0, 1)
GRID = np.linspace(0, 1, 20_001)[:, None]


def search(x, y):
    """One hides at x and the other looks at y."""
    return anp.exp(-40 * (x - y.T) ** 2) * (1 + x / 2)


def gain_of_replies(payoff, game):
    low, high = game.minimiser, game.maximiser
    return (low.weights @ payoff(low.positions, GRID)).max() - (
        payoff(GRID, high.positions) @ high.weights
    ).min()


def test_guessing_a_number_under_squared_error():
    game = mk.solve_game(lambda x, y: (x - y.T) ** 2, LINE, LINE, seed=0)
    assert game.converged and game.gap_is_proven and game.value == pytest.approx(1 / 4)
    assert_allclose(game.minimiser.positions, [[0.5]], atol=1e-9)
    assert_allclose(np.sort(game.maximiser.positions[:, 0]), [0, 1])
    assert game.maximiser.integrate(lambda y: y[:, 0]) == pytest.approx(1 / 2)


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e4)])
def test_no_reply_gains_more_than_the_gap(unit, offset):
    game = mk.solve_game(lambda x, y: unit * search(x, y) + offset, LINE, LINE, seed=0)
    assert game.converged and game.gap_is_proven and game.lower_bound <= game.value <= game.upper_bound
    assert gain_of_replies(search, game) <= game.gap / unit + 1e-11 < 1e-7


@pytest.mark.parametrize(("sharpness", "seed"), [(100, 0), (1000, 1000)])
def test_a_sharp_payoff_with_dozens_of_atoms(sharpness, seed):
    def payoff(x, y):
        return 0.3 * anp.sin(5 * x * y.T) - 1 / (1 + sharpness * (x - y.T) ** 2)

    game = mk.solve_game(payoff, LINE, LINE, prove=False, seed=seed)
    assert game.converged and gain_of_replies(payoff, game) < 1e-7


def test_a_payoff_as_nested_lists():
    game = mk.solve_game(lambda x, y: [[(a - b) ** 2 for b in y[:, 0]] for a in x[:, 0]], LINE, LINE, seed=0)
    assert game.converged and game.value == pytest.approx(1 / 4)


def test_a_run_that_ends_before_any_search_keeps_its_best_strategies(monkeypatch):
    tables = []
    monkeypatch.setattr(deadline, "clock", lambda: 100.0 * len(tables))

    def payoff(x, y):
        if len(x) > 200 and 3 < len(y) < 40:  # replies are being sampled against the first equilibrium
            tables.append(None)
        return search(x, y)

    with pytest.warns(mk.ConvergenceWarning, match="max_time"):
        game = mk.solve_game(payoff, LINE, LINE, seed=0, max_time=50)
    assert gain_of_replies(search, game) < 1e-2


def test_a_matrix_game():
    table = np.random.default_rng(0).integers(-9, 10, (7, 120))
    rows, columns = (mk.manifold("candidates", np.arange(count)[:, None]) for count in table.shape)
    game = mk.solve_game(lambda x, y: table[x.astype(int), y.astype(int).T], rows, columns, seed=0)
    peer = linprog(-np.ones(7), (table + 10).T, np.ones(120))
    assert game.gap_is_proven and game.value == pytest.approx(-1 / peer.fun - 10)


def test_two_different_spaces():
    """Against any direction, the nearest point of the box wins its distance from the origin."""
    box = mk.manifold("box", [1, -1, 2], [3, 1, 4])
    game = mk.solve_game(lambda x, y: x @ y.T, box, mk.manifold("sphere", 3), seed=0, prove=False)
    assert game.converged and game.value == pytest.approx(5**0.5) and game.gap_basis == "finished search"
    assert_allclose(game.minimiser.integrate(lambda x: x), [1, 0, 2], atol=1e-6)


def test_an_expected_payoff_that_vanishes_everywhere():
    circle = mk.manifold("sphere", 2)
    game = mk.solve_game(lambda x, y: x @ y.T, circle, circle, seed=0, prove=False)
    assert game.converged and abs(game.value) < 1e-9


def test_each_player_pays_its_own_confinement():
    """x y + x + x² / 2 − y² / 2 has its saddle point at x = y = −1/2."""
    space = mk.manifold("euclidean", 1, 1.0)
    game = mk.solve_game(lambda x, y: x * y.T + x, space, space, seed=0, prove=False)
    assert game.converged and game.value == pytest.approx(-1 / 4)
    assert_allclose([game.minimiser.positions, game.maximiser.positions], np.full((2, 1, 1), -0.5), atol=1e-6)


def test_a_payoff_in_pytorch():
    torch = pytest.importorskip("torch")
    game = mk.solve_game(mk.from_torch(lambda x, y: torch.square(x - y.T)), LINE, LINE, seed=0)
    assert game.converged and game.value == pytest.approx(1 / 4)


def test_a_proof_that_cannot_be_tried_is_refused():
    def payoff(x, y):
        return np.vectorize(lambda a, b: (float(a) - float(b)) ** 2)(x, y.T)

    assert "no bound can follow" in mk.solve_game(payoff, LINE, LINE, seed=0).proof_obstacle
    with pytest.raises(ValueError, match="prove=True"):
        mk.solve_game(payoff, LINE, LINE, seed=0, prove=True)


@pytest.mark.parametrize("cause", ["max_time", "interrupt"])
def test_a_run_that_is_cut_short_keeps_a_true_gap(cause, monkeypatch):
    """This game's equilibrium has a density, so no run ends by itself in so few calls."""
    calls = []
    monkeypatch.setattr(deadline, "clock", lambda: len(calls))

    def payoff(x, y):
        calls.append(None)
        if cause == "interrupt" and len(calls) == 500:
            raise KeyboardInterrupt
        return -anp.exp(-4 * anp.abs(x - y.T))

    with pytest.warns(mk.ConvergenceWarning, match=cause):
        game = mk.solve_game(payoff, LINE, LINE, seed=0, max_time=550, prove=False)
    assert game.stopped_by == cause and not game.converged and len(calls) < 780
    assert game.lower_bound <= -1 / 3 <= game.upper_bound and game.gap < np.inf


def test_a_game_is_repeated_printed_and_stored(tmp_path):
    game, again = (mk.solve_game(search, LINE, LINE, seed=3, tol=1e-3, prove=False) for _ in range(2))
    game.save(tmp_path / "game")
    for other in (again, mk.load(tmp_path / "game"), pickle.loads(pickle.dumps(game))):
        assert repr(other) == repr(game) and np.array_equal(other.maximiser.weights, game.maximiser.weights)
    assert "minimiser" in repr(game) and game.gap <= 1e-3


@pytest.mark.parametrize(
    ("payoff", "options", "error", "text"),
    [
        (np.eye(2), {}, TypeError, "callable"),
        (lambda x, y: y - x.T, {}, ValueError, "each pair of points"),
        (lambda x, y: x - y, {}, ValueError, "each pair of points"),
        (lambda x, y: np.log(x - y.T), {}, ValueError, "returned nan at"),
        (search, {"tol": 0}, ValueError, "tol"),
    ],
)
def test_bad_games_are_refused(payoff, options, error, text):
    with pytest.raises(error, match=text):
        mk.solve_game(payoff, LINE, LINE, **options)


def test_a_game_with_atoms_on_the_seams_of_a_torus():
    def wave(turns):
        return anp.cos(2 * np.pi * turns)

    def payoff(x, y):
        across, along = x[:, :1], x[:, 1:]
        nearness = anp.exp(wave(across - y[:, 0]) + wave(along - y[:, 1]))
        return nearness * (1 + 0.3 * wave(across) + 0.2 * wave(along + 0.2))

    torus = mk.manifold("torus", [1, 1])
    game = mk.solve_game(payoff, torus, torus, prove=False, seed=0)
    low, high = game.minimiser, game.maximiser
    grid = np.indices((200, 200)).reshape(2, -1).T / 200
    gain = (low.weights @ payoff(low.positions, grid)).max() - (
        payoff(grid, high.positions) @ high.weights
    ).min()
    assert game.converged and gain < 1e-7
