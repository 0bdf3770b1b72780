"""`recover`: atoms of the user's own model, in any samples.

atoms      the function, from its arguments to its table
model      the user's features as a `DenseModel`
scan       a table of atoms that covers the manifold
causes     the tests of the residual, and what may be wrong
"""

from mfldkit._fields.samples.atoms import recover

__all__ = ["recover"]
