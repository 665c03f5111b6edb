"""Workers on a Ray cluster. Ray places each one, and its node runs the usual lifecycle."""
