"""The tables of atoms that the fits are made of."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfldkit._interfaces.manifold import Manifold
from mfldkit._support.checks import Array
from mfldkit._support.display import Displayed

# The source of an atom within this many standard errors of a bound may lie beyond it.
_BORDER_ERRORS = 3
# Shares of a coordinate's scale. However large its error, an atom deeper inside than the first is not on
# the border. One within the second is on it, up to rounding.
_WIDEST_BORDER = 0.01
_NARROWEST_BORDER = 1e-9
# A displayed table has no more rows than this, so later errors need no formatting.
_FORMATTED_ROWS = 20
# Standard errors and probabilities are displayed with two digits.
_ROUGH_COLUMN = re.compile(r"(_error|^false_alarm)(_\d+)?$")


def split_columns(name: str, values: Array) -> dict[str, Array]:
    """One column for each entry of a row: name_0, name_1, ..., or just the name."""
    flat = values.reshape(len(values), math.prod(values.shape[1:]))
    if flat.shape[1] == 1:
        return {name: flat[:, 0]}
    return {f"{name}_{index}": column for index, column in enumerate(flat.T)}


def is_near_bounds(manifold: Manifold, points: Array, errors: Array, border: Array | float) -> Array:
    """Whether each coordinate of each point, which has those standard errors, may lie beyond its bounds."""
    lower, upper, scale = manifold.coordinates()
    widths = np.minimum(_BORDER_ERRORS * errors, _WIDEST_BORDER * scale)
    widths = np.fmax(widths, border + _NARROWEST_BORDER * scale)  # this also replaces NaN
    distances = np.minimum(points - lower, upper - points)
    return (distances <= widths) & (scale > 0)


def _two_digits(errors: Array) -> list[str]:
    """Standard errors as they are displayed."""
    formatted = [f"{error:.2g}" for error in errors[:_FORMATTED_ROWS]]
    return formatted + [""] * (len(errors) - len(formatted))


@dataclass(frozen=True)
class Finding:
    """One way in which the data differ from atoms in plain noise."""

    kind: str
    """A short name, such as "outliers", "width" or "background"."""
    symptom: str
    """What the test saw."""
    cause: str
    """The likely cause."""
    remedy: str
    """What to do about it, or what was done."""
    is_mended: bool = False
    """Whether the fit has put it right by itself. Only the others give a warning."""

    def __str__(self) -> str:
        label = "Mended" if self.is_mended else "Remedy"
        return f"{self.symptom}. Likely cause: {self.cause}. {label}: {self.remedy}."


def finding_facts(findings: tuple[Finding, ...]) -> dict[str, str]:
    return {f"finding ({finding.kind})": str(finding) for finding in findings}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AtomTable(Displayed):
    """Refitted atoms, one a row."""

    positions: Array
    """(k, *point_shape); for an image, pixel coordinates in array-axis order."""
    amplitudes: Array
    """(k,) or (k, channels), free of the penalty's bias; for an image, the height of each spot."""
    position_errors: Array
    """Standard errors, in the shape of `positions`."""
    amplitude_errors: Array
    """Standard errors of |amplitudes|."""
    on_border: Array
    """Whether the atom is at the edge of the space searched, so that its source may lie outside."""
    unresolved: Array
    """Whether the data cannot tell the atom from a close neighbour, or it stands for a merged pair."""

    def __len__(self) -> int:
        return len(self.positions)

    def _quantities(self) -> dict[str, Array]:
        return {
            "position": self.positions,
            "amplitude": self.amplitudes,
            "position_error": self.position_errors,
            "amplitude_error": self.amplitude_errors,
        }

    def _columns(self) -> dict[str, Array]:
        columns: dict[str, Array] = {}
        for name, values in self._quantities().items():
            columns |= split_columns(name, values)
        return columns | {"on_border": self.on_border, "unresolved": self.unresolved}

    def _displayed_columns(self) -> dict[str, Array | list[str]]:
        columns = self._columns()
        return {
            name: _two_digits(values) if _ROUGH_COLUMN.search(name) else values
            for name, values in columns.items()
        }

    def to_frame(self) -> Any:
        """The table as a pandas DataFrame."""
        return data_frame(self._columns())


def data_frame(columns: dict[str, Array]) -> Any:
    """The columns as a pandas DataFrame."""
    try:
        import pandas
    except ImportError:
        raise ImportError('to_frame needs pandas: pip install "mfldkit[pandas]"') from None
    return pandas.DataFrame(columns)


class OnDemand:
    """A field of a table that, unless it is given, is computed when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, table: AtomTable, value: object) -> None:
        if value is not self:
            vars(table)[self._name] = value

    def __get__(self, table: Any, owner: type) -> Any:
        if table is None:
            return self
        if self._name not in vars(table):
            if table._deferred is None:
                raise AttributeError(self._name)
            vars(table).update(table._deferred(), _deferred=None)
        return vars(table)[self._name]
