# Shards in an S3 bucket, with a local cache.
# python examples/object_store.py fit --config configs/object_store.yaml
# For your own bucket change `urls` and drop `storage_options`: the usual AWS variables and files are read.
seed_everything: 0
trainer:
  max_epochs: 8
  log_every_n_steps: 10
  default_root_dir: runs/object_store
model:
  class_path: examples.classification.Classifier
  init_args: {num_classes: 3, size: 48}
data:
  train:
    class_path: flash_data.WebDataset
    init_args:
      urls: s3://example-shapes/train-{000..005}.tar
      storage_options: &store {endpoint_url: "http://127.0.0.1:5055", key: example, secret: example}
      shard_cache: data/shard-cache
      shard_cache_bytes: 1000000000
  val:
    class_path: flash_data.WebDataset
    init_args:
      urls: s3://example-shapes/val-*.tar
      storage_options: *store
  batch_size: 32
