"""Orthogonal arrays as a start, since exchange seldom finds one of more than 16 runs.

For a prime number s of levels and sᵏ runs, the columns are the distinct linear forms on k digits modulo s, as
in the Rao-Hamming construction. Two levels and other multiples of 4 runs need a Hadamard matrix, which comes
from Paley's two constructions and from doubling.

Sources: Hedayat, Sloane and Stufken, "Orthogonal Arrays: Theory and Applications", 1999. Paley, "On
Orthogonal Matrices", 1933.
"""

import math

import numpy as np
from scipy.linalg import circulant, hadamard

from mfldkit._interfaces.manifold import Manifold
from mfldkit._support.checks import Array


def orthogonal_sheet(space: Manifold, support: Array, n_runs: int) -> Array | None:
    """Runs in which each pair of factors is balanced over its levels in `support`, if an array is known."""
    levels = [np.unique(column) for column in support.reshape(len(support), -1).T]
    n_levels = len(levels[0])
    if any(len(own) != n_levels for own in levels) or not _is_prime(n_levels):
        return None
    array = _linear_forms(n_levels, n_runs)
    if array is None and n_levels == 2 and (signs := _hadamard(n_runs)) is not None:
        array = (signs[:, 1:] != signs[:, :1]).astype(int)
    if array is None or array.shape[1] < len(levels):
        return None
    runs = np.column_stack([own[indices] for own, indices in zip(levels, array.T, strict=False)])
    return space.project(runs.reshape(n_runs, *support.shape[1:]))


def _linear_forms(n_levels: int, n_runs: int) -> Array | None:
    n_digits = round(math.log(n_runs, n_levels))
    if n_levels**n_digits != n_runs or not n_digits:
        return None
    digits = np.indices([n_levels] * n_digits).reshape(n_digits, -1).T
    leading = digits[np.arange(n_runs), (digits != 0).argmax(axis=1)]
    return np.asarray(digits @ digits[leading == 1].T % n_levels)


def _hadamard(order: int) -> Array | None:
    """A matrix of ±1 with orthogonal columns."""
    if order % 4:
        return None
    if _is_prime(order - 1):
        return np.asarray(np.eye(order) + _conference(order - 1))
    half = order // 2
    if half % 4 == 2 and _is_prime(half - 1):
        off_diagonal = np.kron(_conference(half - 1), hadamard(2))
        return np.asarray(off_diagonal + np.kron(np.eye(half), [[1, -1], [-1, -1]]))
    smaller = _hadamard(half)
    return None if smaller is None else np.kron(hadamard(2), smaller)


def _conference(prime: int) -> Array:
    """The quadratic characters of all differences modulo `prime`, with a border that makes it orthogonal."""
    characters = -np.ones(prime)
    characters[np.arange(prime) ** 2 % prime] = 1
    characters[0] = 0
    matrix = np.pad(circulant(characters), (1, 0), constant_values=1)
    matrix[:, 0] = characters[-1]
    matrix[0, 0] = 0
    return matrix


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
