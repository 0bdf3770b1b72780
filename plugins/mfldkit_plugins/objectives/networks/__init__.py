"""Two-layer networks: regression and classification."""

import mfldkit as mk
from mfldkit_plugins.objectives.networks.activations import Elementwise, named_activation
from mfldkit_plugins.objectives.networks.classification import Classification
from mfldkit_plugins.objectives.networks.least_squares import LeastSquares

# Beside the objectives, these are the parts of them that the estimators build on.
__all__ = ["Classification", "Elementwise", "LeastSquares", "named_activation"]


@mk.hookimpl
def mfldkit_objectives() -> dict[str, type[mk.Objective]]:
    return {"least_squares": LeastSquares, "classification": Classification}
