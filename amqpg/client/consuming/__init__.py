"""Receiving messages: by a handler, an iterator or `get`, and settling them."""
