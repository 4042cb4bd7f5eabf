"""The subscriber: from a queue to a handler, once and in each key's order.

subscriber     the public handle, and `drain`
reader         one process at a time takes from the queue, and acks what is safely filed
filing         the reader's transaction: new events, duplicates, and copies that come back
dispatcher     every process claims keys that are due, and gives each to a worker
claims         the dispatcher's transactions, its lease, and taking over from the dead
turn           a worker runs one key's next events, and retries or parks the one that fails
batches        the same for many keys at once, and the search for a batch's culprit
decoding       from a message to an event and its handler
attempt        one run of the handler, in the transaction that holds the dedup row
dedup          that row, and the check that it is the event's turn
endings        what an attempt's error means: the event's fault, or the database's
sessions       the guards that keep a handler's writes in that transaction
keeping        a worker's connection, from one event to the next
poison         finds the event that kills the process
housekeeping   the dead queue against the held keys, and the purge of dedup rows
queues         the queues, and `DeadQueue`
store          what all of these share of the database
"""
