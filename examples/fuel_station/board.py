"""A till's copy of the unsettled fills, kept right by versions."""

from names import SOLD, describe


class Board:
    def __init__(self, take_snapshot, say):
        self.version = None
        self.fills = {}
        self._take_snapshot = take_snapshot
        self._say = say

    def refresh(self):
        """Subscribe before calling this, so that nothing falls between snapshot and changes."""
        snapshot = self._take_snapshot()
        if self.version is None or snapshot["version"] > self.version:
            self.version = snapshot["version"]
            self.fills = {fill["id"]: fill for fill in snapshot["fills"]}
            self._say(f"took a snapshot at version {self.version}")

    def follow(self, version, fill=None):
        """Take in a change to `fill`, or a tick, which has only the version."""
        if self.version is None:
            self.refresh()
        elif fill and version == self.version + 1:
            self.version = version
            self.fills[fill["id"]] = fill
            if fill["state"] == SOLD:
                del self.fills[fill["id"]]
            self._say(f"version {version}: {describe(fill)}")
        elif version > self.version:
            self._say(f"a gap: the server is at version {version}, and this till at {self.version}")
            self.refresh()
        # Otherwise a snapshot has covered it.
