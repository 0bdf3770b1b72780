"""Tests that the residual is white noise of one variance, and of the variance that was given.

Correlation is tested between neighbours, and within large blocks, where only smooth structure shows.
Equal variance is tested by an analysis of variance of absolute values, which needs no Gaussian noise.

Source: Levene's test, in SciPy's documentation of `stats.levene`.
"""

import math

import numpy as np
from scipy import ndimage

from mfldkit._inference.residuals.evidence import Evidence, Survey
from mfldkit._inference.residuals.residual import Residual
from mfldkit._support.checks import Array

# Residuals are cut off at this many deviations, so that a few large ones do not decide a test.
_LARGEST_SCALED = 4
# The blocks along each axis of a series, and of an image. Each should be much wider than an atom.
_SERIES_BLOCKS = 8
_IMAGE_BLOCKS = 4
# A sample is on the atoms if they give it more than this many deviations of the noise.
_ON_ATOMS = 3
# Successive differences share a sample, which widens the scatter of their mean size by about this factor.
_OVERLAP = 1.5
# A group with fewer samples has no variance worth comparing.
_SMALLEST_GROUP = 5
# A few pairs can be all but perfectly correlated by chance, so their number and their score are limited.
_FEWEST_PAIRS = 10
_HIGHEST_CORRELATION = 0.95
# A carpet's darkest pixel has this share of its typical light, and this many deviations of the noise.
_FLOOR_SHARE = 0.35
_FLOOR_DEVIATIONS = 0.7


