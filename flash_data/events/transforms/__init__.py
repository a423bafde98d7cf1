"""Transforms of events, frames and labels."""
