"""Merging atoms that the objective can hardly tell apart.

Two atoms are alike if their correlation in G'' is near 1. Unlike a distance, that needs no length scale,
and it sees a model's symmetries. Two rules use that. `absorbed` leaves the heavier atom
where it is, so it suits aliases and any manifold, but its result may be worse until it has slid. `fused`
puts a pair at its centre of mass, and only where that lowers the value at once.

Weights that were fitted on fixed points bracket each true atom by several. `gathered` joins those, by the
shape of the score alone, so it also serves a linear objective, whose G'' is 0.
"""

import math

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from mfldkit._finish.atoms import Atoms
from mfldkit._finish.kinds import Kind
from mfldkit._finish.score import Score
from mfldkit._finish.slide import slide
from mfldkit._interfaces.manifold import Manifold, shortest_chords
from mfldkit._interfaces.restriction import Restriction
from mfldkit._linalg.matrices import Sparse, correlations, diagonal_blocks
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.logs import logger
from mfldkit._support.rows import row_dot, row_norms, row_scale, unit_rows

# A merge tolerance is how far below 1 a correlation may be.
FIRST_MERGE_TOLERANCE = 0.03  # Gaussian spots about a third of their width apart
_TIGHTENING = 10  # the tolerance falls by this each time that a merge costs more than sliding makes up
_CONVERGING = 1e-6  # atoms that a slide is still drawing onto one peak
_COINCIDENT = 1e-9  # atoms that differ by rounding alone
_FUSIBLE = 0.1  # loose, since every fusion is tested

_MOST_FUSING_PASSES = 4  # each halves a cluster, so up to sixteen atoms become one
_FEW_FUSIONS = 1 / 20  # for each atom: a pass with fewer is the last
_ROUNDING = 10  # times the objective's precision: a rise that does not count as one


def merge_and_slide(kind: Kind, atoms: Atoms, tolerance: float, before: float) -> tuple[Atoms, float]:
    """Merge as loosely as sliding can make up for. Return the atoms, and the tolerance that held.

    `before` is the value at the start of the round.
    """
    if is_out_of_time():
        return atoms, tolerance
    atoms = fused(kind, atoms)
    to_beat = atoms.value + _rounding(kind, atoms)
    while tolerance > _COINCIDENT and not is_out_of_time():
        fewer = absorbed(kind, atoms, tolerance)
        # What costs more than the round has gained is seldom made up, so it is not even tried.
        if fewer.value - to_beat <= before - atoms.value:
            slid = slide(kind, fewer, good=to_beat)
            if slid.value <= to_beat:
                break
        logger.debug("merge: %d atoms to %d did not pay", len(atoms.points), len(fewer.points))
        tolerance /= _TIGHTENING
    else:
        slid = slide(kind, atoms, good=to_beat)
    return _merged_again(kind, slid, tolerance, to_beat), tolerance


def _merged_again(kind: Kind, slid: Atoms, tolerance: float, since: float) -> Atoms:
    """Finish what a slide began: it draws atoms that share a peak together, but ever more slowly."""
    tolerances = [tolerance, _CONVERGING]
    if kind.objective.resolution is not None:
        # Of many narrow atoms some pair is always truly close, and `fused` tells such pairs apart.
        tolerances = [_CONVERGING]
    for attempt in tolerances:
        fewer = absorbed(kind, slid, attempt)
        if len(fewer.points) == len(slid.points):
            break
        fewer = slide(kind, fewer, good=slid.value, since=since)
        if fewer.value <= slid.value + _rounding(kind, slid):
            return fewer
    return slid


def absorbed(kind: Kind, atoms: Atoms, tolerance: float = _COINCIDENT) -> Atoms:
    """Give each atom's weight to a heavier one whose correlation with it exceeds 1 − tolerance."""
    count = len(atoms.points)
    if count < 2:
        return atoms
    alike, norms = similarities(kind.objective.restrict(atoms.points), atoms.weights, tolerance)
    if alike.nnz <= count:  # each is like itself alone
        return atoms
    weights = atoms.weights.copy()
    is_done = np.diff(alike.indptr) < 2
    heaviest_first = np.argsort(-row_norms(weights) * np.where(np.isfinite(norms), norms, 0))
    for taker in heaviest_first[~is_done[heaviest_first]]:
        if is_done[taker]:
            continue
        is_done[taker] = True
        givers = alike.indices[alike.indptr[taker] : alike.indptr[taker + 1]]
        givers = givers[~is_done[givers]]
        weights[taker] += kind.exchange_rates(norms[givers], norms[taker]) @ weights[givers]
        weights[givers] = 0
        is_done[givers] = True
    return kind.atoms(atoms.points, weights)


def fused(kind: Kind, atoms: Atoms) -> Atoms:
    """Replace close pairs by one atom at their centre of mass, wherever that alone lowers the value.

    So it does for two atoms on one peak of the score, and not for two with a dip between them.
    """
    if not _can_fuse(kind, atoms):
        return atoms
    for _ in range(_MOST_FUSING_PASSES):
        fewer = _fused_once(kind, atoms, counts_curvature=True)
        if fewer is None or not fewer.value <= atoms.value + _rounding(kind, atoms):
            break
        count = len(atoms.points)
        atoms = fewer
        if count - len(atoms.points) < _FEW_FUSIONS * count:
            break
    return atoms


def paired(kind: Kind, atoms: Atoms) -> Atoms:
    """Fuse the close pairs that share a peak of the score, even where only a slide can make up for it.

    A slide that is left to draw them together crawls.
    """
    fewer = _fused_once(kind, atoms, counts_curvature=False) if _can_fuse(kind, atoms) else None
    return fewer if fewer is not None and math.isfinite(fewer.value) else atoms


