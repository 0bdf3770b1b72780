"""The checks that every result makes of itself, before it is called converged.

A bound rests on promises: G is convex, G' is its derivative, both are functions of the measure alone, G never
falls below `least_value`, and the search can reach every peak. Each check looks for a counterexample to one
of them, and says which. A check that passes proves nothing, but one that fails leaves no doubt.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from mfldkit._finish.atoms import Atoms
from mfldkit._finish.kinds import Kind, Linearisation
from mfldkit._finish.kinds.scale import terms_of
from mfldkit._finish.score import Score
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.rows import row_dot, row_norms, unit_rows

_ROUNDING = 1e3  # times the objective's precision: a discrepancy below this share of the terms is no evidence
_TOL_SHARE = 0.1  # nor is one that is too small to matter at this tol
_BATCH_TOLERANCE = 10  # times tol: G' varies this much between batches before the gap counts as unsupported

_OTHER_POINTS = 16  # that keep the atoms company in a second batch, and that carry the trial measures
_TRIAL_SHARES = (1e-4, 1e-2, 0.1, 0.4, 1.0)  # of the way from the result to another measure: near and far
_SHORTEST_CHORD = 0.1  # extending a shorter one would magnify its rounding
_REWEIGHING_STEPS = 0.1 ** np.arange(7) / 2  # relative changes of the atoms' weights

_NOT_CONVEX = (
    "either the objective is not convex in the measure, or its first variation is not its derivative "
    "(mfldkit.testing.check_objective tells which)"
)
NARROW_FEATURES = (
    "some features are too narrow for a search to find in this space; pass init with a position on each "
    "of them, define the objective's starts to return such positions, or search a smaller space"
)


def failed_checks(
    kind: Kind, smooth_kind: Kind, atoms: Atoms, lower_bound: float, tol: float, *, may_reweigh: bool = True
) -> tuple[str, ...]:
    """The reason to distrust `lower_bound`, in a tuple that is empty if none was found.

    `smooth_kind` is `kind`, unless G is not smooth in the measure and has an approximation that is.
    `may_reweigh` says whether other weights on the same atoms are feasible too.
    """
    if not math.isfinite(atoms.value):
        return ()
    return tuple(itertools.islice(_reasons(kind, smooth_kind, atoms, lower_bound, tol, may_reweigh), 1))


def _reasons(
    kind: Kind, smooth_kind: Kind, atoms: Atoms, lower_bound: float, tol: float, may_reweigh: bool
) -> Iterator[str]:
    """Reasons in order, from causes to symptoms. Only the first is computed."""
    scale = max(kind.gap_scale(atoms, lower_bound), kind.objective.magnitude(atoms.value))
    slack = max(_ROUNDING * kind.objective.precision, _TOL_SHARE * tol) * scale

    def is_evidence(excess: float) -> bool:
        """A value near zero may be a difference of large terms, and then has their rounding."""
        if not excess > slack:
            return False
        rounding = kind.objective.precision * terms_of(kind.objective, atoms).size
        return not excess <= rounding < math.inf

    least = kind.objective.least_value
    if least is not None:
        loss = atoms.value - kind.cost(atoms.points, atoms.weights)
        if is_evidence(least - loss):
            yield f"the objective fell to {loss:.6g}, below its least_value of {least:g}; correct that"

    if not is_out_of_time():
        tolerance = _BATCH_TOLERANCE * tol * scale
        tangent_slack = slack if smooth_kind.objective is kind.objective else None
        # A fault of the formulas shows on an approximation too, but so may that one's own rounding.
        cheap = smooth_kind.approximate(0)
        if cheap is smooth_kind or any(_faults_of_formulas(cheap, atoms, tolerance, tangent_slack)):
            yield from _faults_of_formulas(smooth_kind, atoms, tolerance, tangent_slack)

    may_be_beaten = smooth_kind.objective is kind.objective and may_reweigh and lower_bound > kind.least_value
    if may_be_beaten and not is_out_of_time():
        yield from _not_level(kind, atoms, min(lower_bound, atoms.value) - slack)

    if is_evidence(lower_bound - atoms.value):
        yield (
            f"the lower bound {lower_bound:.9g} is above the value {atoms.value:.9g}: the objective's "
            f"dual or lower_bound is wrong, or else {_NOT_CONVEX}"
        )
    has_searched = lower_bound > kind.least_value or smooth_kind.guide.evidence.basis is not None
    if has_searched and smooth_kind.guide.misses_features:
        yield NARROW_FEATURES


def _faults_of_formulas(kind: Kind, atoms: Atoms, tolerance: float, slack: float | None) -> Iterator[str]:
    """The checks of G and G' themselves. Without a `slack`, convexity is not checked."""
    linear = kind.linearised(kind.atoms(atoms.points, atoms.weights))
    others = kind.manifold.sample(np.random.default_rng(0), _OTHER_POINTS)
    if not math.isfinite(linear.loss):
        return
    yield from _batch_dependence(kind, linear, others, tolerance)
    if slack is not None:
        yield from _below_tangent(kind, linear, others, slack)


