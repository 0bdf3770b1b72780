"""The noise of a loss, from high-order differences along a short line.

A divided difference of high order cancels a smooth function and leaves its noise. The line is lengthened
until the loss changes along it, since single precision is constant along a very short one. Its nodes are
unevenly spaced, so that they cannot fall in step with the rounding.

Source: SciPy's documentation of `scipy.interpolate.BarycentricInterpolator`, whose weights
1 / Π (x_i − x_k) are those of a divided difference.
"""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mfldkit._support.checks import Array

# The entries of a random direction are this large or more, so that each one counts.
_LEAST_SHARE = 0.5
# The spacings of the nodes that are tried in turn, as shares of each entry of the prediction.
_SPACINGS = (1e-5, 1e-3, 1e-1, 1e1, 1e3, 1e5)
# A difference of fourth order takes five nodes. With 17 in all, one kink spoils fewer than half of them.
_WINDOW = 5
_N_NODES = 17
# The median size of unit white noise.
_MEDIAN_SIZE = 0.67


def random_shares(shape: tuple[int, ...], seed: int = 0) -> Array:
    """Positive numbers up to 1 that have no pattern, and are the same in each call."""
    return np.random.default_rng(seed).uniform(_LEAST_SHARE, 1, shape)


def entry_scales(prediction: Array) -> Array:
    """The size of each entry. An entry of 0 takes that of the largest."""
    sizes = np.abs(prediction)
    return np.where(sizes > 0, sizes, sizes.max(initial=0.0) or 1.0)


def loss_noise(loss: Callable[[Array], float], prediction: Array) -> float:
    """The noise of `loss` near `prediction`, over the loss's size. It is 0 if none can be seen."""
    nodes = np.cumsum(random_shares((_N_NODES,)))
    direction = entry_scales(prediction) * random_shares(prediction.shape)
    for spacing in _SPACINGS:
        values = np.array([loss(prediction + spacing * node * direction) for node in nodes])
        if not np.isfinite(values).all():
            break
        if len(np.unique(values)) > _N_NODES / 2:
            # A loss near zero may be the difference of large terms, whose size shows in its slope.
            size = max(np.abs(values).max(), np.ptp(values) / (spacing * np.ptp(nodes)))
            return roughness(nodes, values) / float(size)
    return 0.0


def roughness(nodes: Array, values: Array) -> float:
    """The standard deviation of the noise in `values` at `nodes`, both (T,). It is 0 if they only bend."""
    windows = sliding_window_view(nodes, _WINDOW)
    distances = windows[:, :, None] - windows[:, None, :] + np.eye(_WINDOW)
    weights = 1 / distances.prod(axis=2)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    differences = (weights * sliding_window_view(values - values[0], _WINDOW)).sum(axis=1)
    # Neighbouring differences of noise mostly have opposite signs. Those of a sharp bend do not.
    n_sign_changes = np.count_nonzero(np.diff(np.sign(differences)))
    if n_sign_changes < len(differences) // 4:
        return 0.0
    return float(np.median(np.abs(differences))) / _MEDIAN_SIZE
