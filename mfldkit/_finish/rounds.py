"""One round of sliding Frank-Wolfe, as functions from one state to the next.

`descend` gives the candidates weight, refits all the weights, and slides the atoms to a local minimum.
`survey` then searches the score: its peaks above the level are the next candidates, and the highest one
gives the lower bound. The published method adds one atom in a round; this one adds all the peaks at once.

On many data the first rounds `renew` the atoms instead, and make no survey while that gains much.

Source: Denoyelle, Duval, Peyré and Soubies, "The Sliding Frank-Wolfe Algorithm and its Application to
Super-Resolution Microscopy", Inverse Problems, doi:10.1088/1361-6420/ab2a29.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from mfldkit._finish import renewal
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.certificate import Certificate, certificate_for
from mfldkit._finish.kinds import Kind
from mfldkit._finish.local import improved_locally, unsettled
from mfldkit._finish.merge import FIRST_MERGE_TOLERANCE, absorbed, merge_and_slide, paired
from mfldkit._finish.multiplicative import UNBALANCED, score_ratios
from mfldkit._finish.score import Score
from mfldkit._finish.search import search
from mfldkit._finish.slide import can_slide, has_few_unknowns, quasi_newton_slide, slide
from mfldkit._finish.unbounded import has_run_away
from mfldkit._finish.weights import fit_weights, with_candidates
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.logs import logger

MOST_CANDIDATES = 150  # in a round, unless there are more atoms: the weights' cost grows as its cube
_RESCUE_POINTS = 1000  # added to a start that is outside G's domain, such as a singular design

_WEIGHTS_SHARE = 1 / 100  # of tol: the weights' error must not be what keeps the gap open
_ROUGHEST_WEIGHTS = 1e-5  # the gap goes as the root of that error, so even a loose tol needs this
_SHARPENINGS = 3  # each about halves an atom's distance from its place
_WITHIN_REACH = 10  # times tol: a gap that the rest of a slide may close
_QUASI_NEWTON_STEPS = 30  # after a search: they cost about as much as it does

# No search is made while a renewal lowers the value by more than both of these.
_PAYING_SHARE = 0.2  # of tol: after such a gain the gap is all but sure to be open
_LEAST_PAYING_GAIN = 1e-3  # of the value: smaller gains need the peaks that only a search finds

_AVERAGE_SHARES = 0.6 ** np.arange(6)  # of the recent measures, the latest first

# A run has stalled if neither its value nor its gap has improved in this many rounds.
_PATIENCE = 5
_PATIENCE_WITHOUT_SLIDING = 30  # Frank-Wolfe alone converges slowly, and its gap is erratic
_NARROWER = 0.9  # of the best earlier gap
_GAIN_SHARE = 1 / 100  # of tol
_ROUNDING = 1e-14
_MOST_ROUNDS = 300  # so that every run ends


@dataclass(frozen=True, kw_only=True)
class RoundState:
    """Everything but the Generator that the next round depends on."""

    atoms: Atoms
    candidates: Array
    """The positions to offer weight to in the next round."""
    lower_bound: float = -math.inf
    is_proven: bool = False
    merge_tolerance: float = FIRST_MERGE_TOLERANCE
    recent_points: list[Array] = dataclasses.field(default_factory=list)
    recent_weights: list[Array] = dataclasses.field(default_factory=list)
    """The latest measures, the last one first. They are kept only while the atoms cannot slide."""
    values: list[float] = dataclasses.field(default_factory=list)
    gaps: list[float] = dataclasses.field(default_factory=list)
    """The value and the gap after each round so far."""


def begin(kind: Kind, points: Array, weights: Array | None, rng: np.random.Generator) -> RoundState:
    """The state from which to finish a cloud of particles, with or without their weights."""
    options = [] if weights is None else [kind.atoms(points, weights)]
    zero = kind.zero_measure()
    if zero is not None:
        options.append(zero)
    if not _any_finite(options) and len(points):
        options.append(equally_weighted(kind, points))
    if not _any_finite(options) and len(points):
        options.append(equally_weighted(kind, kind.guide.completed(points)))
    if not _any_finite(options):
        more = kind.manifold.probe(rng, _RESCUE_POINTS)
        options.append(equally_weighted(kind, kind.guide.completed(np.concatenate([points, more]))))
    if not _any_finite(options):
        raise ValueError(
            "the objective is not finite at any of the measures tried as a start; if its features are "
            "narrow, pass init with a position on each of them, or define the objective's starts"
        )
    best = min(options, key=lambda option: option.value)
    # If the zero measure is the best start, the particles are still the best candidates.
    return RoundState(atoms=best, candidates=points[:0] if len(best.points) else points)


def sharpened(kind: Kind, state: RoundState, rng: np.random.Generator) -> RoundState:
    """A start with an atom beside each atom of the optimum, from weights and quick searches alone.

    On a fine covering these cost less than the steps of Newton's method that they save.
    """
    for _ in range(_SHARPENINGS):
        atoms = fit_weights(kind, *with_candidates(state.atoms, state.candidates), _ROUGHEST_WEIGHTS)
        score = Score(kind, kind.linearised(atoms))
        peaks = search(score, rng, atoms.points, 1, roughly=True)
        candidates = peaks.points[peaks.scores > score.level][:MOST_CANDIDATES]
        state = dataclasses.replace(state, atoms=atoms, candidates=candidates)
        if not len(candidates) or is_out_of_time():
            break
    atoms = fit_weights(kind, *with_candidates(state.atoms, state.candidates), _ROUGHEST_WEIGHTS)
    return dataclasses.replace(state, atoms=paired(kind, atoms), candidates=atoms.points[:0])


def descend(kind: Kind, state: RoundState, tol: float, target: float = -math.inf) -> RoundState:
    """Insert the candidates, fit the weights and, where it applies, merge and slide."""
    points, weights = with_candidates(state.atoms, state.candidates)
    merge_tolerance = state.merge_tolerance

    def improve(kind: Kind, points: Array, weights: Array) -> Atoms:
        nonlocal merge_tolerance
        atoms, merge_tolerance = _improved(kind, points, weights, tol, target, merge_tolerance)
        return atoms

    local = None
    if state.gaps and can_slide(kind, state.atoms):
        local = improved_locally(kind, points, weights, unsettled(kind, points, weights, tol), improve)
    if local is None:
        atoms = improve(kind, points, weights)
    else:
        # One step of all the atoms passes the change on to those that were held.
        atoms = slide(kind, local, 1)
    if _is_nearly_done(kind, atoms, tol):
        atoms = slide(kind, atoms)
    return dataclasses.replace(state, atoms=atoms, candidates=points[:0], merge_tolerance=merge_tolerance)


def renew(
    kind: Kind, state: RoundState, tol: float, target: float, rng: np.random.Generator
) -> tuple[RoundState, bool]:
    """`descend` on many data, with random newcomers for candidates. Also return whether to do so again."""
    before = state.atoms
    if len(state.candidates):
        state = descend(kind, state, tol, target)
    atoms = state.atoms if state.gaps else renewal.warmed_up(kind, state.atoms, rng)
    if atoms.value <= target:
        return dataclasses.replace(state, atoms=atoms), False
    found = renewal.renewed(kind, atoms, rng, target)
    state = dataclasses.replace(state, atoms=found.atoms)
    if can_slide(kind, state.atoms) and state.atoms.value > target:
        state = descend(kind, state, tol)  # Newton's method ends what the other slide only approaches
    has_paid = kind.gap(before, state.atoms.value) > max(_PAYING_SHARE * tol, _LEAST_PAYING_GAIN)
    return state, has_paid and not found.is_stuck


def is_surveyed(kind: Kind, state: RoundState) -> bool:
    """Whether a search has left its mark: candidates, or a better bound than the one that needs none."""
    return bool(state.gaps) and (len(state.candidates) > 0 or state.lower_bound > kind.least_value)


def without_survey(kind: Kind, state: RoundState) -> RoundState:
    """End a round with the bound that needs no search."""
    return dataclasses.replace(
        state,
        lower_bound=kind.least_value,
        values=[*state.values, state.atoms.value],
        gaps=[*state.gaps, kind.gap(state.atoms, kind.least_value)],
    )


def survey(kind: Kind, state: RoundState, tol: float, rng: np.random.Generator) -> RoundState:
    """Search for the next candidates, which also gives the lower bound."""
    atoms = centre = state.atoms
    recent_points: list[Array] = []
    recent_weights: list[Array] = []
    if not (can_slide(kind, atoms) or _slides_without_newton(kind) or is_out_of_time()):
        # Without sliding, the first variation swings from round to round. That of an average of
        # recent measures gives better candidates and, like any other, a valid bound.
        recent_points = [atoms.points, *state.recent_points][: len(_AVERAGE_SHARES)]
        recent_weights = [atoms.weights, *state.recent_weights][: len(_AVERAGE_SHARES)]
        centre = _average(kind, recent_points, recent_weights)
    certificate = certificate_for(kind, atoms, centre, rng, tol)
    if certificate.is_cut_short:
        certificate = earlier_bound(state, certificate)
    gap = kind.gap(atoms, certificate.lower_bound)
    logger.debug(
        "round %d: %d atoms, value %.15g, bound %.15g, gap %.2e, %d candidates",
        *(len(state.gaps) + 1, len(atoms.points), atoms.value, certificate.lower_bound, gap),
        len(certificate.violators),
    )
    return dataclasses.replace(
        state,
        candidates=certificate.violators[: max(MOST_CANDIDATES, len(atoms.points))],
        # Only the latest estimate counts: the best of many would be the luckiest search's.
        lower_bound=certificate.lower_bound,
        is_proven=certificate.is_proven,
        recent_points=recent_points,
        recent_weights=recent_weights,
        values=[*state.values, atoms.value],
        gaps=[*state.gaps, gap],
    )


def centre_of(kind: Kind, state: RoundState) -> Atoms:
    """The measure whose first variation gave the last survey's bound."""
    if not state.recent_points:
        return state.atoms
    return _average(kind, state.recent_points, state.recent_weights)


