"""mfldkit's built-in plugins. They load through entry points, like any others."""

import mfldkit  # noqa: F401  # its import hook must see each module below
