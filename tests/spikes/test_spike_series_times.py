"""Series as instruments sample them: gaps, campaigns, rounded stamps, dates, and lines at the band's end."""

import pickle

import numpy as np
import pandas as pd
import pytest

import mfldkit as mk

pytestmark = pytest.mark.filterwarnings("error::mfldkit.ResidualWarning")


def noisy_wave(t, frequency, noise=0.1):
    return np.cos(2 * np.pi * frequency * t + 0.4) + np.random.default_rng(1).normal(0, noise, len(t))


def assert_one_line(lines, frequency):
    assert len(lines) == 1
    assert lines.frequencies[0] == pytest.approx(frequency, abs=4 * lines.frequency_errors[0])
    assert lines.amplitudes[0] == pytest.approx(1, abs=0.06)


def test_missing_samples_leave_the_band_whole_however_they_are_marked():
    t = np.arange(400.0)
    y = noisy_wave(t, 0.43)
    is_lost = np.random.default_rng(0).random(400) < 0.7
    absent = mk.line_spectrum(t[~is_lost], y[~is_lost])
    assert_one_line(absent, 0.43)
    assert absent.band[1] == pytest.approx(0.5)
    assert "band" in repr(absent)
    for times, samples in (t, np.where(is_lost, np.nan, y)), (np.where(is_lost, np.nan, t), y):
        assert mk.line_spectrum(times, samples).frequencies == pytest.approx(absent.frequencies, abs=1e-8)


def test_campaigns_are_searched_up_to_their_own_cadence():
    t = (np.array([0, 3.31, 9.77])[:, None] + np.arange(90) * 0.002).ravel()
    assert_one_line(mk.line_spectrum(t, noisy_wave(t, 171.3, noise=0.05)), 171.3)


def test_rounded_stamps_keep_the_guard_against_aliases():
    t = np.arange(300) / 30
    lines = mk.line_spectrum(t.round(3), noisy_wave(t, 2.7), band=(0, 29))
    assert_one_line(lines, 2.7)
    assert lines.band[1] == pytest.approx(15, rel=1e-4)


def test_a_line_above_the_default_band_of_uneven_times_is_named():
    t = np.sort(np.random.default_rng(0).uniform(0, 200, 80))
    with pytest.warns(mk.ResidualWarning, match=r"3\.7.*widen band"):
        lines = mk.line_spectrum(t, noisy_wave(t, 3.71))
    assert [finding.kind for finding in lines.findings] == ["band"]


