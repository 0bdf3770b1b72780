import numpy as np
import pytest

import mfldkit as mk
from mfldkit._fields.images.compiled import Kernel


@pytest.fixture(autouse=True)
def compiles_at_once(monkeypatch):
    """No test depends on whether it fits the first image of its process."""
    monkeypatch.setattr(Kernel, "any_ran_uncompiled", True)


@pytest.fixture(scope="session")
def regression():
    """Make inputs (n, d) whose last column is 1, and noisy targets (n,) or (n, q)."""

    def make(n=30, d=3, q=None, seed=0):
        rng = np.random.default_rng(seed)
        X = np.column_stack([rng.standard_normal((n, d - 1)), np.ones(n)])
        y = np.sin(2 * X @ rng.standard_normal((d, q or 1)) / d**0.5) + 0.1 * rng.standard_normal((n, q or 1))
        return X, y if q else y[:, 0]

    return make


@pytest.fixture(scope="session")
def network():
    """Make the problem of a network on the unit sphere; a number stands for the squared penalty."""

    def make(X, y, penalty=1e-2, name="least_squares", **options):
        penalty = mk.SquaredTV(penalty) if isinstance(penalty, float) else penalty
        return mk.Problem(mk.objective(name, X=X, y=y, **options), mk.manifold("sphere", X.shape[1]), penalty)

    return make


@pytest.fixture(
    params=["relu", "leaky_relu", "softplus", "sigmoid", "tanh", "outputs", "logistic", "softmax"]
)
def network_twins(request, regression, network):
    """Make one weighted problem of each kind twice: from NumPy arrays, and from `convert` of them."""
    kind = request.param

    def make(convert, n=30):
        X, y = regression(n, q=2 if kind == "outputs" else None)
        options = {"activation": "relu" if kind in ("outputs", "logistic", "softmax") else kind}
        if kind in ("logistic", "softmax"):
            y, options["name"] = np.digitize(y, [0] if kind == "logistic" else [-0.4, 0.4]), "classification"
        shares = 1.0 + np.arange(n) % 3
        return [network(to(X), to(y), sample_weight=to(shares), **options) for to in (np.asarray, convert)]

    return make
