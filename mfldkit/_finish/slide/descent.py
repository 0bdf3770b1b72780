"""The slide's loop: Levenberg-Marquardt steps until the value stops falling.

Each step builds a quadratic model, and raises the damping until a trial is no worse than the present measure.
Far from a minimum the model leaves out negative curvature, as Gauss-Newton does. Near one it is Newton's
own, and converges quadratically.

Source: the GNU Scientific Library's manual, "Nonlinear Least-Squares Fitting".
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mfldkit._finish.atoms import Atoms
from mfldkit._finish.kinds import Kind
from mfldkit._finish.slide import damping as rules
from mfldkit._finish.slide.model import model_at
from mfldkit._finish.slide.stepper import Stepper, Trial
from mfldkit._interfaces.restriction import Restriction
from mfldkit._interfaces.sums import terms_in
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.logs import logger
from mfldkit._support.rows import unit_rows

# A step on m unknowns costs m³ to factor its matrix, and m² for each number that an atom holds to form it.
MOST_UNKNOWNS = 2000
_MOST_OPERATIONS = 6e10
_MOST_DIFFERENCED = 300  # unknowns, where the objective has no `curvature` of its own

_MOST_STEPS = 40  # a slide that needs more is better served by a search for a missing atom

# A slide crawls if a gain is a small share of its whole fall, and yet not much less than the last gain.
_CRAWLING_SHARE = 0.01
_CRAWLING_RATE = 1 / 5
_NEAR_MINIMUM = 1e-2  # a gain below this share of the whole fall turns negative curvature on

_CONVERGING_RATE = 1 / 4  # below the value's rounding, predicted gains must fall this fast to be believed
_VANISHING = 1e-4  # of the value's rounding: gains go as the distance squared, so the atoms are now exact
# A small gain shows a minimum only if the damping was too small to be its cause.
_LIGHT_DAMPING = 1e-2
_NO_DAMPING = 1e-8


@dataclass(frozen=True)
class _Accepted:
    trial: Trial
    gain: float
    """The fall in value that the model predicted."""
    damping: Array
    """For the next step."""


def can_slide(kind: Kind, atoms: Atoms) -> bool:
    """Whether Newton's method applies, and is affordable."""
    objective, guide = kind.objective, kind.guide
    if not objective.is_smooth:
        return False
    if guide.has_sparse_matrices or has_few_unknowns(kind, atoms):
        return True
    if objective.approximations():  # its data are so many that even this look would be costly
        return False
    everyone = np.arange(len(atoms.points))
    gram = objective.restrict(atoms.points).gram(atoms.weights, everyone, unit_rows(atoms.weights))
    guide.has_sparse_matrices = not isinstance(gram, np.ndarray)
    return guide.has_sparse_matrices


def has_few_unknowns(kind: Kind, atoms: Atoms) -> bool:
    """Whether a dense matrix in all the weights and positions is affordable."""
    objective = kind.objective
    unknowns = atoms.weights.size + len(atoms.points) * kind.manifold.dim
    n_products = 1 if objective.is_quadratic else objective.n_channels  # a loss may couple the channels
    operations = unknowns**2 * n_products * objective.workspace(1)
    if unknowns > MOST_UNKNOWNS or operations > _MOST_OPERATIONS:
        return False
    if unknowns <= _MOST_DIFFERENCED or not kind.has_uniform_price:  # no other slide follows a price
        return True
    restrictions = (part.restrict(atoms.points[:1]) for _, part in terms_in(objective) if not part._is_linear)
    return all(type(each).curvature is not Restriction.curvature for each in restrictions)


def slide(
    kind: Kind,
    atoms: Atoms,
    max_steps: int = _MOST_STEPS,
    *,
    good: float = -math.inf,
    since: float | None = None,
    negligible: Callable[[float], float] | None = None,
) -> Atoms:
    """Descend to a local minimum, to machine precision. Atoms whose weight reaches zero are dropped.

    Args:
        kind: The problem.
        atoms: The start.
        max_steps: The most steps.
        good: Below this value the slide also ends once it crawls, which tends to mean a missing atom.
        since: The value from which the whole fall counts in judging a crawl; by default that of `atoms`.
        negligible: The gain at which to end, given the value.
    """
    start = atoms
    since = since or start.value
    damping = np.full(len(atoms.points), rules.FIRST_DAMPING)
    last_gain = math.inf
    exact = False
    ending = "the step limit"
    for _ in range(max_steps):
        if not (len(atoms.points) and math.isfinite(atoms.value)):
            ending = "nothing to move"
            break
        if is_out_of_time():
            ending = "the deadline"
            break
        magnitude = kind.objective.magnitude(atoms.value) + abs(kind.cost(atoms.points, atoms.weights))
        rounding = kind.objective.precision * magnitude
        stepper = Stepper(kind, model_at(kind, atoms), exact=exact)
        accepted = _accepted_step(stepper, damping, rounding, last_gain)
        if accepted is None:
            ending = "no step that gains"
            break

        trial, gain = accepted.trial, accepted.gain
        kept = trial.weights.any(axis=1)
        atoms = Atoms(trial.restriction.points[kept], trial.weights[kept], trial.value)
        damping = accepted.damping[kept]

        is_undamped = bool(damping.max(initial=0) < _NO_DAMPING)
        # Newton's next gain would be far below rounding, and seeing that is not worth a costly step.
        is_last = is_undamped and kind.guide.is_costly and abs(gain) < rounding / _VANISHING
        if is_last or abs(gain) < _VANISHING * rounding:
            atoms = dataclasses.replace(atoms, is_stationary=is_undamped)
            ending = "a vanishing gain"
            break
        if atoms.value < good and _CRAWLING_RATE * last_gain < gain < _CRAWLING_SHARE * (since - atoms.value):
            ending = "a crawl"
            break
        if negligible is not None and gain < negligible(atoms.value) and (damping < _LIGHT_DAMPING).all():
            ending = "a negligible gain"
            break
        exact = stepper.exact or gain < _NEAR_MINIMUM * (start.value - atoms.value)
        last_gain = gain
    logger.debug(
        "slide: %d atoms at %.15g to %d at %.15g, ended by %s, damping up to %.1e",
        *(len(start.points), start.value, len(atoms.points), atoms.value, ending, damping.max(initial=0)),
    )
    return atoms


def _accepted_step(stepper: Stepper, damping: Array, rounding: float, last_gain: float) -> _Accepted | None:
    """Raise the damping until a trial is no worse. Return None if nothing is left to gain."""
    while damping.max() < rules.MOST_DAMPING and not is_out_of_time():
        try:
            step = stepper.propose(damping)
        except np.linalg.LinAlgError:
            if stepper.exact:
                stepper.drop_negative_curvature()
            else:
                damping = rules.after_failed_factorisation(damping)
            continue

        gain = float(step.gains.sum())
        # Below the value's rounding only the model can tell progress, by gains that keep falling.
        is_converging = 0 < gain < _CONVERGING_RATE * last_gain
        if not math.isfinite(gain) or (abs(gain) < rounding and not is_converging):
            return None
        if gain < 0 and step.removed.any():
            damping = rules.after_costly_removal(stepper, step)
            continue

        # A gain too small to measure asks only that the value does not rise.
        trial = stepper.take(step, gain if gain > rounding else -rounding)
        is_no_worse = trial.value <= stepper.atoms.value + rounding
        if is_no_worse and gain < rounding:
            return _Accepted(trial, gain, rules.eased(step.damping))
        damping = rules.adapted(stepper, step, trial)
        if is_no_worse:
            return _Accepted(trial, gain, damping)
    return None
