"""The Beurling-LASSO: spikes, lines and spots with no grid."""

# Where to read what:
#   objective, arguments, assembly    the class that users meet, its checks, and what it builds
#   restriction, variation, model     G on fixed positions, G' on the manifold, and what they share
#   samples, background, losses       the data and the squared loss
#   likelihood, poisson, own_loss     the other losses
#   operator, dense, features, fourier, gaussian*       the atoms
#   oscillations, waves               the atoms of a series: overtones, decay, and even times
#   domain, seeding, climb            grids, the first particles, and the ascent of peaks
#   proof, interpolation, taylor      the proven bound on |G'|

import mfldkit as mk
from mfldkit_plugins.objectives.blasso.arguments import blur_widths, image_columns, own_background
from mfldkit_plugins.objectives.blasso.blur_spline import BlurSpline
from mfldkit_plugins.objectives.blasso.fourier import fourier_sums
from mfldkit_plugins.objectives.blasso.likelihood import LikelihoodWithBackground
from mfldkit_plugins.objectives.blasso.measured_blur import MeasuredBlasso
from mfldkit_plugins.objectives.blasso.objective import Blasso
from mfldkit_plugins.objectives.blasso.poisson import FEWEST_PHOTONS
from mfldkit_plugins.objectives.blasso.samples import SampleLayout
from mfldkit_plugins.objectives.blasso.seeding import decay_peaks
from mfldkit_plugins.objectives.blasso.waves import TimeAxis

# Beside the objective, these are the parts of it that the fits of images, series and samples build on.
__all__ = [
    "FEWEST_PHOTONS",
    "Blasso",
    "BlurSpline",
    "LikelihoodWithBackground",
    "MeasuredBlasso",
    "SampleLayout",
    "TimeAxis",
    "blur_widths",
    "decay_peaks",
    "fourier_sums",
    "image_columns",
    "own_background",
]


@mk.hookimpl
def mfldkit_objectives() -> dict[str, type[mk.Objective]]:
    return {"blasso": Blasso}
