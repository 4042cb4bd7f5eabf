"""Virtual hosts, exchanges and queues. No sockets, no files, and nothing here yields."""