def _batch_dependence(kind: Kind, linear: Linearisation, others: Array, tolerance: float) -> Iterator[str]:
    """The weights were fitted to G' at the atoms as one batch, and the search saw it in other batches."""
    atoms = linear.atoms
    if not len(atoms.points):
        return
    alone = kind.objective.restrict(atoms.points).gradient(atoms.weights)
    in_company = linear.variation.values(np.concatenate([others, atoms.points]))
    sizes = row_norms(atoms.weights)
    difference = float(sizes @ row_norms(in_company[len(others) :] - alone))
    rounding = _ROUNDING * kind.objective.precision * float(sizes.sum() * np.abs(in_company).max())
    if (
        difference > tolerance + rounding
    ):  # at an exact fit G' is zero everywhere, and shows no size of its own
        rounding += kind.objective.precision * terms_of(kind.objective, atoms).second_order
    if difference > tolerance + rounding:
        share = difference / (float(sizes @ row_norms(alone)) or difference)
        yield (
            f"G' at the atoms changed by {share:.1e} of "
            "its size when they were evaluated beside other points: the function is noisy, or a row depends "
            "on the rest of its batch; compute it more accurately (for solve_ivp, lower rtol and atol)"
        )


def _below_tangent(kind: Kind, linear: Linearisation, others: Array, slack: float) -> Iterator[str]:
    """Along any line, a convex G lies above its tangent and above the extension of each chord."""
    atoms = linear.atoms
    restriction = kind.objective.restrict(np.concatenate([atoms.points, others]))
    here = np.pad(atoms.weights, ((0, len(others)), (0, 0)))
    gradient = restriction.gradient(here)
    for goal in _trial_measures(kind, here, len(others), atoms.value):
        slope = float(np.vdot(gradient, goal - here))
        terms = float(np.abs(gradient * (goal - here)).sum())
        last_share, last_value = 0.0, linear.loss
        for share in _TRIAL_SHARES:
            value = restriction.value(here + share * (goal - here))
            if not math.isfinite(value):
                break
            shortfall = last_value + (share - last_share) * slope - value
            rounding = _ROUNDING * kind.objective.precision * (share * terms + abs(value))
            if shortfall > slack + rounding:
                yield f"another measure lies {shortfall:.2g} below a tangent or a chord of G: {_NOT_CONVEX}"
            if is_out_of_time():
                return
            if share >= _SHORTEST_CHORD:
                slope = (value - last_value) / (share - last_share)
            last_share, last_value = share, value


def _trial_measures(kind: Kind, here: Array, n_others: int, value: float) -> Iterator[Array]:
    """Feasible weights: none, double, or as much on the other points, on one of them, or on one atom."""
    totals = [row_norms(here).sum()]
    if kind.penalty is not None and here.any():
        yield from (0 * here, 2 * here)
    elif kind.penalty is not None:  # no atoms give a size, so it is about that which costs the whole value
        most = (kind.objective.magnitude(value) / kind.penalty.strength) ** (1 / kind.penalty.power)
        totals = [most] if kind.nonnegative else [most, -most]
    directions = unit_rows(here)
    for total, chosen in itertools.product(totals, (slice(-n_others, None), slice(-1, None), slice(0, 1))):
        goal = np.zeros_like(here)
        goal[chosen] = directions[chosen] * total / len(goal[chosen])
        yield goal


def _not_level(kind: Kind, atoms: Atoms, claimed: float) -> Iterator[str]:
    """At an optimum the atoms all score the level. If they do not, reweighing them may beat the bound."""
    if not len(atoms.points):
        return
    restriction = kind.objective.restrict(atoms.points)
    sizes = row_norms(atoms.weights)
    prices = kind.price(atoms).at(atoms.points)[0]
    along_weights = row_dot(restriction.gradient(atoms.weights), unit_rows(atoms.weights))
    slopes = kind.reduced_slopes(along_weights + prices, sizes)
    if not slopes.any():
        return
    direction = -slopes / np.abs(slopes).max()
    for step in _REWEIGHING_STEPS:
        # By convexity the value falls no faster than its slope, so a sound result needs no trial at all.
        if not atoms.value + step * float((sizes * slopes) @ direction) < claimed:
            return
        value = kind.value(restriction, kind.feasible(atoms.weights * (1 + step * direction)[:, None]))
        if value < claimed:
            scores = Score(kind, kind.linearised(atoms)).values(atoms.points)
            yield (
                f"G' is not level on the atoms (they score {scores.min():.6g} to {scores.max():.6g}), and "
                "other weights beat the lower bound: the objective's peaks, supremum or dual is wrong, "
                "or its values are noisy"
            )