def gathered(kind: Kind, points: Array, weights: Array) -> tuple[Array, Array]:
    """Each group of atoms with no valley of the score between them as one atom, at its centre of mass.

    The `weights`, (k, 1), are optimal on these points.
    """
    score = Score(kind, kind.linearised(Atoms(points, weights, 0.0)))
    first, second = _neighbours(kind.manifold.normalized(), points, weights)
    between = _centres_of_mass(kind.manifold, points[first], points[second], np.full(len(first), 1 / 2))
    scores = score.values(np.concatenate([points, between]))
    is_joined = scores[len(points) :] > np.maximum(scores[first], scores[second])
    joins = _graph(len(points), first[is_joined], second[is_joined], np.ones(is_joined.sum()))
    n_groups, groups = connected_components(joins, connection="weak")
    is_member = groups == np.arange(n_groups)[:, None]
    totals = is_member @ weights
    leaders = points[is_member.argmax(axis=1)]
    offsets = shortest_chords(kind.manifold, leaders[groups], points)
    return kind.manifold.project(leaders + np.tensordot(is_member * weights.T / totals, offsets, 1)), totals


def _centres_of_mass(manifold: Manifold, points: Array, others: Array, shares: Array) -> Array:
    """Where each pair of atoms merges, if the other one has that share of their mass."""
    return manifold.project(points + row_scale(shares, shortest_chords(manifold, points, others)))


def similarities(restriction: Restriction, weights: Array, tolerance: float) -> tuple[Sparse, Array]:
    """The correlations in G'' that exceed 1 − tolerance, (k, k), and the norms of unit atoms, (k,)."""
    count, channels = weights.shape
    # Scalar atoms keep their signs, so that opposite ones never merge. Vectors all get one direction.
    directions = unit_rows(weights if channels == 1 else np.zeros_like(weights))
    similarity, norms = correlations(restriction.gram(weights, np.arange(count), directions))
    return sparse.csr_array(similarity * (similarity > 1 - tolerance)), norms


def _can_fuse(kind: Kind, atoms: Atoms) -> bool:
    return len(atoms.points) > 1 and kind.has_uniform_price


def _fused_once(kind: Kind, atoms: Atoms, *, counts_curvature: bool) -> Atoms | None:
    """The measure after every fusion that the value's quadratic or linear model favours; None if none."""
    left, right = _closest_pairs(kind.objective.restrict(atoms.points), atoms.weights)
    if not len(left):
        return None
    sizes = row_norms(atoms.weights)
    joint = atoms.weights[left] + atoms.weights[right]
    shares = sizes[right] / (sizes[left] + sizes[right])
    centres = _centres_of_mass(kind.manifold, atoms.points[left], atoms.points[right], shares)

    # A fusion changes three weights: it empties its pair, and fills their centre.
    points = np.concatenate([atoms.points, centres])
    weights = np.concatenate([atoms.weights, np.zeros_like(joint)])
    change = np.concatenate([-atoms.weights, joint])
    triples = np.stack([left, right, len(sizes) + np.arange(len(left))], axis=1)

    restriction = kind.objective.restrict(points)
    rises = row_dot(restriction.gradient(weights), change)[triples].sum(axis=1)
    if counts_curvature:
        gram = restriction.gram(weights, triples.ravel(), change[triples.ravel()])
        rises += diagonal_blocks(gram, 3).sum(axis=(1, 2)) / 2
    rises += kind.price(atoms).at(centres)[0] * (row_norms(joint) - sizes[left] - sizes[right])

    chosen = triples[rises < 0].ravel()
    if not len(chosen):
        return None
    weights[chosen] += change[chosen]
    return kind.atoms(points, weights)


def _closest_pairs(restriction: Restriction, weights: Array) -> tuple[Array, Array]:
    """Disjoint pairs of similar atoms, chosen greedily from the most similar down."""
    alike = similarities(restriction, weights, _FUSIBLE)[0].tocoo()
    order = np.argsort(-alike.data)
    taken: set[int] = set()
    pairs = []
    for left, right in zip(alike.row[order].tolist(), alike.col[order].tolist(), strict=True):
        if left < right and left not in taken and right not in taken:
            taken |= {left, right}
            pairs.append((left, right))
    table = np.array(pairs, dtype=np.intp).reshape(-1, 2)
    return table[:, 0], table[:, 1]


def _neighbours(manifold: Manifold, points: Array, weights: Array) -> tuple[Array, Array]:
    """The edges of the shortest tree through atoms of one sign. No third atom lies between their ends."""
    first, second = np.nonzero(np.triu(weights @ weights.T > 0, 1))
    # A length of 0 would mean no edge, and adding to them all leaves the tree as it is.
    lengths = 1 + manifold.distance(points[first], points[second]) / manifold.length_scale
    tree = minimum_spanning_tree(_graph(len(points), first, second, lengths), overwrite=True)
    return np.repeat(np.arange(len(points)), np.diff(tree.indptr)), tree.indices


def _graph(n_nodes: int, first: Array, second: Array, lengths: Array) -> sparse.csr_array:
    """The edges from `first`, which is sorted, to `second`. SciPy takes far longer to convert other forms."""
    starts = np.searchsorted(first, np.arange(n_nodes + 1))
    return sparse.csr_array((lengths, second.astype(np.int32), starts.astype(np.int32)), (n_nodes, n_nodes))


def _rounding(kind: Kind, atoms: Atoms) -> float:
    return _ROUNDING * kind.objective.precision * kind.objective.magnitude(atoms.value)
