"""Classification by a two-layer network."""

import dataclasses

import numpy as np

import mfldkit as mk
from mfldkit.interfaces import Array, is_dask, on_host, require_memory
from mfldkit_plugins.objectives.networks.activations import Elementwise, checked_activation
from mfldkit_plugins.objectives.networks.arrays import DeviceArray, Namespace, UserData, unlabelled
from mfldkit_plugins.objectives.networks.losses import Logistic, Softmax
from mfldkit_plugins.objectives.networks.network import Network
from mfldkit_plugins.objectives.networks.rows import Block
from mfldkit_plugins.objectives.networks.samples import checked_samples

_MOST_CLASSES = 1000  # more are likely to be a continuous target, whose one-hot table would be n × n
_BYTES_PER_LABEL = 16  # a sorted copy, and an index


class Classification(Network):
    """G(ν) = the weighted mean cross-entropy of the scores ∫ activation(X w) dν(w).

    With two classes the loss is logistic, weights are scalars, and a positive score means
    `classes[1]`. With q > 2 it is softmax, and weights are (k, q) in the order of `classes`.

    Args:
        X: Inputs (n, d), used as given: an array, a Dask array or a tensor.
        y: Labels (n,), of any type that sorts; at most 1,000 different ones.
        activation: As for `LeastSquares`.
        sample_weight: Non-negative, (n,).
    """

    def __init__(
        self,
        X: UserData,
        y: UserData,
        activation: str | Elementwise = "relu",
        *,
        sample_weight: UserData = None,
    ) -> None:
        chosen = checked_activation(activation)
        self.classes, indices = _encoded(y)
        """The sorted labels."""
        samples = checked_samples(X, indices, sample_weight)
        n_classes = len(self.classes)
        if n_classes == 2:
            super().__init__(samples, chosen, Logistic())
        else:
            rows = samples.rows.map(_one_hot, np.arange(n_classes, dtype=float))
            samples = dataclasses.replace(samples, rows=rows, n_outputs=n_classes)
            super().__init__(samples, chosen, Softmax())

    @classmethod
    def example(cls, manifold: mk.Manifold, rng: np.random.Generator) -> "Classification":
        n_samples = 12
        X = rng.standard_normal((n_samples, manifold.point_shape[-1]))
        return cls(X, np.arange(n_samples) % 3, "tanh")


def _encoded(y: UserData) -> tuple[Array, UserData]:
    """The sorted labels, and each sample's index among them, which is a Dask array if y is one."""
    y = unlabelled(y)
    if np.ma.is_masked(y):
        raise ValueError("y has missing labels (masked entries)")
    labels: UserData = y if is_dask(y) else np.asarray(on_host(y))
    if not (labels.ndim == 1 or labels.shape[1:] == (1,)):
        raise ValueError(f"y must hold one label for each row, got shape {labels.shape}")
    if is_dask(y):
        classes = _sorted_classes(y, labels)
        return classes, labels.map_blocks(classes.searchsorted, dtype=int)
    require_memory("y", _BYTES_PER_LABEL * labels.size)
    classes = _sorted_classes(y, labels)
    return classes, classes.searchsorted(labels)


def _sorted_classes(y: UserData, labels: UserData) -> Array:
    """The distinct `labels`, which are `y` as an array."""
    try:
        classes = np.asarray(np.unique(labels))
        # Beside texts in a list, NumPy turns a NaN into the text "nan".
        given = np.array(y, object).flat if isinstance(y, list | tuple) else classes
        has_nan = any(label != label for label in given)
    except TypeError as error:
        raise ValueError(f"y has missing labels, or labels that do not sort: {error}") from None
    if has_nan:
        raise ValueError("y has missing labels (NaN)")
    if not 2 <= len(classes) <= _MOST_CLASSES:
        raise ValueError(f"y must have from 2 to {_MOST_CLASSES} classes, got {len(classes)}")
    return classes


def _one_hot(xp: Namespace, block: Block, indices: DeviceArray) -> Block:
    X, y, w = block
    return X, xp.astype(y == indices, X.dtype), w
