"""Copies of a movie's first frames in a temporary file, so that a finished fit has no need of its source."""

import contextlib
import os
import pickle
import tempfile
import weakref
from pathlib import Path

from mfldkit._fields.images.movies import Frame
from mfldkit._support.checks import Array

_MOST_BYTES = 2**28


class FrameCopies:
    """The file is open only while it is in use, since a program may hold thousands of fits."""

    def __init__(self, example: Array) -> None:
        self.capacity = _MOST_BYTES // max(example.nbytes, 1)
        """The frames before this one are kept."""
        self._path: Path | None = None
        self._offsets: dict[int, int] = {}

    def keep(self, index: int, frame: Frame) -> None:
        """Copy frame number `index`, if it is sound and within the capacity, and the disk has room."""
        if isinstance(frame, str) or index >= self.capacity:
            return
        with contextlib.suppress(OSError):
            with open(self._path or self._new_file(), "ab") as file:
                offset = file.tell()
                pickle.dump(frame, file, pickle.HIGHEST_PROTOCOL)
            self._offsets[index] = offset

    def get(self, index: int) -> Array | None:
        """Frame number `index`, if it was kept and nobody has cleared the file away."""
        if self._path is None or index not in self._offsets or not self._path.exists():
            return None
        with open(self._path, "rb") as file:
            file.seek(self._offsets[index])
            return pickle.load(file)

    def _new_file(self) -> Path:
        descriptor, name = tempfile.mkstemp(prefix="mfldkit-frames-")
        os.close(descriptor)
        self._path = Path(name)
        weakref.finalize(self, self._path.unlink, missing_ok=True)
        return self._path
