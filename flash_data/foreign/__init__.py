"""Other tools' shards, read in place. Each format uses the public names alone."""
