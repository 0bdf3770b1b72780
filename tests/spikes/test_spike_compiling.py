"""When kernels are compiled, and what their cache on disk survives. Tiny kernels stand for the real ones."""

import importlib
import itertools
import os
import subprocess
import sys

import numba
import pytest

from mfldkit._fields.images import compiled, machine_code
from mfldkit._support import deadline

KERNEL = """
from mfldkit._fields.images.compiled import compiled
from {} import {}
@compiled
def {}(x):
    return {}
"""
SOURCES = {
    "tiny_numbers": "SHIFT = 100",
    "tiny_inner": KERNEL.format("tiny_numbers", "SHIFT", "inner", "2 * x + SHIFT"),
    "tiny_outer": KERNEL.format("tiny_inner", "inner", "outer", "inner(x) + 1"),
}


class Installation:
    def __init__(self, folder):
        self.folder = folder
        for name, source in SOURCES.items():
            (folder / f"{name}.py").write_text(source)

    def upgrade(self, name, old, new):
        (self.folder / f"{name}.py").write_text(SOURCES[name].replace(old, new))

    def forget(self):
        for name in SOURCES:
            sys.modules.pop(name, None)
            machine_code._kernel_modules.pop(name, None)
        machine_code._sources.cache_clear()

    def imported(self):
        """The outer kernel, as a new process would have it."""
        self.forget()
        return importlib.import_module("tiny_outer").outer

    @property
    def files(self):
        return sorted((self.folder / "cache").rglob("*.kernel"))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    installation = Installation(tmp_path)
    yield installation
    installation.forget()


def how_it_ran(kernel):
    dispatcher = kernel._machine_code.run
    if not dispatcher.signatures:
        return "uncompiled"
    return "loaded" if dispatcher.stats.cache_hits else "compiled"


def outcome(kernel):
    return kernel(1), how_it_ran(kernel)


@pytest.mark.parametrize(
    "change, value",
    [
        (("tiny_inner", "2 * x", "3 * x"), 104),
        (("tiny_numbers", "100", "200"), 203),
        (("tiny_outer", "+ 1", "+ 5"), 107),
    ],
)
def test_an_upgrade_over_a_stale_cache_runs_the_new_code(installed, change, value):
    assert outcome(installed.imported()) == (103, "compiled")
    assert outcome(installed.imported()) == (103, "loaded")
    installed.upgrade(*change)
    assert outcome(installed.imported()) == (value, "compiled")
    assert outcome(installed.imported()) == (value, "loaded")
    assert len(installed.files) == 2


def test_an_upgrade_under_a_running_process_does_not_spoil_the_next(installed):
    old = installed.imported()
    installed.upgrade("tiny_inner", "2 * x", "3 * x")
    assert old(1) == 103
    code = "from tiny_outer import outer; print(outer(1))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-B", "-c", code], env=environment).strip() == b"104"
    assert outcome(installed.imported()) == (104, "loaded")


@pytest.mark.parametrize("damage", ["empty", "cut short", "one bit", "swapped", "other numba"])
def test_a_bad_cache_is_written_anew(installed, damage, monkeypatch):
    installed.imported()(1)
    contents = [path.read_bytes() for path in installed.files]
    for path, own, other in zip(installed.files, contents, contents[::-1], strict=True):
        flipped = own[:2000] + bytes([own[2000] ^ 1]) + own[2001:]
        path.write_bytes(
            {"empty": b"", "cut short": own[:-9], "one bit": flipped, "swapped": other}.get(damage, own)
        )
    if damage == "other numba":
        monkeypatch.setattr(numba, "__version__", "0.1")
    assert outcome(installed.imported()) == (103, "compiled")
    assert outcome(installed.imported()) == (103, "loaded")


def test_a_cache_that_cannot_be_read_or_written_leaves_nothing_behind(installed):
    installed.imported()(1)
    for path in installed.files:
        path.unlink()
        path.mkdir()
    assert outcome(installed.imported()) == (103, "compiled")
    assert sorted(installed.files[0].parent.iterdir()) == installed.files


def test_only_the_first_work_of_a_process_puts_compiling_off(installed, monkeypatch):
    monkeypatch.setattr(compiled.Kernel, "any_ran_uncompiled", False)
    outer = installed.imported()
    for expected in ("uncompiled", "compiled"):
        with compiled.compiling_put_off():
            assert outcome(outer) == outcome(outer) == (103, expected)


def test_long_work_is_compiled_after_all(installed, monkeypatch):
    monkeypatch.setattr(compiled.Kernel, "any_ran_uncompiled", False)
    monkeypatch.setattr(compiled.time, "thread_time", itertools.count().__next__)
    outer = installed.imported()
    with compiled.compiling_put_off():
        outcomes = [outcome(outer) for _ in range(10)]
    assert outcomes[0] == (103, "uncompiled") and outcomes[-1] == (103, "compiled")


def test_a_near_deadline_uses_a_cache_but_does_not_wait_for_the_compiler(installed):
    with deadline.time_limit(10):
        assert outcome(installed.imported()) == (103, "uncompiled")
    installed.imported()(1)
    with deadline.time_limit(10):
        assert outcome(installed.imported()) == (103, "loaded")


def test_compiling_that_has_begun_is_finished(installed, monkeypatch):
    monkeypatch.setattr(compiled, "seconds_left", itertools.chain([1000], itertools.repeat(1)).__next__)
    assert outcome(installed.imported()) == (103, "compiled")


def test_a_first_small_image_compiles_nothing(tmp_path):
    code = """
import numpy as np, mfldkit as mk
from mfldkit._fields.images import compiled
compiled.time.thread_time = lambda: 0.0
rows, columns = np.indices((32, 40))
light = 30 + 500 * np.exp(-((rows - 9.4) ** 2 + (columns - 27.8) ** 2) / 4)
fit = mk.deconvolve(np.random.default_rng(1).poisson(light))
np.testing.assert_allclose(fit.positions, [[9.4, 27.8]], atol=0.1)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert not list(tmp_path.rglob("*.kernel"))
