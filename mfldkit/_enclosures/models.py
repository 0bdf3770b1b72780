"""Taylor models of second order, each with a plain interval beside it.

A box is the image of u in [−1, 1]^d. On it, each entry z of an array obeys both

    z = centre + Σ g_i u_i + Σ q_ij u_i u_j + e,  with |e| ≤ error,    and    low ≤ z ≤ high.

In a sum the polynomials cancel, and the error falls as the cube of the box's width. The interval is the
better bound on large boxes and in tails. Every operation widens both for its own rounding.

Source: Makino and Berz, "Taylor models and other validated functional inclusion methods", Int. J. Pure Appl.
Math. 4 (2003).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.variables import setting

Plane: TypeAlias = Any
"""A number or an array that broadcasts to a model's shape."""
Terms: TypeAlias = dict[tuple[int, ...], Plane]
"""g_i under the key (i,), and q_ij under (i, j) with i ≤ j. Those that are absent are 0."""
Bilinear: TypeAlias = Callable[[Plane, Plane], Plane]
"""A sum of products of two arrays' entries, such as a matrix product."""

EPSILON = float(np.finfo(float).eps)
ROUNDING = 16 * EPSILON
"""The relative error that is allowed for a few operations, or for one elementary function."""
UNDERFLOW = 1e-290
"""More than any operation can lose by underflow."""
_LARGEST = 1e300
NUMBERS_PER_ARRAY = 1500
"""An operation on an array has a fixed cost, which is that of about this many numbers."""
ARRAYS_PER_MODEL = 8
"""The centre, the error and the interval take as long as this many terms."""


_raised: ContextVar[list[Exception]] = ContextVar("raised")


class _NotedError(Exception):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        _raised.get([]).append(self)


class NotCoveredError(_NotedError, TypeError):
    """A function did something that no bound can follow. The message names it."""


class GivenUpError(_NotedError):
    """The deadline has passed, or a ledger's limit."""


@contextmanager
def uncaught() -> Iterator[list[Exception]]:
    """Raise such an error again if a user's `except` caught it, since what follows is another function."""
    raised: list[Exception] = []
    try:
        with setting(_raised, raised):
            yield raised
        if raised:
            raise raised[0]
    finally:
        raised.clear()  # an error's traceback holds this list, and with it every frame of the solve


@dataclass
class Ledger:
    """What the operations of a proof have cost. Unlike time, it is the same on every machine."""

    most_numbers: float = math.inf
    most_arrays: float = math.inf
    numbers: float = 0.0
    arrays: int = 0

    @property
    def work(self) -> float:
        """The whole cost, in numbers."""
        return self.numbers + NUMBERS_PER_ARRAY * self.arrays

    @contextmanager
    def open(self) -> Iterator["Ledger"]:
        """Count the operations inside a `with` block."""
        with setting(_ledger, self):
            yield self


_ledger: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


def charge(n_arrays: int, size: int) -> None:
    """Count an operation on arrays of that size, if a ledger is open."""
    if (account := _ledger.get()) is None:
        return
    account.numbers += n_arrays * size
    account.arrays += n_arrays
    if account.numbers > account.most_numbers or account.arrays > account.most_arrays or is_out_of_time():
        raise GivenUpError


@dataclass(frozen=True, eq=False)
class Model:
    """`centre` has the array's whole shape."""

    centre: Array
    terms: Terms
    reach: Plane
    """At least Σ |terms|."""
    error: Plane
    low: Plane
    high: Plane
    may_be_nan: bool = False
    """Whether some entry may be undefined somewhere. The bounds hold wherever it is defined."""

    @classmethod
    def exact(cls, values: Array) -> "Model":
        """Numbers that do not vary."""
        return cls(values, {}, 0.0, 0.0, values, values, bool(np.isnan(values).any()))

    @classmethod
    def of_boxes(cls, lower: Array, upper: Array) -> "Model":
        """The coordinates of N boxes, (N, d). The sides that have a length in some box are the axes of u."""
        radii = (upper - lower) / 2
        free_sides = np.eye(lower.shape[1])[(upper > lower).any(axis=0)]
        terms: Terms = {(axis,): radii * side for axis, side in enumerate(free_sides)}
        error = 2 * EPSILON * np.maximum(np.abs(lower), np.abs(upper))
        return cls(lower + radii, terms, radii, error, lower, upper)

    @property
    def is_exact(self) -> bool:
        """Whether it is known to hold plain numbers."""
        return self.low is self.high

    @cached_property
    def sizes(self) -> tuple[Plane, Plane]:
        """Σ |g_i| and Σ |q_ij|."""
        first = sum(np.abs(plane) for key, plane in self.terms.items() if len(key) == 1)
        second = sum(np.abs(plane) for key, plane in self.terms.items() if len(key) == 2)
        return first, second

    @cached_property
    def range(self) -> tuple[Array, Array]:
        """The tighter of the interval and of the polynomial's crude bounds."""
        radius = (sum(self.sizes) + self.error) * (1 + ROUNDING * (1 + len(self.terms)))
        radius = radius + ROUNDING * np.abs(self.centre)
        low = np.fmax(self.low, self.centre - radius)
        high = np.fmin(self.high, self.centre + radius)
        return low, high

    def within(self, low: Plane, high: Plane) -> "Model":
        """The same, with bounds that are known by other means."""
        return replace(self, low=np.fmax(self.low, low), high=np.fmin(self.high, high))


