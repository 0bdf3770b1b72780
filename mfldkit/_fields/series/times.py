"""Times as users have them: numbers, dates or durations, from NumPy, pandas or `datetime`.

Dates become the time since the first of them, in a named unit. Those with a time zone are compared in UTC,
so a change of the clocks leaves no gap.
"""

import datetime
import math
import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfldkit._inference.arguments import real_samples
from mfldkit._support.checks import Array, real_number

_DAY = 86400.0
_JULIAN_YEAR = 365.25 * _DAY
_UNIT_SECONDS = {
    name: seconds
    for names, seconds in [
        ("ns nanosecond", 1e-9),
        ("us microsecond", 1e-6),
        ("ms millisecond", 1e-3),
        ("s second", 1.0),
        ("m min minute", 60.0),
        ("h hour", 3600.0),
        ("D d day", _DAY),
        ("W week", 7 * _DAY),
        ("M month", _JULIAN_YEAR / 12),
        ("Y year", _JULIAN_YEAR),
    ]
    for name in names.split()
}
_UNIT_EXAMPLES = '"s", "min", "h", "D", "W", "M", "Y" or a duration'
_SECOND = np.timedelta64(1, "s")


@dataclass(frozen=True)
class TimeScale:
    """How times of the user's kind become numbers. The default leaves numbers as they are."""

    unit: str | None = None
    """The unit's name, for display."""
    unit_seconds: float = 1.0
    origin: np.datetime64 | None = None
    """The date that counts as 0."""
    has_zone: bool = False

    @classmethod
    def of(cls, t: Any, unit: Any) -> "TimeScale":
        """The scale for the times `t`, in that `unit`."""
        stamps = _stamps("t", t)
        if stamps is None:
            real_samples("t", t, missing=np.nan)  # refuses text
            if unit is not None:
                raise ValueError("unit goes with dates or durations; numbers in t keep their own unit")
            return cls()
        if unit is None:
            raise TypeError(
                f"t holds dates or durations, so give the unit of time for the frequencies: {_UNIT_EXAMPLES}"
                '; unit="D" gives cycles a day'
            )
        values, has_zone = stamps
        known = values[~np.isnat(values)]
        origin = known.min() if values.dtype.kind == "M" and known.size else None
        return cls(str(unit), _unit_seconds(unit), origin, has_zone)

    def numbers(self, name: str, times: Any) -> Array:
        """`times` as a new array of numbers, with NaN where they are missing."""
        stamps = _stamps(name, times)
        if stamps is None:
            numbers = real_samples(name, times, missing=np.nan)
            if np.isinf(numbers).any():
                raise ValueError(f"{name} must be finite; mark a missing time with NaN")
            return numbers
        values, has_zone = stamps
        if np.isnat(values).all():
            return np.full(values.shape, np.nan)
        if self.unit is None or (values.dtype.kind == "M" and self.origin is None):
            raise TypeError(f"{name} holds dates or durations, but the series' times are of another kind")
        if values.dtype.kind == "M":
            if has_zone != self.has_zone:
                raise ValueError(f"{name} and the series' dates must both have a time zone, or neither")
            return np.asarray(_seconds_between(self.origin, values) / self.unit_seconds)
        return np.asarray(values / _SECOND / self.unit_seconds)

    def epoch(self, given: Any) -> float:
        """The user's epoch as a number. For dates it may also be text, as in "2024-03-29"."""
        if isinstance(given, str) and self.origin is not None:
            try:
                given = datetime.datetime.fromisoformat(given)
            except ValueError:
                raise ValueError(f'epoch must be a date, such as "2024-03-29", got {given!r}') from None
        if _stamps("epoch", given) is not None:
            given = self.numbers("epoch", given)[()]
        return real_number("epoch", given)

    def starting_at(self, time: float) -> "TimeScale":
        """The scale of dates that counts from `time`, to the nearest microsecond or finer."""
        assert self.origin is not None
        seconds = time * self.unit_seconds
        whole, rest = _split(self.origin)
        whole += math.floor(seconds) * _SECOND
        is_fine = np.datetime_data(self.origin.dtype)[0] == "ns" and _fits(whole, self.origin.dtype)
        tick = np.timedelta64(1, "ns") if is_fine else np.timedelta64(1, "us")
        origin = whole + round((rest / _SECOND + seconds % 1) * (_SECOND / tick)) * tick
        return TimeScale(self.unit, self.unit_seconds, origin, self.has_zone)

    def origin_date(self) -> np.datetime64 | datetime.datetime:
        """The origin as a date that can be subtracted from the user's."""
        assert self.origin is not None
        if not self.has_zone:
            return self.origin
        if "pandas" in sys.modules:  # its timestamps keep nanoseconds
            return sys.modules["pandas"].Timestamp(self.origin, tz="UTC")
        return self.origin.astype("M8[us]").item().replace(tzinfo=datetime.UTC)


def _split(dates: Any) -> tuple[Any, Any]:
    """The dates in whole seconds, and the durations by which they are later."""
    whole = dates.astype("M8[s]")
    return whole, dates - whole


