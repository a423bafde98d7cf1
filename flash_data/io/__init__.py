"""Bytes from any storage: paths, retries, commands, decompression and the download cache."""
