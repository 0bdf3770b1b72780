"""What is searched for the decaying lines in a band, whose neighbours reach into it with their long tails.

A short or uneven series is searched at all frequencies. Of a long, even one, only a window of M bins of the
discrete Fourier transform is kept, and is transformed back. That is an ideal filter and a decimation, after
which the noise is still white.

A line z^n has the transform (1 − z^N) / (1 − z exp(−2πi k / N)), which has one pole in k. A decimated line
has the same pole and residue, and others that lie outside the window. So do all lines outside it. The
functions 1 / (k − pole) for such poles span few dimensions, and they become the background.

Source: the definition of the transform in NumPy's documentation of `numpy.fft`.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from mfldkit._fields.series.band import default_highest
from mfldkit._fields.series.clock import Sampling
from mfldkit._fields.series.record import Record
from mfldkit._support.checks import Array

# The window reaches this many widths of the band, and at least so many bins, beyond each end. The background
# then takes little of the lines in the band.
_MARGIN = 1.0
_LEAST_MARGIN_BINS = 96
_LARGEST_SHARE = 0.5  # of all the bins: a larger window saves nothing

# The poles lie at geometrically growing distances from the window's edges, at these angles to the real axis.
_NEAREST_POLE = 0.5  # in bins
_FURTHEST_POLE = 100  # in windows
_N_DISTANCES = 60
_POLE_ANGLES = np.pi * np.array([0, 0.125, 0.25, 0.375, 0.5])
# A direction is kept if the strongest line outside could leave this share of the noise in it.
_LEAK_SHARE = 0.01
_LEAK_RANGE = (1e-10, 1e-3)  # of that line


@dataclass(frozen=True)
class PosedSearch:
    """The samples and the frequencies in which the lines are sought."""

    record: Record
    band: tuple[float, float]
    is_decimated: bool = False
    noise_factor: float = 1.0
    """Its noise over that of the user's samples."""


def posed_search(record: Record) -> PosedSearch:
    """The band for steady lines, and more than that for damped ones."""
    if not record.damped:
        return PosedSearch(record, record.band)
    bins = _window(record)
    if bins is not None:
        return _decimated(record, bins)
    lower, upper = record.band
    highest = default_highest(record.sampling)
    lowest = -highest if np.iscomplexobj(record.data) else 0.0
    is_within = lowest <= lower and upper <= highest
    return PosedSearch(record, (lowest, highest) if is_within else record.band)


def _window(record: Record) -> Array | None:
    """The bins to keep, or None unless the series is complete, even, and long beside them."""
    clock = record.sampling.clock
    count = len(record.times)
    has_one_error = record.weights is None or not np.ptp(record.weights)
    has_plain_background = record.background is None or isinstance(record.background, str)
    if clock is None or not (has_one_error and has_plain_background and record.harmonics == 1):
        return None
    is_complete = np.isfinite(record.data).all() and record.sampling.count == count
    if not (is_complete and clock.explains_jitter and round(record.sampling.span / clock.tick) == count - 1):
        return None

    lower, upper = np.multiply(record.band, count * clock.tick)
    margin = max(_MARGIN * (upper - lower), _LEAST_MARGIN_BINS)
    first, last = math.floor(lower - margin), math.ceil(upper + margin)
    n_distinct = count
    if not np.iscomplexobj(record.data):
        n_distinct = count // 2
        mirror = math.floor((lower + upper) / count) * count / 2
        if first <= mirror or last >= mirror + count / 2:  # a line would meet its own image
            return None
    return np.arange(first, last + 1) if last - first < _LARGEST_SHARE * n_distinct else None


def _decimated(record: Record, bins: Array) -> PosedSearch:
    assert record.sampling.clock is not None
    count = len(record.times)
    length = count * record.sampling.clock.tick
    is_real = not np.iscomplexobj(record.data)
    spectrum = np.fft.fft(record.data[np.argsort(record.times)], axis=0)
    factor = (2 if is_real else 1) / count  # a real line leaves half of its amplitude at its image
    data = factor * _in_time(spectrum[bins % count], bins)
    noise_factor = math.sqrt(len(bins) * factor)

    sizes = np.abs(spectrum)
    leak = np.clip(_LEAK_SHARE * np.median(sizes) / (sizes.max() or 1.0), *_LEAK_RANGE)
    columns = [_in_time(_tails(len(bins), leak), bins)]
    times = np.arange(len(bins)) * length / len(bins)
    if record.background is not None and (bins % count == 0).any():
        columns.append(np.vander(times / length, 2 if record.background == "linear" else 1))

    weights = (
        None if record.weights is None else np.full(data.shape, record.weights.flat[0] / noise_factor**2)
    )
    rule = record.rule
    if weights is not None:
        noise_factor = 1.0  # the weights hold it
    elif rule.noise is not None:
        rule = replace(rule, noise=rule.noise * noise_factor)
    decimated = replace(
        record,
        times=times,
        data=data,
        weights=weights,
        sampling=Sampling.of(times),
        background=np.hstack(columns),
        rule=rule,
    )
    edges = (bins[0] - _NEAREST_POLE) / length, (bins[-1] + _NEAREST_POLE) / length
    return PosedSearch(decimated, edges, is_decimated=True, noise_factor=noise_factor)


def _in_time(values: Array, bins: Array) -> Array:
    """Σ_k values[k] exp(2πi bins[k] m / M) at m = 0, ..., M − 1, for M consecutive bins."""
    return np.fft.ifft(np.roll(values, bins[0], axis=0), axis=0, norm="forward")


def _tails(n_bins: int, leak: float) -> Array:
    """An orthonormal basis, (n_bins, r), of what decaying lines outside a window leave within it."""
    distances = np.geomspace(_NEAREST_POLE, _FURTHEST_POLE * n_bins, _N_DISTANCES)
    above = np.outer(distances, np.exp(1j * _POLE_ANGLES)).ravel()
    poles = np.concatenate([n_bins - 1 + _NEAREST_POLE + above, -_NEAREST_POLE - above.conj()])
    tails = 1 / (np.arange(n_bins)[:, None] - poles)
    basis, singular, _ = np.linalg.svd(tails / np.linalg.norm(tails, axis=0), full_matrices=False)
    return basis[:, singular > leak]
