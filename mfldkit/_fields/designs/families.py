"""The weight of a run in a generalised linear model.

A run whose linear predictor is η has the information w ∂η/∂θ ∂η/∂θᵀ, with w = (dμ/dη)² / Var y for the
mean μ. Each function here gives √w, which scales the regressors, in a form that is safe in the tails.

Source: Harman and Filová, the R package OptimalDesign, help page `Fx_glm`, for these families and their
linearisation at the nominal parameters.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_ndtr

from mfldkit._enclosures.arrays import sech
from mfldkit._support.checks import Array

WeightFunction: TypeAlias = Callable[[Array], ArrayLike]
"""A user's own family: from the model's values to the weights of the runs."""

# exp(η) is kept from underflowing to zero and from overflowing. The weight is negligible beyond both limits.
_CLOGLOG_LIMITS = (-700, 50)


def _logit(eta: Array) -> Array:
    root: Array = sech(eta / 2) / 2
    return root


def _probit(eta: Array) -> Array:
    return np.exp(-(eta**2 + np.log(2 * np.pi) + log_ndtr(eta) + log_ndtr(-eta)) / 2)


def _cloglog(eta: Array) -> Array:
    rate = np.exp(np.clip(eta, *_CLOGLOG_LIMITS))
    return np.exp(eta - rate / 2) / np.sqrt(-np.expm1(-rate))


def _poisson(eta: Array) -> Array:
    return np.exp(eta / 2)


_ROOT_WEIGHTS: dict[str, Callable[[Array], Array]] = {
    "gaussian": np.ones_like,
    "binomial": _logit,
    "probit": _probit,
    "cloglog": _cloglog,
    "poisson": _poisson,
}


def root_weight_function(family: str | WeightFunction | None) -> Callable[[Array], Array]:
    """√w as a function of the model's values, for the `family` that the user gave."""
    if family is None:
        return _ROOT_WEIGHTS["gaussian"]
    if callable(family):
        return functools.partial(_root_of_own_weight, family)
    if not isinstance(family, str) or family.lower() not in _ROOT_WEIGHTS:
        raise ValueError(
            f"family must be one of {', '.join(_ROOT_WEIGHTS)} or a weight function, got {family!r}"
        )
    return _ROOT_WEIGHTS[family.lower()]


def _root_of_own_weight(family: WeightFunction, means: Array) -> Array:
    weights = family(means.copy())
    if (shape := np.shape(weights)) not in ((), means.shape):
        raise ValueError(f"family must give a weight for each value, but {means.shape} gave {shape}")
    return np.sqrt(np.broadcast_to(weights, means.shape))
