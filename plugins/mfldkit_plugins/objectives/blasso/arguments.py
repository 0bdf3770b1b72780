"""The checks of the objective's arguments that need no manifold."""

import numpy as np
from numpy.typing import ArrayLike

from mfldkit.interfaces import Array, on_host, real_array
from mfldkit_plugins.objectives.blasso.background import orthonormal_columns

_NARROWEST_BLUR = 0.2  # in pixels: a narrower spot all but vanishes when it lies between two pixels


def check_choice(name: str, value: object, choices: tuple[str, str], *, optional: bool) -> None:
    """Raise unless `value` is one of the two `choices`, or is None and `optional`."""
    if value is None and optional:
        return
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {choices[0]!r} or {choices[1]!r}, got {value!r}")


def check_atoms(features: object, operator: str | None, sigma: object, t: object, normalize: bool) -> None:
    """Raise unless the arguments describe exactly one kind of atom."""
    if (features is None) == (operator is None):
        raise ValueError("blasso needs either features or operator, and not both")
    if features is not None and not callable(features):
        raise TypeError(f"features must be callable, got {features!r}")
    if (sigma is not None) != (operator == "gaussian"):
        raise ValueError('sigma goes with operator="gaussian", which needs it')
    if t is not None and operator != "fourier":
        raise ValueError('t goes with operator="fourier"')
    if normalize and features is None:
        raise ValueError("normalize goes with features")


def blur_widths(sigma: ArrayLike | None) -> Array:
    """A copy of `sigma`, () or (D,)."""
    widths = real_array("sigma", sigma, ndim=(0, 1)).copy()
    if widths.size == 0 or widths.min() < _NARROWEST_BLUR:
        raise ValueError(f"sigma must be at least {_NARROWEST_BLUR} pixels, got {sigma!s}")
    return widths


def sample_times(t: ArrayLike | None, count: int) -> Array:
    """A copy of the `count` times, (count, D); 0, 1, 2, ... if `t` is None."""
    if t is None:
        t = np.arange(count)
    times = real_array("t", t, ndim=(1, 2))
    if len(times) != count:
        raise ValueError(f"t has {len(times)} entries, but y has {count}")
    return times.reshape(count, -1).copy()


def own_background(background: ArrayLike | None) -> Array | str | None:
    """The background's name, or a copy of its columns."""
    if background is None or isinstance(background, str):
        return background
    columns = on_host(background)
    if np.iscomplexobj(columns):
        parts = np.asarray(columns)
        return real_array("background", parts.real) + 1j * real_array("background", parts.imag)
    return real_array("background", columns).copy()


def background_columns(background: Array | str | None, sites: Array, shape: tuple[int, ...]) -> Array:
    """The unpenalised columns, (samples, m), for samples of that `shape` at `sites`, (samples, d)."""
    count = len(sites)
    if background is None:
        return np.zeros((count, 0))
    if isinstance(background, str):
        if background == "constant":
            return np.ones((count, 1))
        if background == "linear":
            return np.c_[np.ones(count), sites]
        raise ValueError(f'background must be "constant", "linear", None or columns, got {background!r}')
    column_shapes = (shape, (count,))
    given = background.shape
    if given not in column_shapes and given[:-1] not in column_shapes:
        raise ValueError(f"background must have a row for each of {count} samples, got shape {given}")
    return background.reshape(count, background.size // count)


def image_columns(background: ArrayLike | None, sides: tuple[int, ...]) -> tuple[Array, Array]:
    """`orthonormal_columns` of the `background` that a user gave for an image with those sides."""
    sites = np.indices(sides).reshape(len(sides), -1).T
    columns = background_columns(own_background(background), sites, sides)
    if np.iscomplexobj(columns):
        raise TypeError("background must be real numbers for an image")
    return orthonormal_columns(columns)
