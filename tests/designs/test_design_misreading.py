"""Spaces and settings that could be read in another way than they were meant."""

import itertools

import numpy as np
import pandas as pd
import pytest

import mfldkit as mk

RISING = np.array(list(itertools.product([1.0, 2, 3], [50.0, 80])))
RISING_TRIPLES = np.array(list(itertools.product([1.0, 2], [10.0, 20], [300.0, 400])))
DAYS = pd.date_range("2021-01-01", periods=5)[[0, 1, 4]]


def plane(x):
    return np.column_stack([np.ones(len(x)), x[:, 0], x[:, 1]])


def growth(x, theta):
    return theta[0] * np.exp(theta[1] * x[:, 0]) + theta[2] * x[:, -1]


def unpacking(x):
    heat, time = x.T
    return np.column_stack([heat, time])


@pytest.mark.parametrize(
    ("model", "runs", "options"),
    [
        (plane, RISING, {}),
        (plane, RISING.astype(int), {}),
        (plane, RISING_TRIPLES, {}),
        (plane, RISING[:, ::-1], {}),
        (plane, RISING[:, ::-1].tolist(), {}),
        (plane, RISING, {"factors": ["heat", "time"]}),
        (plane, np.linspace([0, 5], [1, 9], 2000), {}),
        (plane, np.array([[1, "a"], [2, "b"], [3, "a"], [3, "b"]], dtype=object), {}),
        (growth, RISING, {"theta": [[1, 0.1, 1], [1, 0.2, 1]]}),
        (unpacking, RISING.tolist(), {}),
        (lambda x: x, np.random.default_rng(0).normal(size=(6, 3)), {}),
    ],
)
def test_candidate_runs_without_a_frame_are_refused(model, runs, options):
    with pytest.raises(ValueError, match=r"candidate runs, pass pandas\.DataFrame") as caught:
        mk.optimal_design(model, runs, seed=0, **options)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("space", "unread"),
    [
        (RISING.tolist(), r"x\[2\], x\[3\], x\[4\], x\[5\];"),
        ([(-1, 1)] * 3, r"x\[2\];"),
        (np.tile([-1, 0, 1], (4, 1)), r"x\[2\], x\[3\];"),
    ],
)
def test_a_valid_space_names_the_factors_that_are_never_read(space, unread):
    with pytest.warns(UserWarning, match=f"never reads {unread}") as caught:
        design = mk.optimal_design(plane, space, seed=0)
    assert caught[0].filename == __file__
    assert design.points.shape[1] == len(space)


def test_ranges_that_some_model_reads_pass_in_silence(recwarn):
    def hinge(x):
        return np.column_stack([np.ones(len(x)), np.maximum(x[:, 2] - 19, 0)])

    ranges = np.array([[0, 1], [0, 10], [5, 20]])
    assert mk.optimal_design([plane, hinge], ranges, seed=0).points.max(axis=0).tolist() == [1, 10, 20]
    assert not recwarn


@pytest.mark.parametrize(
    "column",
    [
        ["20", "40", "100"],
        ["0.5", "n/a", "7"],
        DAYS.as_unit("s"),
        DAYS.as_unit("ns"),
        DAYS.date,
        DAYS.to_period("D"),
        DAYS - DAYS[0],
    ],
    ids=["text", "mixed", "seconds", "nanoseconds", "dates", "periods", "durations"],
)
@pytest.mark.parametrize("as_space", [pd.DataFrame, dict])
def test_the_indices_of_dates_and_numeric_text_are_not_taken_for_their_values(column, as_space):
    space = as_space({"when": column})
    with pytest.raises(ValueError, match=r"when has text or dates.*Convert"):
        mk.optimal_design(lambda x: x ** [0, 1], space, seed=0)
    for indicators in (
        lambda x: 1.0 * (x == [0, 1, 2]),
        lambda x: np.eye(3)[x[:, 0].astype(int)],
        lambda x: np.array([{0: [1, 0, 0], 1: [0, 1, 0], 2: [0, 0, 1]}[index] for index in x[:, 0]]),
        lambda x: np.column_stack([x["when"] == label for label in column]),
    ):
        assert mk.optimal_design(indicators, space, seed=0).weights == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(
    "column", [pd.Series(["1", "2"]), np.array(["1", "2"], object), DAYS[:2].as_unit("ns").to_numpy()]
)
def test_settings_and_parameters_as_text_or_dates_are_refused(column):
    design = mk.optimal_design(plane, {"dose": (0, 3), "lot": ["a", "b"]}, seed=0)
    runs = {"dose": column, "lot": ["a", "b"]}
    for call in (design.efficiency, design.sensitivity, lambda runs: design.augment(runs, 2)):
        with pytest.raises(TypeError, match=r"dose.* real numbers"):
            call(runs)
    with pytest.raises(TypeError, match=r"theta.* real numbers"):
        mk.optimal_design(lambda x, theta: theta[0] * x[:, 0] ** theta[1], (1, 2), theta=column)
