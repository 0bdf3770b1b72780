"""The differencers, each against closed forms."""

import math

import autograd.numpy as anp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import mfldkit as mk
from mfldkit._derivatives import stencil
from mfldkit._derivatives.functions import NotFiniteError
from mfldkit._derivatives.hessians import absolute, differenced_hessians, from_basis, in_basis
from mfldkit._derivatives.jacobian import Jacobian
from mfldkit._derivatives.losses import LossFunction
from mfldkit.interfaces import PointFunction, Restriction


class Counted:
    """Counts the calls of a function, and hands it a plain array, so that it cannot be traced."""

    def __init__(self, function):
        self.function = function
        self.calls = 0

    def __call__(self, argument):
        self.calls += 1
        if not isinstance(argument, np.ndarray):
            raise TypeError("plain arrays only")
        return self.function(argument)


def differenced(function, space):
    wrapped = PointFunction("f", Counted(function), space)
    assert not wrapped.is_traced
    return wrapped


def gradients(function, points):
    values, pullback = function.with_pullback(points)
    return pullback(np.ones_like(values))


def error(got, wanted):
    return np.abs(got - wanted).max() / np.abs(wanted).max()


UNIT = mk.manifold("box", 0, 1)
GRID = np.linspace(0, 1, 21)[:, None]


# The stencil


@pytest.mark.parametrize(("near", "far"), [(0.5, -0.5), (0.5, 1.0), (-0.5, -1.0)])
def test_a_parabola_is_exact_from_either_side(near, far):
    slope, curving = stencil.parabola(3 * near + 2 * near**2, 3 * far + 2 * far**2, near, far)
    assert slope == 3
    assert curving == 2 * near * (near - far)


def test_extrapolation_is_exact_for_a_quartic():
    full, half = (stencil.central_difference(lambda t: t**4, 1.0, step) for step in (0.5, 0.25))
    assert (full, half) == (5, 4.25)
    assert stencil.extrapolated(full, half) == 4


def test_steps_adapt_to_each_width_and_only_unsuitable_ones_are_retried():
    widths = np.array([1.0, 1e-6, 1e3, 1e-9])
    retried = []

    def measure(rows, steps):
        retried.append(rows.tolist())
        return (steps / widths[rows]) ** 2

    rule = stencil.StepRule(target_bend=1e-8, slack=10, most_shrinking=1e4, most_growth=1e4, most_retries=5)
    steps = stencil.adapt_steps(measure, np.full(4, 1e-4), np.array([0, 0, 0, 1e-7]), rule)
    assert_allclose(steps, [1e-4, 1e-10, 1e-1, 1e-7])
    assert retried == [[0, 1, 2, 3], [1, 2, 3], [1]]


def test_closest_slopes_confirm_a_derivative_beside_a_kink_and_expose_a_wrong_one():
    points = np.array([0.5, 3e-7, -3e-7])
    right = np.sign(points)
    assert_allclose(stencil.closest_slopes(lambda t: np.abs(points + t), right), right, rtol=1e-7)
    assert_allclose(stencil.closest_slopes(lambda t: np.abs(points + t), 2 * right), right, rtol=1e-7)


# Functions of points


def test_differences_stay_inside_the_bounds_and_keep_their_order_there():
    def inside_only(x):
        assert x.min() >= 0 and x.max() <= 1
        return np.exp(x[:, 0] - 2 * x[:, 1])

    points = np.array([[0, 0], [1, 1], [0, 1], [1e-7, 1 - 1e-7], [0.3, 0.6]])
    got = gradients(differenced(inside_only, mk.manifold("box", [0, 0], [1, 1])), points)
    assert_allclose(got, inside_only(points)[:, None] * [1, -2], rtol=1e-9)


def test_each_axis_is_stepped_in_its_own_units():
    units = np.array([1e-9, 1e9])
    space = mk.manifold("box", [0, 0], units)
    points = space.sample(np.random.default_rng(1), 20)
    got = gradients(differenced(lambda x: np.sin(x / units).sum(axis=1), space), points)
    assert_allclose(got, np.cos(points / units) / units, rtol=1e-9)


