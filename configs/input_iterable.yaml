# An IterableDataset that knows nothing of ranks.
# python examples/any_input.py fit --config configs/input_iterable.yaml
seed_everything: 0
trainer:
  max_epochs: 3
  default_root_dir: runs/input_iterable
  log_every_n_steps: 10
model:
  class_path: examples.any_input.Classifier
data:
  train:
    class_path: examples.any_input.PointStream
  val: data/points/val.parquet
  batch_size: 32
