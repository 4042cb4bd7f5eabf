"""Regular expressions that operators write, with a bound on the time that a match may take."""

from __future__ import annotations

import re
from functools import lru_cache
from traceback import clear_frames

#: Of CPU time, for each of two tries.
_SECONDS = 0.01
#: Compiling cannot be cut short, and it writes out repeats. They may add this many pieces.
_MAX_GROWTH = 30_000
#: An escape, a set, a repeat with its least count, or any other character.
_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?|\{0*([0-9]{1,20})[0-9,]*\}|.", re.DOTALL)


class Pattern:
    """Python's syntax, with POSIX classes such as `[[:alpha:]]`. A bad one raises ValueError."""

    def __init__(self, text: str) -> None:
        import regex  # a megabyte that a broker without patterns does not need

        if _written_out(text) > len(text) + _MAX_GROWTH:
            raise ValueError("it has too many repeats")
        try:
            self._compiled = regex.compile(text)
        except (regex.error, RecursionError) as error:
            clear_frames(error.__traceback__)  # they are a cycle, which holds our callers' too
            raise ValueError(str(error)) from None

    def is_found_in(self, name: str) -> bool:
        """Raises TimeoutError if it cannot tell in time."""
        try:
            return self._search(name)
        except TimeoutError:  # the clock is the whole process's, so other threads may be to blame
            return self._search(name)

    def _search(self, name: str) -> bool:
        return self._compiled.search(name, timeout=_SECONDS, concurrent=False) is not None


def _written_out(text: str) -> int:
    """About how many pieces the pattern has, with each repeat as often as it must match."""
    groups, last = [0], 0
    for piece in _PIECE.finditer("".join(text.split())):  # (?x) lets spaces stand anywhere
        if least := "2" if piece[0] == "+" else piece[1]:
            more = min(last * max(int(least) - 1, 0), len(text) + _MAX_GROWTH)
            groups[-1] += more
            last += more
        elif piece[0] == "(":
            groups.append(0)
        else:
            last = groups.pop() if piece[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)


#: The library's own cache is too small for a broker with hundreds of users.
compile_pattern = lru_cache(maxsize=16384)(Pattern)
