"""Files of records: `RecordFiles`, and tar, MDS and TFRecord on top of it."""
