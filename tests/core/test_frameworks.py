"""Functions in PyTorch and JAX, against the same functions in autograd."""

import contextlib
import functools
import pickle
import subprocess
import sys
from typing import Any, NamedTuple

import autograd.numpy as anp
import numpy as np
import pytest
from autograd import grad, hessian
from numpy.testing import assert_allclose, assert_array_equal

import mfldkit as mk
from mfldkit._derivatives.jacobian import Jacobian
from mfldkit._derivatives.losses import LossFunction
from mfldkit.interfaces import PointFunction

UNIT = mk.manifold("box", 0, 1)
SQUARE = mk.manifold("box", [0, 0], [1, 1])
POINTS = SQUARE.sample(np.random.default_rng(5), 5)
AXES = np.broadcast_to(np.eye(2), (5, 2, 2))
MIXING = np.random.default_rng(1).standard_normal((2, 4))
TIMES = np.linspace(0, 1, 30)
SIGNAL = np.exp(-50 * (TIMES - 0.3) ** 2) + 0.5 * np.exp(-50 * (TIMES - 0.7) ** 2)


class Framework(NamedTuple):
    title: str
    xp: Any
    wrap: Any
    constant: Any
    tolerance: float


@contextlib.contextmanager
def jax_in(is_double):
    jax = pytest.importorskip("jax")
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", is_double)
    try:
        yield jax.numpy
        assert jax.config.jax_enable_x64 == is_double
    finally:
        jax.config.update("jax_enable_x64", before)


