"""The second derivatives of the slide's model: the objective's own, or else finite differences."""

from mfldkit._derivatives.hessians import differenced_hessians
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.dipoles import dipole_matrix
from mfldkit._finish.kinds import Kind
from mfldkit._interfaces.restriction import Restriction
from mfldkit._linalg.matrices import Matrix
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_norms, row_scale, unit_rows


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
    """`Restriction.curvature`, or else `dipole_matrix`."""
    own = restriction.curvature(atoms.weights, basis)
    return dipole_matrix(kind.objective, atoms, basis) if own is None else own
