"""The DataModule, and everything that knows about Lightning."""
