"""The linear algebra, against dense NumPy and against programmes built around a known minimiser."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import linalg, sparse
from scipy.special import expit

from mfldkit._linalg import banded, kronecker, quadratic
from mfldkit._linalg.banded import Band
from mfldkit._linalg.matrices import Downdated, correlations, diagonal_blocks, rescaled, with_blocks
from mfldkit._linalg.quadratic import nonnegative_minimiser
from mfldkit._linalg.ridge import newton_ridge
from mfldkit._linalg.systems import LinearRows, System

FORMS = ["dense", "sparse", "downdated"]


def without_rows(length):
    return LinearRows(np.zeros((0, length)), np.zeros(0))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def gram_matrix(rng, form, count, size=1, is_singular=False):
    """The Gram matrix of `count` shuffled atoms, of `size` columns each, that overlap their neighbours."""
    rows_per_atom = 1 / 2 if is_singular else 2 * size
    features = np.zeros((int(rows_per_atom * count) + 4 * size, count, size))
    for place, atom in enumerate(rng.permutation(count)):
        first = int(rows_per_atom * place)
        features[first : first + 4 * size, atom] = rng.standard_normal((4 * size, size))
    features = features.reshape(len(features), -1)
    if form == "dense":
        return features.T @ features
    blocks = sparse.bsr_array(features.T @ features, blocksize=(size, size))
    if form == "sparse":
        return blocks
    background = linalg.orth(rng.standard_normal((len(features), 2)))
    return Downdated(blocks, features.T @ background)


def dense(matrix):
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_matrix_behaves_as_the_dense_one(rng, form):
    matrix = gram_matrix(rng, form, 12, size=2)
    full = dense(matrix)
    factors = rng.uniform(0.1, 10, 24)
    blocks = rng.standard_normal((12, 2, 2))
    assert_allclose(matrix @ factors, full @ factors)
    assert_allclose(matrix.diagonal(), full.diagonal())
    assert_allclose(dense(rescaled(matrix, factors)), full * np.outer(factors, factors))
    assert_allclose(dense(with_blocks(matrix, blocks)), full + linalg.block_diag(*blocks))
    assert_allclose(diagonal_blocks(matrix, 2), [full[i : i + 2, i : i + 2] for i in range(0, 24, 2)])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_an_atom_with_no_features_has_no_correlations_and_takes_a_block(convert):
    gram = convert(np.array([[4.0, 0, 3], [0, 0, 0], [3, 0, 9]]))
    unit, norms = correlations(gram)
    assert_allclose(dense(unit), [[1, 0, 0.5], [0, 0, 0], [0.5, 0, 1]])
    assert_equal(norms, [2, np.inf, 3])
    assert_equal(dense(with_blocks(gram, np.ones((3, 1, 1)))), dense(gram) + np.eye(3))


# The banded solver


@pytest.fixture(params=["band", "fallback"])
def either_factorisation(request, monkeypatch):
    monkeypatch.setattr(banded, "_MOST_FILL", {"band": np.inf, "fallback": 0}[request.param])


@pytest.mark.usefixtures("either_factorisation")
@pytest.mark.parametrize(("count", "size"), [(1, 1), (1, 3), (40, 1), (40, 3)])
def test_a_band_solves_for_many_shifts_and_right_sides(rng, count, size):
    matrix = gram_matrix(rng, "sparse", count, size)
    length = count * size
    band = Band(matrix)
    for shift in [0.0, 2.0, rng.uniform(0, 5, length)]:
        shifted = dense(matrix) + shift * np.eye(length)
        for right in [rng.standard_normal(length), rng.standard_normal((length, 2))]:
            assert_allclose(band.solver(shift)(right), np.linalg.solve(shifted, right), atol=1e-10)


def test_reordering_finds_the_band_of_shuffled_neighbours(rng):
    assert Band(gram_matrix(rng, "sparse", 200, size=3)).width == 2 * 3


def test_a_hub_that_ruins_the_band_gets_the_general_solver(rng, monkeypatch):
    arrow = 20 * np.eye(200)
    arrow[0, 1:] = arrow[1:, 0] = 1
    right = rng.standard_normal(200)
    monkeypatch.setattr(banded, "lapack", None)
    solve = Band(sparse.bsr_array(arrow, blocksize=(1, 1))).solver(0.0)
    assert_allclose(solve(right), np.linalg.solve(arrow, right))


@pytest.mark.usefixtures("either_factorisation")
@pytest.mark.parametrize(
    "matrix",
    [[[1, 2], [2, 1]], [[1, 1], [1, 1]], [[0, 1], [1, 0]], [[-1, 0], [0, 1]]],
    ids=["indefinite", "singular", "zero diagonal", "negative entry"],
)
def test_a_band_refuses_what_is_not_definite_until_it_is_shifted(matrix):
    band = Band(sparse.bsr_array(np.array(matrix, float), blocksize=(1, 1)))
    with pytest.raises(np.linalg.LinAlgError):
        band.solver(0.0)
    assert_allclose((matrix + 3 * np.eye(2)) @ band.solver(3.0)(np.ones(2)), 1)


# Systems with linear rows

SOFTNESSES = {"none": [], "soft": [0.5, 3.0], "hard": [0.0], "three hard": [0.0] * 3, "mixed": [0, 2.0, 0]}


def curvature_with(matrix, rows):
    return dense(matrix) + sum(np.outer(row, row) / softness for row, softness in rows.soft)


def null_space_solution(matrix, rows, right):
    basis = linalg.null_space(np.vstack([rows.hard, np.zeros_like(right)]))
    return basis @ np.linalg.solve(basis.T @ curvature_with(matrix, rows) @ basis, basis.T @ right)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", SOFTNESSES)
def test_a_system_agrees_with_the_null_space_method(rng, form, kind):
    matrix = gram_matrix(rng, form, 15, size=2)
    softness = np.array(SOFTNESSES[kind], float)
    rows = LinearRows(rng.standard_normal((len(softness), 30)), softness)
    shift = rng.uniform(0, 1, 30)
    right = rng.standard_normal(30)
    expected = null_space_solution(dense(matrix) + np.diag(shift), rows, right)
    assert_allclose(System(matrix, rows).solver(shift)(right), expected, atol=1e-12)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "mixing",
    [[[1, 0], [1, 0]], [[1, 0], [0, 1], [0.3, -2]], [[0, 0], [0, 1]], [[0, 0]], [[1e-9, 0], [0, 1e9]]],
    ids=["repeated", "combined", "one vanishes", "all vanish", "unequal"],
)
def test_only_the_span_of_the_constraints_matters(rng, form, mixing):
    matrix = gram_matrix(rng, form, 20)
    independent = rng.standard_normal((2, 20))
    right = rng.standard_normal(20)
    used = independent[np.any(mixing, axis=0)]
    expected = null_space_solution(matrix, LinearRows(used, np.zeros(len(used))), right)
    system = System(matrix, LinearRows(mixing @ independent, np.zeros(len(mixing))))
    assert_allclose(system.solver(0.0)(right), expected, atol=1e-10)


def test_a_row_can_make_a_dense_system_definite():
    flat_along_ones = np.array([[1.0, -1], [-1, 1]])
    solve = System(flat_along_ones, LinearRows(np.ones((1, 2)), np.zeros(1))).solver(0.0)
    assert_allclose(solve(np.array([1.0, 0])), [0.25, -0.25])


@pytest.mark.parametrize(
    "matrix", [np.diag([1.0, -3]), Downdated(sparse.eye_array(2), np.array([[0], [2.0]]))]
)
def test_an_indefinite_system_is_refused(matrix):
    with pytest.raises(np.linalg.LinAlgError):
        System(matrix, without_rows(2)).solver(1.0)


# The quadratic programme


@pytest.fixture(params=["active set", "interior point", "sparse", "downdated"])
def form(request, monkeypatch):
    """The form of a Gram matrix. A small dense one is sent to each of the two methods."""
    if request.param == "interior point":
        monkeypatch.setattr(quadratic, "_LARGEST_ACTIVE_SET", 0)
    return request.param if request.param in FORMS else "dense"


@dataclass
class Planted:
    """A programme whose slope is chosen so that `minimiser` meets the Karush-Kuhn-Tucker conditions."""

    gram: object
    slope: np.ndarray
    start: np.ndarray
    rows: LinearRows
    minimiser: np.ndarray

    @classmethod
    def around(cls, rng, gram, start, rows, minimiser):
        bound_multipliers = np.where(minimiser > 0, 0, rng.uniform(0.1, 1, len(start)))
        row_multipliers = rng.standard_normal(len(rows.hard))
        slope = bound_multipliers + row_multipliers @ rows.hard
        slope -= curvature_with(gram, rows) @ (minimiser - start)
        return cls(gram, slope, start, rows, minimiser)

    @classmethod
    def random(cls, rng, gram, softness, support=1 / 2):
        """The first row is the mass, and the others have both signs."""
        length = len(gram.diagonal())
        start = random_measure(rng, length, support)
        minimiser = random_measure(rng, length, support)
        change = minimiser - start
        matrix = rng.standard_normal((len(softness), length))
        matrix[:1] = 1
        softness = np.array(softness, float)
        matrix -= np.outer(np.where(softness == 0, matrix @ change, 0), change / (change @ change))
        return cls.around(rng, gram, start, LinearRows(matrix, softness), minimiser)

    def solution(self):
        return nonnegative_minimiser(self.gram, self.slope, self.start, self.rows)

    def value(self, x):
        change = x - self.start
        return self.slope @ change + change @ curvature_with(self.gram, self.rows) @ change / 2

    def assert_is_optimal(self, x):
        assert x.min() >= 0
        assert_allclose(self.rows.hard @ (x - self.start), 0, atol=1e-8)
        assert self.value(x) == pytest.approx(self.value(self.minimiser), rel=1e-7)


def random_measure(rng, length, support):
    weights = np.zeros(length)
    chosen = rng.choice(length, round(support * length), replace=False)
    weights[chosen] = rng.uniform(0.5, 1.5, len(chosen))
    return weights / weights.sum()


@pytest.mark.parametrize("kind", SOFTNESSES)
@pytest.mark.parametrize("support", [1 / 2, 1 / 20], ids=["many atoms", "two atoms"])
def test_the_planted_minimiser_is_found_with_exact_zeros(rng, form, kind, support):
    for _ in range(5):
        planted = Planted.random(rng, gram_matrix(rng, form, 40), SOFTNESSES[kind], support)
        x = planted.solution()
        planted.assert_is_optimal(x)
        assert_allclose(x, planted.minimiser, atol=1e-7)
        if support == 1 / 2:  # with fewer atoms than rows, the multipliers are not unique
            assert_equal(x > 0, planted.minimiser > 0)


@pytest.mark.parametrize("kind", SOFTNESSES)
def test_a_singular_programme_reaches_the_least_value(rng, form, kind):
    for _ in range(5):
        planted = Planted.random(rng, gram_matrix(rng, form, 40, is_singular=True), SOFTNESSES[kind])
        planted.assert_is_optimal(planted.solution())


@pytest.mark.parametrize("kind", SOFTNESSES)
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_the_answer_does_not_depend_on_units(rng, form, kind, scale):
    planted = Planted.random(rng, gram_matrix(rng, form, 40), SOFTNESSES[kind])
    units = 10 ** rng.uniform(-2, 2, 40)
    gram = rescaled(planted.gram, units * scale**0.5)
    rows = LinearRows(planted.rows.matrix * units, planted.rows.softness / scale)
    x = nonnegative_minimiser(gram, planted.slope * units * scale, planted.start / units, rows)
    assert_allclose(x * units, planted.minimiser, atol=1e-7)


@pytest.mark.parametrize(
    ("seed", "kind", "support"), [(1, "hard", 0.5), (3, "soft", 0.5), (17, "none", 0.05)]
)
def test_the_interior_point_method_escapes_a_cycle(seed, kind, support):
    """Mehrotra's plain rule never converges on one of the five programmes of each of these seeds."""
    rng = np.random.default_rng(seed)
    for _ in range(5):
        planted = Planted.random(rng, gram_matrix(rng, "sparse", 40), SOFTNESSES[kind], support)
        planted.assert_is_optimal(planted.solution())


