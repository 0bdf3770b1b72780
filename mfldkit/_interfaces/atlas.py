"""A space as the image of some boxes, which is the form in which a proof can cover it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mfldkit._support.checks import Array


def _same(coordinates: Any) -> Any:
    return coordinates


class Atlas(NamedTuple):
    """C boxes of k coordinates, whose images make up the whole space. A side may have no length."""

    lower: Array
    """(C, k)."""
    upper: Array
    """(C, k)."""
    points: Callable[[Any], Any] = _same
    """From coordinates, (N, k), to flattened points. It is NumPy code that an `Enclosure` can follow."""
