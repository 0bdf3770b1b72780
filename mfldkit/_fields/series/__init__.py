"""`line_spectrum`: sinusoids in a series.

A line is an atom whose position is its frequency, and any rate of decay, and whose complex weight holds its
amplitude and phase. A resolution cell is 1 / (the series' length in time) wide.

    lines                    the function, from its arguments to its table
    times, clock, band       dates as numbers, the clock on which they lie, and the frequencies to search
    record, narrow_band      the checked series, and the decimation of a long one
    model, periodogram       lines as a `DenseModel`, and their scan
    fit                      its rivals: aliases, and other models of the trend and the noise
    trend, memory, colour    those models, with resonance
    settling                 what the choice of lines leaves open
    estimates, spectrum      the table
    causes                   the tests of the residual (band_tests, line_tests), and what may be wrong
"""

from mfldkit._fields.series.lines import line_spectrum
from mfldkit._fields.series.spectrum import LineSpectrum

__all__ = ["LineSpectrum", "line_spectrum"]
