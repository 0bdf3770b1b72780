"""The fit of one frame: by the local path where that applies, and otherwise by the full search."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfldkit._fields.spikes.diagnostics.survey import reviewed
from mfldkit._fields.spikes.frame_fit import FrameFit
from mfldkit._fields.spikes.image_model import ImageModel
from mfldkit._fields.spikes.report import reported_fit
from mfldkit._fields.spikes.selection import penalised_solution, select_atoms
from mfldkit._inference.tables import AtomTable
from mfldkit._support.checks import Array

# Testing a residual costs more than the local path's fit. So in a stack, the frames that look ordinary are
# tested only until they hold this many pixels, and then at this interval.
_TESTED_PIXELS = 2**14
_TESTING_INTERVAL = 64


def fit_frame(
    model: ImageModel, data: Array, *, index: int = 0, on_step: Callable[[], object] | None = None
) -> FrameFit:
    """The spots of frame number `index`. With `on_step`, progress is shown."""
    fit = None
    if _suits_local_path(model):
        from mfldkit._fields.spikes.local.frame import fit_locally

        must_test = index * model.n_pixels < _TESTED_PIXELS or index % _TESTING_INTERVAL == 0
        fit = fit_locally(model, data, must_test=must_test, on_step=on_step or (lambda: None))
    return fit or _fit_fully(model, data, progress=on_step is not None)


def _suits_local_path(model: ImageModel) -> bool:
    """Whether the noise selects bright spots in one channel."""
    return model.rule.count is None and model.rule.penalty is None and model.has_bright_spots


def _fit_fully(model: ImageModel, data: Array, *, progress: bool) -> FrameFit:
    regression = model.regression(data)
    selected = select_atoms(regression, model.rule, np.random.default_rng(model.seed), progress=progress)
    fit, _ = reported_fit(selected, border=model.border)
    table = {field.name: getattr(fit, field.name) for field in dataclasses.fields(AtomTable)}
    floor = selected.regression.objective.background_model(fit.positions, fit.amplitudes)
    return FrameFit(
        columns=model.columns(table, floor),
        model=fit.model,
        background=fit.background,
        noise=fit.noise,
        review=reviewed(selected, regression, model.rule),
        penalised={"penalty": fit.penalty, "problem": fit.problem, "result": fit.result},
    )


@dataclass(frozen=True)
class Proof:
    """Solves a frame's penalised problem when it is called, starting from the spots that were found."""

    model: ImageModel
    data: Array
    positions: Array
    amplitudes: Array

    def __call__(self) -> dict[str, Any]:
        regression = self.model.regression(self.data)
        atoms = regression.finisher.atoms(self.positions, regression.objective.to_channels(self.amplitudes))
        problem, result = penalised_solution(regression, atoms, np.random.default_rng(self.model.seed))
        penalty = math.nan if problem.penalty is None else problem.penalty.strength
        return {"penalty": penalty, "problem": problem, "result": result}
