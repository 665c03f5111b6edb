"""What a plain call would find in the caller's process, on its way to a worker: settings, data and randomness."""
