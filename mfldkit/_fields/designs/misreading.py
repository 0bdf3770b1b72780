"""Checks that a model and its space mean the same by x, from how the regressors answer to changes in x.

A table of candidate runs with no column names also reads as a range or some levels in each row. And a column
of dates or of numbers kept as text is a list of labels, of which x holds only the indices.
"""

import re
import textwrap
from collections.abc import Sequence

import numpy as np

from mfldkit._fields.designs.factors import Factors
from mfldkit._fields.designs.model import ModelRegressors
from mfldkit._fields.designs.spaces import RUNS_HINT, SpaceLike, columns_as_runs
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.warnings import warn

_N_POINTS = 30
_LIST_WIDTH = 120
# Dates, durations and numbers, with or without a unit, are all written with a digit first.
_QUANTITY = re.compile(r"\s*[-+]?\.?\d")


def check_reading(space: SpaceLike, factors: Factors, models: Sequence[ModelRegressors]) -> None:
    """Raise an error or warn if the models show that `space` was meant in another way than it was read."""
    n_columns = columns_as_runs(space)
    quantities = {
        column: labels
        for column, labels in factors.indexed_labels.items()
        # The index of two labels is a dummy variable.
        if len(labels) > 2 and labels.dtype == object and any(_QUANTITY.match(str(each)) for each in labels)
    }
    if not (n_columns or quantities):
        return
    probe = _ModelProbe(factors, models)
    for column, labels in quantities.items():
        if probe.computes_with_index(column):
            name = factors.names[column]
            raise ValueError(
                f"the factor {name} has text or dates, such as {labels[0]!r}, and model computes with their "
                f"indices in x[:, {column}] as if those were the values. Convert the factor to numbers, or "
                "else compare its labels or indices with =="
            )
    if not n_columns:
        return

    read = probe.read_among(np.arange(len(factors.names)))
    unread = [name for column, name in enumerate(factors.names) if column not in read]
    if unread:
        listed = textwrap.shorten(", ".join(unread), _LIST_WIDTH)
        message = f"space gives {len(space)} factors, one a row, but model never reads {listed}; {RUNS_HINT}"
        if hasattr(space, "ndim") and len(read) <= n_columns < len({str(row) for row in space}):
            raise ValueError(message)
        warn(message)


class _ModelProbe:
    """The models' regressors at a few points, for one prior sample each."""

    def __init__(self, factors: Factors, models: Sequence[ModelRegressors]) -> None:
        self._manifold = factors.manifold
        self._models = [model.of_samples(np.array([0])) for model in models]
        rng = np.random.default_rng(0)
        self._points = factors.manifold.probe(rng, _N_POINTS)
        self._others = factors.manifold.sample(rng, _N_POINTS)

    def read_among(self, columns: Array) -> list[int]:
        """Those of the `columns` whose values matter, by bisection, since a table may have many rows."""
        changed = self._points.copy()
        changed[:, columns] = self._others[:, columns]
        if not is_out_of_time() and self._agree(self._points, self._manifold.project(changed)):
            return []
        if len(columns) == 1:
            return [int(columns[0])]
        return [column for half in np.array_split(columns, 2) for column in self.read_among(half)]

    def computes_with_index(self, column: int) -> bool:
        """Whether two small shifts of an index differ. To a comparison or a look-up they are the same."""
        shift = np.eye(self._points.shape[1])[column]
        try:
            return not self._agree(self._points + shift / 8, self._points + shift / 4)
        except LookupError:  # the index is a key
            return False

    def _agree(self, points: Array, others: Array) -> bool:
        with np.errstate(all="ignore"):
            pairs = [(model(points.copy()), model(others.copy())) for model in self._models]
        return all(np.array_equal(np.array(a, float), np.array(b, float), equal_nan=True) for a, b in pairs)