def _seconds_between(origin: Any, dates: Array) -> Array:
    """NumPy's own difference wraps around at 292 years of nanoseconds, and so does its change of units."""
    whole, rest = (own - other for own, other in zip(_split(dates), _split(origin), strict=True))
    tick = np.ones((), rest.dtype)
    ticks_a_second = _SECOND / tick
    return (whole / _SECOND * ticks_a_second + rest / tick) / ticks_a_second


def _fits(stamp: Any, dtype: np.dtype[Any]) -> bool:
    """Whether the date or duration is within the range of that finer type."""
    seconds = stamp.astype(f"{dtype.kind}8[s]").astype(float)
    ticks_a_second = _SECOND / np.ones((), f"m8[{np.datetime_data(dtype)[0]}]")
    return bool((abs(seconds) + 1) * ticks_a_second < np.iinfo(np.int64).max)


def _unit_seconds(unit: Any) -> float:
    stamps = _stamps("unit", unit)
    seconds = 0.0
    if stamps is not None and stamps[0].dtype.kind == "m" and stamps[0].ndim == 0:
        seconds = float(stamps[0] / _SECOND)
    elif isinstance(unit, str) and (match := re.fullmatch(r"(\d*) ?([A-Za-z]+)", unit)):
        count, name = match.groups()
        if len(name) > len("min"):
            name = name.lower().removesuffix("s")
        seconds = int(count or 1) * _UNIT_SECONDS.get(name, 0.0)
    if not seconds > 0:
        raise ValueError(f"unit must be {_UNIT_EXAMPLES}, got {unit!r}")
    return seconds


def _stamps(name: str, value: Any) -> tuple[Array, bool] | None:
    """Dates or durations as a NumPy array, and whether they had a time zone. None for anything else."""
    dtype = getattr(value, "dtype", None)
    if getattr(dtype, "tz", None) is not None:  # NumPy would convert pandas' zoned dates one by one
        return np.asarray(value.to_numpy(dtype=value.dtype.base)), True
    is_single = isinstance(value, datetime.date | datetime.timedelta) or hasattr(value, "to_timestamp")
    is_column = hasattr(value, "columns") and value.shape[1:] == (1,)
    if not (
        is_single or is_column or isinstance(value, list | tuple) or getattr(dtype, "kind", "f") in "MmO"
    ):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None  # the check of numbers will say what is wrong
    if isinstance(value, list | tuple) and array.dtype.kind in "Mm" and array.ndim == 1:
        array = np.fromiter(value, object)  # their units may differ
    has_zone = False
    if array.dtype == object:
        entries = [_stamp(entry) for entry in array.flat]
        known = [entry for entry in entries if entry is not None]
        if not known:
            return None
        kinds = {(stamp.dtype.kind, is_zoned) for stamp, is_zoned in known}
        n_missing = sum(map(_is_missing, array.flat))
        if len(kinds) > 1 or len(known) + n_missing < array.size:
            raise TypeError(f"{name} mixes dates with and without a time zone, durations or other things")
        first, has_zone = known[0]
        common = np.result_type(f"{first.dtype.kind}8[s]", *{stamp.dtype for stamp, _ in known})
        if not all(stamp.dtype == common or _fits(stamp, common) for stamp, _ in known):
            common = np.dtype(f"{common.kind}8[us]")
        stamps = ["NaT" if entry is None else entry[0].astype(common) for entry in entries]
        array = np.array(stamps, common).reshape(array.shape)
    if array.dtype.kind not in "Mm":
        return None
    if np.ma.isMaskedArray(value):
        array = np.where(np.ma.getmaskarray(value), np.array("NaT", array.dtype), array)
    if np.datetime_data(array.dtype)[0] in "YM":  # months have no fixed length in seconds
        array = array.astype(f"{array.dtype.kind}8[s]")
    return array, has_zone


def _stamp(entry: Any) -> tuple[np.datetime64 | np.timedelta64, bool] | None:
    """One date or duration, and whether it has a time zone."""
    if _is_missing(entry):
        return None
    if hasattr(entry, "to_timestamp"):  # a pandas Period stands for its start
        entry = entry.to_timestamp()
    has_zone = getattr(entry, "tzinfo", None) is not None
    if isinstance(entry, datetime.date | datetime.timedelta) and hasattr(entry, "to_numpy"):
        return entry.to_numpy(), has_zone
    if isinstance(entry, datetime.datetime) and has_zone:
        return np.datetime64(entry.astimezone(datetime.UTC).replace(tzinfo=None)), True
    if isinstance(entry, datetime.date):
        return np.datetime64(entry), False
    if isinstance(entry, datetime.timedelta):
        return np.timedelta64(entry), False
    return (entry, False) if isinstance(entry, np.datetime64 | np.timedelta64) else None


def _is_missing(entry: Any) -> bool:
    if "pandas" in sys.modules:
        return sys.modules["pandas"].isna(entry) is True
    return entry is None or (isinstance(entry, float | np.datetime64 | np.timedelta64) and entry != entry)
