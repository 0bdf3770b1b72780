"""The local path of `deconvolve`: the estimator of selection.py, for spots that touch only their neighbours.

It minimises the same loss, under the same photon weights, and keeps the spots whose likelihood ratio
reaches the same false-alarm level. It needs no penalty to find them.

    frame.py       the way from a frame's pixels (posing.py) to its table and its residual test (review.py)
    scene.py       one frame, and a model of it
    search.py      the rounds of stepwise selection
    peaks.py       where a new spot is worth trying
    groups.py      trying a spot in or out, by a refit of its neighbours alone
    joint.py       steps and errors for all spots and the background together
                   (their matrix is built by banded.py and columns.py, in the order of ordering.py)
    widths.py      the blur's width as a shared parameter, and smoothness.py the background's scale
    stamps.py      one spot on the pixels, and the loss; stencils.py describes the blur to it
    compiled.py    when the inner loops are compiled; machine_code.py keeps them on disk

The modules that hold kernels are imported only when deconvolve is called, because numba is slow to import.

Every image here has three axes, of which the first ones may have length 1, and is stored flat. A spot is
a row of four numbers: its amplitude and three coordinates, of which the last `dim` are fitted. A depth
takes the place of the first coordinate.
"""
