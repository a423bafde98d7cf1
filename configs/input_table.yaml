# Parquet files, read by row group as large or remote ones are.
# python examples/any_input.py fit --config configs/input_table.yaml
seed_everything: 0
trainer:
  max_epochs: 3
  default_root_dir: runs/input_table
  log_every_n_steps: 10
model:
  class_path: examples.any_input.Classifier
data:
  train:
    class_path: flash_data.Table
    init_args:
      data: data/points/train-*.parquet
      columns: [x, label]
      stream: true
  val: data/points/val.parquet
  batch_size: 32
