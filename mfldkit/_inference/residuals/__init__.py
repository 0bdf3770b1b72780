"""Whether a fit's residual looks like the noise that the fit assumed, and the likely cause if not.

    residual       the residual in standard deviations
    sample_tests   samples that measure nothing
    noise_tests    correlation, and unequal or misstated noise
    evidence       what a test saw, in a form that adds up over frames
    causes         from all the evidence to a finding

Each field adds its own tests and causes.
"""
