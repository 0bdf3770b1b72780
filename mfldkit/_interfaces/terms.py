"""The terms of a long sum. `+` only nests its two sides, so `sum` takes time linear in the terms."""

import textwrap
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

Part = TypeVar("Part")

_LONGEST_NAME = 200  # characters


class NestedTerms(Generic[Part]):
    """Σ factor · part, where a part may be such a sum itself, to any depth."""

    def __init__(self, terms: Sequence[tuple[float, Part]]) -> None:
        self._nested = terms

    @cached_property
    def terms(self) -> list[tuple[float, Part]]:
        """The same sum with its brackets multiplied out, in order."""
        flat = []
        pending: list[tuple[float, Any]] = list(reversed(self._nested))
        while pending:
            factor, part = pending.pop()
            if isinstance(part, NestedTerms) and part._is_bracket:
                inner = vars(part).get("terms") or part._nested
                pending += [(factor * own, each) for own, each in reversed(inner)]
            else:
                flat.append((factor, part))
        return flat

    @property
    def _is_bracket(self) -> bool:
        """Whether this is no more than its terms."""
        return True

    def __getstate__(self) -> dict[str, Any]:
        # Pickling the nested terms would recurse as deep as the sum is long.
        return {"terms": self.terms} | {
            name: value for name, value in vars(self).items() if name != "_nested"
        }


def shortened(name: str) -> str:
    """The name of a sum, with its end left out if it is long."""
    return textwrap.shorten(name, _LONGEST_NAME, placeholder=" ...")
