"""What a fit has to tell its caller, and the warnings that say it."""

from collections.abc import Sequence
from dataclasses import dataclass

from mfldkit._inference.residuals.evidence import Survey
from mfldkit._inference.tables import Finding
from mfldkit._runs.solve import ConvergenceWarning
from mfldkit._support.warnings import warn

OUT_OF_TIME = (
    "max_time ran out, so this is the best fit so far: atoms may be missing or false, and the residual "
    "was not tested"
)


class ResidualWarning(UserWarning):
    """A fit's residual does not look like the noise that it assumed. The fit's `findings` say why."""


@dataclass(frozen=True)
class Review:
    """The self-checks of one fit."""

    survey: Survey
    shortfalls: tuple[str, ...]
    """Each way in which the fit has not converged."""


def warn_caller(shortfalls: Sequence[str], findings: Sequence[Finding]) -> None:
    """Give at most one warning of each class."""
    if shortfalls:
        warn("; ".join(shortfalls), ConvergenceWarning)
    left = [finding for finding in findings if not finding.is_mended]
    if left:
        message = str(left[0])
        if len(left) > 1:
            message += " The fit's findings list more."
        warn(message, ResidualWarning)
