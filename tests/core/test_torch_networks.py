"""However a network reaches `from_torch`, it runs in evaluation mode and is left as it was."""

import copy
import functools
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mfldkit as mk
from mfldkit.interfaces import PointFunction

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")

UNIT = mk.manifold("box", 0, 1)
POINTS = np.linspace(0, 1, 6)[:, None]
SHELF = {}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 8), nn.Dropout(), nn.Tanh().eval())
        self.register_buffer("n_calls", torch.zeros(()))

    def forward(self, x):
        self.n_calls += 1
        return nn.functional.dropout(self.layers(x), training=self.training)


@pytest.fixture
def net():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = Network()
    net.layers[1].bias.requires_grad_(False)
    net.layers[1].weight.grad = torch.ones(8, 1)
    return net


def state_of(net):
    tensors = net.state_dict(keep_vars=True)
    return (
        [(name, layer.training) for name, layer in net.named_modules()],
        {
            name: (id(each), each.dtype, each.requires_grad, each.tolist(), str(each.grad))
            for name, each in tensors.items()
        },
    )


class Holder:
    def __init__(self, net):
        self.parts = {"nets": [net]}

    def __call__(self, x):
        return self.run(x)

    def run(self, x):
        return self.parts["nets"][0].forward(x)


def from_shelf(x):
    return SHELF["net"](x)


def through_a_global(net):
    SHELF["net"] = net
    return lambda x: from_shelf(x)


def through_an_attribute(net):
    space = types.SimpleNamespace(model=net)
    return lambda x: space.model(x)


WAYS = {
    "module": lambda net: net,
    "forward": lambda net: net.forward,
    "closure": lambda net: lambda x: net(x),
    "default": lambda net: lambda x, net=net: net.forward(x),
    "partial": lambda net: functools.partial(lambda net, x: net(x), net),
    "holder": Holder,
    "global": through_a_global,
    "attribute": through_an_attribute,
    "DataParallel": lambda net: nn.DataParallel(net) if not torch.cuda.is_available() else net,
    "compiled": lambda net: torch.compile(net, backend="eager"),
    "compiled function": lambda net: torch.compile(lambda x: net(x), backend="eager"),
}


def assert_is_left_alone(net, function, expected):
    before = state_of(net)
    wrapped = mk.from_torch(function)
    assert_allclose(wrapped(POINTS), expected, atol=1e-6)
    features = PointFunction("f", wrapped, UNIT)
    values, pullback = features.with_pullback(POINTS)
    pullback(values)
    assert features.derivatives == "torch"
    assert_allclose(values, expected, atol=1e-6)
    with pytest.raises(RuntimeError):
        wrapped(np.ones((6, 3)))
    assert state_of(net) == before


def evaluated(net):
    return copy.deepcopy(net).eval()(torch.tensor(POINTS).float()).detach()


@pytest.mark.parametrize("way", WAYS)
def test_a_network_in_training(net, way):
    assert_is_left_alone(net, WAYS[way](net), evaluated(net))


@pytest.mark.parametrize("way", ["module", "forward", "closure", "holder"])
def test_torchscript(net, way):
    script = torch.jit.script(net)
    assert_is_left_alone(script, WAYS[way](script), evaluated(net))


def test_a_trace_that_was_made_in_training_keeps_its_statistics():
    traced = torch.jit.trace(nn.BatchNorm1d(1), torch.tensor(POINTS).float())
    before = state_of(traced)
    PointFunction("f", mk.from_torch(traced), UNIT)(POINTS)
    assert state_of(traced) == before


def test_a_network_that_replaces_another_is_found(net):
    wrapped = mk.from_torch(through_a_global(Network()))
    wrapped(POINTS)
    SHELF["net"] = net
    before = state_of(net)
    assert_allclose(wrapped(POINTS), evaluated(net), atol=1e-6)
    assert state_of(net) == before


def test_threads_share_a_network(net):
    before = state_of(net)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: mk.from_torch(net)(POINTS), range(100)))
    assert_allclose(outputs, [evaluated(net)] * 100, atol=1e-6)
    assert state_of(net) == before


def test_lazy_layers_are_not_given_weights():
    lazy = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="call it once"):
        mk.from_torch(lazy)(POINTS)
    assert lazy.has_uninitialized_params()


def test_a_callers_autocast_reaches_neither_values_nor_derivatives(net):
    def outputs():
        features = PointFunction("f", mk.from_torch(net), UNIT)
        values, pullback = features.with_pullback(POINTS)
        return np.hstack([values, pullback(values), features.along(POINTS, np.ones((6, 1, 1)))[:, 0]])

    with torch.autocast("cpu"):
        inside = outputs()
        assert net.layers[1](torch.ones(1)).dtype == torch.bfloat16
    assert_array_equal(inside, outputs())
