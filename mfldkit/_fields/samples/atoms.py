"""`recover`, from its arguments to its table."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mfldkit._derivatives.trial import FEW_POINTS, checked_output_shape
from mfldkit._fields.observations import Observations
from mfldkit._fields.penalised import Penalised
from mfldkit._fields.samples.causes import sample_findings
from mfldkit._fields.samples.model import FeatureModel
from mfldkit._inference.arguments import SelectionRule, checked_rule, checked_samples, checked_weights
from mfldkit._inference.dense.fit import DenseFit
from mfldkit._inference.dense.report import DenseErrors, flags
from mfldkit._inference.fits import SpikeFit
from mfldkit._inference.outcome import OUT_OF_TIME, warn_caller
from mfldkit._inference.selection import Selection
from mfldkit._inference.shared import SHARED_EXTENT, SharedParameters, hops_from
from mfldkit._inference.tables import Finding
from mfldkit._inference.thresholds import false_alarm_level
from mfldkit._interfaces.manifold import Manifold
from mfldkit._model import registry
from mfldkit._support.checks import Array, flag, generator
from mfldkit._support.deadline import checked_max_time, is_out_of_time, time_limit
from mfldkit._support.progress import progress_bar
from mfldkit._support.threads import blas_threads
from mfldkit_plugins.objectives.blasso import Blasso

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
    loss: str | Callable[[Any, Any], Any] = "squared",
    gain: float = 1.0,
    offset: float = 0.0,
    seed: int | np.random.Generator | None = 0,
    max_time: float | None = None,
    progress: bool = True,
) -> SpikeFit:
    """Find a few atoms with y ≈ Σ amplitudes[i] · features(positions)[i], with no grid and no first guess.

    Args:
        y: The samples, real or complex; one axis more than an atom has holds channels. NaN and masked
            samples are left out.
        features: From points (N, *point_shape) to atoms (N, n).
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
        loss: "squared", "poisson" for y = gain · counts + offset, or a function loss(prediction, y) that
            gives each sample's negative log-likelihood, and is convex in the prediction.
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
    progress = flag("progress", progress)
    if nonnegative and amplitudes is None and np.iscomplexobj(data):
        amplitudes = "real"
    objective_of = functools.partial(
        Blasso,
        data,
        normalize=True,
        amplitudes=amplitudes,
        sample_weight=None if sample_weight is None else checked_weights(sample_weight, data),
        background=background,
        loss=loss,
        gain=gain,
        offset=offset,
    )
    objective = objective_of(features)
    seed = int(generator(seed).integers(2**63))

    with time_limit(checked_max_time(max_time)), blas_threads(0), np.errstate(all="ignore"):
        model = _model(objective, features, parameters, space, rule, amplitudes, nonnegative, offset)
        start = _start(model, rule)

        def penalised(fit: DenseFit) -> Penalised:
            fitted_features = model.features_at(fit.solution.layout.place)
            return Penalised(
                objective=objective_of(fitted_features) if parameters.names else objective,
                manifold=space,
                nonnegative=nonnegative,
                level=fit.level,
                penalty=rule.penalty,
                seed=seed,
                positions=fit.points,
                amplitudes=model.observations.amplitudes(fit.solution.weights),
                misfit=fit.misfit,
                check=_Witness.of(fitted_features, space),
            )

        def second_opinion(fit: DenseFit) -> tuple[Array, Array]:
            misfit = fit.misfit._replace(value=model.white_share(fit.solution.expansion) * fit.misfit.value)
            return replace(penalised(fit), misfit=misfit).afresh()

        with progress_bar(progress, unit="rounds") as bar:
            selection = Selection.of(rule, start.level, second_opinion, bar.update)
            fit = selection.chosen(start)
        # The residual of an unfinished fit says nothing about the data.
        is_late = is_out_of_time()
        findings = _bounds_reached(fit, parameters)
        findings += () if is_late else sample_findings(fit, model.observations, rule, gain)
        table = SpikeFit(
            **_report(fit, model), findings=findings, names=coordinate_names, _deferred=penalised(fit)
        )
    warn_caller([OUT_OF_TIME] if is_late else [], findings)
    return table


