"""The Tasks for event samples."""
