"""Servers, a proxy and waits that the tests share."""