def test_repeated_constraints_change_nothing(rng, form):
    planted = Planted.random(rng, gram_matrix(rng, form, 40), [0, 0])
    planted.rows = LinearRows([[1, 0], [0, 1], [1, 0], [2, -1], [0, 0]] @ planted.rows.matrix, np.zeros(5))
    planted.assert_is_optimal(planted.solution())


def test_a_constraint_can_hold_unknowns_at_zero(rng, form):
    start = np.r_[np.zeros(10), random_measure(rng, 30, 1 / 2)]
    minimiser = np.r_[np.zeros(10), random_measure(rng, 30, 1 / 2)]
    rows = LinearRows(np.array([np.ones(40), np.arange(40) < 10]), np.zeros(2))
    planted = Planted.around(rng, gram_matrix(rng, form, 40), start, rows, minimiser)
    planted.slope[:10] -= 5
    planted.assert_is_optimal(planted.solution())


@pytest.mark.parametrize("count", [1, 3])
def test_a_linear_programme_reaches_its_vertex(rng, form, count):
    no_curvature = rescaled(gram_matrix(rng, form, 40), np.zeros(40))
    planted = Planted.random(rng, no_curvature, [0] * count, support=count / 40)
    # Without curvature, the active set's heavy rows hold to about 1e-7, as its docstring says.
    assert_allclose(planted.solution(), planted.minimiser, atol=1e-6)


