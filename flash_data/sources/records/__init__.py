"""Files of byte records: what such formats share, and those of other tools."""