def rounded(draft: Model, rounding: float = ROUNDING) -> Model:
    """Widen a result for its rounding. Where the polynomial says less than the interval, drop it."""
    charge(ARRAYS_PER_MODEL + len(draft.terms), draft.centre.size)
    low, high, may_be_nan = draft.low, draft.high, draft.may_be_nan
    if not math.isfinite(np.vdot(low, low) + np.vdot(high, high)):
        low = np.where(np.isnan(low), -np.inf, np.minimum(low, _LARGEST))
        high = np.where(np.isnan(high), np.inf, np.maximum(high, -_LARGEST))
        may_be_nan = True
    # These keep their signs, so that a square stays within the domain of a root.
    low = low - rounding * np.abs(low)
    high = high + rounding * np.abs(high)
    error = np.abs(draft.centre)
    error += draft.reach
    error *= rounding
    error += (1 + rounding) * draft.error + UNDERFLOW

    radius = (high - low) / 2
    is_kept = error < radius
    if is_kept.all():
        return Model(draft.centre, draft.terms, draft.reach, error, low, high, may_be_nan)
    middle = np.where(radius < np.inf, low + radius, 0.0)
    return Model(
        centre=np.where(is_kept, draft.centre, middle),
        terms={key: np.where(is_kept, plane, 0.0) for key, plane in draft.terms.items()},
        reach=np.where(is_kept, draft.reach, 0.0),
        error=np.where(is_kept, error, radius + ROUNDING * (radius + np.abs(middle)) + UNDERFLOW),
        low=low,
        high=high,
        may_be_nan=may_be_nan,
    )


def rearranged(function: Callable[..., Any], models: Sequence[Model]) -> Model:
    """The result of a function that only moves entries, as indexing and stacking do."""

    def moved(planes: Sequence[Plane]) -> Array:
        pairs = zip(planes, models, strict=True)
        return np.asarray(function(*(_filled(plane, model) for plane, model in pairs)))

    keys = sorted({key for model in models for key in model.terms})
    terms = {key: moved([model.terms.get(key, 0.0) for model in models]) for key in keys}
    centre = moved([model.centre for model in models])
    charge(1 + len(terms), centre.size)
    return Model(
        centre=centre,
        terms={key: plane for key, plane in terms.items() if plane.any()},
        reach=moved([model.reach for model in models]),
        error=moved([model.error for model in models]),
        low=moved([model.low for model in models]),
        high=moved([model.high for model in models]),
        may_be_nan=any(model.may_be_nan for model in models),
    )


def merged(*parts: Terms) -> Terms:
    """The sum of polynomials."""
    total: Terms = {}
    for terms in parts:
        for key, plane in terms.items():
            total[key] = total[key] + plane if key in total else plane
    return total


def crossed(left: Terms, right: Terms, times: Bilinear = np.multiply) -> Terms:
    """The product of two polynomials' linear parts."""
    products = (
        {tuple(sorted(key + other)): times(plane, factor)}
        for key, plane in left.items()
        for other, factor in right.items()
        if len(key) == len(other) == 1
    )
    return merged(*products)


def negative(model: Model) -> Model:
    """−z, which needs no rounding."""
    if model.is_exact:
        return Model.exact(-model.centre)
    terms = {key: -plane for key, plane in model.terms.items()}
    return replace(model, centre=-model.centre, terms=terms, low=-model.high, high=-model.low)


def plus(left: Model, right: Model) -> Model:
    """The sum of each pair of entries."""
    draft = Model(
        centre=left.centre + right.centre,
        terms=merged(left.terms, right.terms),
        reach=left.reach + right.reach,
        error=left.error + right.error,
        low=left.low + right.low,
        high=left.high + right.high,
        may_be_nan=left.may_be_nan or right.may_be_nan,
    )
    return rounded(draft)


def times(left: Model, right: Model) -> Model:
    """The product of each pair of entries."""
    if left.is_exact:
        left, right = right, left
    if right.is_exact:
        draft = _mapped(left, np.multiply, right)
        low, high = left.low * right.centre, left.high * right.centre
        if not (right.centre > 0).all():
            low, high = np.minimum(low, high), np.maximum(low, high)
        return rounded(replace(draft, low=low, high=high))
    corners = [end * other for end in left.range for other in right.range]
    # 0 · inf stands for a corner that is never reached, and the other corners cover its surroundings.
    low = np.fmin(np.fmin(*corners[:2]), np.fmin(*corners[2:]))
    high = np.fmax(np.fmax(*corners[:2]), np.fmax(*corners[2:]))
    return rounded(replace(_product(left, np.multiply, right), low=low, high=high))