def test_a_large_dense_programme_needs_no_active_set(rng, monkeypatch):
    monkeypatch.setattr(quadratic, "nnls", None)
    planted = Planted.random(rng, gram_matrix(rng, "dense", 450), [0])
    planted.assert_is_optimal(planted.solution())


def test_a_start_of_zero_rises_only_where_it_gains(rng, form):
    gram = gram_matrix(rng, form, 20)
    no_rows = without_rows(20)
    assert_equal(nonnegative_minimiser(gram, np.ones(20), np.zeros(20), no_rows), 0)
    planted = Planted.around(rng, gram, np.zeros(20), no_rows, random_measure(rng, 20, 1 / 2))
    planted.assert_is_optimal(planted.solution())


def test_a_slightly_indefinite_matrix_is_solved_and_a_grossly_indefinite_one_keeps_the_start():
    slope = np.array([-1.0, 1])
    start = np.array([0.0, 1])
    slightly = np.array([[1, 1 + 1e-7], [1 + 1e-7, 1]])
    grossly = np.array([[1.0, 3], [3, 1]])
    assert_allclose(nonnegative_minimiser(slightly, slope, start, without_rows(2)), [2, 0], rtol=1e-4)
    assert_equal(nonnegative_minimiser(grossly, slope, start, without_rows(2)), start)


