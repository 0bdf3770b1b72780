"""Whether a problem has no minimum, because its value falls for ever along the ray through some measure.

Only the plain penalty allows that: it grows no faster than a linear objective can fall.
"""

import contextlib

from mfldkit._finish.atoms import Atoms
from mfldkit._finish.kinds import Kind
from mfldkit._model.constraint_rows import ConstraintRows
from mfldkit._support.rows import row_norms

# Two sizes of the largest weight, beyond any units, whose squares are still finite.
_FAR = 1e60
_FURTHER = 1e120


def has_run_away(atoms: Atoms) -> bool:
    """Whether the weights are beyond any units, so that further steps would only overflow."""
    return bool(abs(atoms.weights).max(initial=0.0) > _FAR)


def require_bounded(kind: Kind, rows: ConstraintRows | None, atoms: Atoms) -> None:
    """Raise a `ValueError` if huge multiples of `atoms` are feasible, and their value falls in proportion."""
    penalty = kind.penalty
    if penalty is None or penalty.power != 1 or kind.objective.least_value is not None:
        return
    if not (len(atoms.points) and atoms.value < 0):
        return
    direction = atoms.weights / abs(atoms.weights).max()
    if rows is not None and not rows.are_met(atoms.points, _FAR * direction):
        return
    far = further = 0.0
    with contextlib.suppress(ArithmeticError, ValueError):  # a loss need not be defined so far out
        far = kind.atoms(atoms.points, _FAR * direction).value / _FAR
        further = kind.atoms(atoms.points, _FURTHER * direction).value / _FURTHER
    rounding = kind.objective.precision**0.5 * penalty.strength * row_norms(direction).sum()
    if max(far, further) < -rounding:
        raise ValueError(
            f"the problem is unbounded: as the weights grow, the objective falls faster than {penalty!r} "
            "rises; raise its strength, use SquaredTV, or limit the measure by constraints"
        )
