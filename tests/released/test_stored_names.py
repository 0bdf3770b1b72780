"""New pickles name nothing that may move."""

import io
import pickle
import pkgutil
import subprocess
import sys
import warnings

import autograd.numpy as anp
import cloudpickle
import numpy as np
import pytest
import stored_fits
from stored_fits import below_the_diagonal, decay, first_factor, line, peaks, surface

import mfldkit as mk
from mfldkit import _stored

# Pickle writes a function, or a class with its own __reduce__, under its module, and cloudpickle does so
# for a method too. These therefore keep their names, if need be through mfldkit._support.moved.
FAMILIES = ("_cloglog", "_logit", "_poisson", "_probit", "_root_of_own_weight")
STABLE = {
    "mfldkit._stored:new",
    *(f"mfldkit._fields.designs.families:{name}" for name in FAMILIES),
    "mfldkit._fields.designs.linearised:LinearisedRegressors._mean",
    "mfldkit._model.constraint_rows:ConstraintRows._scaled",
    "mfldkit_plugins.objectives.blasso.features:FeatureOperator._real_rows",
    "mfldkit_plugins.objectives.networks.least_squares:_FeatureRegression.features",
    "mfldkit_plugins.objectives.networks.least_squares:_FeatureRegression.loss",
    "mfldkit_plugins.objectives.networks.rows:LocalRows",
}


@pytest.fixture
def names_in(monkeypatch):
    """The library's names in an object's pickle, and in the pickles inside that."""

    def names(item, dumps=pickle.dumps):
        found = set()

        class Recorder(pickle.Unpickler):
            def find_class(self, module, name):
                found.add(f"{module}:{name}")
                return super().find_class(module, name)

        pickled = dumps(item)
        with monkeypatch.context() as patch:
            patch.setattr(pickle, "loads", lambda content: Recorder(io.BytesIO(content)).load())
            assert type(pickle.loads(pickled)) is type(item)
        return {name for name in found if name.startswith("mfldkit")}

    return names


def bowl(points):
    return anp.sum(anp.reshape(points, (len(points), -1)) ** 2, axis=1)


def wavy(inputs):
    return anp.sin(inputs)


def absolute_error(prediction, y):
    return anp.sqrt(1 + (prediction - y) ** 2)


def solutions():
    """Each plugin's example, and problems that have been solved, which fills their caches."""
    rng = np.random.default_rng(0)
    box = mk.manifold("box", [0.1, 0.1], [1, 1])
    for plugin in mk.plugins():
        if not plugin.cls.__module__.startswith("mfldkit_plugins"):
            continue
        if plugin.kind == "objective":
            objective = plugin.cls.example(box, rng)
            problem = mk.Problem(
                objective, box, mk.SquaredTV(0.1) if "signed" in objective.measures else None
            )
            yield problem, mk.solve(problem, tol=0.1, seed=0)
        elif plugin.kind == "manifold":
            yield mk.Problem(mk.Integral(bowl), plugin.cls.example(rng))
        else:
            yield plugin.cls.example(rng)

    X = rng.standard_normal((12, 2))
    for activation in ("relu", "leaky_relu", "softplus", "sigmoid", wavy):
        classifier = mk.objective("classification", X=X, y=X[:, 0] > 0, activation=activation)
        yield mk.Problem(classifier, box, mk.SquaredTV(0.1))
    network = mk.objective("least_squares", X=X, y=X[:, 0], activation="tanh")
    limit = 2 * mk.Integral(first_factor) - mk.Integral(bowl) <= 1
    problem = mk.Problem(network + mk.Integral(bowl), box, mk.SquaredTV(0.1), constraints=limit)
    yield mk.equilibrate(problem, beta=1, n_particles=200, seed=0)
    yield mk.equilibrate(mk.Problem(None, box, constraints=limit), beta=1, n_particles=200, seed=0)
    problem = mk.Problem(network, box, mk.TV(0.01))
    yield mk.path(problem, [0.1, 0.01], seed=0), mk.simulate(problem, step_size=1e-3, n_steps=2, seed=0)


def fits():
    yield from stored_fits.everything().values()
    y = peaks(np.array([[0.4]]))[0] + np.random.default_rng(0).normal(0, 0.01, 40)
    yield mk.recover(y, peaks, mk.manifold("box", 0, 1), loss=absolute_error)
    for family in ("probit", "cloglog", "poisson", np.exp):
        yield mk.optimal_design(line, (-2, 2), theta=[0, 1], family=family, seed=0)
    for criterion in ("E", "I"):
        yield mk.optimal_design(decay, (0, 10), theta=[1, 0.5], criterion=criterion, seed=0)
    yield mk.optimal_design(surface, [[-1, 0, 1], [-1, 0, 1]], where=below_the_diagonal, seed=0)


def estimators():
    module = pytest.importorskip("mfldkit.estimators", exc_type=ImportError)
    X = np.random.default_rng(0).standard_normal((30, 2))
    yield module.TwoLayerRegressor(alpha=0.1).fit(X, X[:, 0])
    yield module.TwoLayerClassifier(alpha=0.1).fit(X, X[:, 0] > 0)


@pytest.mark.parametrize("items", [solutions, fits, estimators])
def test_new_pickles_hold_only_stable_names(items, names_in):
    found = set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for item in items():
            found |= names_in(item, cloudpickle.dumps)
            if isinstance(item, mk.SpikeFit):  # it holds more once its penalised problem has been solved
                assert item.result.positions is not None
                found |= names_in(item)
    assert "mfldkit._stored:new" in found
    assert sorted(found - STABLE) == [], "add these classes to mfldkit._stored.HOMES"


def test_every_stored_name_leads_to_one_class():
    pytest.importorskip("sklearn")
    names = [name for names in _stored.HOMES.values() for name in names]
    assert len(set(names)) == len(names)
    for module, names in _stored.HOMES.items():
        for name in names:
            cls = pkgutil.resolve_name(f"{module}:{name}")
            assert isinstance(cls, type) and cls.__reduce__ is object.__reduce__


@pytest.mark.parametrize("name", sorted(STABLE))
def test_every_stable_name_is_still_there(name):
    assert callable(pkgutil.resolve_name(name))


def test_a_pickle_outlives_a_move(monkeypatch):
    content = pickle.dumps(mk.TV(0.5))
    assert b"penalties" not in content
    monkeypatch.delattr("mfldkit._model.penalties.TV")
    monkeypatch.setitem(_stored._MODULE_OF, "TV", "mfldkit")
    assert pickle.loads(content) == mk.TV(0.5)


def test_a_plugin_that_is_imported_first_is_stored_by_name_and_loads_in_a_bare_process():
    write = (
        "from mfldkit_plugins.objectives.potential import Potential; import pickle;"
        "print(pickle.dumps(Potential(abs)).hex())"
    )
    content = bytes.fromhex(subprocess.check_output([sys.executable, "-c", write], text=True))
    assert b"mfldkit_plugins" not in content
    read = "import pickle, sys; assert type(pickle.load(sys.stdin.buffer)).__name__ == 'Potential'"
    subprocess.run([sys.executable, "-c", read], input=content, check=True)
