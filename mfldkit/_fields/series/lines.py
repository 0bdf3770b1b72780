"""`line_spectrum`, from its arguments to its table."""

from typing import Any

import numpy as np

from mfldkit._fields.series.band import checked_band
from mfldkit._fields.series.causes import series_findings
from mfldkit._fields.series.clock import Sampling
from mfldkit._fields.series.estimates import spectrum_of
from mfldkit._fields.series.narrow_band import posed_search
from mfldkit._fields.series.record import Record
from mfldkit._fields.series.settling import chosen_lines
from mfldkit._fields.series.spectrum import LineSpectrum
from mfldkit._fields.series.times import TimeScale
from mfldkit._inference.arguments import checked_rule, checked_samples, real_samples
from mfldkit._inference.outcome import OUT_OF_TIME, warn_caller
from mfldkit._support.checks import Array, flag, generator, whole_number
from mfldkit._support.deadline import checked_max_time, is_out_of_time, time_limit
from mfldkit._support.progress import progress_bar
from mfldkit._support.threads import blas_threads

# Smaller errors would give weights, 1 / errors², near overflow.
_LEAST_ERROR = 1e-100
_MOST_HARMONICS = 50  # a step's cost grows as their square


def line_spectrum(
    t: Any,
    y: Any,
    *,
    band: Any = None,
    unit: Any = None,
    damped: bool = False,
    harmonics: int = 1,
    n_lines: int | None = None,
    errors: Any = None,
    noise: float | None = None,
    penalty: float | None = None,
    false_alarm: float = 1e-3,
    background: Any = "auto",
    epoch: Any = None,
    seed: int | np.random.Generator | None = 0,
    max_time: float | None = None,
    progress: bool = True,
) -> LineSpectrum:
    """Find the lines amplitude · cos(2π frequency (t − epoch) + phase) in a series, with no grid.

    Args:
        t: The times, (n,), in any order and spacing: numbers, dates or durations. Rows whose time is
            missing are left out.
        y: The samples, (n,) or (n, channels). NaN and masked ones are left out. Complex samples give
            lines amplitude · exp(i …), of signed frequency.
        band: The lowest and highest frequency, in cycles per unit of time; by default up to half the
            sampling rate. For evenly spaced times, aliases of its lowest part are cut off.
        unit: For dates and durations, the unit of time, such as "s", "h", "D", "Y" or a duration.
        damped: Whether each line is also multiplied by exp(−rate (t − epoch)), with a rate of its own.
        harmonics: Give each line this many waves, at 1, 2, ... times its frequency.
        n_lines: Find this many lines, and not all that stand out of the noise.
        errors: The samples' standard deviations. They are scaled up if the residual shows more noise.
        noise: The standard deviation of a sample (in units of its `errors`), taken on trust.
        penalty: The strength of the penalty, in place of one chosen from the noise.
        false_alarm: The probability that pure noise gives some line. It sets the threshold.
        background: "constant", "linear", None, or columns (n, m). "auto" is a constant, or a polynomial
            trend if the data call for one.
        epoch: The time to which phases and damped amplitudes refer. By default it is 0, or for dates and
            damped lines the first time.
        seed: Makes the run repeatable.
        max_time: Seconds for the whole call. When they run out, the best fit so far is returned with a
            `ConvergenceWarning`.
        progress: Whether a long call shows a progress bar, in a terminal or a notebook.
    """
    rule = checked_rule("n_lines", n_lines, penalty, noise, false_alarm)
    damped = flag("damped", damped)
    progress = flag("progress", progress)
    harmonics = whole_number("harmonics", harmonics)
    if harmonics > _MOST_HARMONICS:
        raise ValueError(f"harmonics must be at most {_MOST_HARMONICS}, got {harmonics}")
    scale = TimeScale.of(t, unit)
    given_epoch = None if epoch is None else scale.epoch(epoch)
    times, data = _checked_series(scale.numbers("t", t), y)
    weights = None if errors is None else _inverse_variances(errors, data)

    is_used = np.isfinite(data) if weights is None else weights > 0
    used_times = times[is_used.reshape(len(times), -1).any(axis=1)]
    if not len(used_times) or not np.ptp(used_times):
        raise ValueError("t must hold at least two different times with samples")
    sampling = Sampling.of(used_times, scale.unit_seconds)
    is_automatic = isinstance(background, str) and background == "auto"
    record = Record(
        times=times,
        data=data,
        weights=weights,
        sampling=sampling,
        band=checked_band(band, sampling, is_complex=np.iscomplexobj(data), damped=damped),
        is_band_given=band is not None,
        background="constant" if is_automatic else background,
        has_free_trend=is_automatic and not damped,  # a plain decay is a damped line
        damped=damped,
        harmonics=harmonics,
        rule=rule,
    )
    if given_epoch is None:
        given_epoch = sampling.first if damped or scale.origin is not None else 0.0

    seed = int(generator(seed).integers(2**63))

    with time_limit(checked_max_time(max_time)), blas_threads(0), np.errstate(all="ignore"):
        search = posed_search(record)
        with progress_bar(progress, unit="rounds") as bar:
            fit = chosen_lines(search, seed, bar.update)
        # The residual of an unfinished fit says nothing about the data.
        is_late = is_out_of_time()
        findings = () if is_late else series_findings(fit)
        spectrum = spectrum_of(fit, search, record, scale, given_epoch, findings)
    warn_caller([OUT_OF_TIME] if is_late else [], findings)
    return spectrum


def _checked_series(times: Array, y: Any) -> tuple[Array, Array]:
    """The times, (n,), and the samples, (n,) or (n, channels), which are missing wherever their time is."""
    if times.ndim not in (1, 2) or times.size != len(times):
        raise ValueError(f"t must be one time for each sample, got shape {times.shape}")
    data = checked_samples("y", y)
    if len(times) != len(data):
        raise ValueError(f"t has {len(times)} entries, but y has {len(data)}")
    if data.ndim > 2:
        raise ValueError(f"y must have shape (n,) or (n, channels), got {data.shape}")
    if data.shape[1:] == (1,):
        data = data[:, 0]
    times = times.flatten()
    data[np.isnan(times)] = np.nan
    return times, data


def _inverse_variances(errors: Any, data: Array) -> Array:
    """1 / errors², in the shape of `data`. The error of a missing sample may be missing too."""
    given = real_samples("errors", errors, missing=np.nan)
    if given.squeeze().shape == data.squeeze().shape:
        given = given.reshape(data.shape)
    elif given.shape == data.shape[:1]:  # one for all channels at each time
        given = given[:, None]
    elif given.ndim:
        raise ValueError(f"errors has shape {given.shape}, but the data have shape {data.shape}")

    deviations = np.where(np.isnan(data), np.inf, given)
    is_positive = deviations > 0
    if not is_positive.all():
        raise ValueError(f"errors must be positive, got {deviations[~is_positive][0]}")
    if np.isinf(deviations).all() or deviations.min() < _LEAST_ERROR:
        raise ValueError(f"errors must be above {_LEAST_ERROR} and not all infinite, got {deviations.min()}")
    return deviations**-2
