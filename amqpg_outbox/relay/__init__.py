"""Moves committed events to a sink: `polling` reads them, and `publishing` sends and deletes."""
