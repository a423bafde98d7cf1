"""Packs and .beton files as bytes."""
