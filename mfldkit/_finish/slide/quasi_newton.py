"""A slide by preconditioned L-BFGS steps, for many data or many unknowns.

Newton's matrix then costs hundreds of gradients, and each datum's kink is too slight to stop a line search.
Secants are kept in the unknowns over the roots of their atoms' sizes, where the curvature changes least as
an atom grows or shrinks. Old steps are carried along the manifold as they are, and only the final direction
is made tangent.

Source: Nocedal and Wright, "Numerical Optimization", second edition, sections 3.5 and 7.2.
"""

import math

import numpy as np

from mfldkit._finish.atoms import Atoms
from mfldkit._finish.kinds import Kind
from mfldkit._finish.slide.preconditioners import current_preconditioner, lasting_preconditioner
from mfldkit._finish.slide.unknowns import Evaluated, SlideUnknowns
from mfldkit._linalg.secants import Secants
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

_STEPS_PER_PRECONDITIONER = 14  # one costs a few steps, and ages slowly
_FIRST_LENGTH = 0.1  # of the preconditioned gradient, which knows nothing of the kinks

_SUFFICIENT_FALL = 1e-4  # of the predicted one: Armijo's customary constant
_SHORTENING = (0.1, 0.5)  # the usual limits on what a parabola may do to a step that failed
_MOST_TRIALS = 6


def quasi_newton_slide(
    kind: Kind, points: Array, weights: Array, n_steps: int, target: float = -math.inf
) -> Atoms:
    """The measure after `n_steps`, or sooner if it reaches `target` or no step gains. No weight may be 0."""
    unknowns = SlideUnknowns(kind, points)
    here = unknowns.evaluated(points, weights)
    secants = Secants()
    precondition = None
    for taken in range(n_steps):
        if not target < here.atoms.value < math.inf or is_out_of_time():
            break
        if taken % _STEPS_PER_PRECONDITIONER == 0:
            precondition = current_preconditioner(unknowns, here) or precondition
        precondition = precondition or lasting_preconditioner(unknowns, here)
        roots = here.roots
        slope = roots * here.slope
        found = _line_search(unknowns, here, -roots * secants.solve(slope, precondition)) if secants else None
        if found is None:
            secants.clear()
            found = _line_search(unknowns, here, -_FIRST_LENGTH * roots * precondition(slope))
        if found is None:
            break
        there, step = found
        between = np.sqrt(roots * there.roots)
        secants.add(step / between, between * (there.slope - here.slope))
        here = there
    return here.atoms


def _line_search(
    unknowns: SlideUnknowns, here: Evaluated, direction: Array
) -> tuple[Evaluated, Array] | None:
    """The first point along `direction` that is enough lower, with the step to it."""
    length = 1.0
    for _ in range(_MOST_TRIALS):
        if is_out_of_time():
            break
        points, weights, step = unknowns.moved(here, length * direction)
        predicted = -float(here.slope @ step)
        shortening = _SHORTENING[0]
        if predicted > 0:
            there = unknowns.evaluated(points, weights)
            fall = here.atoms.value - there.atoms.value
            if fall > _SUFFICIENT_FALL * predicted:
                return there, step
            if math.isfinite(fall):
                shortening = float(np.clip(predicted / (2 * (predicted - fall)), *_SHORTENING))
        length *= shortening
    return None
