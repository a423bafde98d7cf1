"""The command `flash-data`."""
