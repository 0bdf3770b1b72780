"""The first particles, from a matched filter, so that their number and places follow the data.

The data are correlated with the atoms on a grid, which gives a filtered image or a periodogram. A spectrum
gets particles at its highest peaks. An image gets them wherever it stands clear of the noise, whose level
is estimated from the median size of the pixels' second differences, which the spots hardly affect.

Source: the documentation of `scipy.stats.median_abs_deviation`, for that estimate.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter

from mfldkit.interfaces import Array
from mfldkit_plugins.objectives.blasso.dense import ComplexParts
from mfldkit_plugins.objectives.blasso.domain import BoxDomain, highest_peaks
from mfldkit_plugins.objectives.blasso.gaussian import GaussianBlur
from mfldkit_plugins.objectives.blasso.model import SCAN_SPACING, MeasurementModel
from mfldkit_plugins.objectives.blasso.operator import Grid
from mfldkit_plugins.objectives.blasso.oscillations import DampedOscillations

_MOST_PEAKS = 12  # lines are few, and most lesser peaks are their sidelobes
_PARTICLES_PER_LINE = 2.0  # a peak may hide two lines

# A filter narrower than the blur parts spots that overlap, but one well below a pixel only adds noise.
_SHARPENING = 0.6
_NARROWEST_FILTER = 0.8
_NOISE_THRESHOLD = 4.5  # in standard deviations: noise alone exceeds it at fewer than 1 in 100,000 nodes
_FAINTEST_SPOT = 1e-3  # of the brightest; without noise, the spots' tails would pass any lower threshold
# Only the part of a spot above half the highest value nearby gets particles, so that faint and bright
# spots get equally many. Nearby is a box of 7 nodes a side, which is about the size of a spot's top.
_TOP_OF_SPOT = 0.5
_NEARBY_NODES = 7
_PARTICLE_SPACING = 1.5  # in widths: close enough that each of two overlapping spots gets a particle
_JITTER = 0.2  # in widths: about half a cell, which parts particles that start at the same node

# For normal noise of deviation 1, a second difference has variance 6, and the median size of a normal
# variable is 0.6745 of its deviation.
_MEDIAN_SECOND_DIFFERENCE = 0.6745 * 6**0.5


class SeedPlaces(NamedTuple):
    """Where particles should start, (M, D), and how many each place deserves, (M,)."""

    places: Array
    shares: Array


def find_seeds(model: MeasurementModel) -> SeedPlaces:
    """The places where the data's correlation with the atoms stands out."""
    field = model.loss.least_squares(model.loss.y)  # the weighted data, less their background
    if isinstance(model.operator, DampedOscillations):
        assert model.domain is not None
        peaks, _ = damped_peaks(model.operator, field, model.domain, _MOST_PEAKS)
        return SeedPlaces(peaks, np.full(len(peaks), _PARTICLES_PER_LINE))
    operator = model.bounded_operator
    grid = model.grid()
    if isinstance(operator, GaussianBlur):
        return _spots(operator, field, grid, model.loss.least_squares.has_background)
    heights = np.linalg.norm(operator.scan(field, grid), axis=-1)
    return _peaks(grid, heights, share=_PARTICLES_PER_LINE)


def _peaks(grid: Grid, heights: Array, share: float) -> SeedPlaces:
    peaks = highest_peaks(grid, heights, floor=-np.inf, most=_MOST_PEAKS)
    return SeedPlaces(peaks, np.full(len(peaks), share))


def decay_peaks(
    times: Array, samples: Array, weights: Array, harmonics: int, box: tuple[Array, Array], most: int
) -> tuple[Array, Array]:
    """`damped_peaks` of weighted `samples`, (n, C), for waves whose mean square under `weights` is 1."""
    convert = ComplexParts(np.iscomplexobj(samples), complex_amplitudes=True)
    operator = DampedOscillations(times, convert, harmonics, weights)
    return damped_peaks(operator, convert.to_rows(samples.T).T, BoxDomain(*box, np.zeros(2, bool)), most)


