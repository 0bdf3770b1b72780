"""Maxima, comparisons, choices and steps. Each is exact on a box that lies on one side of its kink."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from mfldkit._enclosures.models import Model, Plane, negative, plus, rearranged, rounded, times
from mfldkit._support.checks import Array


def between(low: Array, high: Array, *, may_be_nan: bool = False) -> Model:
    """Entries of which nothing is known but these bounds."""
    low, high = np.broadcast_arrays(low, high)
    widened = rounded(Model(low, {}, 0.0, np.inf, low, high, may_be_nan))
    return widened.within(low, high)


def _picked(takes_first: Array, first: Model, second: Model) -> Model:
    return rearranged(partial(np.where, takes_first), [first, second])


def maximum(left: Model, right: Model) -> Model:
    """For any share w, max(a, b) exceeds w a + (1 − w) b by between 0 and max((1 − w)(a − b), w (b − a))."""
    least, most = plus(left, negative(right)).range
    is_left, is_right = least >= 0, most <= 0
    result = _picked(is_left, left, right)
    if not (is_left | is_right).all():
        # Taking it from 1 twice leaves a share whose complement is exact.
        share = 1 - (1 - np.nan_to_num(most / (most - least), nan=0.5).clip(0, 1))
        mixture = plus(times(left, Model.exact(share)), times(right, Model.exact(1 - share)))
        excess = np.maximum((1 - share) * most, -share * least)
        excess_model = rounded(Model(excess / 2, {}, 0.0, excess / 2, 0.0, excess))
        result = _picked(is_left | is_right, result, plus(mixture, excess_model))
    (left_low, left_high), (right_low, right_high) = left.range, right.range
    return result.within(np.maximum(left_low, right_low), np.maximum(left_high, right_high))


def absolute(model: Model) -> Model:
    """|z|."""
    return maximum(model, negative(model)).within(0.0, np.inf)


def compared(relation: Callable[[Plane, Plane], Array], left: Model, right: Model) -> Model:
    """1 where left > right, or ≥, and 0 elsewhere. NaN is in no relation to anything."""
    (left_low, left_high), (right_low, right_high) = left.range, right.range
    may_be_nan = left.may_be_nan or right.may_be_nan
    is_sure = relation(left_low, right_high) & (not may_be_nan)
    is_possible = relation(left_high, right_low)
    return between(1.0 * is_sure, 1.0 * is_possible)


def chosen(condition: Model, first: Model, second: Model) -> Model:
    """`first` where the `condition`, of 0 or 1, holds, and `second` elsewhere."""
    least, most = condition.range
    result = _picked(least > 0, first, second)
    is_open = (least <= 0) & (most > 0)
    if not is_open.any():
        return result
    (first_low, first_high), (second_low, second_high) = first.range, second.range
    either = between(np.minimum(first_low, second_low), np.maximum(first_high, second_high))
    return _picked(is_open, either, result)


def stepped(staircase: Callable[[Array], Array], model: Model) -> Model:
    """A function that rises in steps, such as the floor or the sign."""
    low, high = model.range
    return replace(between(staircase(low), staircase(high)), may_be_nan=model.may_be_nan)
