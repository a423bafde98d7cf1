"""Sources: where samples are."""
