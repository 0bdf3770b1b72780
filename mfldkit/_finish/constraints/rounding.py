"""What rounding hides of rows that nearly repeat each other, as moments about a far origin do.

The part of x² that is not a multiple of x is 12 digits below x² itself, on a space of unit size about 1e6.
While some digits of that part remain, the multipliers are large and show what its rounding is worth. Once
none remain, the row looks redundant, and only its size beside its variation gives it away.
"""

import numpy as np

from mfldkit._linalg.systems import triangular_factor
from mfldkit._model.constraint_rows import CLEARLY, ConstraintRows
from mfldkit._support.checks import Array

ADVICE = "state the rows about a centre within the space, as (x - c) ** 2 for x ** 2, and in double precision"


def drowned_rows(rows: ConstraintRows) -> Array:
    """Which rows have lost their own part to rounding, (m,)."""
    probes = rows.probes()
    shares = np.full((len(probes), 1), 1 / len(probes))
    table = rows.features.table(probes)
    table = (table - table.mean(axis=0)) / len(probes) ** 0.5
    variations = np.linalg.norm(table, axis=0)
    sizes = rows.term_sizes(probes, shares)[:, 0]
    roundings = rows.roundings(probes, shares)[:, 0]
    # A power's curvature over the space is about variation² / size.
    is_straight = (variations > CLEARLY * roundings) & (variations**2 < CLEARLY * roundings * sizes)
    if not is_straight.any():
        return is_straight
    own_parts = np.abs(triangular_factor(table).diagonal())
    # A row that repeats another exactly, as the two ends of a range do, has not even rounding of its own.
    return is_straight & (roundings / CLEARLY < own_parts) & (own_parts < CLEARLY * roundings)
