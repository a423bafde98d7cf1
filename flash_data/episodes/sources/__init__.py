"""The sources of windows, and the files that they read."""
