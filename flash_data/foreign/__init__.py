"""Other tools' shards, read in place. Each format is a RecordFiles, as an outsider's would be."""
