"""Record what the installed version promises: the names that its manual shows, and its pickles.

Run `python tests/released/record_release.py` once for each release, with the `pandas`, `plot` and `sklearn`
extras, and commit the four new files. The tests find them by name. A record is never rewritten.
"""

import dataclasses
import importlib
import inspect
import io
import json
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import stored_fits
from released_names import Promise, members_of, parameters_of

import mfldkit as mk
from mfldkit.estimators import TwoLayerClassifier, TwoLayerRegressor

HERE = Path(__file__).parent
PAGES = [page for page in (HERE.parents[1] / "docs").glob("*.md") if page.name != "internals.md"]
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
SUBMODULES = ["interfaces", "hookspecs", "estimators", "plot", "testing"]
PLUGIN_MODULES = ["annealers", "manifolds", "reductions"]
OBJECTIVE_MODULES = ["blasso", "design", "networks", "potential"]
MODULES = [
    "mfldkit",
    *(f"mfldkit.{name}" for name in SUBMODULES),
    *(f"mfldkit_plugins.{name}" for name in PLUGIN_MODULES),
    *(f"mfldkit_plugins.objectives.{name}" for name in OBJECTIVE_MODULES),
]


def exports(module_name):
    """{name: object}, by `__all__` or else by what the module itself defines."""
    module = importlib.import_module(module_name)
    if hasattr(module, "__all__"):
        return {name: getattr(module, name) for name in sorted(module.__all__)}
    hidden = ("_", "mfldkit_") if module_name.startswith("mfldkit_plugins") else "_"  # a plugin's hooks
    public = {name: thing for name, thing in sorted(vars(module).items()) if not name.startswith(hidden)}
    return {name: thing for name, thing in public.items() if getattr(thing, "__module__", "") == module_name}


def is_shown(cls, name):
    """Whether the manual names a member, or the API reference lists it for its docstring."""
    stored = inspect.getattr_static(cls, name, None)
    if cls.__module__.startswith("mfldkit_plugins") and any(hasattr(base, name) for base in cls.__bases__):
        return False  # the reference shows a plugin's overrides on their base class alone
    if inspect.isroutine(stored) or isinstance(stored, property):
        return name.startswith("__") or bool(stored.__doc__)
    sources = [inspect.getsource(owner) for owner in cls.__mro__ if owner.__module__.startswith("mfldkit")]
    has_docstring = re.search(rf'^ +(self\.)?{name}\b.*\n +"""', "".join(sources), re.MULTILINE)
    return bool(has_docstring or re.search(rf"[.`]{name}\b", MANUAL))


def constructor_of(name, cls):
    """The parameters of a class, or None if the API reference shows it without them, as it does a result."""
    return None if f"autoclass:: mfldkit.{name}()" in MANUAL else parameters_of(cls)


def class_promises(name, cls, addresses):
    """The class's own line, and a line for each member that its public bases do not promise already."""
    bases = [base for base in cls.__mro__[1:] if base in addresses]
    inherited = {}
    for base in reversed(bases):
        inherited |= members_of(base)
    extended = [addresses[base] for base in bases]
    if issubclass(cls, Exception):
        built_in = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        extended.append(f"builtins:{built_in.__name__}")
    yield Promise(name, constructor_of(name, cls), bases=tuple(extended))
    for member in members_of(cls).values():
        if member != inherited.get(member.name) and is_shown(cls, member.name):
            yield dataclasses.replace(member, name=f"{name}.{member.name}")


def names_record():
    addresses = {}
    for module in MODULES:
        for name, thing in exports(module).items():
            if inspect.isclass(thing) and thing.__module__.startswith("mfldkit"):
                addresses[thing] = f"{module}:{name}"
    sections = {module: [] for module in MODULES}
    for module in MODULES:
        for name, thing in exports(module).items():
            if inspect.isclass(thing) and thing in addresses:
                sections[module] += class_promises(name, thing, addresses)
            else:
                sections[module].append(Promise(name, parameters_of(thing)))
    for plugin in mk.plugins():
        if plugin.cls in addresses:
            promise = Promise(plugin.name, parameters_of(plugin.cls))
            sections.setdefault(f"registered {plugin.kind}", []).append(promise)
    return "\n".join("\n".join([f"[{name}]", *map(str, lines), ""]) for name, lines in sections.items())


def estimators_record():
    """The pickle of a fitted regressor and classifier, and the JSON of what they predict."""
    rng = np.random.default_rng(0)
    X = rng.normal(loc=[5, -1], scale=[2, 0.5], size=(40, 2))
    y = np.sin(X[:, 0] / 2) + X[:, 1]
    labels = np.array(["low", "middle", "high"])[np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))]
    regressor = TwoLayerRegressor(alpha=1e-3).fit(X, y)
    classifier = TwoLayerClassifier(alpha=1e-3, activation="tanh").fit(X, labels)
    queries = X[:6].round(1)
    expected = {
        "X": queries.tolist(),
        "predictions": regressor.predict(queries).tolist(),
        "labels": classifier.predict(queries).tolist(),
        "probabilities": classifier.predict_proba(queries).tolist(),
        "values": [regressor.result_.value, classifier.result_.value],
    }
    return pickle.dumps((regressor, classifier), protocol=4), json.dumps(expected, indent=1) + "\n"


def fits_record():
    """A zip file with the pickle of each kind of fit and design, and the numbers read from it."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, item in stored_fits.everything().items():
            pickled = pickle.dumps(item, protocol=4)
            archive.writestr(f"{name}.pickle", pickled)
            with archive.open(f"{name}.npz", "w") as file:
                np.savez(file, **stored_fits.readings(pickle.loads(pickled)))
    return content.getvalue()


if __name__ == "__main__":
    pickled, expected = estimators_record()
    stem = HERE.parent / "usability" / f"estimators_{mk.__version__}"
    files = {
        HERE / f"names_{mk.__version__}.txt": names_record().encode(),
        HERE / f"fits_{mk.__version__}.zip": fits_record(),
        Path(f"{stem}.pickle"): pickled,
        Path(f"{stem}.json"): expected.encode(),
    }
    for path, content in files.items():
        with path.open("xb") as file:
            file.write(content)
