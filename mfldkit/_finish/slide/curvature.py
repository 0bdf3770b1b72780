"""The second derivatives of the slide's model: the objective's own, or else finite differences."""

import numpy as np

from mfldkit._derivatives.hessians import differenced_hessians
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.kinds import Kind
from mfldkit._interfaces.restriction import Restriction
from mfldkit._linalg.matrices import Matrix
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_norms, row_scale, unit_rows

# Of the width of a peak. It is long because a Gram matrix that may be inexact is differenced twice.
_DIPOLE_LENGTH = 1e-3


def position_hessians(
    kind: Kind, restriction: Restriction, atoms: Atoms, basis: Array, magnitudes: Array
) -> tuple[Array, Array | None]:
    """The second derivatives of ⟨a, G'(w)⟩ + |a| price(w) for each atom, with G' held fixed.

    Return those in (w, w), (k, dim, dim), and for vector weights those in (w, a), (k, dim, q). Differences
    need the `magnitudes` of the terms, (k,).
    """
    weights = atoms.weights
    variation = restriction.variation(weights)
    is_scalar = weights.shape[1] == 1
    if is_scalar and kind.has_uniform_price:
        exact = variation.hessian(atoms.points, weights, basis)
        if exact is not None:
            return exact, None
    price = kind.price(atoms)
    sizes = row_norms(weights)
    directions = unit_rows(weights)

    def slopes_at(moved: Array, owners: Array) -> tuple[Array, Array]:
        """The derivatives in a and in w, were the atoms `owners` at the positions `moved`."""
        values, pullback = variation.evaluate(moved)
        prices, price_gradients = price.at(moved)
        by_position = pullback(weights[owners])
        if price_gradients is not None:
            by_position = by_position + row_scale(sizes[owners], price_gradients)
        return values + prices[:, None] * directions[owners], by_position

    precision = kind.objective.precision
    hessians, mixed = differenced_hessians(
        slopes_at, kind.manifold, atoms.points, basis, magnitudes, precision
    )
    return hessians, None if is_scalar else mixed


def gauss_newton_matrix(kind: Kind, restriction: Restriction, atoms: Atoms, basis: Array) -> Matrix:
    """`Restriction.curvature`. By default each move is a dipole: an atom moved a little, less the atom."""
    own = restriction.curvature(atoms.weights, basis)
    if own is not None:
        return own
    count, channels = atoms.weights.shape
    dim = basis.shape[1]
    length = _DIPOLE_LENGTH * (kind.objective.resolution or kind.manifold.length_scale)
    tangents = length * basis.reshape(count * dim, *basis.shape[2:])
    moved = kind.manifold.advance(np.repeat(atoms.points, dim, axis=0), tangents)

    # G'' between unit weights, in every channel, on the atoms and on their moved copies.
    points = np.concatenate([atoms.points, moved])
    weights = np.concatenate([atoms.weights, np.zeros((len(moved), channels))])
    among = np.repeat(np.arange(len(points)), channels)
    gram = kind.objective.restrict(points).gram(weights, among, np.tile(np.eye(channels), (len(points), 1)))

    # What each unknown adds to those weights.
    changes = np.zeros((count, channels + dim, len(points), channels))
    for atom in range(count):
        changes[atom, :channels, atom] = np.eye(channels)
        rate = atoms.weights[atom] / length
        for axis in range(dim):
            changes[atom, channels + axis, count + atom * dim + axis] = rate
            changes[atom, channels + axis, atom] = -rate
    if not isinstance(gram, np.ndarray):
        gram = gram.toarray()
    flat = changes.reshape(count * (channels + dim), -1)
    return flat @ gram @ flat.T