def test_weights_that_have_all_but_underflowed_go_to_zero():
    start = np.full(3, 3e-309)
    x = nonnegative_minimiser(np.zeros((3, 3)), np.full(3, 8e5), start, without_rows(3))
    assert_equal(x, 0)


# Ridge regression


@dataclass
class Squares:
    """½ |X w − y|²."""

    X: np.ndarray
    y: np.ndarray

    def value(self, weights):
        return np.sum((self.X @ weights - self.y) ** 2) / 2

    def gradient(self, weights):
        return self.X.T @ (self.X @ weights - self.y)

    def hessian_product(self, weights):
        return lambda change: self.X.T @ (self.X @ change)


class Logistic(Squares):
    """Σ log(1 + exp(−y X w))."""

    def value(self, weights):
        return np.logaddexp(0, -self.y * (self.X @ weights)).sum()

    def gradient(self, weights):
        return -self.X.T @ (self.y * expit(-self.y * (self.X @ weights)))

    def hessian_product(self, weights):
        chance = expit(self.y * (self.X @ weights))
        return lambda change: self.X.T @ (self.y**2 * chance * (1 - chance) * (self.X @ change))


class Poisson(Squares):
    """Σ X w − y log X w, which is infinite unless X w > 0."""

    def value(self, weights):
        rates = self.X @ weights
        return np.sum(rates - self.y * np.log(rates)) if rates.min() > 0 else np.inf

    def gradient(self, weights):
        return self.X.T @ (1 - self.y / (self.X @ weights))

    def hessian_product(self, weights):
        return lambda change: self.X.T @ (self.y / (self.X @ weights) ** 2 * (self.X @ change))


@pytest.mark.parametrize("outputs", [1, 3])
def test_ridge_regression_has_its_closed_form_however_unequal_the_masses(rng, outputs):
    loss = Squares(rng.standard_normal((30, 12)), rng.standard_normal((30, outputs)))
    masses = np.logspace(-8, 0, 12)
    expected = np.linalg.solve(loss.X.T @ loss.X * masses + 0.1 * np.eye(12), loss.X.T @ loss.y)
    f, value = newton_ridge(loss, masses, 0.1, np.zeros((12, outputs)), nonnegative=False, rtol=1e-12)
    assert_allclose(f, expected, rtol=1e-6)
    assert value == pytest.approx(loss.value(masses[:, None] * expected))


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("loss_class", [Squares, Logistic, Poisson])
@pytest.mark.parametrize("start", [0.0, 300.0])
def test_ridge_regression_meets_the_optimality_conditions(rng, loss_class, nonnegative, start):
    X = rng.standard_normal((30, 12))
    y = rng.standard_normal((30, 1))
    loss = Poisson(X**2, y**2) if loss_class is Poisson else loss_class(X, y)
    masses = rng.dirichlet(np.ones(12))
    f, _ = newton_ridge(loss, masses, 0.01, np.full((12, 1), start), nonnegative, rtol=1e-10)
    unconstrained = -loss.gradient(masses[:, None] * f) / 0.01
    assert unconstrained.min() < 0
    assert_allclose(f, np.maximum(unconstrained, 0) if nonnegative else unconstrained, atol=1e-6)


def test_the_kronecker_inverse_solves_each_axis_by_itself():
    rng = np.random.default_rng(0)
    factor, variances, stiffness = rng.standard_normal((6, 4)), np.array([0, 0.1, 30]), rng.uniform(1, 2, 6)
    moment, right = factor @ factor.T, rng.standard_normal((6, 3))
    solved = kronecker.kronecker_inverse(moment, variances, stiffness)(right)
    damped = np.diag(kronecker._DAMPING * stiffness)
    loosened = moment + kronecker._INDEPENDENCE * np.diag(moment.diagonal())
    for axis, variance in enumerate(variances):
        assert_allclose((variance * loosened + damped) @ solved[:, axis], right[:, axis])