def test_a_short_axis_far_from_the_origin_loses_no_accuracy():
    epoch = 1.7e9
    points = epoch + GRID
    got = gradients(differenced(lambda x: np.sin(x - epoch), mk.manifold("box", epoch, epoch + 1)), points)
    assert_allclose(got, np.cos(points - epoch), rtol=1e-9)


@pytest.mark.parametrize(("width", "tolerance"), [(1e-2, 1e-8), (1e-4, 1e-7), (1e-6, 1e-5)])
def test_steps_shrink_on_a_narrow_peak(width, tolerance):
    def peak(x):
        return 1 / (1 + ((x - 0.5) / width) ** 2)

    points = 0.5 + width * np.array([[-2], [-0.3], [0.2], [1.5]])
    wanted = -2 * (points - 0.5) / width**2 * peak(points) ** 2
    assert error(gradients(differenced(peak, UNIT), points), wanted) < tolerance


@pytest.mark.parametrize("level", [1e-12, 1e-9, 1e-6])
def test_noise_is_measured_and_lengthens_the_steps(level):
    rng = np.random.default_rng(0)
    function = differenced(lambda x: np.sin(3 * x) + level * rng.standard_normal(x.shape), UNIT)
    assert level / 3 < function.noise < 3 * level
    # The usual step of 1e-5 would err by some 1e5 times the level.
    assert error(gradients(function, GRID), 3 * np.cos(3 * GRID)) < 30 * level ** (2 / 3)


def test_single_precision_is_differenced_to_four_digits():
    function = differenced(lambda x: np.sin(3 * x.astype(np.float32)), UNIT)
    assert 1e-9 < function.noise < 1e-6
    assert error(gradients(function, GRID), 3 * np.cos(3 * GRID)) < 1e-4


def test_extrapolation_removes_the_error_of_the_long_steps_that_noise_needs():
    function = differenced(lambda x: np.sin(30 * x).astype(np.float32), UNIT)
    # Without it, a step of 2e-3 errs by (30 · 2e-3)² / 6 = 6e-4.
    assert error(gradients(function, GRID), 30 * np.cos(30 * GRID)) < 2e-5


def test_a_smooth_function_costs_one_call_for_all_its_derivatives():
    counted = Counted(lambda x: np.exp(x @ np.arange(6).reshape(3, 2) / 5))
    space = mk.manifold("box", [0] * 3, [1] * 3)
    function = PointFunction("f", counted, space)
    assert function.noise < 1e-15
    values, pullback = function.with_pullback(space.sample(np.random.default_rng(1), 50))
    counted.calls = 0
    pullback(np.ones_like(values))
    assert counted.calls == 1


@pytest.mark.parametrize("is_traced", [True, False])
def test_pullbacks_and_tangent_derivatives_of_matrix_points(is_traced):
    rng = np.random.default_rng(0)
    space = mk.manifold("stiefel", 3, 2)
    mixing = rng.standard_normal((3, 2, 4))

    def waves(x):
        return anp.sin(anp.tensordot(x, mixing, 2))

    function = PointFunction("f", waves if is_traced else Counted(waves), space)
    assert function.is_traced == is_traced
    points = space.sample(rng, 5)
    partials = np.cos(np.tensordot(points, mixing, 2))[:, None, None] * mixing
    cotangents = rng.standard_normal((5, 4))
    _, pullback = function.with_pullback(points)
    assert error(pullback(cotangents), np.einsum("nijm,nm->nij", partials, cotangents)) < 1e-9
    basis = space.tangent_basis(points)
    assert error(function.along(points, basis), np.einsum("nijm,ndij->ndm", partials, basis)) < 1e-9


def test_differences_mend_the_points_where_tracing_gives_nan():
    function = PointFunction("f", lambda x: anp.sqrt(x**2) ** 2 + x, mk.manifold("box", -1, 1))
    assert function.is_traced
    assert_allclose(gradients(function, np.array([[0.0], [0.5]])), [[1], [2]], rtol=1e-9)


