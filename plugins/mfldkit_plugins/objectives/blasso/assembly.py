"""Builds each kind of operator for a manifold, after checking that it, the data and the manifold agree."""

import math
from dataclasses import dataclass

import numpy as np

import mfldkit as mk
from mfldkit.interfaces import Array
from mfldkit_plugins.objectives.blasso.dense import ComplexParts
from mfldkit_plugins.objectives.blasso.domain import BoxDomain, domain_of
from mfldkit_plugins.objectives.blasso.features import FeatureOperator, UserFeatures, feature_shape
from mfldkit_plugins.objectives.blasso.fourier import FourierSampling
from mfldkit_plugins.objectives.blasso.gaussian import GaussianBlur
from mfldkit_plugins.objectives.blasso.operator import Operator
from mfldkit_plugins.objectives.blasso.oscillations import DampedOscillations, SteadyOscillations
from mfldkit_plugins.objectives.blasso.samples import SampleLayout
from mfldkit_plugins.objectives.blasso.waves import TimeAxis

_MOST_COORDINATES = 3  # the nodes of a scan multiply with every further axis
# In spans of t. Further from 0, a change of frequency looks almost the same as a change of phase.
_FURTHEST_TIMES = 10
# How far rounding may take t times the period from a whole number.
_TURNS_RTOL = 1e-14
_TURNS_ATOL = 1e-12


@dataclass(frozen=True)
class Instrument:
    """An operator, and how it meets the data and the manifold."""

    operator: Operator
    layout: SampleLayout
    sites: Array
    """Where each sample was taken, (samples, d): its pixel, time or index."""
    complex_amplitudes: bool
    domain: BoxDomain | None
    """The box to scan. It is None unless the operator is built in, and the manifold is a box or a torus."""


def gaussian_instrument(y: Array, manifold: mk.Manifold, amplitudes: str | None, sigma: Array) -> Instrument:
    """Gaussian spots of widths `sigma`, () or (D,), on the pixels of y."""
    domain = domain_of(manifold)
    dim = _flat_dimension("gaussian", manifold)
    # The atoms are real, so the two parts of a complex image are simply two channels.
    layout = _layout(y, dim, amplitudes, in_rows=False)
    is_complex = _has_complex_amplitudes(amplitudes, layout, complex_atoms=False)
    if domain is not None and domain.periodic.any():
        raise mk.IncompatibleError("the gaussian operator is not periodic; use a box")
    if sigma.size not in (1, dim):
        raise ValueError(f"sigma must be one width or {dim}, one for each axis, got {sigma.size}")
    operator = GaussianBlur(layout.sample_shape, sigma * np.ones(dim))
    return Instrument(operator, layout, _indices(layout.sample_shape), is_complex, domain)


def fourier_instrument(
    y: Array, manifold: mk.Manifold, amplitudes: str | None, times: Array, harmonics: int
) -> Instrument:
    """Complex waves sampled at `times`, (samples, D), with overtones if D = 1."""
    domain = domain_of(manifold)
    layout = _layout(y, 1, amplitudes, in_rows=True)
    is_complex = _has_complex_amplitudes(amplitudes, layout, complex_atoms=True)
    dim = _flat_dimension("fourier", manifold)
    if times.shape[1] != dim:
        raise mk.IncompatibleError(f"t has {times.shape[1]} coordinates, but the manifold has {dim}")
    spans = np.ptp(times, axis=0)
    if not spans.all():
        raise ValueError("t must hold at least two different times on every axis")
    if is_complex and (np.abs(times).min(axis=0) > _FURTHEST_TIMES * spans).any():
        raise ValueError("t is too far from 0 to tell phase from frequency; subtract its mean first")
    if domain is not None:
        turns = (times * domain.upper)[:, domain.periodic]
        if not np.allclose(turns, np.rint(turns), rtol=_TURNS_RTOL, atol=_TURNS_ATOL):
            raise mk.IncompatibleError("on a torus, t times the period must be whole numbers; use a box")
    if harmonics > 1 and dim > 1:
        raise ValueError("harmonics needs t of one coordinate")
    convert = ComplexParts(layout.is_complex, is_complex)
    operator: Operator = FourierSampling(times, convert)
    if dim == 1 and (harmonics > 1 or TimeAxis(times[:, 0]).is_tabulated):
        operator = SteadyOscillations(times[:, 0], convert, harmonics)
    return Instrument(operator, layout, times, is_complex, domain)