def earlier_bound(state: RoundState, certificate: Certificate) -> Certificate:
    """A certificate whose search was cut short, with the last round's bound if that is better."""
    if not state.lower_bound > certificate.lower_bound:
        return certificate
    return dataclasses.replace(certificate, lower_bound=state.lower_bound, is_proven=state.is_proven)


def has_stalled(kind: Kind, state: RoundState, tol: float) -> bool:
    """Whether recent rounds have stopped lowering both the value and the gap."""
    patience = _PATIENCE_WITHOUT_SLIDING if state.recent_points else _PATIENCE
    if len(state.gaps) <= patience:
        return False
    gain = kind.gap(dataclasses.replace(state.atoms, value=state.values[-patience - 1]), state.atoms.value)
    recent_gap = min(state.gaps[-patience:])
    earlier_gap = min(state.gaps[:-patience])
    is_improving = recent_gap < _NARROWER * earlier_gap or gain > max(_GAIN_SHARE * tol, _ROUNDING)
    if is_improving and len(state.gaps) < _MOST_ROUNDS:
        return False
    logger.debug(
        "stall after %d rounds: the last %d gained %.2e of the value, and took the gap from %.2e to %.2e",
        *(len(state.gaps), patience, gain, earlier_gap, recent_gap),
    )
    return True