@pytest.fixture(params=["torch", "torch32", "jax", "jax32"])
def framework(request):
    is_double = not request.param.endswith("32")
    tolerance = 1e-13 if is_double else 1e-5
    if request.param.startswith("jax"):
        with jax_in(is_double) as jnp:

            def in_single(function):
                return mk.from_jax(lambda *arrays: shortened(function(*arrays)))

            def shortened(output):
                return output.astype("complex64" if jnp.iscomplexobj(output) else "float32")

            yield Framework("JAX", jnp, mk.from_jax if is_double else in_single, jnp.asarray, tolerance)
        return
    torch = pytest.importorskip("torch")
    dtype = torch.float64 if is_double else torch.float32

    class Module(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function
            self.gain = torch.nn.Parameter(torch.ones((), dtype=dtype))

        def forward(self, *tensors):
            return self.gain * self.function(*tensors)

    constant = functools.partial(torch.tensor, dtype=dtype)
    yield Framework("torch", torch, lambda function: mk.from_torch(Module(function)), constant, tolerance)


def assert_close(got, wanted, tolerance):
    assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def assert_reports(function, framework):
    assert function.derivatives == framework.title
    assert (1e-8 < function.noise < 1e-5) if framework.tolerance > 1e-10 else function.noise < 1e-14


@pytest.mark.parametrize("unit", [1.0, 1e-60])
@pytest.mark.parametrize("rate", [0.5, 0.3 + 2j], ids=["real", "complex"])
def test_features_inside_more_autograd_code(framework, rate, unit):
    mixing = framework.constant(MIXING)
    inner = framework.wrap(lambda x, y: framework.xp.exp(rate * (x @ mixing)) * y[:, :1])

    def surrounded(inner):
        return PointFunction("f", lambda x: unit * anp.real((1 + 2j) * inner(x**2, 1 + x) ** 2), SQUARE)

    function = surrounded(inner)
    reference = surrounded(lambda x, y: anp.exp(rate * (x @ MIXING)) * y[:, :1])
    assert_reports(function, framework)
    cotangents = np.random.default_rng(0).standard_normal((5, 4))
    values, pullback = function.with_pullback(POINTS)
    assert_close(values, reference(POINTS), framework.tolerance)
    assert_close(pullback(cotangents), reference.with_pullback(POINTS)[1](cotangents), framework.tolerance)
    assert_close(function.along(POINTS, AXES), reference.along(POINTS, AXES), framework.tolerance)
    assert function._has_forward_mode


@pytest.mark.parametrize("is_coupled", [False, True])
def test_a_loss_has_exact_first_and_second_derivatives(framework, is_coupled):
    def inner(xp, a, b):
        total = xp.sum(xp.exp(a) * b)
        return xp.log(total) if is_coupled else total

    def outer(inner, z):
        return inner(z / 2, z**2) ** (2 if is_coupled else 1)

    z = 1 + TIMES[:6]
    loss = LossFunction(
        functools.partial(outer, framework.wrap(functools.partial(inner, framework.xp))), z + 1
    )
    reference = functools.partial(outer, functools.partial(inner, anp))
    assert_reports(loss, framework)
    assert_close(loss.gradient(z), grad(reference)(z), framework.tolerance)
    assert_close(loss.hessian(z)(np.eye(6)), hessian(reference)(z), framework.tolerance)
    assert (loss.hessian_diagonal(z) is None) == is_coupled


def test_a_linear_loss_has_no_curvature(framework):
    loss = LossFunction(framework.wrap(lambda z: z.sum()), TIMES)
    assert loss.derivatives == framework.title
    assert_array_equal(loss.hessian_diagonal(TIMES), 0)


def test_a_model_has_exact_derivatives_in_its_parameters(framework):
    xp = framework.xp
    model = framework.wrap(lambda x, theta: xp.abs(theta[0]) * xp.exp(-theta[1] * x))
    x = TIMES[:2]
    _, slopes = Jacobian(model, np.array([[1e-25, 3.0]]), lambda count: np.linspace(0, 1, count))(x)
    assert_close(slopes[:, 0, 0], np.exp(-3 * x), framework.tolerance)
    assert_close(slopes[:, 0, 1], -1e-25 * x * np.exp(-3 * x), framework.tolerance)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_design_for_the_emax_model(framework, is_named):
    if is_named:
        model = framework.wrap(lambda x, p: p["base"] + p["top"] * x["dose"] / (p["half"] + x["dose"]))
        design = mk.optimal_design(model, {"dose": (0, 150)}, theta={"base": 0, "top": 1, "half": 25}, seed=0)
    else:
        model = framework.wrap(lambda x, p: p[0] + p[1] * x[:, 0] / (p[2] + x[:, 0]))
        design = mk.optimal_design(model, (0, 150), theta=[0, 1, 25], seed=0)
    assert_allclose(np.sort(design.points.ravel()), [0, 18.75, 150], atol=0.05)


def test_spikes_are_recovered(framework):
    times = framework.constant(TIMES)

    def solved(features):
        problem = mk.Problem(mk.objective("blasso", y=SIGNAL, features=features), UNIT, mk.TV(0.1))
        return mk.solve(problem, tol=1e-4, seed=0)

    result = solved(framework.wrap(lambda x: framework.xp.exp(-50 * (x - times) ** 2)))
    assert result.value == pytest.approx(solved(lambda x: anp.exp(-50 * (x - TIMES) ** 2)).value, rel=1e-4)


def test_an_energy_in_a_confining_potential(framework):
    energy = framework.wrap(lambda x: -2 * x[:, 0])
    space = mk.manifold("confined", mk.manifold("box", -3, 3), framework.wrap(lambda x: x[:, 0] ** 2))
    result = mk.solve(mk.Problem(mk.objective("potential", energy=energy), space), tol=1e-4, seed=0)
    assert result.value == pytest.approx(-1, abs=1e-4)


def test_an_activation(framework):
    inputs = np.random.default_rng(0).standard_normal((10, 2))

    def value(activation):
        objective = mk.objective("least_squares", X=inputs, y=inputs[:, 0], activation=activation)
        problem = mk.Problem(objective, mk.manifold("sphere", 2), mk.TV(0.05))
        return mk.solve(problem, tol=1e-4, n_steps=0, seed=0).value

    assert value(framework.wrap(framework.xp.tanh)) == pytest.approx(value("tanh"), rel=2e-4)


@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_an_unwrapped_function_is_told_its_wrapper(framework):
    xp = framework.xp
    times = framework.constant(TIMES)
    wrapper = f"from_{framework.title.lower()}"
    method = (lambda x: x.clamp(0, 1)) if framework.title == "torch" else (lambda x: x.at[0].set(0))
    for features in (xp.exp, lambda x: (times - x) ** 2, method):
        with pytest.raises(TypeError, match=f"features seems .* mfldkit.{wrapper}"):
            mk.Problem(mk.objective("blasso", y=SIGNAL, features=features), UNIT, mk.TV(0.1))
    with pytest.raises(TypeError, match=f"loss seems .* mfldkit.{wrapper}"):
        LossFunction(lambda z: xp.sum(xp.exp(z)), TIMES)
    with pytest.raises((TypeError, RuntimeError)) as caught:
        PointFunction("f", framework.wrap(lambda x: x @ times), UNIT)
    assert "seems" not in str(caught.value)


def test_a_module_is_left_as_it_was_and_pickles():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    module = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.SiLU(inplace=True))
    before = pickle.dumps({name: tensor.numpy() for name, tensor in module.state_dict().items()})
    with pytest.raises(TypeError, match="from_torch"):
        PointFunction("f", module, SQUARE)
    with torch.inference_mode():
        function = PointFunction("f", pickle.loads(pickle.dumps(mk.from_torch(nn.Tanh()))), SQUARE)
        assert function.is_traced
        function = PointFunction("f", mk.from_torch(module), SQUARE)
        values, pullback = function.with_pullback(POINTS)
        pullback(values)
    assert function.is_traced and function.batch_error < 1e-5
    assert all(layer.training for layer in module.modules())
    assert all(parameter.grad is None for parameter in module.parameters())
    assert before == pickle.dumps({name: tensor.numpy() for name, tensor in module.state_dict().items()})
    assert_allclose(values, module.eval()(torch.tensor(POINTS).float()).detach(), rtol=1e-6)


