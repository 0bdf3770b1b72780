"""`recover`: atoms of the user's own model."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mfldkit._fields.spikes.arguments import SelectionRule, checked_rule, checked_samples, checked_weights
from mfldkit._fields.spikes.diagnostics.causes import findings_from
from mfldkit._fields.spikes.fits import SpikeFit
from mfldkit._fields.spikes.outcome import Review, reviewed, warn_caller
from mfldkit._fields.spikes.regression import BlassoOptions, SpikeRegression
from mfldkit._fields.spikes.report import reported_fit
from mfldkit._fields.spikes.selection import select_atoms
from mfldkit._fields.spikes.shared import Member, Pose, SharedFit, SharedParameters
from mfldkit._fields.spikes.shared_search import select_with_shared
from mfldkit._fields.spikes.snapshots import ChannelRotation
from mfldkit._fields.spikes.tables import Finding
from mfldkit._model import registry
from mfldkit._support.checks import flag, generator
from mfldkit._support.deadline import checked_max_time, time_limit

_OTHER_COLUMNS = ("amplitude", "amplitude_error", "on_border", "unresolved")


def recover(
    y: Any,
    features: Callable[..., Any],
    manifold: Any,
    *,
    shared: Mapping[str, tuple[float, float]] | None = None,
    names: Sequence[str] | None = None,
    n_atoms: int | None = None,
    noise: float | None = None,
    penalty: float | None = None,
    false_alarm: float = 1e-3,
    background: Any = None,
    nonnegative: bool = False,
    amplitudes: str | None = None,
    sample_weight: Any = None,
    loss: str = "squared",
    gain: float = 1.0,
    offset: float = 0.0,
    seed: int | np.random.Generator | None = 0,
    max_time: float | None = None,
    progress: bool = True,
) -> SpikeFit:
    """Find a few atoms with y ≈ Σ amplitudes[i] · features(positions)[i], with no grid and no first guess.

    The penalty sees each atom divided by its norm over the samples, so that it favours no width or
    rate of decay. The amplitudes returned multiply the features as they are given.

    Args:
        y: The samples, real or complex; one axis more than an atom has holds channels. NaN and masked
            samples are left out.
        features: From points (N, *point_shape) to atoms (N, n), best written in `autograd.numpy`.
        manifold: Where the positions lie.
        shared: Unknown parameters that all atoms have in common, as {name: (lowest, highest)}. They reach
            `features` as keyword arguments, and are fitted with the atoms. The gap is conditional on them.
        names: A name for each coordinate of a position, for the table's columns.
        n_atoms: Find this many atoms, and not all that stand out of the noise.
        noise: The standard deviation of a sample of weight 1; by default it is estimated.
        penalty: The strength of the penalty on the normalised atoms, in place of one chosen from the noise.
        false_alarm: The probability that pure noise gives some atom. It sets the threshold.
        background: "constant", "linear" (in the sample's index), None, or columns (n, m).
        nonnegative: Whether the amplitudes are positive, and therefore real.
        amplitudes: "real" or "complex"; by default complex where the features or y are. Real ones make the
            background's coefficients real too.
        sample_weight: The samples' relative inverse variances.
        loss: "squared", or "poisson" for y = gain · counts + offset.
        gain: For "poisson", the units of y for one count.
        offset: For "poisson", the value of y for no counts.
        seed: Makes the run repeatable.
        max_time: Seconds for the whole call. When they run out, the best fit so far is returned with a
            `ConvergenceWarning`.
        progress: Whether a long call shows a progress bar, in a terminal or a notebook.
    """
    rule = checked_rule("n_atoms", n_atoms, penalty, noise, false_alarm, loss)
    space = registry.manifold(manifold)
    if space.is_confined or not space.is_compact:
        raise ValueError("manifold must be compact, such as a box, a torus or a sphere")
    data = checked_samples("y", y)
    parameters = SharedParameters.checked({} if shared is None else shared)
    _require_keywords(features, parameters.names)
    coordinate_names = _checked_names(names, math.prod(space.point_shape))
    if nonnegative and amplitudes is None and np.iscomplexobj(data):
        amplitudes = "real"
    options = BlassoOptions(background=background, amplitudes=amplitudes, loss=loss, gain=gain, offset=offset)
    if sample_weight is not None:
        options["sample_weight"] = checked_weights(sample_weight, data)

    def pose(values: dict[str, float]) -> SpikeRegression:
        return SpikeRegression(
            data=data,
            data_name="y",
            options=options
            | BlassoOptions(features=functools.partial(features, **values) if values else features),
            manifold=space,
            nonnegative=nonnegative,
            noise=rule.noise,
            false_alarm=rule.false_alarm,
            n_shared=len(values),
        )

    progress = flag("progress", progress)
    with time_limit(checked_max_time(max_time)):
        fit, review = _fitted(parameters, pose, rule, generator(seed), progress)
    findings = fit.findings + findings_from(review.survey, "samples", rule, loss)
    warn_caller(review.shortfalls, findings)
    return replace(fit, findings=findings, names=coordinate_names)


def _fitted(
    parameters: SharedParameters, pose: Pose, rule: SelectionRule, rng: np.random.Generator, progress: bool
) -> tuple[SpikeFit, Review]:
    """The report and the self-checks. Atoms are selected in their normalised form, in few channels."""
    middle = parameters.values(np.full(len(parameters.names), 0.5))
    rotation = ChannelRotation.of(pose(parameters.named(middle)))

    def reduced(values: dict[str, float]) -> SpikeRegression:
        return pose(values) if rotation is None else rotation.reduced(pose(values))

    def normalised(values: dict[str, float]) -> SpikeRegression:
        return reduced(values).with_options(normalize=True)

    values = {}
    if parameters.names:
        selected, joint = select_with_shared(parameters, normalised, rule, rng, progress=progress)
        values = joint.values
        plain = reduced(values)
        fit, covariances = reported_fit(
            selected,
            border=0.0,
            unnormalised=plain,
            added_covariances=lambda atoms: joint.added_covariances(Member(reduced, plain, atoms)),
        )
        fit = _with_shared(fit, joint)
    else:
        selected = select_atoms(normalised(values), rule, rng, progress=progress)
        fit, covariances = reported_fit(selected, border=0.0, unnormalised=reduced(values))

    regression = pose(values)
    if rotation is not None:
        selected = rotation.restored(selected, regression.with_options(normalize=True))
        fit = rotation.restored_report(fit, covariances, selected)
    return fit, reviewed(selected, regression, rule)


def _with_shared(fit: SpikeFit, joint: SharedFit) -> SpikeFit:
    if not len(fit):  # only atoms can show what they share
        unknown = dict.fromkeys(joint.values, math.nan)
        return replace(fit, shared=unknown, shared_errors=dict(unknown))
    findings = tuple(
        Finding(
            "shared",
            f"the shared parameter {name} ended on its bound, {joint.values[name]:.6g}",
            "its best value lies outside the bounds",
            "widen them",
        )
        for name in joint.at_bounds
    )
    return replace(fit, shared=joint.values, shared_errors=joint.errors, findings=findings)


def _require_keywords(features: Any, names: tuple[str, ...]) -> None:
    """Raise unless `features` can be called with points and with the shared parameters as keywords."""
    if not callable(features):
        raise TypeError(f"features must be callable, got {features!r}")
    if not names:
        return
    try:
        inspect.signature(features).bind(None, **dict.fromkeys(names))
    except ValueError:
        return  # a compiled function may have no signature
    except TypeError as error:
        keywords = ", ".join(f"{name}=..." for name in names)
        raise TypeError(f"shared needs a function features(points, {keywords}): {error}") from None


def _checked_names(names: Any, count: int) -> tuple[str, ...]:
    if names is None:
        return ()
    given = tuple(np.ravel(np.array(names, object)))
    if not all(isinstance(name, str) for name in given):
        raise TypeError(f"names must be strings, got {names!r}")
    if len(given) != count:
        raise ValueError(f"names has {len(given)} entries, but a position has {count} coordinates")
    columns = [*given, *(f"{name}_error" for name in given), *_OTHER_COLUMNS]
    if len(set(columns)) < len(columns):
        raise ValueError(
            f"names must differ from each other and from the table's other columns, got {names!r}"
        )
    return given
