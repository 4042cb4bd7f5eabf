"""What both ends need to hold a socket."""
