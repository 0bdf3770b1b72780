"""The solver's settings that follow from what was measured of a user's functions: their kinks and noise."""

from collections.abc import Sequence

from mfldkit._interfaces.feature_map import FeatureMap
from mfldkit._interfaces.hints import is_set
from mfldkit._interfaces.objective import Objective
from mfldkit._interfaces.sums import Sum

# A few edges, or any number in a plane, can be located one by one. More are climbed by subgradients.
_FEW_OUTPUTS = 10
_FEW_DIMENSIONS = 2
_KINKED_TOL = 1e-3  # without Newton's method, each further digit costs more than all the earlier ones

_HARMLESS_NOISE = 1e-10  # cancellation leaves this much, and the default tol is still within reach
_MOST_NOISE = 1e-5  # more is not rounding, and must end in a warning
_TOL_PER_NOISE = 100  # the bound adds up the noise of many outputs, and a search picks the worst of it


def suit(objective: Objective, others: Sequence[FeatureMap] = ()) -> None:
    """Adjust a bound `objective` to its feature maps and to `others`. What it has set itself stays."""
    maps = [*objective.feature_maps(), *others]
    tol = objective.default_tol
    # Through the dictionary, so that a frozen dataclass can be an objective too.
    settings = vars(objective)
    if objective.is_smooth and objective.manifold.dim > _FEW_DIMENSIONS:
        doubtful = [*_maps_of_unknown_smoothness(objective), *others]
        large = [features for features in doubtful if features.function.size > _FEW_OUTPUTS]
        if any(features.has_edges for features in large):
            settings["is_smooth"] = False
            tol = _KINKED_TOL

    noise = min(max((features.function.noise for features in maps), default=0.0), _MOST_NOISE)
    if noise > _HARMLESS_NOISE:
        settings["precision"] = max(objective.precision, noise)
        tol = max(tol, _TOL_PER_NOISE * noise)
    if objective.default_tol == Objective.default_tol:
        settings["default_tol"] = tol


def _maps_of_unknown_smoothness(objective: Objective) -> Sequence[FeatureMap]:
    """The feature maps of those terms that do not set `is_smooth`, in their class or on themselves."""
    if isinstance(objective, Sum):
        return [features for _, part in objective.terms for features in _maps_of_unknown_smoothness(part)]
    return () if is_set(objective, "is_smooth") else objective.feature_maps()
