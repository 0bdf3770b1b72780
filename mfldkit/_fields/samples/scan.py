"""The scan for the user's atoms: a table of random ones, so many that any other atom is like one of them.

The table doubles until it covers the atoms that are drawn next. That asks nothing of the manifold's shape,
and the same correlations give its size in atoms, which sets the false-alarm level: if atoms δ apart have the
correlation exp(−δ²/2), its mean fourth power between random atoms is (π/2)^(dim/2) / volume.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from mfldkit._derivatives.functions import NotFiniteError
from mfldkit._inference.dense.losses import Expansion
from mfldkit._inference.dense.model import ScanPeaks
from mfldkit._inference.dense.solution import TINY
from mfldkit._inference.protocol import CLOSE_CORRELATION
from mfldkit._interfaces.covering import blocks_of
from mfldkit._interfaces.manifold import Manifold
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

_TESTED_ATOMS = 32
_PROBE_STRIDE = 4
# The table covers an atom if it has one with this squared correlation, and may leave so few of the tests'
# atoms out.
# A fit tries every peak that promises half of what it needs.
_COVERED = 0.6
_MOST_UNCOVERED = 3
# Beyond these limits, 250 MB and about a second, the table stays as coarse as it is.
_MOST_NUMBERS = 6e7
_MOST_ATOMS = 1 << 15
_NEIGHBOURS_PER_AXIS = 4


class AtomScan:
    """Atoms at M points, less their background and scaled to one norm, in single precision."""

    def __init__(
        self, atoms_at: Callable[[Array], Array], manifold: Manifold, background: Array, weights: Array
    ) -> None:
        """`atoms_at` gives parts (M, P, n). The `background`, (m, n), is taken out under `weights`, (n,)."""
        self._atoms_at = atoms_at
        self._roots = np.sqrt(weights / weights.max())
        self._background = np.linalg.qr((background * self._roots).T).Q.T if len(background) else background
        self._manifold = manifold
        rng = np.random.default_rng(0)
        points, table = self._drawn(rng, _TESTED_ATOMS)
        while True:
            more_points, more = self._drawn(rng, len(points))
            squares = _squared_correlations(more[:_TESTED_ATOMS], table)
            points, table = np.concatenate([points, more_points]), np.concatenate([table, more])
            # An atom that the samples do not see needs no cover.
            is_seen = more[:_TESTED_ATOMS].any(axis=(1, 2))
            cover = np.sort(np.where(is_seen, squares.max(axis=1), 1))[_MOST_UNCOVERED]
            is_full = 2 * table.size > _MOST_NUMBERS or len(table) >= _MOST_ATOMS
            if cover > _COVERED or is_full or is_out_of_time():
                break
        self.has_holes = bool(cover < CLOSE_CORRELATION**2)
        """Whether even a strong atom could lie between those of the table, which a limit has kept small."""
        self._points = points
        self._table = table

        overlaps = np.maximum(np.mean(squares**2, axis=1), 1 / len(table))[is_seen]
        volume = float(np.mean(1 / overlaps)) if len(overlaps) else 1.0
        self.extents = np.full(manifold.dim, math.sqrt(math.pi / 2) * volume ** (1 / max(manifold.dim, 1)))
        """The manifold's length along each axis, in atoms' widths."""
        self._neighbours = self._nearest()

    def _drawn(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Even samples, and among them some probes, which also reach faces and corners."""
        points = self._manifold.sample(rng, count)
        points[::_PROBE_STRIDE] = self._manifold.probe(rng, count // _PROBE_STRIDE)
        blocks = blocks_of(count, len(self._roots))
        return points, np.concatenate([self._standardised(points, block) for block in blocks])

    def _standardised(self, points: Array, block: slice) -> Array:
        atoms = self._atoms_at(points[block]) * self._roots
        if len(self._background):
            atoms -= atoms @ self._background.T @ self._background
        squares = np.einsum("mpn,mpn->m", atoms, atoms)
        broken = np.flatnonzero(~np.isfinite(squares))
        # A probe may be a round point, such as 0 for sin(x) / x. An even sample never is.
        for index in broken[(block.start + broken) % _PROBE_STRIDE > 0]:
            raise NotFiniteError(f"features is not finite at the point {points[block][index].tolist()}")
        atoms[broken] = squares[broken] = 0
        atoms *= np.sqrt(atoms.shape[1] / (squares + TINY))[:, None, None]
        return atoms.astype(np.float32)

    def _nearest(self) -> Array:
        """The indices of the points around each, (M, some). Those of another level are far away."""
        scale = self._manifold.coordinates().scale.ravel()
        flat = self._points.reshape(len(self._points), -1) / np.where(scale > 0, scale, 1 / len(self._points))
        count = min(_NEIGHBOURS_PER_AXIS * self._manifold.dim + 2, len(flat))
        return np.asarray(KDTree(flat).query(flat, count)[1])

    def peaks(self, expansion: Expansion, *, nonnegative: bool) -> ScanPeaks:
        """The local maxima of ⟨atom, pulls⟩² / 2 atom H atomᵀ."""
        count, parts, length = self._table.shape
        inverse_roots = np.divide(1, self._roots, out=np.zeros(length), where=self._roots > 0)
        pulls = expansion.pulls * inverse_roots
        size = np.abs(pulls).max() or 1.0
        correlations = (self._table.reshape(-1, length) @ (pulls.T / size).astype(np.float32)).astype(float)
        if nonnegative:
            correlations = np.maximum(correlations, 0)
        diagonal = expansion.weigh(np.ones((1, 1, length))).mean(axis=(0, 1)) * inverse_roots**2
        curvatures = top = diagonal.max()
        if np.ptp(diagonal[self._roots > 0]) > _COVERED * diagonal.mean():  # so the norms have changed
            shares = (diagonal / top).astype(np.float32)
            curvatures = (
                top * np.einsum("mpn,mpn,n->m", self._table, self._table, shares).astype(float) / parts
            )
        falls = size**2 * (correlations**2).reshape(count, -1).sum(axis=1) / (2 * curvatures + TINY)

        found = np.flatnonzero((falls >= falls[self._neighbours].max(axis=1)) & (falls > 0))
        # Probes repeat the corners, and a finite space all its points.
        found = found[np.unique(-falls[found], return_index=True)[1]]
        return ScanPeaks(self._points[found], falls[found])


def _squared_correlations(probes: Array, table: Array) -> Array:
    """Between standardised atoms, whatever their weights, (probes, M)."""
    count, parts, length = probes.shape
    products = probes.reshape(-1, length) @ table.reshape(-1, length).T
    return np.asarray((products**2).reshape(count, parts, len(table), parts).sum(axis=(1, 3)) / parts)