def test_the_alias_of_a_drift_is_not_taken_for_a_line_outside_the_band():
    t = np.arange(100.0)
    y = np.cos(2 * np.pi * 0.012 * t) + np.random.default_rng(0).normal(0, 0.5, 100)
    with pytest.warns(mk.ResidualWarning) as caught:
        mk.line_spectrum(t, y, band=(0.1, 0.5), background="constant", noise=0.5)
    assert not any("near the frequency" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("count", [100, 101])
def test_a_line_at_nyquists_frequency_is_put_on_it(count):
    t = np.arange(count) * 0.25
    y = (-1.0) ** np.arange(count) + np.random.default_rng(count).normal(0, 0.1, count)
    lines = mk.line_spectrum(t, y)
    assert lines.frequencies == pytest.approx([2], abs=1e-9)
    assert lines.amplitudes == pytest.approx([1], abs=0.04)


DATES = pd.date_range("2025-10-20", periods=300, freq="h", tz="Europe/Paris")  # the clocks change on the 26th
DAYS = np.arange(330) / 24


@pytest.mark.parametrize(
    "as_times",
    [
        lambda dates: dates,
        pd.Series,
        lambda dates: list(dates.to_pydatetime()),
        lambda dates: dates.tz_convert(None).to_numpy(),
        lambda dates: dates - DATES[0],
    ],
    ids=["index", "column", "datetimes", "numpy", "durations"],
)
def test_dates_and_durations_give_the_fit_and_forecast_of_numbers(as_times):
    y = noisy_wave(DAYS[:300], 1.93)
    plain = mk.line_spectrum(DAYS[:300], y)
    lines = pickle.loads(pickle.dumps(mk.line_spectrum(as_times(DATES), y, unit="D")))
    assert lines.frequencies == pytest.approx(plain.frequencies, abs=1e-7)
    assert lines.phases == pytest.approx(plain.phases, abs=1e-5)
    later = pd.date_range(DATES[0], periods=330, freq="h")[300:]
    assert lines.predict(as_times(later)) == pytest.approx(plain.predict(DAYS[300:]), abs=1e-5)


def test_missing_dates_are_left_out_and_the_unit_scales_the_table():
    dates = pd.Series(DATES).mask(np.arange(300) % 7 == 0)
    lines = mk.line_spectrum(dates, noisy_wave(DAYS[:300], 1.93), unit="h")
    assert_one_line(lines, 1.93 / 24)
    assert lines.to_frame()["period"][0] == pytest.approx(24 / 1.93, rel=2e-3)


@pytest.mark.parametrize(("t", "unit"), [(DATES, None), (DATES, "fortnight"), (DAYS[:300], "D")])
def test_a_unit_that_is_missing_or_makes_no_sense_is_refused(t, unit):
    with pytest.raises((ValueError, TypeError), match="unit"):
        mk.line_spectrum(t, np.cos(DAYS[:300]), unit=unit)


CENTURIES = pd.date_range("1690", "2230", freq="2YS", unit="s")
YEARS = (CENTURIES - CENTURIES[0]).total_seconds().to_numpy() / (365.25 * 86400)
LONG_TIMES = {
    **{unit: lambda dates, unit=unit: dates.as_unit(unit) for unit in ("s", "ms", "us", "ns")},
    "zone": lambda dates: pd.Series(dates.as_unit("ns").tz_localize("UTC").tz_convert("Asia/Tokyo")),
    "periods": lambda dates: dates.to_period("Y"),
    "years": lambda dates: dates.to_numpy().astype("M8[Y]"),
    "stamps": lambda dates: list(dates.as_unit("ns")),
    "frame": lambda dates: pd.DataFrame({"date": dates.as_unit("ns")}),
    "durations": lambda dates: (dates - CENTURIES[135]).as_unit("ns"),
}


@pytest.mark.parametrize("name", LONG_TIMES)
def test_dates_may_span_centuries(name):
    times = LONG_TIMES[name](CENTURIES)
    y = noisy_wave(YEARS, 0.043)
    lines, plain = mk.line_spectrum(times, y, unit="Y"), mk.line_spectrum(YEARS, y)
    assert lines.frequencies == pytest.approx(plain.frequencies, abs=1e-8) and len(lines) == 1
    assert lines.predict(times).ravel() == pytest.approx(plain.model, abs=1e-4)


@pytest.mark.parametrize("year", ["1500", "2260", "2500"])
def test_a_forecast_and_an_epoch_may_lie_beyond_the_range_of_the_dates(year):
    y, date = noisy_wave(YEARS, 0.043), np.datetime64(year, "D")
    years = (date - np.datetime64("1690-01-01")).astype(float) / 365.25
    plain = mk.line_spectrum(YEARS, y, epoch=years)
    lines = mk.line_spectrum(CENTURIES.as_unit("ns"), y, unit="Y", epoch=date)
    assert lines.phases == pytest.approx(plain.phases, abs=1e-4)
    assert abs(lines.epoch.astype("M8[ms]") - date) <= np.timedelta64(1, "ms")
    mixed = [date, np.datetime64("1690", "ns")]
    for given in (mixed, np.fromiter(mixed, object)):
        assert lines.predict(given) == pytest.approx(plain.predict([years, 0]), abs=1e-4)


def test_nanoseconds_stay_exact_across_a_whole_second():
    dates = np.datetime64("2024-05-01T12:00:00", "ns") + 3 * np.arange(-50, 50)
    lines = mk.line_spectrum(dates, noisy_wave(np.arange(100.0), 0.2), unit="ns", epoch=dates[70])
    assert lines.t == pytest.approx(3 * np.arange(100), rel=1e-15) and lines.epoch == dates[70]


NOT_NUMBERS = {
    "text": pd.Series(DATES.strftime("%Y%m%d")),
    "string": pd.Series(DAYS[:300]).astype("string"),
    "category": pd.Series(DATES.strftime("%H"), dtype="category"),
    "bytes": np.full(300, b"12", object),
    "numpy text": np.full(300, "12", np.dtypes.StringDType()),
    "one text": [None, "1.5", *DAYS[2:300]],
    "dates": np.fromiter(DATES.tz_convert(None).as_unit("ns").to_numpy(), object),
    "durations": np.fromiter(np.arange(1, 301).astype("m8[ns]"), object),
}


@pytest.mark.parametrize("name", NOT_NUMBERS)
def test_text_and_dates_are_never_read_as_numbers(name):
    bad, good = NOT_NUMBERS[name], DAYS[:300]
    calls = [
        ("y", lambda: mk.line_spectrum(good, bad)),
        ("errors", lambda: mk.line_spectrum(good, good, errors=bad)),
        ("y", lambda: mk.objective("blasso", y=bad, operator="fourier")),
        ("image", lambda: mk.deconvolve(bad, 1.2)),
        ("sample_weight", lambda: mk.deconvolve(good, 1.2, sample_weight=bad)),
    ]
    if name not in ("dates", "durations"):
        calls += [("t", lambda unit=unit: mk.line_spectrum(bad, good, unit=unit)) for unit in (None, "D")]
    for argument, call in calls:
        with pytest.raises(TypeError, match=f"^{argument} must be .*numbers: got"):
            call()
