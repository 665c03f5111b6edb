"""A worker's run: start it, watch it, tear it down and verify its memory, as often as the work takes."""