def test_a_value_that_is_not_finite_is_reported_with_its_point():
    with pytest.raises(NotFiniteError, match=r"f returned -inf at the point \[0.0\]"):
        PointFunction("f", np.log, UNIT)(GRID)


@pytest.mark.parametrize(
    ("function", "least", "most"),
    [
        pytest.param(lambda x: np.sin(x * np.arange(40)) @ np.tri(40), 0, 0, id="ordinary"),
        pytest.param(lambda x: x + 1e-4 * x.mean(), 1e-6, 1e-4, id="mean"),
        pytest.param(lambda x: x / x.std(), 1, 1, id="spread"),
        pytest.param(lambda x: np.c_[x, 1e-6 * np.sort(x, axis=0)], 0.1, 1, id="order"),
        pytest.param(lambda x: x + 1e-5 * np.random.default_rng().random(x.shape), 1e-6, 2e-5, id="random"),
    ],
)
def test_dependence_on_the_batch_is_measured(function, least, most):
    assert least <= PointFunction("f", function, UNIT).batch_error <= most


# Losses

PREDICTION = np.array([0.3, 1.2, 0.7, 2.0, 0.05])
CHANGES = np.random.default_rng(0).standard_normal((3, 5))


def loss_function(loss, prediction, is_traced):
    function = LossFunction(loss if is_traced else Counted(loss), prediction)
    assert function.is_traced == is_traced
    return function


@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
def test_a_separable_loss_in_any_units(unit, is_traced):
    prediction = unit * PREDICTION
    loss = loss_function(lambda z: anp.sum(anp.exp(z / unit)), prediction, is_traced)
    assert_allclose(loss.gradient(prediction), np.exp(PREDICTION) / unit, rtol=1e-8)
    assert_allclose(loss.hessian(prediction)(CHANGES), CHANGES * np.exp(PREDICTION) / unit**2, rtol=1e-4)


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_coupled_loss_keeps_its_off_diagonal_entries(is_traced):
    loss = loss_function(lambda z: anp.log(anp.sum(anp.exp(z))), PREDICTION, is_traced)
    shares = softmax(PREDICTION)
    assert loss(PREDICTION) == pytest.approx(logsumexp(PREDICTION))
    assert_allclose(loss.gradient(PREDICTION), shares, rtol=1e-8)
    hessian = np.diag(shares) - np.outer(shares, shares)
    assert error(loss.hessian(PREDICTION)(CHANGES), CHANGES @ hessian) < 1e-3


def test_loss_steps_stay_in_the_domain_for_entries_of_very_unequal_size():
    prediction = np.array([1e-14, 1e-7, 1.0, 1e7])
    loss = loss_function(lambda z: -np.log(z).sum(), np.ones(4), is_traced=False)
    assert_allclose(loss.gradient(prediction), -1 / prediction, rtol=1e-7)
    assert loss(-prediction) == np.inf


def test_loss_steps_grow_when_the_prediction_is_far_below_the_data():
    data = 1e9 * PREDICTION
    loss = loss_function(lambda z: np.sum((z - data) ** 2) / 2, 1e-6 * PREDICTION, is_traced=False)
    assert_allclose(loss.gradient(np.zeros(5)), -data, rtol=1e-8)


def test_a_separable_loss_costs_two_calls_an_entry_and_its_products_cost_none():
    counted = Counted(lambda z: np.exp(z).sum())
    loss = LossFunction(counted, 1.1 * PREDICTION)
    counted.calls = 0
    loss.gradient(PREDICTION)
    loss.gradient(PREDICTION)
    assert counted.calls == 1 + 2 * PREDICTION.size
    counted.calls = 0
    loss.hessian(PREDICTION)(CHANGES)
    assert counted.calls == 2 + 2 * PREDICTION.size


def test_the_default_hessian_product_of_a_restriction():
    class Exponential(Restriction):
        def value(self, weights):
            return np.exp(weights).sum()

        def gradient(self, weights):
            return np.exp(weights)

        variation = None

    weights = PREDICTION[:, None]
    change = 1e6 * CHANGES[:1].T
    assert error(Exponential(GRID[:5]).hessian_product(weights)(change), np.exp(weights) * change) < 1e-5


