"""How many atoms the data hold, where they are, and how well that is known.

    selection    the one loop that chooses atoms. Start reading there.
    protocol     what that loop asks of a fit
    misfit       the likelihood-ratio test between two fits
    thresholds   the level that an atom's likelihood ratio must reach
    convex       the penalised problem: a second opinion, and the source of a fit's gap

In these modules k counts the atoms, q the real numbers in one atom's weight, and D its coordinates.
"""