def test_a_torch_function_gets_the_precision_it_takes_and_one_forward_pass():
    torch = pytest.importorskip("torch")
    mixing = torch.tensor(MIXING).float()
    calls = []

    def edits_and_mixes(x):
        calls.append(x.dtype)
        return torch.sin(x.mul_(2) @ mixing)

    function = PointFunction("f", mk.from_torch(edits_and_mixes), SQUARE)
    assert function.noise > 1e-8
    calls.clear()
    values, pullback = function.with_pullback(POINTS)
    assert_close(pullback(np.ones_like(values)), 2 * np.cos(2 * POINTS @ MIXING) @ MIXING.T, 1e-5)
    assert calls == [torch.float32]


def test_a_detached_tensor_is_differenced():
    pytest.importorskip("torch")
    function = PointFunction("f", mk.from_torch(lambda x: x.detach() ** 2), SQUARE)
    assert function.derivatives == "finite differences (torch's gradient is wrong)"


def test_jax_compiles_for_few_sizes():
    shapes = set()
    with jax_in(is_double=True) as jnp:
        function = PointFunction("f", mk.from_jax(lambda x: shapes.add(x.shape) or jnp.sin(x)), UNIT)
        shapes.clear()
        for count in range(1, 250, 3):
            points = np.linspace(0, 1, count)[:, None]
            values, pullback = function.with_pullback(points)
            assert_allclose(pullback(np.ones_like(values)), np.cos(points), rtol=1e-14)
    assert len(shapes) <= 3


def test_jax_pads_nothing_but_points():
    with jax_in(is_double=True) as jnp:
        shares = mk.from_jax(lambda weights, x: x * weights / jnp.sum(weights))
        columns = mk.from_jax(lambda x: (x * TIMES[:3]).T)
        function = PointFunction("f", lambda x: shares(np.arange(3.0), x) + columns(x).T, UNIT)
        for count in (3, 5, 3):
            points = POINTS[:count, :1]
            assert_allclose(function(points), points * (np.arange(3) / 3 + TIMES[:3]))


def test_a_jax_function_may_branch_and_may_read_data_that_changes_between_problems():
    with jax_in(is_double=True) as jnp:
        branching = PointFunction("f", mk.from_jax(lambda x: x**2 if jnp.max(x) < 5 else x), SQUARE)
        assert_allclose(branching.along(POINTS, AXES), 2 * POINTS[:, None] * AXES)
        rates = np.ones(2)
        wrapped = mk.from_jax(lambda x: x * rates)
        for rate in (2.0, 3.0):
            rates = np.full(2, rate)
            assert_allclose(PointFunction("f", wrapped, SQUARE)(POINTS), rate * POINTS)
        assert_allclose(pickle.loads(pickle.dumps(mk.from_jax(abs)))(-POINTS), POINTS)


def test_a_jax_function_draws_the_same_numbers_from_its_key_as_it_does_for_its_user():
    with jax_in(is_double=False) as jnp:
        random = sys.modules["jax"].random

        def waves(x):
            return jnp.cos(x * random.normal(key, (4,)))

        wrapped = mk.from_jax(waves)
        for key in (random.key(0), random.key(1), random.PRNGKey(2)):  # noqa: B007
            assert_allclose(PointFunction("f", wrapped, UNIT)(POINTS[:, :1]), waves(POINTS[:, :1]), atol=1e-6)


def test_a_jax_function_that_refuses_doubles_gets_singles():
    with jax_in(is_double=False) as jnp:
        ones = jnp.ones(2)
        wrapped = mk.from_jax(lambda x: sys.modules["jax"].lax.add(x, ones[None]))
        assert_allclose(wrapped(POINTS), POINTS + 1, rtol=1e-6)


JULIAN_DATES = 2_460_000 + np.linspace(0, 12, 60)
NIGHTS = mk.manifold("box", JULIAN_DATES[0], JULIAN_DATES[-1])


def test_jax_keeps_the_digits_of_julian_dates():
    def flare(xp, x):
        return xp.exp(-((x - JULIAN_DATES) ** 2))

    with jax_in(is_double=False) as jnp:
        features = mk.from_jax(functools.partial(flare, jnp))
        objective = mk.objective("blasso", y=flare(np, 2_460_005.37), features=features)
        result = mk.solve(mk.Problem(objective, NIGHTS, mk.TV(0.01)), seed=0)
    assert_allclose(result.positions, [[2_460_005.37]], rtol=0, atol=1e-5)


def test_a_function_that_rounds_julian_dates_is_refused():
    torch = pytest.importorskip("torch")
    dates = torch.tensor(JULIAN_DATES).float()
    with pytest.raises(ValueError, match=r"float32.*multiple of 0\.25; subtract an offset"):
        PointFunction("f", mk.from_torch(lambda x: torch.exp(-((x.float() - dates) ** 2))), NIGHTS)
    exact = torch.tensor(JULIAN_DATES)
    assert PointFunction(
        "f", mk.from_torch(lambda x: torch.exp(-((x - exact) ** 2)).float()), NIGHTS
    ).is_traced


def test_importing_mfldkit_imports_neither_framework():
    code = "import sys, mfldkit; print({'torch', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
