"""A user's stack of frames, read one frame at a time, whatever holds it."""

import contextlib
import itertools
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sized
from typing import IO, Any, TypeAlias

import numpy as np

from mfldkit._inference.arguments import checked_samples
from mfldkit._inference.arrays import numeric_array
from mfldkit._support.checks import Array

Frame: TypeAlias = Array | str
"""A frame's checked pixels, or the reason why it has none."""

INTERRUPTED = "not reached before Ctrl-C"


def is_dask_array(image: object) -> bool:
    """Whether it is one, without importing Dask."""
    return hasattr(image, "to_delayed")


def described(error: BaseException) -> str:
    """The error as a frame's reason for failing."""
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    return str(error) if isinstance(error, TypeError | ValueError) else f"{type(error).__name__}: {error}"


def checked_frame(frame: Any, shape: tuple[int, ...]) -> Frame:
    """The pixels of a frame that should have that `shape`. It may be the error that came in its place."""
    if isinstance(frame, BaseException):
        return described(frame)
    try:
        pixels = checked_samples("image", frame)
    except Exception as error:  # a lazy frame is read only now
        return described(error)
    if pixels.shape != shape:
        return f"it has shape {pixels.shape}, but the first frame has {shape}"
    return pixels


class Movie:
    """`given` is an array, a Dask array, a sequence or any iterable."""

    def __init__(self, given: Any) -> None:
        self.given = given
        self.length = len(given) if isinstance(given, Sized) and getattr(given, "shape", None) != () else None
        self.cut_short_by: BaseException | None = None
        """What the reader raised, if that left the later frames out of reach."""
        self._is_indexed = self.length is not None and hasattr(given, "__getitem__")
        self._read: list[Frame] = []
        """Copies of the frames that were taken from `_unread` ahead of their turn: it may reuse its array."""
        self._shelf: IO[bytes] | None = None
        """Earlier ones than those, since a movie may start dark for longer than memory can hold."""
        if is_dask_array(given):
            if not self.length:
                raise ValueError("the stack has no frames")
            self.example = numeric_array("image", np.zeros(given.shape[1:], given.dtype))
            return
        try:
            self._unread = self._guarded(iter(given))
        except TypeError:
            raise TypeError(
                f"with stack=True, image must be a sequence of frames, got {type(given)}"
            ) from None
        self.example = self._first_numbers()
        """The first frame that holds numbers."""

    def __iter__(self) -> Iterator[Frame]:
        """Every frame, once."""
        return itertools.chain(self._drained(), self._checked(self._unread))

    def samples(self, count: int) -> Iterator[list[Array]]:
        """The sound ones of about `count` frames at a time, until all were seen.

        Each lot is spread over the movie, or is the next of an iterator.
        """
        for frames in self._spread_lots(count) if self._is_indexed else self._next_lots(count):
            yield [frame for frame in frames if not isinstance(frame, str)]

    def _spread_lots(self, count: int) -> Iterator[list[Frame]]:
        unseen = np.arange(self.length or 0)
        while len(unseen):
            places = np.unique(np.linspace(0, len(unseen) - 1, count).round().astype(int))
            chosen: Iterable[Any] = map(self._at, unseen[places])
            if is_dask_array(self.given):
                with contextlib.suppress(Exception):  # if a chunk fails, the frames are read one by one
                    chosen = self.given[unseen[places]].compute()
            yield list(self._checked(chosen))
            unseen = np.delete(unseen, places)

    def _next_lots(self, count: int) -> Iterator[list[Frame]]:
        self._read += self._checked(itertools.islice(self._unread, max(count - len(self._read), 0)))
        while self._read:
            yield self._read
            if self._shelf is None:
                self._shelf = tempfile.TemporaryFile()  # noqa: SIM115 (it outlives this call)
                weakref.finalize(self, self._shelf.close)
            pickle.dump(self._read, self._shelf, pickle.HIGHEST_PROTOCOL)
            self._read = list(self._checked(itertools.islice(self._unread, count)))

    def _guarded(self, frames: Iterator[Any]) -> Iterator[Any]:
        """The frames, with the error in place of one that cannot be read. An index can get past that."""
        count = 0
        try:
            try:
                for frame in frames:
                    count += 1
                    yield frame
            except Exception as error:
                if self.length is None or not self._is_indexed:
                    raise
                yield error
                yield from map(self._at, range(count + 1, self.length))
        except (Exception, KeyboardInterrupt) as error:
            self.cut_short_by = error
            yield error

    def _at(self, index: int) -> Any:
        try:
            return self.given[int(index)]
        except Exception as error:
            return error

    def _checked(self, frames: Iterable[Any]) -> Iterator[Frame]:
        return (checked_frame(frame, self.example.shape) for frame in frames)

    def _drained(self) -> Iterator[Frame]:
        if self._shelf is not None:
            end = self._shelf.tell()
            self._shelf.seek(0)
            while self._shelf.tell() < end:
                yield from pickle.load(self._shelf)
        while self._read:
            yield self._read.pop(0)

    def _first_numbers(self) -> Array:
        faults: list[BaseException] = []
        for frame in self._unread:
            if isinstance(frame, BaseException):
                faults.append(frame)
                continue
            try:
                pixels = numeric_array("image", frame)
            except (TypeError, OSError) as fault:
                faults.append(fault)
                continue
            self._read += [*map(described, faults), checked_frame(pixels, pixels.shape)]
            return pixels
        raise self.cut_short_by or (faults[0] if faults else ValueError("the stack has no frames"))
