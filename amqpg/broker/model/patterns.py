"""Regular expressions that operators write, with a bound on the time that a match may take."""

from __future__ import annotations

from functools import lru_cache

#: Of CPU time, for each of two tries.
_SECONDS = 0.01


class Pattern:
    """Python's syntax, with POSIX classes such as `[[:alpha:]]`. A bad one raises ValueError."""

    def __init__(self, text: str) -> None:
        import regex  # a megabyte that a broker without patterns does not need

        try:
            self._compiled = regex.compile(text)
        except regex.error as error:
            raise ValueError(str(error)) from None

    def is_found_in(self, name: str) -> bool:
        """Raises TimeoutError if it cannot tell in time."""
        try:
            return self._search(name)
        except TimeoutError:  # the clock is the whole process's, so other threads may be to blame
            return self._search(name)

    def _search(self, name: str) -> bool:
        return self._compiled.search(name, timeout=_SECONDS, concurrent=False) is not None


#: The library's own cache is too small for a broker with hundreds of users.
compile_pattern = lru_cache(maxsize=16384)(Pattern)
