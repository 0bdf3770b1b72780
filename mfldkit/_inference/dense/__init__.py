"""A `Fit` for atoms that may each touch every sample, such as lines or the user's own.

    model        what a field supplies: its atoms, its scan, its neighbours and its noise
    losses       the squared loss, and any sum of convex terms
    solution     the best weights on given positions
    refit        Gauss-Newton steps in the positions, and standard errors
    candidates   what a new atom would gain
    pairs        Wald's test of each atom, and of close pairs
    fit          those parts, as the loop asks for them

Everything here is real. The data are C channels of n rows, and a complex sample takes two rows. An atom has P
parts, each with a weight in every channel: a cosine and a sine are two. The background has m columns, and
there are p shared parameters. L = k P + m unknowns in each channel are linear, and K = k D + p are not.
"""
