"""A file layer that knows what a power cut could leave, and fails a chosen call.

It stands in for the `os` module under the store. Calls go on to real files, which play the page
cache. Beside them it keeps what has been synced and what has not, for each file and the directory.
"""

import fcntl
import itertools
import os
from types import SimpleNamespace

from amqpg.net.hub import native_rlock

#: Unsynced writes are torn into pieces of this size. Real sectors are larger, so this is harsher.
SECTOR = 64


class Inode:
    def __init__(self, synced=b""):
        self.synced = synced
        #: (offset, data), or (size, None) for a truncation.
        self.unsynced = ()


def _applied(content, changes, keep):
    content = bytearray(content)
    for offset, data in changes:
        if data is None:
            if keep():
                del content[offset:]
            continue
        if keep():  # the size can reach the disk without the data
            content += bytes(max(0, offset + len(data) - len(content)))
        for at in range(0, len(data), SECTOR):
            if keep():
                content += bytes(max(0, offset + at - len(content)))
                piece = data[at : at + SECTOR]
                content[offset + at : offset + at + len(piece)] = piece
    return bytes(content)


class Moment:
    """The disk between two calls."""

    def __init__(self, disk, call):
        self.call = call
        self.note = disk.note
        self._entries = dict(disk.synced_entries)
        self._changes = list(disk.unsynced_entries)
        inodes = {*self._entries.values(), *(i for c in self._changes for i in c.values())} - {None}
        self._contents = {inode: (inode.synced, inode.unsynced) for inode in inodes}

    def image(self, keep_entry, keep_data):
        """The files after a power cut now. The two functions say whether each change survives."""
        entries = dict(self._entries)
        for change in self._changes:
            if keep_entry():
                entries.update(change)
        return {
            name: _applied(*self._contents[inode], keep_data)
            for name, inode in entries.items()
            if inode
        }

    def images(self, random):
        """Nothing, everything, names without data, and some random mixtures."""
        never, always = (lambda: False), (lambda: True)
        yield self.image(never, never)
        yield self.image(always, always)
        yield self.image(always, never)
        yield self.image(lambda: random.random() < 0.5, lambda: random.random() < 0.8)
        for only in range(len(self._changes)):  # each change of a name, ahead of all the others
            yield self.image(iter([at == only for at in range(len(self._changes))]).__next__, never)


class VolatileDisk:
    def __init__(self):
        self.fcntl = SimpleNamespace(
            flock=fcntl.flock, LOCK_EX=fcntl.LOCK_EX, LOCK_NB=fcntl.LOCK_NB, LOCK_UN=fcntl.LOCK_UN
        )
        self._lock = native_rlock()
        #: Called with each call's kind and its file's role. It may raise, or block.
        self.before = lambda call, name: None
        #: What the file system says it has left.
        self.free = 1 << 40
        self.watch(None)

    def __getattr__(self, name):
        return getattr(os, name)

    def watch(self, path):
        """Begin recording `path`, whose present content counts as synced. None ends it."""
        self.path = path
        self.moments = []
        self.calls = []
        #: Each kind of call that was made, with the role of its file.
        self.steps = set()
        #: Copied into each moment.
        self.note = None
        self._descriptors = {}
        found = path.iterdir() if path and path.exists() else []
        self._entries = {file.name: Inode(file.read_bytes()) for file in found}
        self.synced_entries = dict(self._entries)
        self.unsynced_entries = []
        self._roles = dict.fromkeys(self._entries, "log")

    def fail(self, call, role, code, *, after=0):
        """Fail one such call on a file in this role, once `after` of them have gone through."""
        matches = itertools.count()
        self.failed = False

        def before(*step):
            if step == (call, role) and next(matches) == after:
                self.failed = True
                raise OSError(code, os.strerror(code))

        self.before = before

    def _role(self, name):
        if not isinstance(name, str):
            return "directory"
        if not name.endswith(".log"):
            return "cut" if name.endswith(".cut") else "manifest"
        if name not in self._roles:  # a compaction reuses the number of a file that it replaces
            reused = any(other[:12] == name[:12] for other in self._roles)
            self._roles[name] = "compacted" if reused else "log"
        return self._roles[name]

    def mark(self, call):
        with self._lock:
            self.moments.append(Moment(self, call))

    def _step(self, call, name):
        if self.path:
            with self._lock:
                self.mark(f"before {call} {name}")
                self.calls.append((call, name))
                role = self._role(name)
                self.steps.add((call, role))
            self.before(call, role)

    def _change_entries(self, change):
        self._entries.update(change)
        self.unsynced_entries.append(change)

    def open(self, name, flags, mode=0o777, *, dir_fd=None):
        if flags & os.O_CREAT:
            self._step("create", name)
        with self._lock:
            descriptor = os.open(name, flags, mode, dir_fd=dir_fd)
            if self.path and dir_fd is not None:
                if not self._entries.get(name):
                    self._change_entries({name: Inode()})
                elif flags & os.O_TRUNC:
                    self._entries[name].unsynced += ((0, None),)
                self._descriptors[descriptor] = name, self._entries[name]
            else:
                self._descriptors[descriptor] = name, None
            return descriptor

    def pwritev(self, descriptor, parts, offset):
        name, inode = self._descriptors[descriptor]
        data = b"".join(parts)
        try:
            self._step("write", name)
        except OSError:
            data = data[: len(data) // 2]  # a failing write may have done part of its work
            raise
        finally:
            with self._lock:
                os.pwrite(descriptor, data, offset)
                if inode:
                    inode.unsynced += ((offset, data),)
        return len(data)

    def ftruncate(self, descriptor, size):
        name, inode = self._descriptors[descriptor]
        self._step("truncate", name)
        with self._lock:
            os.ftruncate(descriptor, size)
            if inode:
                inode.unsynced += ((size, None),)

    def fsync(self, descriptor):
        name, inode = self._descriptors[descriptor]
        try:
            self._step("sync", name)
        except OSError:
            if inode:  # as on Linux: the pages stay readable, and no later sync writes them
                inode.unsynced = ()
            raise
        with self._lock:
            if inode:
                inode.synced = _applied(inode.synced, inode.unsynced, lambda: True)
                inode.unsynced = ()
            elif name == self.path:
                self.synced_entries = dict(self._entries)
                self.unsynced_entries = []

    fdatasync = fsync

    def rename(self, name, new_name, **descriptors):
        self._step("rename", name)
        with self._lock:
            os.rename(name, new_name, **descriptors)
            if self.path:
                self._change_entries({name: None, new_name: self._entries[name]})

    def unlink(self, name, *, dir_fd):
        self._step("unlink", name)
        with self._lock:
            os.unlink(name, dir_fd=dir_fd)
            if self.path:
                self._change_entries({name: None})

    def fstatvfs(self, descriptor):
        return SimpleNamespace(f_bavail=self.free, f_frsize=1)
