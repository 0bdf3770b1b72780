"""One frame through the local path: from its pixels to a scene, and from that to a table."""

import math
from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from mfldkit._fields.spikes.frame_fit import FrameFit
from mfldkit._fields.spikes.image_model import ImageModel
from mfldkit._fields.spikes.local.joint import JointSystem
from mfldkit._fields.spikes.local.posing import PosedFrame
from mfldkit._fields.spikes.local.review import looks_ordinary, survey_of
from mfldkit._fields.spikes.local.widths import added_variances
from mfldkit._fields.spikes.significance import CLOSE_CORRELATION, RESOLVED_WALD
from mfldkit._inference.outcome import OUT_OF_TIME, Review
from mfldkit._inference.tables import is_near_bounds
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.threads import blas_threads

# In widths. Two Gaussians δ apart have the correlation exp(−δ² / 4).
_CLOSE_DISTANCE = math.sqrt(-4 * math.log(CLOSE_CORRELATION))
_QUICK_SPOTS = 1000  # past the deadline, standard errors are still found for this many


def fit_locally(
    model: ImageModel, data: Array, *, must_test: bool, on_step: Callable[[], object]
) -> FrameFit | None:
    """The frame's spots, or None if it is left to the full search.

    Its residual is tested if it looks odd, or if `must_test`.
    """
    with blas_threads(0), np.errstate(all="ignore"):
        posed = PosedFrame.of(model, data)
        if posed.needs_full_search(posed.first_noise):
            return None
        system = posed.selected(on_step)
        scene = system.scene
        if is_out_of_time():
            review = Review({}, (OUT_OF_TIME,))
        elif posed.needs_full_search(posed.residual_noise(scene)):
            return None
        elif must_test or not looks_ordinary(scene, data):
            review = Review(survey_of(scene, posed), ())
        else:
            review = Review({}, ())
        unit = posed.unit
        return FrameFit(
            columns=model.columns(_table(model, system, unit), (unit * scene.floor).reshape(data.shape)),
            model=(unit * scene.model + model.offset).reshape(data.shape),
            background=model.background_columns.given_coefficients(unit * scene.coefficients),
            noise=math.sqrt(scene.variance),
            review=review,
            penalised={},
        )


def _table(model: ImageModel, system: JointSystem, unit: float) -> dict[str, Array]:
    """The columns of an `AtomTable`, the brightest spot first. `unit` is that of the scene's light."""
    scene = system.scene
    optics = scene.optics
    if is_out_of_time() and len(scene.spots) > _QUICK_SPOTS:
        own_variances = variances = np.full((len(scene.spots), 1 + optics.dim), np.nan)
    else:
        own_variances = scene.variance * system.variances[0]
        variances = own_variances + added_variances(scene)

    heights = scene.spots[:, 0]
    positions = optics.positions(scene.spots[:, -optics.dim :])
    position_errors = optics.position_errors(np.sqrt(variances[:, 1:]))
    table = {
        "positions": positions,
        "amplitudes": unit * heights,
        "position_errors": position_errors,
        "amplitude_errors": unit * np.sqrt(variances[:, 0]),
        "on_border": is_near_bounds(model.manifold, positions, position_errors, model.border).any(axis=1),
        "unresolved": _have_close_neighbours(
            model, positions, heights**2 < RESOLVED_WALD * own_variances[:, 0]
        ),
    }
    order = np.argsort(-heights, kind="stable")
    return {name: column[order] for name, column in table.items()}


def _have_close_neighbours(model: ImageModel, positions: Array, among: Array) -> Array:
    """Which of the spots that `among` marks overlap another so much that the two may be one."""
    is_close = np.zeros(len(positions), bool)
    if among.any():
        places = positions[:, : len(model.sides)] / model.blur.widths
        distances, _ = KDTree(places).query(places[among], k=2)  # the nearest to each spot is itself
        is_close[among] = distances[:, 1] < _CLOSE_DISTANCE
    return is_close
