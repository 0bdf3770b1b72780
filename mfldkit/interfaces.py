"""What plugin authors need beyond the base classes that `mfldkit` itself exports.

- For an objective: `Restriction`, `Variation`, `Pullback`, `Follower`, `Preconditioner`, `Matrix` and
  `Penalty`. To set hints to the solver from the data, unless a subclass has its own: `suggest`.
- For a loss of features: `FeatureMap` and `LinearModel`. For a preconditioner: `kronecker_inverse`.
- For weights that solve a linear programme: `Programme`, `ProgrammeTerm` and `ProgrammeAnswer`.
- For a proof: `Enclosure` and `NotCoveredError`. For one with bounds of your own: `BranchAndBound`,
  `Findings` and `largest_rises`.
- For a manifold: `Coordinates` and `Atlas`.
- For a reduction: `ProblemStatement`, `Flow` and `Field`. For an annealer: `Progress`.
- For the rule of a step: `StepState` and `Move`.
- To check a user's function and differentiate it: `PointFunction`.
- To check arguments: `real_array`, `real_number`, `positive_number`, `whole_number`, `flag`,
  `sample_weights` and `require_memory`. To read data that may be complex or have gaps:
  `in_double_precision`. To read a tensor of labels: `on_host`.
- To recognise the arrays of PyTorch and Dask without importing them: `is_tensor` and `is_dask`.
- To keep a deadline: `is_out_of_time`. To share a pass over data among the cores: `in_parallel`.
- To start an inner solver from its last answer in the same run: `warm_starts`.
- To silence warnings, safely among threads: `ignoring_warnings`.
- To work on stacks of points: `Array`, `row_dot`, `row_scale`, `row_norms` and `unit_rows`.
"""

from mfldkit._derivatives.functions import PointFunction
from mfldkit._enclosures.arrays import Enclosure
from mfldkit._enclosures.branching import BranchAndBound, Findings
from mfldkit._enclosures.ceilings import largest_rises
from mfldkit._enclosures.models import NotCoveredError
from mfldkit._interfaces.atlas import Atlas
from mfldkit._interfaces.dynamics import Field, Flow, Move, Progress, StepState
from mfldkit._interfaces.feature_map import FeatureMap
from mfldkit._interfaces.hints import suggest
from mfldkit._interfaces.linear_model import LinearModel
from mfldkit._interfaces.manifold import Coordinates
from mfldkit._interfaces.penalty import Penalty
from mfldkit._interfaces.programme import Programme, ProgrammeAnswer
from mfldkit._interfaces.restriction import Preconditioner, Restriction
from mfldkit._interfaces.statement import ProblemStatement
from mfldkit._interfaces.variation import Follower, Pullback, Variation
from mfldkit._linalg.kronecker import kronecker_inverse
from mfldkit._linalg.matrices import Matrix
from mfldkit._support.checks import (
    Array,
    flag,
    in_double_precision,
    is_dask,
    is_tensor,
    on_host,
    positive_number,
    real_array,
    real_number,
    require_memory,
    sample_weights,
    whole_number,
)
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.memory import warm_starts
from mfldkit._support.rows import row_dot, row_norms, row_scale, unit_rows
from mfldkit._support.threads import in_parallel
from mfldkit._support.warnings import ignoring as ignoring_warnings

__all__ = [
    "Array",
    "Atlas",
    "BranchAndBound",
    "Coordinates",
    "Enclosure",
    "FeatureMap",
    "Field",
    "Findings",
    "Flow",
    "Follower",
    "LinearModel",
    "Matrix",
    "Move",
    "NotCoveredError",
    "Penalty",
    "PointFunction",
    "Preconditioner",
    "ProblemStatement",
    "Programme",
    "ProgrammeAnswer",
    "Progress",
    "Pullback",
    "Restriction",
    "StepState",
    "Variation",
    "flag",
    "ignoring_warnings",
    "in_double_precision",
    "in_parallel",
    "is_dask",
    "is_out_of_time",
    "is_tensor",
    "kronecker_inverse",
    "largest_rises",
    "on_host",
    "positive_number",
    "real_array",
    "real_number",
    "require_memory",
    "row_dot",
    "row_norms",
    "row_scale",
    "sample_weights",
    "suggest",
    "unit_rows",
    "warm_starts",
    "whole_number",
]
