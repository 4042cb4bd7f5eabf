"""Recovery: reconnecting, and restoring what was declared."""
