"""A user's function goes with its fit, design or equilibrium to other processes."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from mfldkit._support import pickling

DEFINITIONS = """
import pickle
import autograd.numpy as anp, joblib, numpy as np, mfldkit as mk

GRID = np.linspace(0, 1, 40)

def decay(x, theta):
    return theta[0] * anp.exp(-theta[1] * x[:, 0])

def peaks_of(width):
    return lambda points: anp.exp(-(((points - GRID) / width) ** 2))

def made():
    peaks, unit = peaks_of(0.1), mk.manifold("box", 0, 1)
    y = peaks(np.array([[0.4]]))[0] + np.random.default_rng(0).normal(0, 0.01, 40)
    limit = mk.Integral(lambda x: x[:, 0]) <= 5
    design = mk.optimal_design(
        decay, (0, 10), theta=[1, 0.5], where=lambda x: 9 - x[:, 0], constraints=limit, seed=0
    )
    problem = mk.Problem(mk.objective("blasso", y=y, features=peaks), unit, mk.SquaredTV(0.1))
    state = mk.equilibrate(problem, beta=20, n_particles=200, tol=1, seed=0)
    return design, design.round(4), mk.recover(y, peaks, unit), state
"""
USE = """
def used(design, sheet, fit, state):
    assert abs(design.efficiency([0, 2]) - 1) < 1e-5 and abs(design.efficiency(sheet) - 1) < 1e-5
    assert design.exact(4, seed=0).efficiency > 0.9999
    assert np.allclose(fit.certificate(fit.result.positions), 1, atol=1e-3)
    assert state.log_density([[0.4]]) > state.log_density([[0.8]])
    return design, sheet, fit, state
"""
JOBLIB = """
def elsewhere(function, *arguments):
    return joblib.Parallel(2)([joblib.delayed(function)(*arguments)])[0]
"""
DASK = """
import distributed
client = distributed.Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
def elsewhere(function, *arguments):
    return client.submit(function, *arguments, pure=False).result()
"""
JOURNEY = """
with open("stored.pickle", "wb") as file:
    pickle.dump(used(*elsewhere(used, *used(*elsewhere(made)))), file)
"""
ANOTHER_SCRIPT = """
import pickle, numpy as np
def decay(x, theta):
    raise AssertionError("this is another function of the same name")
with open("stored.pickle", "rb") as file:
    used(*pickle.load(file))
"""


def run(program, folder):
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)


@pytest.mark.parametrize(
    ("package", "workers"), [("joblib", JOBLIB), ("distributed", DASK)], ids=["joblib", "dask"]
)
def test_functions_cross_workers_and_reach_another_script(package, workers, tmp_path):
    pytest.importorskip(package)
    run(DEFINITIONS + USE + workers + JOURNEY, tmp_path)
    run(USE + ANOTHER_SCRIPT, tmp_path)


def test_another_python_runs_no_stored_code_but_finds_a_scripts_function_by_name(monkeypatch):
    def double(x):
        return 2 * x

    double.__module__, double.__qualname__ = "__main__", "double"
    monkeypatch.setattr(sys.modules["__main__"], "double", double, raising=False)
    pickles = [pickle.dumps(pickling.StoredFunction("model", f)) for f in (double, np.sum, lambda x: x)]
    monkeypatch.setattr(pickling, "_THIS_PYTHON", "cpython-499")
    named, imported, anonymous = map(pickle.loads, pickles)
    assert named.require() is double and imported([1, 2]) == 3
    with pytest.raises(ValueError, match="model, which was lost in pickling"):
        anonymous(1)
