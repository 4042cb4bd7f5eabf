"""Every system call that the store makes.

A failed sync raises StoreError, not OSError, so that no handler of a full disk can retry it: the
kernel may have dropped the pages, and a second sync would then succeed without them.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gevent import monkey

from amqpg.broker.store.errors import StoreError, StoreLocked

# gevent's version leaves a directory open, and so locked, until the hub next runs.
_close = monkey.get_original("os", "close")
_MOST_PARTS = 1024  # IOV_MAX


def _sync(descriptor: int, path: Path, *, data_only: bool = False) -> None:
    try:
        if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        elif data_only:
            os.fdatasync(descriptor)
        else:
            os.fsync(descriptor)
    except OSError as error:
        raise StoreError(f"cannot sync {path}: {error.strerror}") from error


def make_directory(path: Path) -> None:
    """Create what is missing of `path`, durably."""
    if path.exists():
        return
    make_directory(path.parent)
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        return
    parent = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _sync(parent, path.parent)
    finally:
        _close(parent)


class File:
    __slots__ = ("descriptor", "path")

    def __init__(self, descriptor: int, path: Path) -> None:
        self.descriptor = descriptor
        self.path = path

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes, or fewer where the file ends."""
        data = os.pread(self.descriptor, size, offset)
        while len(data) < size:
            more = os.pread(self.descriptor, size - len(data), offset + len(data))
            if not more:
                break
            data += more
        return data

    def write(self, offset: int, *parts: bytes | bytearray) -> None:
        for low in range(0, len(parts), _MOST_PARTS):
            some = parts[low : low + _MOST_PARTS]
            written = os.pwritev(self.descriptor, some, offset)
            for part in some:  # a write stops short when the disk fills, and at 2 GiB
                while written < len(part):
                    rest = memoryview(part)[written:]
                    written += os.pwritev(self.descriptor, [rest], offset + written)
                written -= len(part)
                offset += len(part)

    def truncate(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)

    def sync(self) -> None:
        _sync(self.descriptor, self.path, data_only=True)


class Directory:
    """An open data directory, locked until `close`.

    The lock is on the directory itself, so there is no lock file to go stale or to be removed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._files: set[File] = set()
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            _close(self._descriptor)
            if isinstance(error, BlockingIOError):
                raise StoreLocked(
                    f"data directory {path} is in use by another broker;"
                    " stop that one or choose another directory"
                ) from None
            raise

    def sizes(self) -> dict[str, int]:
        return {
            name: os.stat(name, dir_fd=self._descriptor, follow_symlinks=False).st_size
            for name in os.listdir(self._descriptor)
        }

    def free_bytes(self) -> int:
        status = os.fstatvfs(self._descriptor)
        return status.f_bavail * status.f_frsize

    def open(self, name: str, flags: int) -> File:
        file = File(os.open(name, flags, 0o600, dir_fd=self._descriptor), self.path / name)
        self._files.add(file)
        return file

    def release(self, file: File) -> None:
        self._files.remove(file)
        _close(file.descriptor)

    @contextmanager
    def opened(self, name: str, flags: int = os.O_RDONLY) -> Iterator[File]:
        file = self.open(name, flags)
        try:
            yield file
        finally:
            self.release(file)

    def read(self, name: str, size: int) -> bytes:
        with self.opened(name) as file:
            return file.read(0, size)

    @contextmanager
    def created(self, name: str) -> Iterator[File]:
        """An empty file, which is synced after the block. Its name is durable only after `sync`."""
        with self.opened(name, os.O_RDWR | os.O_CREAT | os.O_TRUNC) as file:
            yield file
            file.sync()

    def create(self, name: str, *parts: bytes) -> None:
        with self.created(name) as file:
            file.write(0, *parts)

    def rename(self, name: str, new_name: str) -> None:
        os.rename(name, new_name, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)

    def remove(self, name: str) -> None:
        try:
            os.unlink(name, dir_fd=self._descriptor)
        except FileNotFoundError:
            pass

    def sync(self) -> None:
        _sync(self._descriptor, self.path)

    def close(self) -> None:
        # Closing alone would leave the lock to a child that was forked and has not run yet.
        if self._descriptor >= 0:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self.abandon()

    def abandon(self) -> None:
        """Close every descriptor, but leave the lock to whoever shares it."""
        for file in list(self._files):
            self.release(file)
        if self._descriptor >= 0:
            _close(self._descriptor)
            self._descriptor = -1
