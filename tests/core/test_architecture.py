"""The layers of docs/internals.md, checked on the source's own import statements."""

import ast
import collections
import graphlib
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import mfldkit
import mfldkit_plugins

# Each layer may import itself and those before it.
CORE = [
    {"_support", "_stored"},
    {"_linalg"},
    {"_enclosures"},
    {"_derivatives"},
    {"_interfaces", "hookspecs"},
    {"_model", "_result"},
    {"_dynamics"},
    {"_finish"},
    {"_runs"},
    {"_inference"},
    {"interfaces"},
]
TOP = {"_fields", "estimators", "plot", "testing"}
RANK = {part: rank for rank, layer in enumerate([*CORE, TOP]) for part in layer}


def trees(package):
    root = Path(package.__file__).parent
    for path in root.rglob("*.py"):
        parts = path.relative_to(root.parent).with_suffix("").parts
        name = ".".join(parts[:-1] if parts[-1] == "__init__" else parts)
        yield name, ast.parse(path.read_text(encoding="utf-8"))


TREES = dict([*trees(mfldkit), *trees(mfldkit_plugins)])


def imports(tree):
    """(module, name or None) for every import, also those inside functions or for type checkers alone."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from ((node.module, alias.name) for alias in node.names)


def own_imports(tree):
    modules = {
        f"{module}.{name}" if f"{module}.{name}" in TREES else module for module, name in imports(tree)
    }
    return modules & TREES.keys()


GRAPH = {name: own_imports(tree) for name, tree in TREES.items()}


def part_of(module):
    """The folder or file under mfldkit/ that holds a module; None for the package itself and for plugins."""
    package, *rest = module.split(".")
    return rest[0] if package == "mfldkit" and rest else None


def edges(parts):
    found = [(name, used) for name in GRAPH if part_of(name) in parts for used in GRAPH[name]]
    assert found
    return found


def test_every_module_is_in_a_layer():
    assert {part_of(name) for name in TREES} - {None} == RANK.keys()


def test_the_core_imports_only_earlier_layers_and_no_plugin():
    core = edges(RANK.keys() - TOP)
    assert [(name, used) for name, used in core if RANK.get(part_of(used), 99) > RANK[part_of(name)]] == []


def test_the_top_layer_sees_the_finish_through_the_facade():
    hidden = ("mfldkit._finish", "mfldkit._runs.run", "mfldkit._runs.schema", "mfldkit._runs.checkpoint")
    assert [(name, used) for name, used in edges(TOP) if used.startswith(hidden)] == []
    assert any(used == "mfldkit._runs.facade" for _, used in edges(TOP))


def test_there_is_no_import_cycle():
    # The package names the fields for type checkers alone, and loads them on first use.
    eager = {used for used in GRAPH["mfldkit"] if part_of(used) != "_fields"}
    assert len(list(graphlib.TopologicalSorter({**GRAPH, "mfldkit": eager}).static_order())) == len(TREES)


def test_no_two_classes_share_a_name():
    classes = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    counts = collections.Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_plugins_import_only_public_names():
    plugins = [tree for name, tree in TREES.items() if name.startswith("mfldkit_plugins")]
    used = [pair for tree in plugins for pair in imports(tree) if pair[0].split(".")[0] == "mfldkit"]
    assert {module for module, _ in used} == {"mfldkit", "mfldkit.interfaces"}
    assert all(name is None or name in importlib.import_module(module).__all__ for module, name in used)


def test_the_top_layer_imports_only_names_that_plugins_export():
    trees = [tree for name, tree in TREES.items() if part_of(name) in TOP]
    used = {pair for tree in trees for pair in imports(tree) if pair[0].startswith("mfldkit_plugins")}
    exported = {module: getattr(importlib.import_module(module), "__all__", ()) for module, _ in used}
    assert used and [(module, name) for module, name in used if name not in exported[module]] == []


@pytest.mark.parametrize(
    "first", ["mfldkit", "mfldkit_plugins.objectives.networks", "mfldkit_plugins.objectives.blasso"]
)
def test_any_import_order_works_and_loads_no_extra(first, tmp_path):
    program = (
        f"import {first}, sys, mfldkit as mk; from mfldkit import *;"
        "assert not any(entry.error for entry in mk.plugins());"
        "print(sorted({'torch', 'dask', 'sklearn', 'matplotlib', 'pandas', 'pymanopt'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).strip() == "[]"