# Riemannian Hessians

SPHERE = mk.manifold("sphere", 4)
FORM = np.diag([1.0, 2, 4, 8]) + 0.5


def rayleigh_hessians(points, basis):
    """The Hessian of xᵀ A x / 2 on the sphere is A − (xᵀ A x) I, on each tangent space."""
    quotients = np.einsum("mi,ij,mj->m", points, FORM, points)
    return basis @ FORM @ basis.swapaxes(1, 2) - quotients[:, None, None] * np.eye(3)


@pytest.mark.parametrize(("count", "n_calls"), [(6, 1), (1500, 2)])
def test_hessians_on_the_sphere_with_a_function_for_each_point(count, n_calls):
    points = SPHERE.sample(np.random.default_rng(0), count)
    basis = SPHERE.tangent_basis(points)
    factors = np.linspace(1, 2, count)
    calls = []

    def evaluate(moved, owners):
        calls.append(len(moved))
        return moved, factors[owners, None] * (moved @ FORM)

    hessians, slopes = differenced_hessians(evaluate, SPHERE, points, basis, np.ones(count))
    assert error(hessians, factors[:, None, None] * rayleigh_hessians(points, basis)) < 1e-5
    assert error(slopes, basis) < 1e-5
    assert (len(calls), sum(calls)) == (n_calls, 4 * count)


def test_a_coarse_precision_lengthens_the_hessians_steps():
    points = SPHERE.sample(np.random.default_rng(0), 6)
    basis = SPHERE.tangent_basis(points)

    def evaluate(moved, owners):
        return moved, (moved @ FORM).astype(np.float32)

    hessians, _ = differenced_hessians(evaluate, SPHERE, points, basis, np.ones(6), precision=1e-7)
    assert error(hessians, rayleigh_hessians(points, basis)) < 1e-2


@pytest.mark.parametrize("width", [1e-2, 1e-5, 1e-6])
def test_hessian_steps_shrink_on_a_narrow_peak(width):
    def evaluate(moved, owners):
        offsets = (moved - 0.5) / width
        return moved, -offsets / width * np.exp(-(offsets**2) / 2)

    offsets = np.array([0.0, 0.5, -1.5])
    points = 0.5 + width * offsets[:, None]
    hessians, _ = differenced_hessians(evaluate, UNIT, points, np.ones((3, 1, 1)), np.ones(3))
    assert error(hessians.ravel(), (offsets**2 - 1) * np.exp(-(offsets**2) / 2) / width**2) < 1e-3


def test_a_blocked_direction_is_not_differenced():
    def evaluate(moved, owners):
        assert moved.min() >= 0 and moved.max() <= 1
        return moved[:, :1], moved @ FORM[:2, :2]

    square = mk.manifold("box", [0, 0], [1, 1])
    corner = np.ones((1, 2))
    basis = np.array([[[-1.0, 0], [0, 0]]])
    hessians, slopes = differenced_hessians(evaluate, square, corner, basis, np.ones(1))
    assert_allclose(hessians, [[[1.5, 0], [0, 0]]], rtol=1e-8)
    assert_allclose(slopes, [[[-1], [0]]], rtol=1e-8)
    hessians, slopes = differenced_hessians(evaluate, square, corner, 0 * basis, np.ones(1))
    assert not hessians.any() and slopes.shape == (1, 2, 1)


def test_basis_coefficients_and_absolute_blocks():
    rng = np.random.default_rng(0)
    points = SPHERE.sample(rng, 5)
    basis = SPHERE.tangent_basis(points)
    euclidean = rng.standard_normal(points.shape)
    assert_allclose(from_basis(basis, in_basis(basis, euclidean)), SPHERE.gradient(points, euclidean))
    assert_allclose(absolute(np.array([[[1.0, 2], [2, 1]]])), [[[2, 1], [1, 2]]])


# Jacobians in a model's parameters


