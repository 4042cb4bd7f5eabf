"""Publishing: from a call's arguments to the broker's confirm."""
