"""Iterables, and other libraries' loaders, as sources."""