def times(count):
    return np.linspace(0, 1, count)


def decay(x, theta):
    return theta[0] * np.exp(-theta[1] * x)


def decay_slopes(x, theta):
    return np.exp(-theta[1] * x)[:, None] * np.column_stack([np.ones_like(x), -theta[0] * x])


def assert_columns_close(got, wanted, tolerance):
    for column in range(wanted.shape[1]):
        assert error(got[:, column], wanted[:, column]) < tolerance


def test_the_complex_step_is_exact_and_costs_one_call_a_parameter():
    samples = np.array([[1e-8, 3.0], [1e8, 0.5]])
    calls = []

    def model(x, theta):
        calls.append(theta)
        return decay(x, theta)

    jacobian = Jacobian(model, samples, times)
    calls.clear()
    values, slopes = jacobian(times(9))
    assert len(calls) == 2 * (1 + 2)
    for sample, theta in enumerate(samples):
        assert_allclose(values[:, sample], decay(times(9), theta))
        assert_allclose(slopes[:, sample], decay_slopes(times(9), theta), rtol=1e-14)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(lambda x, theta: decay(x, [math.fsum([entry]) for entry in theta]), id="casts"),
        pytest.param(lambda x, theta: decay(x, np.cbrt(theta**3)), id="refuses"),
        pytest.param(lambda x, theta: decay(x, np.abs(theta)), id="drops the imaginary part"),
        pytest.param(lambda x, theta: decay(x, np.sqrt(theta * np.abs(theta))), id="halves it"),
    ],
)
def test_a_model_that_is_not_analytic_is_differenced(model):
    theta = np.array([2e-6, 3.0])
    _, slopes = Jacobian(model, theta[None], times)(times(9))
    assert_columns_close(slopes[:, 0], decay_slopes(times(9), theta), 1e-10)


def test_a_single_precision_model_gets_long_steps():
    theta = np.array([2.0, 3.0])
    jacobian = Jacobian(lambda x, theta: decay(x, theta.real).astype(np.float32), theta[None], times)
    assert_columns_close(jacobian(times(9))[1][:, 0], decay_slopes(times(9), theta), 1e-4)


def test_a_large_parameter_with_a_fine_effect_gets_short_steps():
    def line(x, theta):
        return np.exp(-((x - theta.real[0]) ** 2) / 2)

    def wavelengths(count):
        return np.linspace(1e5 - 4, 1e5 + 4, count)

    x = wavelengths(9)
    values, slopes = Jacobian(line, np.array([[1e5]]), wavelengths)(x)
    assert error(slopes[:, 0, 0], (x - 1e5) * values[:, 0]) < 1e-8


def test_differences_mend_the_points_where_the_complex_step_gives_nan():
    x = times(5)
    with np.errstate(all="ignore"):
        jacobian = Jacobian(
            lambda x, theta: np.exp(theta[0] * np.log(x) * theta[0]), np.array([[2.0]]), times
        )
        _, slopes = jacobian(x)
    assert_allclose(slopes[:, 0, 0], [0, *(4 * x[1:] ** 4 * np.log(x[1:]))], rtol=1e-14)


@pytest.mark.parametrize("count", [5, 3000], ids=["one block", "many"])
@pytest.mark.parametrize("has_tie", [False, True])
def test_a_relu_is_pulled_back_with_half_its_slope_at_a_tie(count, has_tie):
    rng = np.random.default_rng(0)
    rows, points = rng.standard_normal((400, 3)), rng.uniform(-1, 1, (count, 3))
    points[0] *= not has_tie
    calls = []

    def relu(x):
        calls.append(len(x))
        return anp.maximum(anp.dot(x, rows.T), 0)

    function = PointFunction("f", relu, mk.manifold("box", [-1] * 3, [1] * 3))
    calls.clear()
    values, pullback = function.with_pullback(points)
    for cotangents in rng.standard_normal((2, *values.shape)):
        assert_allclose(pullback(cotangents), (cotangents * np.heaviside(points @ rows.T, 0.5)) @ rows)
    assert sum(calls) == count
