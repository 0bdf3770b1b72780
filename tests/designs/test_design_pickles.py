"""Designs and run sheets survive a pickle, with or without their model."""

import copy
import pickle
import threading

import design_models
import numpy as np
import pytest
from design_models import emax, predictor, quadratic

import mfldkit as mk


def reloaded(value):
    return pickle.loads(pickle.dumps(value))


def assert_same_numbers(copied, design):
    assert repr(copied) == repr(design)
    assert (copied.value, copied.result.gap) == (design.value, design.result.gap)
    np.testing.assert_array_equal(copied.round(11).runs, design.round(11).runs)
    assert copied.round(11).efficiency == design.round(11).efficiency
    assert repr(reloaded(design.round(11))) == repr(design.round(11))


@pytest.mark.parametrize(
    ("model", "space", "options"),
    [
        (emax, {"dose": (0, 150)}, {"theta": {"a": 0, "b": 1, "c": [20, 30]}}),
        (emax, (0, 150), {"theta": [0, 1, 25], "criterion": "c", "c": lambda theta: theta[2]}),
        (predictor, (-5, 5), {"theta": [0, 1], "family": "binomial", "interest": {0: 0, 1: 1}.keys()}),
        (quadratic, [(-1, 1), [0, 1, 2]], {}),
        (lambda x: x ** [0, 1, 2], (-1, 1), {"where": lambda x: 0.5 - x[:, 0]}),
        (emax, (0, 150), {"theta": [1, 1, 25], "family": lambda mean: 1 / mean}),
    ],
)
def test_the_model_is_kept(model, space, options):
    design = mk.optimal_design(model, space, seed=0, **options)
    copied = reloaded(design)
    assert_same_numbers(copied, design)
    assert copied.efficiency(design.points) == design.efficiency(design.points)
    np.testing.assert_array_equal(copied.sensitivity(design.points), design.sensitivity(design.points))
    assert copied.augment(design.points, 3).value == design.augment(design.points, 3).value


def locked(function):
    """The same function, which no pickle can hold."""
    return lambda *arguments, lock=threading.Lock(): function(*arguments)  # noqa: B008


@pytest.mark.parametrize(
    ("model", "options", "lost"),
    [
        (locked(lambda x: x ** [0, 1, 2]), {}, "model"),
        (locked(emax), {"theta": [0, 1, 25]}, "model"),
        (emax, {"theta": [1, 1, 25], "family": locked(lambda mean: 1 / mean)}, "family"),
    ],
)
def test_a_function_with_a_lock_is_lost_only_in_a_pickle(model, options, lost):
    design = mk.optimal_design(model, (0, 150), seed=0, **options)
    assert copy.deepcopy(design).efficiency([0, 50, 150]) == design.efficiency([0, 50, 150])
    copied = reloaded(reloaded(design))
    assert_same_numbers(copied, design)
    for call in (copied.efficiency, copied.sensitivity, lambda runs: copied.augment(runs, 2)):
        with pytest.raises(ValueError, match=f"{lost}, which was lost in pickling"):
            call([0, 50, 150])


def test_a_pickle_loads_where_its_model_is_missing(monkeypatch):
    design = mk.optimal_design(emax, (0, 150), theta=[0, 1, 25], seed=0)
    pickled = pickle.dumps(design)
    monkeypatch.delattr(design_models, "emax")
    assert_same_numbers(pickle.loads(pickled), design)
