"""Bytes to frames, methods, properties and field tables, and back. No I/O and no gevent."""
