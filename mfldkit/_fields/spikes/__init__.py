"""Spots in images."""

from mfldkit._fields.spikes.fits import SpotFit, StackFit
from mfldkit._fields.spikes.images import deconvolve

__all__ = ["SpotFit", "StackFit", "deconvolve"]
