"""File formats and storage. Bytes and NumPy only: nothing here imports torch."""
