"""One TCP connection and its channels, which die once. Recovery lies above."""