def _improved(
    kind: Kind, points: Array, weights: Array, tol: float, target: float, merge_tolerance: float
) -> tuple[Atoms, float]:
    """Fit the weights, then merge and slide. Also return the merge tolerance for the next round."""
    before = kind.value(kind.objective.restrict(points), weights) if kind.objective.is_smooth else math.inf
    accuracy = min(_WEIGHTS_SHARE * tol, _ROUGHEST_WEIGHTS)
    if _are_all_in_place(kind, Atoms(points, weights, before)):
        return _slid_by_quasi_newton(kind, Atoms(points, weights, before), accuracy, target), merge_tolerance
    atoms = fit_weights(kind, points, weights, accuracy)
    logger.debug(
        "weights: %d of %d positions keep any, value %.15g", len(atoms.points), len(points), atoms.value
    )
    if can_slide(kind, atoms) and not has_run_away(atoms):
        return merge_and_slide(kind, atoms, merge_tolerance, before)
    if len(atoms.points) and (renewal.can_renew(kind) or _slides_without_newton(kind)):
        atoms = _slid_by_quasi_newton(kind, atoms, accuracy, target)
    if weights.shape[1] > 1:
        # A vector weight turns by a second atom in the same place, which can now be taken in.
        fewer = absorbed(kind, atoms)
        if fewer.value <= atoms.value:
            atoms = fewer
    return atoms, merge_tolerance


