"""Every name that a release's manual showed is still there, and takes every call that it took."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest
from released_names import Promise, broken_call, members_of, parameters_of, read_record

import mfldkit as mk

RECORDS = {path.stem: read_record(path) for path in sorted(Path(__file__).parent.glob("names_*.txt"))}
SECTIONS = [(release, section) for release, record in RECORDS.items() for section in record]
EXTRAS = {"mfldkit.estimators": "sklearn", "mfldkit.plot": "matplotlib"}


def namespace(section):
    """{name: object} for a module or a kind of plugin, as it is today."""
    if section.startswith("registered "):
        return {plugin.name: plugin.cls for plugin in mk.plugins() if section == f"registered {plugin.kind}"}
    if section in EXTRAS:
        pytest.importorskip(EXTRAS[section])
    module = importlib.import_module(section)
    return {name: getattr(module, name) for name in getattr(module, "__all__", dir(module))}


def promised_members(record, section, name):
    """The members that the record gives to a class, or to those that it extends."""
    members = {}
    for address in [*reversed(record[section][name].bases), f"{section}:{name}"]:
        module, owner = address.split(":")
        for promise in record.get(module, {}).values():
            if promise.name.startswith(f"{owner}."):
                members[promise.name.removeprefix(f"{owner}.")] = promise
    return members


def call_faults(label, promise, parameters):
    if promise.parameters is None:
        return
    if parameters is None:
        yield f"{label} can no longer be called"
    elif call := broken_call(promise.parameters, parameters):
        yield f"{label}{call}"


def class_faults(promise, members, cls):
    for base in promise.bases:
        if not issubclass(cls, pkgutil.resolve_name(base)):
            yield f"{promise.name} no longer extends {base}"
    current = members_of(cls)
    for name, member in current.items():
        if member.is_abstract and not (name in members and members[name].is_abstract):
            yield f"{promise.name}.{name} is newly abstract, which breaks subclasses"
    for name, member in members.items():
        label = f"{promise.name}.{name}"
        if name not in current:
            yield f"{label} is gone"
            continue
        if member.is_static and not current[name].is_static:
            yield f"{label} now needs an instance"
        if member.parameters is None and current[name].parameters is not None:
            yield f"{label} was an attribute, and is now a method"
        yield from call_faults(label, member, current[name].parameters)


def faults(record, section, things):
    for name, promise in record[section].items():
        if "." in name:
            continue
        if name not in things:
            yield f"{name} is gone"
            continue
        yield from call_faults(name, promise, parameters_of(things[name]))
        if inspect.isclass(things[name]):
            yield from class_faults(promise, promised_members(record, section, name), things[name])


@pytest.mark.parametrize(("release", "section"), SECTIONS)
def test_released_names_keep_working(release, section):
    assert list(faults(RECORDS[release], section, namespace(section))) == []


def test_the_first_release_is_on_record():
    assert "solve" in RECORDS["names_0.1.0"]["mfldkit"]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("vanished()", "vanished is gone"),
        ("Problem.vanished", "Problem.vanished is gone"),
        ("Problem.manifold()", "Problem.manifold can no longer be called"),
        ("Result.save", "Result.save was an attribute"),
        ("Result.save(path) static", "Result.save now needs an instance"),
        ("Result.save(file)", "Result.save(file=file)"),
        ("PluginError extends builtins:KeyError", "PluginError no longer extends"),
        ("Manifold.sample(rng, count)", "Manifold.sample is newly abstract"),
    ],
)
def test_a_broken_promise_is_noticed(line, fault):
    promise = Promise.parsed(line)
    record = RECORDS["names_0.1.0"]
    stricter = record | {"mfldkit": record["mfldkit"] | {promise.name: promise}}
    assert fault in "\n".join(faults(stricter, "mfldkit", namespace("mfldkit")))


@pytest.mark.parametrize(
    ("recorded", "current", "is_kept"),
    [
        ("a, b=...", "a, b=..., c=..., *, d=...", True),
        ("a, *, b", "a=..., b=...", True),
        ("a, /", "renamed", True),
        ("a, *, b=...", "a, **options", True),
        ("a, b=...", "a", False),
        ("a, b=...", "a, b", False),
        ("a=..., /", "a, /", False),
        ("a", "renamed", False),
        ("a", "a, /", False),
        ("a", "a, *, b", False),
        ("a, b", "b, a", False),
        ("a, b=...", "a, *, b=...", False),
        ("a, b=...", "a, inserted=..., b=...", False),
        ("a, *more", "a", False),
        ("a, **options", "a", False),
    ],
)
def test_signatures_are_compared_by_the_calls_that_they_take(recorded, current, is_kept):
    assert (broken_call(recorded, current) is None) == is_kept
