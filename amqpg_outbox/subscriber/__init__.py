"""Runs a handler for each event of a queue, so that its writes commit once."""
