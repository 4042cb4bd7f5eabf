"""The log on disk. docs/storage.md gives the format and the ordering argument.

- disk, schedule, paging: what the model calls: the store, and subqueues that page
- cache, outline: reading back within the budget, and dropping without reading
- copies: reading for those who only look
- journal, recording, commit: group commit on the hub
- admission: when publishers are paused or refused
- unsynced, grace: when a confirm may go out, and how long a commit waits for acks
- steps: how the hub does all that in slices
- reclaimer, compaction, space: reclaiming room, and keeping some in reserve
- catalog, log_state: what the log says: definitions, and each subqueue's live messages
- index, ranges, segments: where those messages lie, and how full each file is
- worker, writer, reader: the threads and their jobs
- scan, recovery, fsck: reading a directory from the start
- backup: copying one while it is written
- framing, records, remainders, messages, manifest: the format
- directory: every system call
"""

from amqpg.broker.store.disk import open_store
from amqpg.broker.store.errors import StoreDamaged, StoreError, StoreLocked, StoreTooNew
from amqpg.broker.store.fsck import Report, check, repair, stored_topology

__all__ = [
    "Report",
    "StoreDamaged",
    "StoreError",
    "StoreLocked",
    "StoreTooNew",
    "check",
    "open_store",
    "repair",
    "stored_topology",
]