def noise_tests(residual: Residual, *, atoms_are_smooth: bool) -> Survey:
    """The evidence of correlation, and of unequal noise."""
    survey = correlation_tests(residual, atoms_are_smooth=atoms_are_smooth)
    is_present = residual.is_present
    if _has_fine_steps(residual):
        # Differences leave out any smooth misfit, which is no noise.
        is_pair = is_present[1:] & is_present[:-1]
        sizes = np.minimum(np.abs(np.diff(residual.scaled, axis=0))[is_pair], 2 * _LARGEST_SCALED)
        survey["stretches"] = _unequal_sizes(sizes, _block_labels(is_present.shape)[1:][is_pair])
        if residual.n_channels > 1:
            parts = np.nonzero(is_pair)[-1]
            survey["channels"] = _unequal_sizes(sizes, parts * residual.n_channels // is_pair.shape[-1])
    return survey


def _has_fine_steps(residual: Residual) -> bool:
    """Counts whose deviation is under one quantum are mostly zeros, and their sizes show no variance."""
    is_fine = residual.faint_precisions[residual.is_present] * residual.quantum < 1
    return 2 * int(np.count_nonzero(is_fine)) > len(is_fine)


def correlation_tests(residual: Residual, *, atoms_are_smooth: bool) -> Survey:
    """The evidence of correlation between neighbours, on the atoms and off them, and within blocks."""
    scaled = residual.scaled.clip(-_LARGEST_SCALED, _LARGEST_SCALED)
    is_present = residual.is_present
    is_on_atoms = np.abs(residual.signal) * residual.faint_precisions > _ON_ATOMS
    # Each fitted unknown can shift the sum of neighbours' products by up to one. Smooth atoms only lower it.
    bias = (-residual.n_unknowns, 0 if atoms_are_smooth else residual.n_unknowns)
    return {
        "neighbours": _neighbour_correlation(scaled, is_present, bias),
        "neighbours on atoms": _neighbour_correlation(scaled, is_present & is_on_atoms, bias),
        "neighbours off atoms": _neighbour_correlation(scaled, is_present & ~is_on_atoms, bias),
        "blocks": _block_correlation(scaled, is_present, _block_labels(scaled.shape)),
    }


def given_noise_test(residual: Residual, loss: float, noise: float) -> Evidence:
    """The effect is the logarithm of the residual's variance over the one that was given."""
    # The given noise is that off the atoms. Only if both estimates differ from it is it wrong.
    estimates = [residual.faint_noise**2, 2 * loss / residual.freedom]
    ratio = float(np.median([1, *np.divide(estimates, noise**2)]))
    return _ratio_evidence(ratio, residual.freedom / 2)


def count_noise_test(counts: Array, means: Array, weights: Array, freedom: int) -> Evidence:
    """`given_noise_test` under Poisson's loss."""
    is_used = weights > 0
    squares = ((counts - means) ** 2 * weights)[is_used]
    means = means[is_used].clip(0)
    # Pearson's χ², with one count added to each divisor so that dark samples do not rule it.
    expected = np.sum(means / (means + 1))
    ratio = np.sum(squares / (means + 1)) / expected * len(means) / freedom
    information = expected**2 / np.sum((2 * means**2 + means) / (means + 1) ** 2)
    return _ratio_evidence(ratio, information * freedom / len(means))


def carpet_test(residual: Residual, sides: Array) -> Evidence:
    """Count the windows of those `sides` in which the atoms' light is both even and clear of the noise."""
    window = [*(np.ceil(sides).astype(int) + 1), 1]
    light = np.abs(residual.signal) * residual.faint_precisions
    floor = ndimage.minimum_filter(light, window, mode="constant")
    is_raised = floor > _FLOOR_DEVIATIONS
    if not is_raised.any():
        return Evidence()
    # A geometric mean is not ruled by the true spots that stand on the carpet.
    typical = np.exp(ndimage.uniform_filter(np.log(light.clip(_FLOOR_DEVIATIONS)), window))
    return Evidence(count=int(np.sum(is_raised & (floor > _FLOOR_SHARE * typical))))


def _ratio_evidence(ratio: float, information: float) -> Evidence:
    # The cube root of a χ² variable is nearly normal.
    score = 3 * (np.cbrt(ratio) - 1) * np.sqrt(information)
    return Evidence.from_score(score, np.log(ratio), information)


def _neighbour_correlation(scaled: Array, is_used: Array, bias: tuple[int, int]) -> Evidence:
    """The correlation between neighbours, along the axis where it is most significant, beyond `bias`."""
    strongest = Evidence()
    for axis in range(scaled.ndim - 1):
        values = scaled.swapaxes(axis, 0)
        used = is_used.swapaxes(axis, 0)
        is_pair = used[1:] & used[:-1]
        count = np.count_nonzero(is_pair)
        if count < _FEWEST_PAIRS:
            continue
        later = values[1:][is_pair]
        earlier = values[:-1][is_pair]
        product = float(later @ earlier)
        total = product - min(max(product, bias[0]), bias[1])
        correlation = total / max(count, (later @ later + earlier @ earlier) / 2)
        # Fisher's transformation makes a correlation nearly normal.
        limited = min(max(correlation, -_HIGHEST_CORRELATION), _HIGHEST_CORRELATION)
        score = math.atanh(limited) * math.sqrt(count)
        evidence = Evidence.from_score(score, correlation, float(count))
        if abs(evidence.weighted_scores) >= abs(strongest.weighted_scores):
            strongest = evidence
    return strongest


def _block_labels(shape: tuple[int, ...]) -> Array:
    """The number of each sample's block, in the `shape` of the residual."""
    sides = shape[:-1]
    count = _SERIES_BLOCKS if len(sides) == 1 else _IMAGE_BLOCKS
    labels = np.zeros((), int)
    for side in sides:
        labels = np.add.outer(labels * count, np.arange(side) * count // side)
    return np.broadcast_to(labels[..., None], shape)


def _block_correlation(scaled: Array, is_present: Array, blocks: Array) -> Evidence:
    """The effect is the share of the variance that lies in the means of each part's blocks."""
    n_parts = scaled.shape[-1]
    labels = (blocks * n_parts + np.arange(n_parts))[is_present]
    values = scaled[is_present]
    counts = np.bincount(labels)
    sums = np.bincount(labels, values)[counts > 0]
    statistic = np.sum(sums**2 / counts[counts > 0]) / max(np.mean(values**2), 1)
    return Evidence.from_chi_square(statistic, len(sums), (statistic - len(sums)) / len(values))


def _unequal_sizes(sizes: Array, groups: Array) -> Evidence:
    """The effect is the logarithm of the ratio between the noisiest group's mean size and the quietest's."""
    counts = np.bincount(groups)
    is_large = counts >= _SMALLEST_GROUP
    if is_large.sum() < 2:
        return Evidence()
    means = np.bincount(groups, sizes) / np.maximum(counts, 1)
    scatter = _OVERLAP * np.mean((sizes - means[groups]) ** 2)
    statistic = np.sum((counts * (means - sizes.mean()) ** 2)[is_large]) / scatter
    # Chance alone spreads the means, so each is first moved towards the others by its standard error.
    errors = np.sqrt(scatter / counts[is_large])
    ratio = (means[is_large] - errors).max() / (means[is_large] + errors).min()
    return Evidence.from_chi_square(statistic, int(is_large.sum()) - 1, np.log(max(ratio, 1)))
