"""Optimal design of experiments on a continuous space."""

import mfldkit as mk
from mfldkit_plugins.objectives.design.criteria import CriterionScale, Interest
from mfldkit_plugins.objectives.design.factorisation import WhitenedCriterion, factorise
from mfldkit_plugins.objectives.design.information import InformationMatrix
from mfldkit_plugins.objectives.design.objective import OptimalDesign
from mfldkit_plugins.objectives.design.prior import checked_prior, normalised_prior
from mfldkit_plugins.objectives.design.regressors import MaybeTraced, NamedRegressors, RowLayout
from mfldkit_plugins.objectives.design.spectra import PowerMean

# Beside the objective, these are the parts of it that `mfldkit.optimal_design` builds on.
__all__ = [
    "CriterionScale",
    "InformationMatrix",
    "Interest",
    "MaybeTraced",
    "NamedRegressors",
    "OptimalDesign",
    "PowerMean",
    "RowLayout",
    "WhitenedCriterion",
    "checked_prior",
    "factorise",
    "normalised_prior",
]


@mk.hookimpl
def mfldkit_objectives() -> dict[str, type[mk.Objective]]:
    return {"optimal_design": OptimalDesign}
