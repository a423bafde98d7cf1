"""Tar shards in the WebDataset layout. `shard.ShardReader` is the way in."""
