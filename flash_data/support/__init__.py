"""What any part may need: randomness, locks, buffers, the host's limits. It knows nothing of data."""
