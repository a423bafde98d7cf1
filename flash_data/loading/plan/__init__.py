"""Who gets which sample when, as pure functions and plain values."""
