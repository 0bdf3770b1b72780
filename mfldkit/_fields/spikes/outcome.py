"""What a fit has to tell its caller, and the warnings that say it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from mfldkit._fields.spikes.arguments import SelectionRule
from mfldkit._fields.spikes.diagnostics.evidence import Survey
from mfldkit._fields.spikes.diagnostics.survey import survey_residual
from mfldkit._fields.spikes.penalty_path import RelaxedFit
from mfldkit._fields.spikes.regression import SpikeRegression
from mfldkit._fields.spikes.tables import Finding
from mfldkit._runs.solve import ConvergenceWarning
from mfldkit._support.deadline import is_out_of_time

OUT_OF_TIME = (
    "max_time ran out, so this is the best fit so far: atoms may be missing or false, and the residual "
    "was not tested"
)
_STALLED = (
    "the penalised problem stalled with a gap of {:.2g}. One cause is features in single precision, which "
    "JAX uses unless jax_enable_x64 is set"
)


class ResidualWarning(UserWarning):
    """A fit's residual does not look like the noise that it assumed. The fit's `findings` say why."""


@dataclass(frozen=True)
class Review:
    """The self-checks of one fit."""

    survey: Survey
    shortfalls: tuple[str, ...]
    """Each way in which the fit has not converged."""


def reviewed(selected: RelaxedFit, regression: SpikeRegression, rule: SelectionRule) -> Review:
    """Check the atoms `selected` for the user's `regression`."""
    result = selected.result
    failed_checks = tuple(getattr(result, "failed_checks", ()))
    if is_out_of_time():  # the residual of an unfinished fit says nothing about the data
        return Review({}, (OUT_OF_TIME, *failed_checks))
    survey = survey_residual(selected, rule, regression.sample_weight)
    if not (result.converged or failed_checks):
        return Review(survey, (_STALLED.format(result.gap),))
    return Review(survey, failed_checks)


def warn_caller(shortfalls: Sequence[str], findings: Sequence[Finding]) -> None:
    """Give at most one warning of each class. Only a public function may call this, for the line's sake."""
    if shortfalls:
        warnings.warn("; ".join(shortfalls), ConvergenceWarning, stacklevel=3)
    if findings:
        message = str(findings[0])
        if len(findings) > 1:
            message += " The fit's findings list more."
        warnings.warn(message, ResidualWarning, stacklevel=3)
