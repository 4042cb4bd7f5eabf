"""What relays and subscribers ask of a database, and how each database differs in it."""
