"""Other frequencies that the samples confuse with a line's own.

Two waves δ apart have the correlation |Σ weight exp(2πi δ t)| / Σ weight, the *window*. Nightly samples give
it peaks a cycle a day from 0, and two distant campaigns a comb of them. A wave with overtones is also one of
a half or a third of its frequency.

Source: VanderPlas, "Understanding the Lomb-Scargle periodogram", ApJS 236 (2018), section 7.2.
"""

import numpy as np

from mfldkit._fields.series.periodogram import nodes_between, power_at, summits
from mfldkit._fields.series.record import Record
from mfldkit._inference.dense.candidates import lone_falls
from mfldkit._inference.dense.solution import Solution
from mfldkit._inference.protocol import CLOSE_CORRELATION
from mfldkit._support.checks import Array

_MOST_SHIFTS = 100
_LARGEST_RATIO = 4  # of two fundamentals that share a wave


def window_shifts(record: Record, band: tuple[float, float]) -> Array:
    """The δ of the window's high peaks, other than 0 and those at which a steady clock repeats it."""
    clock = record.sampling.clock
    if record.damped or (clock is not None and record.sampling.span < clock.tick * record.sampling.count):
        return np.zeros(0)
    widest = band[1] - band[0] if np.iscomplexobj(record.data) else 2 * band[1]  # a real line has an image
    if clock is not None:
        widest = min(widest, 0.5 / clock.tick)
    nodes = nodes_between(0, widest, record.sampling.span)
    shares = record.row_weights[:, None] / record.row_weights.sum()
    shifts, heights = summits(nodes, power_at(record.elapsed, shares, nodes))
    shifts = shifts[(heights > CLOSE_CORRELATION**2) & (shifts > 0)][:_MOST_SHIFTS]
    return shifts if clock is None else np.concatenate([shifts, 1 / clock.tick - shifts])


def rival_places(solution: Solution, index: int, record: Record, shifts: Array) -> tuple[Array, Array]:
    """Where else that line may lie, (a, D), best first, and the loss's rise if it alone moved there."""
    model = solution.model
    (lower, *_), (upper, *_), _ = model.manifold.coordinates()
    point = solution.layout.points[index]
    orders = np.arange(1, min(record.harmonics, _LARGEST_RATIO) + 1)
    ratios = np.setdiff1d(np.divide.outer(orders, orders), 1)
    frequencies = np.concatenate([point[0] + shifts, point[0] - shifts, point[0] * ratios])
    if not np.iscomplexobj(record.data):
        frequencies = np.abs(frequencies)
    frequencies = frequencies[(lower <= frequencies) & (frequencies <= upper)]
    # A place beside any line, its own or its image included, is that line.
    gaps = np.abs(frequencies[:, None] - solution.layout.points[:, 0]).min(axis=1)
    frequencies = frequencies[gaps * record.sampling.span > 1 / 2]
    places = np.tile(point, (1 + len(frequencies), 1))
    places[1:, 0] = frequencies
    if not len(frequencies):
        return places[1:], np.zeros(0)

    own = solution.weights[:, index] @ solution.atoms[index]
    pulls = solution.expansion.pulls + solution.expansion.weigh(own[:, None])[:, 0]
    background = solution.without(np.arange(solution.count))
    falls = lone_falls(background._replace(expansion=solution.expansion._replace(pulls=pulls)), places)
    falls /= model.noise_ratios(solution.layout, solution.expansion, places)
    order = np.argsort(-falls[1:])
    return places[1:][order], falls[0] - falls[1:][order]
