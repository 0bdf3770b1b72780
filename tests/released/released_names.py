"""How the names in a release's manual are written down, and when a signature still honours its record.

A record has a section for each public module, and one for each kind of registered plugin:

    [mfldkit_plugins.manifolds]
    Sphere(ambient_dim) extends mfldkit:Manifold
    Sphere.dim

A line with no brackets is an attribute, or a class whose constructor is private. `=...` marks an optional
argument. A class also promises every member of the classes that it extends. A member may be marked `static`
or `abstract`.
"""

import ast
import inspect
import re
import textwrap
from dataclasses import dataclass
from inspect import Parameter

_LINE = re.compile(r"([\w.]+)(?:\((.*)\))?( static)?( abstract)?(?: extends (.+))?")
_PUBLIC_DUNDERS = {"__call__", "__getitem__", "__iter__", "__len__"}


@dataclass(frozen=True)
class Promise:
    """One line of a record."""

    name: str
    parameters: str | None = None
    is_static: bool = False
    is_abstract: bool = False
    bases: tuple[str, ...] = ()

    @classmethod
    def parsed(cls, line):
        name, parameters, static, abstract, bases = _LINE.fullmatch(line).groups()
        return cls(name, parameters, bool(static), bool(abstract), tuple((bases or "").split()))

    def __str__(self):
        line = self.name
        if self.parameters is not None:
            line += f"({self.parameters})"
        if self.is_static:
            line += " static"
        if self.is_abstract:
            line += " abstract"
        if self.bases:
            line += " extends " + " ".join(self.bases)
        return line


def read_record(path):
    """{section: {name: Promise}}."""
    record = {}
    for paragraph in path.read_text(encoding="utf-8").split("\n\n"):
        heading, *lines = paragraph.splitlines()
        record[heading.strip("[]")] = {promise.name: promise for promise in map(Promise.parsed, lines)}
    return record


def parameters_of(thing, bound=False):
    """The text of a function's or class's parameters, less `self` if `bound`. None if it has none to read."""
    if not (inspect.isroutine(thing) or (inspect.isclass(thing) and _is_ours(thing))):
        return None
    try:
        parameters = list(inspect.signature(thing).parameters.values())
    except ValueError:  # an exception that keeps the built-in constructor
        return None
    if bound:
        parameters = parameters[1:]
    bare = [Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else ...) for p in parameters]
    return str(inspect.Signature(bare))[1:-1].replace("=Ellipsis", "=...")


def members_of(cls):
    """{name: Promise} for the public members that mfldkit's own classes give to `cls`."""
    names = set(getattr(cls, "__dataclass_fields__", ()))
    for owner in filter(_is_ours, cls.__mro__):
        declared = {*vars(owner), *inspect.get_annotations(owner)}
        if cls.__module__.startswith("mfldkit."):  # what a plugin assigns to itself is its working state
            declared |= _assigned_attributes(owner)
        names |= {name for name in declared if not name.startswith("_") or name in _PUBLIC_DUNDERS}
    # scikit-learn adds these to every estimator, in a form that depends on its version.
    names -= {name for name in names if re.fullmatch(r"set_\w+_request", name)}
    return {name: _member(cls, name) for name in sorted(names)}


def broken_call(recorded, current):
    """A call that the `recorded` parameters took, and that the `current` ones refuse or misread; or None."""
    signature = _signature(current)
    for arguments, keywords in _calls(_signature(recorded)):
        call = "(" + ", ".join([*arguments, *(f"{name}={name}" for name in keywords)]) + ")"
        try:
            bound = signature.bind(*arguments, **{name: name for name in keywords})
        except TypeError as error:
            return f"{call}: {error}"
        # Each argument's value is its recorded name, which shows where it has gone.
        for name, value in bound.arguments.items():
            if isinstance(value, str) and value != name and value in signature.parameters:
                return f"{call}: {value} is taken for {name}"
    return None


def _calls(signature):
    """The shortest and longest calls, with each split between positional and keyword arguments."""
    parameters = list(signature.parameters.values())
    kinds = [p.kind for p in parameters]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    fewest = kinds.count(Parameter.POSITIONAL_ONLY)
    most = fewest + kinds.count(Parameter.POSITIONAL_OR_KEYWORD)
    required = [p.name for p in named if p.default is p.empty]
    everything = [p.name for p in named]
    for count in range(fewest, most + 1):
        yield everything[:count], everything[count:]
        yield everything[:count], [name for name in everything[count:] if name in required]
    positional = [name for name in required if name in everything[:most]]
    yield positional, required[len(positional) :]
    if Parameter.VAR_POSITIONAL in kinds:
        yield [*everything[:most], "another"], everything[most:]
    if Parameter.VAR_KEYWORD in kinds:
        yield everything[:most], [*everything[most:], "another"]


def _signature(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


def _is_ours(cls):
    return cls.__module__.startswith("mfldkit")


def _member(cls, name):
    is_abstract = name in getattr(cls, "__abstractmethods__", ())
    stored = inspect.getattr_static(cls, name, None)
    if isinstance(stored, staticmethod | classmethod):
        return Promise(name, parameters_of(getattr(cls, name)), is_static=True, is_abstract=is_abstract)
    if inspect.isfunction(stored):
        return Promise(name, parameters_of(stored, bound=True), is_abstract=is_abstract)
    return Promise(name, is_abstract=is_abstract)


def _assigned_attributes(cls):
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    stored = [node for node in attributes if isinstance(node.ctx, ast.Store)]
    return {node.attr for node in stored if ast.unparse(node.value) == "self"}