def contracted(left: Model, product: Bilinear, right: Model) -> Model:
    """Sums of products, such as left @ right. A sum of n terms is rounded by up to n ε of their sizes."""

    def whole(first: Plane, second: Plane) -> Plane:
        return product(_filled(first, left), _filled(second, right))

    if left.is_exact and not right.is_exact:
        return contracted(right, lambda first, second: product(second, first), left)
    rounding = ROUNDING + EPSILON * float(np.max(whole(1.0, 1.0), initial=0.0))
    charge(ARRAYS_PER_MODEL + len(left.terms), left.centre.size)
    left = _widened(left, rounding)
    if not right.is_exact:
        draft = _product(left, whole, right)
        return rounded(draft.within(*draft.range), rounding)
    above, below = np.maximum(right.centre, 0), np.minimum(right.centre, 0)
    low, high = whole(left.low, above), whole(left.high, above)
    if below.any():
        low, high = low + whole(left.high, below), high + whole(left.low, below)
    return rounded(replace(_mapped(left, whole, right), low=low, high=high), rounding)


def summed(model: Model, axes: Sequence[int]) -> Model:
    """The sum along some axes, which keep a length of 1. Along the others, no plane is filled."""
    lengths = [length if axis in axes else 1 for axis, length in enumerate(model.centre.shape)]
    kept = [axis for axis in range(len(lengths)) if axis not in axes]
    rounding = ROUNDING + EPSILON * math.prod(lengths)
    wide = _widened(model, rounding)

    def total(plane: Plane) -> Array:
        whole = np.broadcast_to(plane, np.broadcast_shapes(np.shape(plane), tuple(lengths)))
        # Along a short axis, einsum is several times as fast as sum.
        return np.expand_dims(np.einsum(whole, list(range(len(lengths))), kept), tuple(axes))

    charge(ARRAYS_PER_MODEL, model.centre.size)
    terms = {key: total(plane) for key, plane in wide.terms.items() if np.any(plane)}
    centre, reach, error, low, high = map(total, (wide.centre, wide.reach, wide.error, wide.low, wide.high))
    return rounded(Model(centre, terms, reach, error, low, high, model.may_be_nan), rounding)


def _filled(plane: Plane, model: Model) -> Array:
    """The plane in the model's whole shape. It is no view, since BLAS takes none that is broadcast."""
    shape = model.centre.shape
    return np.asarray(plane) if np.shape(plane) == shape else np.full(shape, plane)


def _widened(model: Model, rounding: float) -> Model:
    low = model.low - rounding * np.abs(model.low)
    high = model.high + rounding * np.abs(model.high)
    error = model.error + rounding * (np.abs(model.centre) + model.reach)
    return replace(model, low=low, high=high, error=error)


def _mapped(model: Model, product: Bilinear, exact: Model) -> Model:
    """The polynomial of a product with plain numbers, with no interval yet."""
    sizes = np.abs(exact.centre)
    return Model(
        centre=np.asarray(product(model.centre, exact.centre)),
        terms={key: product(plane, exact.centre) for key, plane in model.terms.items()},
        reach=product(model.reach, sizes),
        error=product(model.error, sizes),
        low=-np.inf,
        high=np.inf,
        may_be_nan=model.may_be_nan or exact.may_be_nan,
    )


def _product(left: Model, product: Bilinear, right: Model) -> Model:
    """(a + l + q + e)(b + m + p + f) keeps ab + a(m + p) + (l + q)b + lm. It has no interval yet."""
    left_centre, right_centre = np.abs(left.centre), np.abs(right.centre)
    (left_first, left_second), (right_first, right_second) = left.sizes, right.sizes
    left_reach, right_reach = left_first + left_second, right_first + right_second

    terms = merged(
        {key: product(left.centre, plane) for key, plane in right.terms.items()},
        {key: product(plane, right.centre) for key, plane in left.terms.items()},
        crossed(left.terms, right.terms, product),
    )
    reach = product(left_centre, right_reach) + product(left_reach, right_centre)
    reach = reach + product(left_first, right_first)
    higher_terms = product(left_first, right_second) + product(left_second, right_reach)
    from_left = product(left.error, right_centre + right_reach + right.error)
    from_right = product(left_centre + left_reach, right.error)
    return Model(
        centre=np.asarray(product(left.centre, right.centre)),
        terms=terms,
        reach=reach,
        error=higher_terms + from_left + from_right,
        low=-np.inf,
        high=np.inf,
        may_be_nan=left.may_be_nan or right.may_be_nan,
    )
