"""G'' along moves of the atoms, from `Restriction.gram` alone. A move is an atom's copy, less the atom."""

import numpy as np

from mfldkit._finish.atoms import Atoms
from mfldkit._interfaces.manifold import Manifold
from mfldkit._interfaces.objective import Objective
from mfldkit._support.checks import Array

# Of the width of a peak. It is long because a Gram matrix that may be inexact is differenced twice.
_DIPOLE_LENGTH = 1e-3
_AXES_ATOMS = 4  # each sees only some of the data, and is blind across the manifold


def dipole_matrix(objective: Objective, atoms: Atoms, tangents: Array) -> Array:
    """G'' between the changes of each atom's q weights and its moves along m `tangents`, (k, m, ...).

    The k (q + m) rows go atom by atom.
    """
    manifold = objective.manifold.normalized()
    count, channels = atoms.weights.shape
    n_moves = tangents.shape[1]
    length = _DIPOLE_LENGTH * (objective.resolution or manifold.length_scale)
    starts = np.repeat(atoms.points, n_moves, axis=0)
    moved = manifold.advance(starts, length * tangents.reshape(starts.shape))

    # G'' between unit weights in every channel on the atoms, and the atoms' own weights on the moved copies.
    points = np.concatenate([atoms.points, moved])
    weights = np.pad(atoms.weights, ((0, len(moved)), (0, 0)))
    copies = count + np.arange(len(moved)).reshape(count, n_moves)
    among = np.hstack([np.repeat(np.arange(count)[:, None], channels, axis=1), copies])
    units = np.broadcast_to(np.eye(channels), (count, channels, channels))
    directions = np.hstack([units, np.repeat(atoms.weights[:, None], n_moves, axis=1)])
    gram = objective.restrict(points).gram(weights, among.ravel(), directions.reshape(-1, channels))
    matrix = gram if isinstance(gram, np.ndarray) else gram.toarray()

    for _ in ("rows", "columns"):
        rows = matrix.reshape(count, channels + n_moves, len(matrix))
        dipoles = (rows[:, channels:] - atoms.weights[:, None] @ rows[:, :channels]) / length
        matrix = np.hstack([rows[:, :channels], dipoles]).reshape(matrix.shape).T
    return np.asarray(matrix)


def principal_axes(objective: Objective) -> tuple[Array, Array]:
    """How much G'' curves as a random atom moves along each of D axes, (D,), and those as columns, (D, D).

    The coordinates are the ambient ones, times the roots of `diagonal_metric`.
    """
    manifold = objective.manifold.normalized()
    points = objective.starts(np.random.default_rng(0), _AXES_ATOMS)
    units = np.sqrt(diagonal_metric(manifold, points[0])).ravel()
    moment = np.zeros((len(units), len(units)))
    for point, basis in zip(points, manifold.tangent_basis(points), strict=True):
        alone = Atoms(point[None], np.ones((1, objective.n_channels)), 0.0)
        block = dipole_matrix(objective, alone, basis[None])[-len(basis) :, -len(basis) :]
        tangents = basis.reshape(len(basis), -1) * units
        if np.isfinite(block).all():  # one atom alone may lie outside G's domain
            moment += tangents.T @ block @ tangents
    curvatures, axes = np.linalg.eigh(moment)
    return np.maximum(curvatures, 0), axes


def diagonal_metric(manifold: Manifold, point: Array) -> Array:
    """The squared length of each ambient axis at one point, in that point's shape."""
    axes = np.eye(point.size).reshape(-1, *point.shape)
    return manifold.inner(np.broadcast_to(point, axes.shape), axes, axes).reshape(point.shape)