def _model(
    objective: Blasso,
    features: Callable[..., Any],
    parameters: SharedParameters,
    space: Manifold,
    rule: SelectionRule,
    amplitudes: str | None,
    nonnegative: bool,
    offset: float,
) -> FeatureModel:
    """Try `features` on a few points, and check that its atoms suit the data."""
    middle = parameters.named(parameters.values(np.full(len(parameters.names), 0.5)))
    are_complex = [np.iscomplexobj(objective.data)]

    def real_part(points: Array) -> Any:
        atoms = features(points, **middle)
        are_complex.append(np.iscomplexobj(atoms))
        return np.real(atoms)

    shape = checked_output_shape(
        "features", real_part, space.sample(np.random.default_rng(0), FEW_POINTS + 1)
    )
    data_shape = objective.data.shape
    if not shape or data_shape[: len(shape)] != shape or len(data_shape) > len(shape) + 1:
        raise ValueError(f"features gives atoms of shape {shape}, but y has shape {data_shape}")
    if amplitudes == "complex" and not any(are_complex):
        raise ValueError("amplitudes must be real for these atoms and this y")
    is_complex = any(are_complex) and amplitudes != "real"
    sites = np.indices(shape).reshape(len(shape), -1).T
    observations = Observations(objective, len(shape), sites, complex_amplitudes=is_complex, offset=offset)
    if nonnegative and (is_complex or len(observations.target) > 1):
        raise ValueError('nonnegative needs y of one channel, and amplitudes="real" for complex features')
    return FeatureModel(
        **observations.model_fields(),
        n_parts=2 if is_complex else 1,
        manifold=space.normalized(),
        false_alarm=rule.false_alarm,
        nonnegative=nonnegative,
        given_variance=None if rule.noise is None else rule.noise**2,
        features=features,
        parameters=parameters,
        observations=observations,
    )


def _start(model: FeatureModel, rule: SelectionRule) -> DenseFit:
    """The background alone, under the shared parameters with which one atom would explain most."""
    size = len(model.parameters.names)
    extents = np.append(model.extents, np.full(size, SHARED_EXTENT))
    level = false_alarm_level(
        rule.false_alarm, extents, model.n_channels * model.n_parts, one_sided=model.nonnegative
    )
    background = model.observations.first_background
    start = DenseFit.empty(model, level, np.full(size, 0.5), background)
    rule.require_samples("y", model.n_samples, start.misfit)
    for place in hops_from(start.solution.layout.place):
        if is_out_of_time():
            break
        other = DenseFit.empty(model, level, place, background)
        start = max(start, other, key=lambda fit: fit.peaks.falls.max(initial=0.0))
    return start


def _report(fit: DenseFit, model: FeatureModel) -> dict[str, Any]:
    """The fields of a `SpikeFit` that follow from the fit."""
    observations, parameters = model.observations, model.parameters
    solution = fit.solution
    weights, place = solution.weights, solution.layout.place
    errors = DenseErrors.of(fit)
    amplitudes = observations.amplitudes(weights)
    position_errors = errors.of_coordinates.reshape(fit.points.shape)

    # The gradient of an amplitude's size is its direction.
    gradients = np.zeros((*weights.shape[:2], 1, errors.blocks.shape[2]))
    angles = np.arctan2(weights[..., -1] * (model.n_parts > 1), weights[..., 0])
    gradients[:, :, 0, : model.n_parts] = np.stack([np.cos(angles), np.sin(angles)][: model.n_parts], axis=-1)
    columns = {
        "positions": fit.points,
        "amplitudes": amplitudes,
        "position_errors": position_errors,
        "amplitude_errors": errors.of_functions(gradients).swapaxes(0, 1).reshape(amplitudes.shape),
        **flags(fit, position_errors, 0.0),
    }
    order = np.argsort(-np.einsum("ckp,ckp->k", weights, weights), kind="stable")
    known = 1.0 if len(fit) else math.nan  # only atoms can show what they share
    return {name: column[order] for name, column in columns.items()} | {
        "data": observations.data,
        "model": observations.in_shape(solution.prediction),
        "background": observations.background(solution),
        "noise": math.sqrt(fit.misfit.variance),
        "shared": parameters.named(known * parameters.values(place)),
        "shared_errors": parameters.named(
            known * np.sqrt(errors.of_place.diagonal()) * parameters.slopes(place)
        ),
    }


def _bounds_reached(fit: DenseFit, parameters: SharedParameters) -> tuple[Finding, ...]:
    place = fit.solution.layout.place
    return tuple(
        Finding(
            "shared",
            f"the shared parameter {name} ended on its bound, {value:.6g}",
            "its best value lies outside the bounds",
            "widen them",
        )
        for name, share, value in zip(parameters.names, place, parameters.values(place), strict=True)
        if share in (0, 1) and len(fit)
    )


@dataclass(frozen=True)
class _Witness:
    """One atom as it was during the fit. A function that reads a variable may have changed since then."""

    features: Callable[[Array], Any]
    points: Array
    atoms: Array

    @classmethod
    def of(cls, features: Callable[[Array], Any], space: Manifold) -> "_Witness":
        points = space.sample(np.random.default_rng(0), 1)
        return cls(features, points, np.array(features(points.copy())))

    def __call__(self) -> None:
        atoms = np.asarray(self.features(self.points.copy()))
        tolerance = np.sqrt(np.finfo(np.float32).eps) * np.abs(self.atoms).max()
        if atoms.shape != self.atoms.shape or np.abs(atoms - self.atoms).max() > tolerance:
            raise ValueError(
                "features no longer gives the atoms that were fitted, so their problem cannot be posed; "
                "read result before you change a variable that features uses"
            )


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
