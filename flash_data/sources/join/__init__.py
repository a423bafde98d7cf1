"""The side of `Source.join`: its files, and their rows by key. `derived/joined.py` has the readers."""
