"""Where the classes and functions that stored pickles name are today.

A pickle imports a module and reads a name from it. An import hook gives each module in `MOVED` a
`__getattr__` that follows the table, and stands an empty module in for one that is gone. So plain
`pickle.load` works. The same hook registers each module of `mfldkit._stored.HOMES` once it has run.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from mfldkit import _stored

# "module:name" moves one name. "module" moves all the others of that module, which keep their names.
MOVED = {
    "mfldkit._fields.spikes.arguments": "mfldkit._inference.arguments",
    "mfldkit._fields.spikes.fits:LineSpectrum": "mfldkit._fields.series.spectrum:LineSpectrum",
    "mfldkit._fields.spikes.fits:SpikeFit": "mfldkit._inference.fits:SpikeFit",
    "mfldkit._fields.spikes.outcome": "mfldkit._inference.outcome",
    "mfldkit._fields.spikes.series.times": "mfldkit._fields.series.times",
    "mfldkit._fields.spikes.tables": "mfldkit._inference.tables",
    "mfldkit._fields.designs.pickling": "mfldkit._support.pickling",
    "mfldkit._fields.spikes.backgrounds:Background": "types:SimpleNamespace",  # a cache, which is not read
    "mfldkit._fields.spikes.blurs": "mfldkit._fields.images.blurs",
    "mfldkit._fields.spikes.fits": "mfldkit._fields.images.fits",
    "mfldkit._fields.spikes.frames": "mfldkit._fields.images.frames",
    "mfldkit._fields.spikes.image_model": "mfldkit._fields.images.model",
    "mfldkit._fields.spikes.stored_problem:LostProblem": "mfldkit._support.pickling:Lost",
    "mfldkit._fields.spikes.stored_problem:StoredProblem": "copy:copy",  # it was called only on a LostProblem
    "mfldkit._fields.spikes.stored_problem:_loaded": "mfldkit._support.pickling:unpickled",
}


class _FormerHomes(MetaPathFinder, Loader):
    """Imports the modules that `MOVED` or `HOMES` lists, and the packages that the former were in."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        has_moved = any(f"{old}:".startswith((f"{name}:", f"{name}.")) for old in MOVED)
        if path is None or not (has_moved or name in _stored.HOMES):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:  # a folder may outlast its package, for its __pycache__
            return ModuleSpec(name, self, is_package=True) if has_moved else None
        run = functools.partial(_run_and_register, spec.loader.exec_module)
        spec.loader.create_module = self.create_module  # type: ignore[method-assign]
        spec.loader.exec_module = run  # type: ignore[method-assign]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = functools.partial(_moved_object, spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """A module that is gone has no code."""


def _run_and_register(run: Callable[[ModuleType], None], module: ModuleType) -> None:
    run(module)
    _stored.register(module)


def _moved_object(module: str, name: str) -> object:
    if f"{module}:{name}" in MOVED:
        return pkgutil.resolve_name(MOVED[f"{module}:{name}"])
    if module in MOVED and not name.startswith("__"):
        return pkgutil.resolve_name(f"{MOVED[module]}:{name}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


sys.meta_path.insert(0, _FormerHomes())