def damped_instrument(
    y: Array, manifold: mk.Manifold, amplitudes: str | None, times: Array, harmonics: int, weights: Array
) -> Instrument:
    """Decaying waves at `times`, (samples, 1), of equal norms under `weights`, in the shape of y."""
    domain = domain_of(manifold)
    layout = _layout(y, 1, amplitudes, in_rows=True)
    is_complex = _has_complex_amplitudes(amplitudes, layout, complex_atoms=True)
    if domain is None or manifold.dim != 2 or domain.periodic.any() or domain.lower[1] < 0:
        raise mk.IncompatibleError("damped needs a box of a frequency and a rate that is not negative")
    if times.shape[1] != 1 or times.min() != 0 or not times.any():
        raise ValueError("damped needs t of one coordinate that starts at 0; subtract its least value first")
    convert = ComplexParts(layout.is_complex, is_complex)
    operator = DampedOscillations(times[:, 0], convert, harmonics, weights.reshape(len(y), -1).mean(axis=1))
    return Instrument(operator, layout, times, is_complex, domain)


def feature_instrument(
    y: Array,
    manifold: mk.Manifold,
    amplitudes: str | None,
    features: UserFeatures,
    norm_weights: Array | None,
) -> Instrument:
    """The user's own atoms, normalised under `norm_weights`, in the shape of y, if those are given."""
    shape, complex_atoms = feature_shape(features, manifold)
    if not shape or y.shape[: len(shape)] != shape:
        raise ValueError(f"features gives atoms of shape {shape}, but y has shape {y.shape}")
    layout = _layout(y, len(shape), amplitudes, in_rows=True)
    is_complex = _has_complex_amplitudes(amplitudes, layout, complex_atoms=complex_atoms)
    if norm_weights is not None:
        norm_weights = norm_weights.reshape(math.prod(shape), -1).mean(axis=1)
    operator = FeatureOperator(
        features,
        manifold,
        ComplexParts(layout.is_complex, is_complex),
        n_samples=math.prod(shape),
        complex_atoms=complex_atoms,
        norm_weights=norm_weights,
    )
    return Instrument(operator, layout, _indices(shape), is_complex, domain=None)


def _flat_dimension(operator: str, manifold: mk.Manifold) -> int:
    shape = manifold.point_shape
    if len(shape) != 1 or not 1 <= shape[0] <= _MOST_COORDINATES:
        raise mk.IncompatibleError(
            f"the {operator} operator needs points of 1 to {_MOST_COORDINATES} coordinates, "
            f"but the manifold's have shape {shape}"
        )
    return shape[0]


def _layout(y: Array, sample_axes: int, amplitudes: str | None, *, in_rows: bool) -> SampleLayout:
    if y.ndim not in (sample_axes, sample_axes + 1):
        raise mk.IncompatibleError(
            f"y must have {sample_axes} axes, or one more for channels, but has shape {y.shape}"
        )
    is_complex = np.iscomplexobj(y)
    return SampleLayout(y.shape, sample_axes, is_complex, in_rows, is_complex and amplitudes == "real")


def _has_complex_amplitudes(asked: str | None, layout: SampleLayout, *, complex_atoms: bool) -> bool:
    """Whether the amplitudes are complex. They are where the atoms or y are, unless `asked` is "real"."""
    if not (layout.is_complex or complex_atoms):
        if asked == "complex":
            raise ValueError("amplitudes must be real for these atoms and this y")
        return False
    if asked == "real" and not layout.in_rows:
        raise ValueError("amplitudes must be complex for these atoms and this y")
    return asked != "real"


def _indices(shape: tuple[int, ...]) -> Array:
    """The index of every entry of an array of that shape, (size, len(shape))."""
    return np.indices(shape).reshape(len(shape), -1).T
