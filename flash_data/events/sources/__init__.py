"""Recordings, their slices, and sequences of those."""
