"""Formats that several domains read: tar, images, video, Parquet, text. Nothing here imports torch."""
