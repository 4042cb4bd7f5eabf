"""Copy a data directory as of one moment, whether or not its broker is running.

A manifest, the sealed files that it names and any run of its head's first commits are a whole log.
Sealed files never change, and an open file outlasts its removal. So the copy needs nothing of the
broker: it reads the manifest, opens those files, and takes the commits that the head has by then.

In the backup, files are added, then the manifest is replaced, and only then are files removed. So
at every instant its manifest describes a whole log.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from amqpg.broker.store import framing, manifest
from amqpg.broker.store.directory import Directory, make_directory
from amqpg.broker.store.errors import StoreDamaged, StoreError, StoreTooNew
from amqpg.broker.store.scan import BACKUP_MARKER, OnProgress

_DRAFT = "segment.new"
_EXPLANATION = b"`amqpg store backup` may overwrite this directory. A broker removes this file.\n"


@dataclass(frozen=True, slots=True)
class BackupReport:
    #: The bytes of the log that were written this time, and that the backup holds.
    copied: int
    size: int


@dataclass(frozen=True, slots=True)
class _Moment:
    manifest_data: bytes
    files: manifest.Files
    #: The files that the backup lacks, the head last, each with its size at that moment.
    wanted: Mapping[str, tuple[BinaryIO, int]]


def back_up(path: Path, new_path: Path, on_progress: OnProgress | None = None) -> BackupReport:
    """Make `new_path` a data directory with all that `path` had confirmed before the call."""
    if not (path / manifest.NAME).exists():
        raise StoreError(f"{path} is not a data directory: it has no manifest")
    try:
        make_directory(new_path)
        with closing(_claim(new_path)) as target, ExitStack() as opened:
            moment = _seize(path, _sealed_in(target), opened)
            total = sum(size for _, size in moment.wanted.values())
            done = copied = head_size = 0
            for name, (file, size) in moment.wanted.items():
                with file:  # the broker gets the room of a removed file back once it is closed
                    data = file.read(size)
                head_size = _sound_size(data, path / name, moment.files.sealed.get(name))
                copied += _write(target, name, data[:head_size])
                done += size
                if on_progress is not None:
                    on_progress(done, total)
            manifest.replace(target, moment.manifest_data)
            for name in target.sizes().keys() - {*moment.files.sealed, moment.files.head}:
                if framing.SEGMENT_NAME.fullmatch(name) or name == _DRAFT:
                    target.remove(name)
    except OSError as error:
        raise StoreError(f"cannot back {path} up to {new_path}: {error}") from error
    return BackupReport(copied, sum(moment.files.sealed.values()) + head_size)


def _claim(path: Path) -> Directory:
    """With the two directories swapped, a backup would otherwise destroy what it is to keep."""
    names = set(os.listdir(path)) - {"lost+found"}
    if names and BACKUP_MARKER not in names:
        raise StoreError(
            f"{path} is neither empty nor a backup that no broker has used; give a new directory"
        )
    target = Directory(path)
    if not names:
        try:
            target.create(BACKUP_MARKER, _EXPLANATION)
            target.sync()
        except BaseException:
            target.close()
            raise
    return target


def _sealed_in(target: Directory) -> set[tuple[str, int]]:
    """The names and sizes of the files that the last backup has whole."""
    sizes = target.sizes()
    if manifest.NAME not in sizes:
        return set()
    found, _ = manifest.find_copies(target.read(manifest.NAME, sizes[manifest.NAME]))
    return manifest.decode_files(found[0][1]).sealed.items() & sizes.items() if found else set()


def _seize(path: Path, present: set[tuple[str, int]], opened: ExitStack) -> _Moment:
    data = (path / manifest.NAME).read_bytes()
    while True:
        files = _files_in(data, path / manifest.NAME)
        names = [name for name, size in files.sealed.items() if (name, size) not in present]
        try:
            handles = {n: opened.enter_context((path / n).open("rb")) for n in [*names, files.head]}
        except FileNotFoundError as error:
            # A checkpoint has dropped it, if there has been one.
            opened.close()
            last, data = data, (path / manifest.NAME).read_bytes()
            if data == last:
                raise _damaged(Path(error.filename), "the file is missing") from None
        else:
            sized = {n: (file, os.fstat(file.fileno()).st_size) for n, file in handles.items()}
            return _Moment(data, files, sized)


def _files_in(data: bytes, path: Path) -> manifest.Files:
    if (framing.version_of(data) or 0) > framing.VERSION:
        raise StoreTooNew(f"{path} has a newer format than this amqpg reads; upgrade amqpg")
    found, damaged_at = manifest.find_copies(data)
    if damaged_at is not None:
        raise _damaged(path, "a checksum is wrong")
    return manifest.decode_files(found[0][1])


def _sound_size(data: bytes, path: Path, sealed_size: int | None) -> int:
    """Only the head may end in half a commit, which the broker is writing."""
    if sealed_size not in (None, len(data)) or not framing.version_of(data):
        raise _damaged(path, "its size or its header is wrong")
    for span in framing.split_commits(data, framing.mark_of(path.name)):
        if not span.sound:
            if sealed_size is None and span.end == len(data):
                return span.start
            raise _damaged(path, f"the commit at offset {span.start} fails its checksum")
    return len(data)


def _write(target: Directory, name: str, data: bytes) -> int:
    """Add what the file lacks, and return how many bytes that is."""
    path = target.path / name
    if path.exists() and data.startswith(present := path.read_bytes()):
        size = len(present)
        with target.opened(name, os.O_WRONLY) as file:
            file.write(size, data[size:])
            file.sync()
        return len(data) - size
    target.create(_DRAFT, data)
    target.rename(_DRAFT, name)
    return len(data)


def _damaged(path: Path, problem: str) -> StoreDamaged:
    return StoreDamaged(f"{path} is damaged: {problem}; the last backup is kept")