def damped_peaks(
    operator: DampedOscillations, field: Array, domain: BoxDomain, most: int
) -> tuple[Array, Array]:
    """Up to `most` local maxima of the scans at a ladder of rates, and their heights, the highest first."""
    scans = list(operator.scans(field, domain.lower, domain.upper))
    found = []
    for rung, (rate, nodes, heights) in enumerate(scans):
        indices = np.flatnonzero(heights == maximum_filter(heights, size=3, mode="nearest"))
        for _, other_nodes, other_heights in scans[max(rung - 1, 0) : rung] + scans[rung + 1 : rung + 2]:
            indices = indices[heights[indices] >= np.interp(nodes[indices], other_nodes, other_heights)]
        found.append(np.c_[nodes[indices], np.full(len(indices), rate), heights[indices]])
    table = np.concatenate(found)
    table = table[np.argsort(-table[:, 2], kind="stable")[:most]]
    return table[:, :2], table[:, 2]


def _spots(blur: GaussianBlur, field: Array, grid: Grid, has_background: bool) -> SeedPlaces:
    """The nodes in the tops of the spots, or the highest peaks if nothing stands clear of the noise."""
    widths = np.maximum(_SHARPENING * blur.widths, np.minimum(blur.widths, _NARROWEST_FILTER))
    filtered = GaussianBlur(blur.shape, widths).scan(field, grid)
    if has_background:  # the spots have raised the fitted background
        filtered -= np.median(filtered.reshape(grid.size, -1), axis=0)
    heights = np.linalg.norm(filtered, axis=-1)

    noise = _pixel_noise(field.reshape(*blur.shape, -1))
    filter_norm = np.sqrt(np.prod(np.pi**0.5 * widths))
    floor = max(_NOISE_THRESHOLD * noise * filter_norm, _FAINTEST_SPOT * heights.max())
    is_bright = (heights > floor) & (heights > _TOP_OF_SPOT * maximum_filter(heights, _NEARBY_NODES))
    if not is_bright.any():
        return _peaks(grid, heights, share=1.0)

    spacings = np.array([axis[1] - axis[0] for axis in grid.axes])
    particles_per_node = np.prod(spacings / (_PARTICLE_SPACING * blur.widths))
    places = grid.nodes(np.argwhere(is_bright))
    return SeedPlaces(places, np.full(len(places), particles_per_node))


def _pixel_noise(image: Array) -> float:
    """The noise's standard deviation in an image whose last axis holds channels; 0 if it is too small."""
    longest_axis = int(np.argmax(image.shape[:-1]))
    differences = np.diff(image, 2, axis=longest_axis)
    if differences.size == 0:
        return 0.0
    return float(np.median(np.abs(differences))) / _MEDIAN_SECOND_DIFFERENCE


def scatter(model: MeasurementModel, seeds: SeedPlaces, rng: np.random.Generator, count: int) -> Array:
    """`count` particles near the places, in proportion to their shares, by systematic sampling.

    The shares are laid end to end, and evenly spaced marks choose among them. As neighbours in that
    order are neighbours in space, no spot gets many more or fewer particles than it deserves.
    """
    places, shares = seeds
    if isinstance(model.operator, DampedOscillations):
        starts = places[np.arange(count) % len(places)]
        jitter = _JITTER * model.operator.widths_at(starts[:, 1]) * rng.standard_normal(starts.shape)
        return model.manifold.retract(starts, jitter)
    widths = model.bounded_operator.widths
    cells = np.rint((places - places.min(axis=0)) / (SCAN_SPACING * widths)).astype(np.int64)
    order = _morton_order(cells)
    marks = (np.arange(count) + rng.random()) * (shares.sum() / count)
    ranks = np.searchsorted(np.cumsum(shares[order]), marks).clip(max=len(places) - 1)
    starts = model.manifold.project(places[order[ranks]])
    jitter = _JITTER * widths * rng.standard_normal((count, len(widths)))
    return model.manifold.retract(starts, jitter)


def _morton_order(cells: Array) -> Array:
    """The order of integer points, (M, D), along a Z-shaped curve: by their coordinates' interleaved bits."""
    dim = cells.shape[1]
    keys = np.zeros(len(cells), np.int64)
    for bit in range(int(cells.max()).bit_length()):
        digits = (cells >> bit) & 1
        keys += digits @ (1 << (dim * bit + np.arange(dim)))
    return np.argsort(keys)
