"""The largest value that a Taylor model allows on its box.

For any α ≥ 0, the quadratic p(u) + Σ α_i (1 − u_i²) lies above p on [−1, 1]^d. If α makes it concave, its
tangent plane at any point lies above it too, and the plane's maximum is at a corner. The α are Lagrange's
multipliers at a local maximum of p, plus whatever concavity still lacks. So the bound is exact at a peak,
also on a face of the box.

Source: Adjiman, Dallwig, Floudas and Neumaier, "A global optimization method, αBB, for general
twice-differentiable constrained NLPs", part I, Comput. Chem. Eng. 22 (1998).
"""

import numpy as np

from mfldkit._enclosures.models import ROUNDING, UNDERFLOW, Model
from mfldkit._support.checks import Array

_SWEEPS = 3


def ceilings(model: Model, dim: int, enough: float) -> tuple[Array, Array]:
    """Bounds on N entries, (N,), which are crude if below `enough`, and the u, (N, dim), of each summit."""
    count = len(model.centre)
    bounds = np.nan_to_num(model.range[1], nan=np.inf, posinf=np.inf, neginf=np.inf)
    summits = np.zeros((count, dim))
    errors = np.broadcast_to(model.error, count)
    is_worthwhile = (bounds > enough) & (errors < np.inf)
    if not (model.terms and is_worthwhile.any()):
        return bounds, summits

    slopes, bends = np.zeros((count, dim)), np.zeros((count, dim, dim))
    for key, plane in model.terms.items():
        if len(key) == 1:
            slopes[:, key[0]] = plane
        else:
            bends[:, key[0], key[1]] = plane
    slopes, bends = slopes[is_worthwhile], bends[is_worthwhile]
    sizes = np.abs(slopes).sum(axis=1) + np.abs(bends).sum(axis=(1, 2)) + UNDERFLOW
    slopes /= sizes[:, None]
    bends = (bends + bends.swapaxes(1, 2)) / (2 * sizes[:, None, None])

    summits[is_worthwhile] = _climbed(slopes, bends, summits[is_worthwhile])
    rises = sizes * _largest_rise(slopes, bends, summits[is_worthwhile])
    centres, errors = model.centre[is_worthwhile], errors[is_worthwhile]
    rounding = ROUNDING * (np.abs(centres) + errors + dim**2 * sizes)
    bounds[is_worthwhile] = np.fmin(bounds[is_worthwhile], centres + rises + errors + rounding)
    return bounds, summits


def _climbed(slopes: Array, bends: Array, points: Array) -> Array:
    """Coordinate ascent on gᵀu + uᵀQu within the box."""
    points = points.copy()
    for axis in list(range(slopes.shape[1])) * _SWEEPS:
        points[:, axis] = 0.0
        pull = slopes[:, axis] + 2 * np.einsum("nj,nj->n", bends[:, axis], points)
        points[:, axis] = (pull / np.maximum(-2 * bends[:, axis, axis], UNDERFLOW)).clip(-1, 1)
    return points


def _largest_rise(slopes: Array, bends: Array, summits: Array) -> Array:
    """A bound on gᵀu + uᵀQu, whose coefficients' sizes add up to at most 1."""
    identity = np.eye(slopes.shape[1])
    gradients = slopes + 2 * np.einsum("nij,nj->ni", bends, summits)
    shifts = np.maximum(gradients * summits, 0) * (np.abs(summits) == 1) / 2
    lacking = np.linalg.eigvalsh(bends - shifts[:, None] * identity)[:, -1:]
    shifts += np.maximum(lacking, 0) + ROUNDING * len(identity)
    concave = bends - shifts[:, None] * identity

    def by_tangent(points: Array) -> Array:
        images = np.einsum("nij,nj->ni", concave, points)
        tilts = np.abs(slopes + 2 * images)
        return np.asarray((shifts - points * images + tilts).sum(axis=1))

    highest = np.linalg.solve(concave, -slopes[..., None] / 2)[..., 0].clip(-1, 1)
    return np.asarray(np.fmin(by_tangent(highest), by_tangent(_climbed(slopes, concave, summits))))
