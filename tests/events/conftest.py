import pytest


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes small files cross many pieces, as large ones do."""
    for module in ("binary", "arrays", "vendor", "recording"):
        monkeypatch.setattr(f"flash_data.events.formats.{module}.PIECE_EVENTS", 61)
    monkeypatch.setattr("flash_data.events.formats.binary.HEAD_BYTES", 509)
    monkeypatch.setattr("flash_data.events.formats.binary._BLOCK_BYTES", 1021)
    monkeypatch.setattr("flash_data.events.sources.slice_reader._HELD_EVENTS", 500)
    monkeypatch.setattr("flash_data.events.sources.sliced._CHUNK_BYTES", 3000)
