"""The fits and designs that earlier releases pickled load whole, and give the numbers that they gave."""

import importlib
import pickle
import pkgutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from stored_fits import readings

import mfldkit as mk
from mfldkit._support.moved import MOVED

ARCHIVES = sorted(Path(__file__).parent.glob("fits_*.zip"))
PICKLES = [
    entry for archive in ARCHIVES for entry in zipfile.Path(archive).iterdir() if entry.suffix == ".pickle"
]


@pytest.mark.parametrize("entry", PICKLES, ids=lambda entry: entry.stem)
def test_a_stored_fit_gives_its_recorded_numbers(entry):
    pytest.importorskip("pandas")
    loaded = pickle.loads(entry.read_bytes())
    pickled_again = pickle.loads(pickle.dumps(loaded))
    with (entry.parent / f"{entry.stem}.npz").open("rb") as file:
        recorded = dict(np.load(file))
    for item in (loaded, pickled_again):
        assert str(item) and item._repr_html_()
        found = readings(item)
        for name, expected in recorded.items():
            # Columns are stored. The rest is computed again, in part by searches with this tolerance.
            assert_allclose(found[name], expected, rtol=1e-12 if "column" in name else 1e-4, err_msg=name)


def test_every_kind_is_stored():
    kinds = {type(pickle.loads(entry.read_bytes())) for entry in PICKLES}
    assert kinds == {
        mk.SpikeFit,
        mk.SpotFit,
        mk.StackFit,
        mk.LineSpectrum,
        mk.Design,
        mk.RunSheet,
        mk.Equilibrium,
    }


def test_every_moved_name_leads_to_its_new_place():
    for old, new in MOVED.items():
        assert importlib.import_module(old.partition(":")[0]) and pkgutil.resolve_name(new)
        if ":" in old:
            assert pkgutil.resolve_name(old) is pkgutil.resolve_name(new)
    # Importing a module binds its name in its package, where it could hide a function.
    assert all(callable(getattr(mk, name)) for name in mk.__all__)


def test_names_can_leave_a_module_that_stays_or_a_package_that_is_gone():
    program = """
import pickle, sys, mfldkit as mk
from mfldkit._support.moved import MOVED
assert "mfldkit._fields.designs.sheet" not in sys.modules
MOVED["mfldkit._fields.designs.sheet:Outcome"] = "mfldkit._result:Result"
MOVED["mfldkit._gone.deep.results"] = "mfldkit._result"
assert pickle.loads(b"cmfldkit._fields.designs.sheet\\nOutcome\\n.") is mk.Result
assert pickle.loads(b"cmfldkit._fields.designs.sheet\\nRunSheet\\n.") is mk.RunSheet
assert pickle.loads(b"cmfldkit._gone.deep.results\\nHistory\\n.") is mk.History
assert not hasattr(sys.modules["mfldkit._fields.designs.sheet"], "Result")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
