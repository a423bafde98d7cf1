"""Tar shards as a source."""
