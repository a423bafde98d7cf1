# A table, a dataset and a stream, mixed by weight, and two named validation sets.
# python examples/any_input.py fit --config configs/input_mix.yaml
seed_everything: 0
trainer:
  max_epochs: 3
  default_root_dir: runs/input_mix
  log_every_n_steps: 10
model:
  class_path: examples.any_input.Classifier
data:
  train:
    class_path: flash_data.Mix
    init_args:
      weights: [2, 1, 1]
      until: first
      sources:
        - data/points/train-*.parquet
        - class_path: examples.any_input.Points
        - class_path: examples.any_input.PointStream
  val:
    first: data/points/val.parquet
    second:
      class_path: flash_data.Table
      init_args: {data: data/points/val.parquet, stream: true}
  batch_size: 32