def _are_all_in_place(kind: Kind, atoms: Atoms) -> bool:
    """Whether very many atoms have about the right weights. A fit would drop some that are needed later."""
    if not (atoms.weights.all() and math.isfinite(atoms.value)) or has_few_unknowns(kind, atoms):
        return False
    ratios = score_ratios(kind, kind.objective.restrict(atoms.points), atoms.weights)
    return _slides_without_newton(kind) and ratios is not None and ratios.max() <= UNBALANCED


def _slides_without_newton(kind: Kind) -> bool:
    return kind.objective.is_smooth and kind.has_uniform_price and kind.manifold.dim > 0


def _slid_by_quasi_newton(kind: Kind, atoms: Atoms, accuracy: float, target: float) -> Atoms:
    """The atoms after quasi-Newton steps, with the best weights there, if that is lower."""
    # Kinks stop the steps long before single precision does, but a smooth objective needs all its digits.
    sliding = kind if kind.objective.is_smooth else kind.approximate(-1)
    # A search that has no cheaper approximation to climb is worth a longer slide.
    n_steps = _QUASI_NEWTON_STEPS if kind.objective.approximations() else renewal.STEPS
    slid = quasi_newton_slide(sliding, atoms.points, atoms.weights, n_steps, target)
    if sliding is kind and slid.value <= target:
        return slid
    fitted = fit_weights(kind, slid.points, slid.weights, accuracy)
    logger.debug("quasi-Newton: %d atoms slid to the value %.15g", len(fitted.points), fitted.value)
    return fitted if fitted.value < atoms.value else atoms


def _is_nearly_done(kind: Kind, atoms: Atoms, tol: float) -> bool:
    """Whether a slide was cut short with the gap in reach, so that it should run on to its end."""
    if atoms.is_stationary or is_out_of_time() or not (kind.is_separable and can_slide(kind, atoms)):
        return False
    score = Score(kind, kind.linearised(atoms))
    peaks = score.known_peaks()
    return peaks is not None and bool(score.values(peaks).max() <= score.level * (1 + _WITHIN_REACH * tol))


def _average(kind: Kind, points: list[Array], weights: list[Array]) -> Atoms:
    shares = _AVERAGE_SHARES[: len(points)] / _AVERAGE_SHARES[: len(points)].sum()
    scaled = np.concatenate([share * each for share, each in zip(shares, weights, strict=True)])
    distinct, owners = np.unique(np.concatenate(points), axis=0, return_inverse=True)
    total = np.zeros((len(distinct), scaled.shape[1]))
    np.add.at(total, owners.ravel(), scaled)
    return kind.atoms(distinct, total)


def equally_weighted(kind: Kind, points: Array) -> Atoms:
    """The measure of total weight 1 in each channel that favours none of the points."""
    return kind.atoms(points, np.full((len(points), kind.objective.n_channels), 1 / len(points)))


def _any_finite(options: list[Atoms]) -> bool:
    return any(math.isfinite(option.value) for option in options)
